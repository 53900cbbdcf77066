// out[r] = x[r] · weight[e]ᵀ, for the expert e that owns row r, or 0 where none does
//
// A workgroup makes one tile of one expert's rows, which the table names. With `tokens`, row r is x[tokens[r]], so the
// sorted copy of x is never made. If GATED, the weight stacks gate over up, and out = activation(gate) * up.
// tile.wgsl has the product's loop. It calls the three `tile_` functions here, to load each side and to store.
#include "ops/linear/shaders/tile.wgsl"
#include "ops/activation/shaders/functions.wgsl"
#from "quant/shaders/matrix.wgsl" import matrix
{{ matrix("weight", PARTS, DEPTH) }}

var<private> first_row: u32;
var<private> row_count: u32;
var<private> first_column: u32;
var<private> first_weight_row: u32;
var<workgroup> entry: vec4i;
var<workgroup> row_starts: array<u32, TILE_ROWS>;

fn tile_left(row: u32, k: u32) -> vec4f {
    return x_load4(row_starts[row] + k, DEPTH - k);
}

fn tile_right(column: u32, k: u32) -> vec4f {
    let output = min(first_column + column % TILE_OUTPUTS, OUTPUTS - 1u);
    return weight_at4(first_weight_row + output + select(0u, OUTPUTS, column >= TILE_OUTPUTS), k);
}

fn store_results(row: u32, column: u32, results: vec4f) {
    let output = first_column + column;
    if row < row_count && output < OUTPUTS {
        out_store4((first_row + row) * OUTPUTS + output, OUTPUTS - output, results);
    }
}

fn tile_finish(row: u32, column: u32, low: vec4f, high: vec4f) {
#if GATED
    store_results(row, column, activate4(low) * high);
#else
    store_results(row, column, low);
    store_results(row, column + 64u, high);
#endif
}

fn run(group: u32, thread: u32) {
    // Through workgroup memory, so that the compiler knows that all threads reach the same barriers.
    if thread == 0u {
        entry = table_load4(group / COLUMN_TILES * 4u, 4u);
    }
    let tile = workgroupUniformLoad(&entry);
    first_row = u32(tile.y);
    row_count = u32(tile.z - tile.y);
    first_column = group % COLUMN_TILES * TILE_OUTPUTS;
    // Rows that no expert owns, or a spare entry, which has no rows.
    if tile.x < 0 || tile.y == tile.z {
        for (var quad = thread; quad < row_count * TILE_OUTPUTS / 4u; quad += THREADS) {
            store_results(quad * 4u / TILE_OUTPUTS, quad * 4u % TILE_OUTPUTS, vec4f());
        }
        return;
    }
    first_weight_row = u32(tile.x) * OUTPUTS * {{ 2 if GATED else 1 }}u;
    if thread < TILE_ROWS {
        // Past the edge it is the last row again, whose result is dropped, so that loads need no mask.
        let row = first_row + min(thread, row_count - 1u);
        row_starts[thread] = {{ "u32(tokens_load(row))" if tokens else "row" }} * DEPTH;
    }
    workgroupBarrier();
    multiply_tile(thread);
}
