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
    for (var split = 0u; split < params.split_k; split++) {
        let at = (split * params.rows + row) * N + column;
        acc += partials_load4(at, OUTPUTS - column);
#if GATED
        up += partials_load4(at + OUTPUTS, OUTPUTS - column);
#endif
    }
    store_output4(row, column, acc, up);
}
