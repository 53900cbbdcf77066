// The epilogue, in order: bias, activation, the gate, scale, residual. All of linear's shaders end here.
#include "ops/activation/shaders/functions.wgsl"

// The weight row that makes output `column`: of gate, or with `is_up` of up. Past the edge it is the last
// row again, whose result is dropped, so that loads need no mask.
fn weight_row(column: u32, is_up: bool) -> u32 {
    return min(column, OUTPUTS - 1u) + select(0u, OUTPUTS, is_up);
}

fn store_output4(row: u32, column: u32, acc: vec4f, up: vec4f) {
    if row >= params.rows || column >= OUTPUTS {
        return;
    }
    let remaining = OUTPUTS - column;
    var result = activate4(acc{{ " + bias_load4(column, remaining)" if bias }});
#if GATED
    result *= up{{ " + bias_load4(OUTPUTS + column, remaining)" if bias }};
#endif
    result *= params.scale;
#if residual
    result += residual_load4(row * OUTPUTS + column, remaining);
#endif
    y_store4(row * OUTPUTS + column, remaining, result);
}

// `low` and `high` are gate and up, or else two runs of outputs that lie `apart`.
fn store_output8(row: u32, column: u32, apart: u32, low: vec4f, high: vec4f) {
    store_output4(row, column, low, high);
#if not GATED
    store_output4(row, column + apart, high, high);
#endif
}
