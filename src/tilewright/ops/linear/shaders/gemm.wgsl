// y = epilogue(x · weightᵀ), for many rows. A workgroup makes one tile; a gated tile is 64 gates and their partners.
//
// Where the tiles are too few to fill a GPU, the depth is split. Each split's sums then go to rows of their own in a
// float32 y, with no epilogue, and join.wgsl finishes them. `params.rows` counts y's rows, and `x_rows` those of x.
#include "tile.wgsl"
#include "epilogue.wgsl"
#from "quant/shaders/matrix.wgsl" import matrix
{{ matrix("weight", PARTS, DEPTH) }}

var<private> first_row: u32;
var<private> first_column: u32;
var<private> split: u32;

fn tile_left(row: u32, k: u32) -> vec4f {
    return x_load4(min(first_row + row, params.x_rows - 1u) * DEPTH + k, DEPTH - k);
}

fn tile_right(column: u32, k: u32) -> vec4f {
    let row = weight_row(first_column + column % TILE_OUTPUTS, column >= TILE_OUTPUTS);
    return weight_at4(row, k);
}

fn tile_finish(row: u32, column: u32, low: vec4f, high: vec4f) {
    if first_row + row < params.x_rows {
        finish8(split * params.x_rows + first_row + row, first_column + column, 64u, low, high);
    }
}

fn run(group: u32, thread: u32) {
    let tile = group % params.tiles;
    split = group / params.tiles;
    first_row = tile % params.row_tiles * TILE_ROWS;
    first_column = tile / params.row_tiles * TILE_OUTPUTS;
    multiply_slab(thread, split * params.split_depth, min((split + 1u) * params.split_depth, DEPTH));
}
