// out[r] = x[r] · weight[e]ᵀ, for the expert e that owns row r: 0 where none does, and NaN if the offsets are bad
//
// A workgroup makes one tile of one expert's rows, which the table names. With `tokens`, row r is x[tokens[r]], so the
// sorted copy of x is never made. If GATED, the weight stacks gate over up. `gate.wgsl` has the epilogue.
#include "limits.wgsl"
#include "nan.wgsl"
#include "ops/linear/shaders/weight_tile.wgsl"
#include "gate.wgsl"

var<private> first_row: u32;
var<private> row_count: u32;
var<private> first_column: u32;
var<private> first_weight_row: u32;
var<workgroup> entry: vec4i;
var<workgroup> x_rows: array<u32, BLOCK_M>;

fn a_row(row: u32) -> u32 {
    return x_rows[row];
}

fn b_row(column: u32) -> u32 {
    let output = min(first_column + column % BLOCK_OUTPUTS, OUTPUTS - 1u);
    return first_weight_row + output + select(0u, OUTPUTS, column >= BLOCK_OUTPUTS);
}

fn store_results(row: u32, column: u32, results: vec4f) {
    let output = first_column + column;
    if row < row_count && output < OUTPUTS {
        out_store4((first_row + row) * OUTPUTS + output, OUTPUTS - output, results);
    }
}

fn biased(sums: vec4f, column: u32, side: u32) -> vec4f {
#if bias
    let output = min(first_column + column, (OUTPUTS - 1u) / 4u * 4u);
    return sums + bias_load4(first_weight_row + side * OUTPUTS + output, OUTPUTS - output);
#else
    return sums;
#endif
}

fn store_tile(row: u32, column: u32, low: vec4f, high: vec4f) {
#if GATED
    store_results(row, column, apply_gate(biased(low, column, 0u), biased(high, column, 1u)));
#else
    store_results(row, column, apply_gate(biased(low, column, 0u), vec4f()));
    store_results(row, column + 64u, apply_gate(biased(high, column + 64u, 0u), vec4f()));
#endif
}

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    // Through workgroup memory, so that the compiler knows that all threads reach the same barriers.
    if thread == 0u {
        entry = table_load4(group / TILES_N * 4u, 4u);
    }
    let tile = workgroupUniformLoad(&entry);
    first_row = u32(tile.y);
    row_count = u32(tile.z - tile.y);
    first_column = group % TILES_N * BLOCK_OUTPUTS;
    // Rows that no expert owns, or a spare entry, which has no rows.
    if tile.x < 0 || tile.y == tile.z {
        for (var quad = thread; quad < row_count * BLOCK_OUTPUTS / 4u; quad += THREADS) {
            store_results(quad * 4u / BLOCK_OUTPUTS, quad * 4u % BLOCK_OUTPUTS, nan_if(tile.x < -1, vec4f()));
        }
        return;
    }
    first_weight_row = u32(tile.x) * OUTPUTS * {{ 2 if GATED else 1 }}u;
    for (var index = thread; index < BLOCK_M; index += THREADS) {
        // Past the edge it is the last row again, whose result is dropped, so that loads need no mask.
        let row = first_row + min(index, row_count - 1u);
        x_rows[index] = {{ "u32(tokens_load(row))" if tokens else "row" }};
    }
    workgroupBarrier();
    mainloop(thread, 0u, K);
}
