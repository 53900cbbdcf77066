// y = epilogue(the sum of gemm.wgsl's partial sums). A thread takes four outputs, and adds the splits in order.
#include "epilogue.wgsl"

const QUADS = (OUTPUTS + 3u) / 4u;
const N = OUTPUTS * {{ 2 if GATED else 1 }}u;

fn run(group: u32, thread: u32) {
    let row = (group * THREADS + thread) / QUADS;
    let column = (group * THREADS + thread) % QUADS * 4u;
    if row >= params.rows {
        return;
    }
    var acc = vec4f();
    var up = vec4f();
    // Eight loads are in flight at a time. Those past the last split are that one again, and are dropped.
    for (var first = 0u; first < params.split_k; first += 8u) {
#for index in range(8)
        let at{{ index }} = (min(first + {{ index }}u, params.split_k - 1u) * params.rows + row) * N + column;
        acc += select(vec4f(), partials_load4(at{{ index }}, OUTPUTS - column), first + {{ index }}u < params.split_k);
#if GATED
        up += select(vec4f(), partials_load4(at{{ index }} + OUTPUTS, OUTPUTS - column), first + {{ index }}u < params.split_k);
#endif
#endfor
    }
    store_output4(row, column, acc, up);
}
