// The reduction and epilogue of both GEMVs. A workgroup takes BLOCK_M rows of x and QUADS × 4 rows of the weight, and
// each thread leaves its partial sums in `partials`. Adding those up in workgroup memory takes far fewer instructions
// than shuffles would. The norm's divisor is the same for a whole row, so it is found on the way and applied to the sums.
#include "epilogue.wgsl"
#set SUMS = BLOCK_M * (QUADS + NORMED)
#set REDUCERS = 8 if THREADS >= 8 * SUMS else 4 if THREADS >= 4 * SUMS else 2

// A row of x has a slot for each quad, and with a norm one more for its squares. REDUCERS threads add up each slot.
const ROW_SUMS = QUADS + {{ NORMED | int }}u;
const SUMS = {{ SUMS }}u;
const REDUCERS = {{ REDUCERS }}u;
// Padded against bank conflicts.
var<workgroup> partials: array<array<array<vec4f, REDUCERS>, THREADS / REDUCERS + u32(REDUCERS < 8u)>, SUMS>;
var<workgroup> reduced: array<array<vec4f, REDUCERS>, SUMS>;

// A workgroup's first row of x and first output. Rows vary fastest, so that they reducer the weight in cache.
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

fn set_partial(slot: u32, thread: u32, sum: vec4f) {
    partials[slot][thread / REDUCERS][thread % REDUCERS] = sum;
}

fn add_partial(slot: u32, thread: u32, sum: vec4f) {
    partials[slot][thread / REDUCERS][thread % REDUCERS] += sum;
}

// With a gate, even quads are gates, and odd ones ups.
fn quad_row(column: u32, quad: u32, n: u32) -> u32 {
    let output = column + 4u * {{ "(quad / 2u)" if GATED else "quad" }} + n;
    let is_up = GATED && quad % 2u == 1u;
    return {{ "weight_row(output, is_up)" if OUTPUTS % BLOCK_OUTPUTS else "output + select(0u, OUTPUTS, is_up)" }};
}

fn total(slot: u32) -> vec4f {
    var sum = reduced[slot][0];
    for (var reducer = 1u; reducer < REDUCERS; reducer++) {
        sum += reduced[slot][reducer];
    }
    return sum;
}

fn reduce_and_store(first_row: u32, column: u32, thread: u32) {
    workgroupBarrier();
    for (var task = thread; task < SUMS * REDUCERS; task += THREADS) {
        var sum = partials[task / REDUCERS][0][task % REDUCERS];
        for (var other = 1u; other < THREADS / REDUCERS; other++) {
            sum += partials[task / REDUCERS][other][task % REDUCERS];
        }
        reduced[task / REDUCERS][task % REDUCERS] = sum;
    }
    workgroupBarrier();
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
