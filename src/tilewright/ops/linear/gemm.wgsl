// y = epilogue(x · weightᵀ), for many rows. A workgroup makes one tile; a gated tile is 64 gates and their partners.
#include "tile.wgsl"
#include "epilogue.wgsl"
#from "ops/quantized/matrix.wgsl" import matrix
{{ matrix("weight", PARTS, DEPTH) }}

var<private> first_row: u32;
var<private> first_column: u32;

fn tile_left(row: u32, k: u32) -> vec4f {
    return x_load4(min(first_row + row, params.rows - 1u) * DEPTH + k, DEPTH - k);
}

fn tile_right(column: u32, k: u32) -> vec4f {
    let row = weight_row(first_column + column % TILE_OUTPUTS, column >= TILE_OUTPUTS);
    return weight_at4(row, k);
}

fn tile_finish(row: u32, column: u32, low: vec4f, high: vec4f) {
    finish8(first_row + row, first_column + column, 64u, low, high);
}

fn run(group: u32, thread: u32) {
    first_row = group % params.row_tiles * TILE_ROWS;
    first_column = group / params.row_tiles * TILE_OUTPUTS;
    multiply_tile(thread);
}
