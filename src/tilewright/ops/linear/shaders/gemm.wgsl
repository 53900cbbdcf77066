// y = epilogue(x · weightᵀ), for many rows. A workgroup makes one tile; a gated tile has 64 rows of gate and 64 of up.
//
// Where the tiles are too few to fill a GPU, it takes split-K. Each split's partial sums then go to rows of their own in
// a float32 y, with no epilogue, and split_k_reduce.wgsl adds them. `params.rows` counts y's rows, and `x_rows` x's.
#include "limits.wgsl"
#include "weight_tile.wgsl"
#include "epilogue.wgsl"

var<private> first_row: u32;
var<private> first_column: u32;
var<private> split: u32;

fn a_row(row: u32) -> u32 {
    return min(first_row + row, params.x_rows - 1u);
}

fn b_row(column: u32) -> u32 {
    return weight_row(first_column + column % BLOCK_OUTPUTS, column >= BLOCK_OUTPUTS);
}

fn store_tile(row: u32, column: u32, low: vec4f, high: vec4f) {
    if first_row + row < params.x_rows {
        store_output8(split * params.x_rows + first_row + row, first_column + column, 64u, low, high);
    }
}

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    let tile = group % params.tiles;
    split = group / params.tiles;
    first_row = tile % params.tiles_m * BLOCK_M;
    first_column = tile / params.tiles_m * BLOCK_OUTPUTS;
    // Not from `split`: WGSL does not take a private variable for uniform.
    let first_k = group / params.tiles * params.k_per_split;
    mainloop(thread, first_k, min(first_k + params.k_per_split, K));
}
