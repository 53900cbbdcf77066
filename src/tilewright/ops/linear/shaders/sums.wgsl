// What both mat-vecs share. A workgroup takes X_ROWS rows of x and QUADS × 4 rows of the weight, and each thread leaves
// its share of their products in `partials`. Adding those up in workgroup memory takes far fewer instructions than
// shuffles would. The norm's divisor is the same for a whole row, so it is found on the way and applied to the sums.
#include "ops/linear/shaders/epilogue.wgsl"
#set SUMS = X_ROWS * (QUADS + NORMED)
#set SHARES = 8 if THREADS >= 8 * SUMS else 4 if THREADS >= 4 * SUMS else 2

// A row of x has a line for each quad, and with a norm one more for its squares. SHARES threads add up each line.
const ROW_SUMS = QUADS + {{ NORMED | int }}u;
const SUMS = {{ SUMS }}u;
const SHARES = {{ SHARES }}u;
// Padded against bank conflicts.
var<workgroup> partials: array<array<array<vec4f, SHARES>, THREADS / SHARES + u32(SHARES < 8u)>, SUMS>;
var<workgroup> shares: array<array<vec4f, SHARES>, SUMS>;

// A workgroup's first row of x and first output. Rows vary fastest, so that they share the weight in cache.
fn corner_of(group: u32) -> vec2u {
    if params.rows <= X_ROWS {
        // The first loads need not wait for a division.
        return vec2u(0u, group * GROUP_OUTPUTS);
    }
    let row_blocks = (params.rows + X_ROWS - 1u) / X_ROWS;
    return vec2u(group % row_blocks * X_ROWS, group / row_blocks * GROUP_OUTPUTS);
}

fn with_gains(values: Floats8, gains: Floats8) -> Floats8 {
    return mul8(values, gains{{ " + splat8(params.weight_offset)" if OFFSET }});
}

fn set_partial(line: u32, thread: u32, sum: vec4f) {
    partials[line][thread / SHARES][thread % SHARES] = sum;
}

fn add_partial(line: u32, thread: u32, sum: vec4f) {
    partials[line][thread / SHARES][thread % SHARES] += sum;
}

// With a gate, even quads are gates, and odd ones their partners.
fn line_row(column: u32, quad: u32, line: u32) -> u32 {
    let output = column + 4u * {{ "(quad / 2u)" if GATED else "quad" }} + line;
    let is_up = GATED && quad % 2u == 1u;
    return {{ "weight_row(output, is_up)" if OUTPUTS % GROUP_OUTPUTS else "output + select(0u, OUTPUTS, is_up)" }};
}

fn total(line: u32) -> vec4f {
    var sum = shares[line][0];
    for (var share = 1u; share < SHARES; share++) {
        sum += shares[line][share];
    }
    return sum;
}

fn finish_sums(first_row: u32, column: u32, thread: u32) {
    workgroupBarrier();
    for (var task = thread; task < SUMS * SHARES; task += THREADS) {
        var sum = partials[task / SHARES][0][task % SHARES];
        for (var other = 1u; other < THREADS / SHARES; other++) {
            sum += partials[task / SHARES][other][task % SHARES];
        }
        shares[task / SHARES][task % SHARES] = sum;
    }
    workgroupBarrier();
    for (var task = thread; task < X_ROWS * GROUP_OUTPUTS / 4u; task += THREADS) {
        let row = task / (GROUP_OUTPUTS / 4u);
        let quad = task % (GROUP_OUTPUTS / 4u);
        let line = row * ROW_SUMS + {{ "2u * quad" if GATED else "quad" }};
#if NORMED
        let norm = inverseSqrt(total(row * ROW_SUMS + QUADS).x / f32(max(DEPTH, 1u)) + params.eps);
#else
        let norm = 1.0;
#endif
        finish4(first_row + row, column + 4u * quad, norm * total(line), {{ "norm * total(line + 1u)" if GATED else "vec4f()" }});
    }
}
