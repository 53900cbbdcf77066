// y = epilogue(the sum of gemm.wgsl's splits). A thread takes four outputs, and adds the splits in order.
#include "epilogue.wgsl"

const QUADS = (OUTPUTS + 3u) / 4u;
const WEIGHT_ROWS = OUTPUTS * {{ 2 if GATED else 1 }}u;

fn run(group: u32, thread: u32) {
    let row = (group * THREADS + thread) / QUADS;
    let column = (group * THREADS + thread) % QUADS * 4u;
    if row >= params.rows {
        return;
    }
    var product = vec4f();
    var up_product = vec4f();
    for (var split = 0u; split < params.splits; split++) {
        let at = (split * params.rows + row) * WEIGHT_ROWS + column;
        product += sums_load4(at, OUTPUTS - column);
#if GATED
        up_product += sums_load4(at + OUTPUTS, OUTPUTS - column);
#endif
    }
    finish4(row, column, product, up_product);
}
