// What follows the product, in order: bias, activation, the gate, scale, residual. All of linear's shaders end here.
#include "ops/activation/shaders/functions.wgsl"

// The weight row that makes output `column`: a gate's, or with `is_up` its partner's. Past the edge it is the last
// row again, whose result is dropped, so that loads need no mask.
fn weight_row(column: u32, is_up: bool) -> u32 {
    return min(column, OUTPUTS - 1u) + select(0u, OUTPUTS, is_up);
}

fn finish4(row: u32, column: u32, product: vec4f, up_product: vec4f) {
    if row >= params.rows || column >= OUTPUTS {
        return;
    }
    let remaining = OUTPUTS - column;
    var result = activate4(product{{ " + bias_load4(column, remaining)" if bias }});
#if GATED
    result *= up_product{{ " + bias_load4(OUTPUTS + column, remaining)" if bias }};
#endif
    result *= params.scale;
#if residual
    result += residual_load4(row * OUTPUTS + column, remaining);
#endif
    y_store4(row * OUTPUTS + column, remaining, result);
}

// `low` and `high` are a gate and its partner, or else two runs of outputs that lie `apart`.
fn finish8(row: u32, column: u32, apart: u32, low: vec4f, high: vec4f) {
    finish4(row, column, low, high);
#if not GATED
    finish4(row, column + apart, high, high);
#endif
}
