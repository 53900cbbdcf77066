// gathered[i] = table[idx[i]], or zeros for -1. A bad index gives NaN, or the lowest integer.
//
// A thread moves the bits of LANES adjacent elements, 16 bytes where the width allows. A row has VECTORS of them.
// A quantised table is dequantised on the way.
#include "limits.wgsl"
#if PARTS
#from "quant/shaders/matrix.wgsl" import matrix
{{ matrix("table", PARTS, WIDTH) }}
#endif

fn run(group: u32, thread: u32) {
    let vector = group * THREADS + thread;
    let row = vector / VECTORS;
    if row >= params.count {
        return;
    }
    let column = vector % VECTORS * LANES;
    let index = idx_load(row);
    let in_range = index >= 0 && u32(index) < params.table_rows;
    let is_bad = !in_range && index != -1;
#set bad_bits = {"float16": "0x7e00u", "bfloat16": "0x7fc0u", "int32": "0x80000000u"}
    let fill = vec4u(select(0u, {{ bad_bits.get(gathered.dtype if gathered.raw else none, "0x7fc00000u") }}, is_bad));
#if WIDTH and PARTS
    var values = bitcast<vec4f>(fill);
    if in_range {
        values = table_at4(u32(index), column);
    }
    gathered_store4(row * WIDTH + column, 4u, values);
#elif WIDTH
    var bits = {{ "fill" if LANES == 4 else "array(fill, fill)" }};
    if in_range {
        bits = table_load{{ LANES }}(u32(index) * WIDTH + column, WIDTH - column);
    }
    gathered_store{{ LANES }}(row * WIDTH + column, WIDTH - column, bits);
#endif
    if is_bad {
        flag_fault();
    }
}
