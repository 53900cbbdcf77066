// One gradient of a layer too wide to fuse, where delta = grad_out * slope(z).
//   with dx:  dx = delta W
//   else:     dW += deltaᵀ x, over K rows a workgroup. The bias's is one more column, for an input of 1.
#include "limits.wgsl"
#include "ops/linear/shaders/gemm_mainloop.wgsl"
#from "ops/activation/shaders/formulas.wgsl" import helpers, slope
{{ helpers() }}
{{ slope("slope", ACTIVATION) }}

var<private> first_row: u32;
var<private> first_column: u32;
var<private> first_k: u32;

fn delta(row: u32, output: u32) -> f32 {
    if row >= params.rows || output >= OUTPUTS {
        return 0.0;
    }
    return grad_out_load(row * OUTPUTS + output){{ " * slope(z_load(row * OUTPUTS + output))" if z }};
}

fn left(row: u32, k: u32) -> f32 {
    return {{ "delta(row, k)" if dx else "delta(k, row)" }};
}

// `other` is the weight for dx, and x for dW.
fn right(column: u32, k: u32) -> f32 {
    if k >= {{ "OUTPUTS" if dx else "params.rows" }} {
        return 0.0;
    }
    return select(1.0, other_load(k * INPUTS + min(column, INPUTS - 1u)), column < INPUTS);
}

#for side, first in (("left", "first_row"), ("right", "first_column"))
fn load_{{ "a" if side == "left" else "b" }}(at: u32, k: u32) -> vec4f {
    return vec4f({% for step in range(4) %}{{ side }}({{ first }} + at, first_k + k + {{ step }}u), {% endfor %});
}
#endfor

fn finish(row: u32, column: u32, value: f32) {
#if dx
    if row < params.rows && column < INPUTS { dx_store(row * INPUTS + column, value); }
#else
    if row < OUTPUTS && column < INPUTS { dweight_add(row * INPUTS + column, value); }
#if dbias
    if row < OUTPUTS && column == INPUTS { dbias_add(row, value); }
#endif
#endif
}

fn store_tile(row: u32, column: u32, low: vec4f, high: vec4f) {
    for (var lane = 0u; lane < 8u; lane++) {
        finish(first_row + row, first_column + column + lane / 4u * 64u + lane % 4u, select(low, high, lane >= 4u)[lane % 4u]);
    }
}

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    first_column = group % params.column_tiles * 128u;
    first_row = group / params.column_tiles % params.row_tiles * BLOCK_M;
    first_k = group / params.column_tiles / params.row_tiles * K;
    mainloop(thread, 0u, K);
}
