// The reduction and epilogue of both GEMVs. A workgroup takes BLOCK_M rows of x and QUADS × 4 rows of the weight.
// The norm's divisor is the same for a whole row, so it is found on the way and applied to the sums.
#include "epilogue.wgsl"
#set TURNS = BLOCK_M if PARTS else 1
#set SUMS = BLOCK_M // TURNS * (QUADS + NORMED)
#include "partial_sums.wgsl"

// A row of x has a sum for each quad, and with a norm one more for its squares.
const ROW_SUMS = QUADS + {{ NORMED | int }}u;

// A workgroup's first row of x and first output. Rows vary fastest, so that they share the weight in cache.
fn origin_of(group: u32) -> vec2u {
    if params.rows <= BLOCK_M {
        // The first loads need not wait for a division.
        return vec2u(0u, group * BLOCK_OUTPUTS);
    }
    let row_blocks = (params.rows + BLOCK_M - 1u) / BLOCK_M;
    return vec2u(group % row_blocks * BLOCK_M, group / row_blocks * BLOCK_OUTPUTS);
}

fn with_gains(values: Floats8, gains: Floats8) -> Floats8 {
    return mul8(values, gains{{ " + splat8(params.weight_offset)" if OFFSET }});
}

// With a gate, even quads are gates, and odd ones ups.
fn quad_row(column: u32, quad: u32, n: u32) -> u32 {
    let output = column + 4u * {{ "(quad / 2u)" if GATED else "quad" }} + n;
    let is_up = GATED && quad % 2u == 1u;
    return {{ "weight_row(output, is_up)" if OUTPUTS % BLOCK_OUTPUTS else "output + select(0u, OUTPUTS, is_up)" }};
}

fn store_totals(first_row: u32, column: u32, thread: u32) {
    for (var task = thread; task < BLOCK_M * BLOCK_OUTPUTS / 4u; task += THREADS) {
        let row = task / (BLOCK_OUTPUTS / 4u);
        let quad = task % (BLOCK_OUTPUTS / 4u);
        let slot = row * ROW_SUMS + {{ "2u * quad" if GATED else "quad" }};
#if NORMED
        let norm = inverseSqrt(total(row * ROW_SUMS + QUADS).x / f32(max(K, 1u)) + params.eps);
#else
        let norm = 1.0;
#endif
        store_output4(first_row + row, column + 4u * quad, norm * total(slot), {{ "norm * total(slot + 1u)" if GATED else "vec4f()" }});
    }
}
