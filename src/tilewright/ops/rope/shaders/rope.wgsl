// (a, b) -> scale * (a cos θ - b sin θ, b cos θ + a sin θ), with θ = position * inv_freq, after an optional norm.
//
// One shader serves all three ops. A token has Q_HEADS heads of q, which go to `q_out`, then KV_HEADS each of k and v,
// which go to the caches. They come from `x`, or from `k` and `v`.
//
// A workgroup owns some heads of one token, and a TEAM of threads shares a head. Each member takes two runs of eight
// channels. For the first TURNING_THREADS those are eight pairs, and for the others sixteen that pass through.
//
// A decode step is too small to fill the GPU, so the time is that of waiting for memory. Every load is issued before
// the one barrier, and only the page waits for another load. The workgroup computes each sine and cosine once.
//
// It assumes that no two tokens name the same slot.
#include "math.wgsl"
{# The name and the weight of each norm that is on. #}
#set norms = [("q", q_weight)] * Q_NORM + [("k", k_weight)] * K_NORM

const ALL_HEADS = Q_HEADS + 2u * KV_HEADS;
const TURNING_THREADS = (PAIRS + 7u) / 8u;

#if PAIRS
var<workgroup> sines_cosines: array<vec2f, 8u * TURNING_THREADS>;
#endif
#if norms
// Each thread's share of its head's sum of squares.
var<workgroup> squares: array<f32, THREADS>;
#endif

// Where a thread's two runs start in a head, and how many channels remain from there. The second may be empty.
struct Runs {
    start: vec2u,
    count: vec2u,
}

fn runs_of(member: u32) -> Runs {
    var start = vec2u(0u, 8u) + 2u * PAIRS + 16u * (member - TURNING_THREADS);
    var end = vec2u(DIM);
    if member < TURNING_THREADS {
#if INTERLEAVED
        start = vec2u(0u, 8u) + 16u * member;
        end = vec2u(2u * PAIRS);
#else
        start = vec2u(0u, PAIRS) + 8u * member;
        end = vec2u(PAIRS, 2u * PAIRS);
#endif
    }
    // An empty run points at the first, so that loading it needs no branch.
    return Runs(select(start.xx, start, start < end), end - min(start, end));
}

#macro load_runs(operand, offset)
array({{ operand }}_load8({{ offset }} + runs.start.x, runs.count.x), {{ operand }}_load8({{ offset }} + runs.start.y, runs.count.y))
#endmacro

#macro store_runs(operand, offset)
    {{ operand }}_store8({{ offset }} + runs.start.x, runs.count.x, values[0]);
    if runs.count.y > 0u {
        {{ operand }}_store8({{ offset }} + runs.start.y, runs.count.y, values[1]);
    }
#endmacro

fn load_head(token: u32, head: u32, runs: Runs) -> array<Floats8, 2> {
#if x
    return {{ load_runs("x", "(token * ALL_HEADS + head) * DIM") }};
#else
    let offset = (token * KV_HEADS + head % KV_HEADS) * DIM;
    if head < KV_HEADS {
        return {{ load_runs("k", "offset") }};
    }
    return {{ load_runs("v", "offset") }};
#endif
}

{# One of a thread's sixteen channels: its run, its vector of four, and its place in that. #}
#macro channel(index)
[{{ index // 8 }}][{{ index // 4 % 2 }}][{{ index % 4 }}]
#endmacro

#if PAIRS
fn rotated(values: array<Floats8, 2>, member: u32) -> array<Floats8, 2> {
    var result: array<Floats8, 2>;
#for pair in range(8)
#set a = channel(2 * pair if INTERLEAVED else pair)
#set b = channel(2 * pair + 1 if INTERLEAVED else pair + 8)
    {
        let turn = sines_cosines[8u * member + {{ pair }}u];
        let sine = turn.x;
        let cosine = turn.y;
        result{{ a }} = values{{ a }} * cosine - values{{ b }} * sine;
        result{{ b }} = values{{ b }} * cosine + values{{ a }} * sine;
    }
#endfor
    return result;
}
#endif

#if KV_HEADS
const SKIPPED = 0xffffffffu;
const OUT_OF_RANGE = 0xfffffffeu;

// The token's slot, counted from the start of the cache, or one of those two.
fn find_slot(sequence: u32, position: i32) -> u32 {
    if position < 0 || u32(position) >= params.capacity {
        return select(OUT_OF_RANGE, SKIPPED, position == -1);
    }
#if block_table
    let page = block_table_load(sequence * params.pages + u32(position) / params.page_size);
    let slot = u32(page) * params.page_size + u32(position) % params.page_size;
    return select(select(OUT_OF_RANGE, SKIPPED, page == -1), slot, page >= 0 && u32(page) < params.pool);
#else
    return sequence * params.capacity + u32(position);
#endif
}
#endif

fn run(group: u32, thread: u32) {
    let token = group / GROUPS_PER_TOKEN;
    let member = thread % TEAM;
    // A spare thread loads the last head again, and stores nothing.
    let own_head = group % GROUPS_PER_TOKEN * (THREADS / TEAM) + thread / TEAM;
    let head = min(own_head, ALL_HEADS - 1u);
    let is_q = head < Q_HEADS;
    let is_k = !is_q && head < Q_HEADS + KV_HEADS;
    let runs = runs_of(member);

    // Sequences may share one row of positions.
    let position = positions_load(token % params.position_count);
#for first in range(0, PAIRS, THREADS)
    let frequency{{ first }} = inv_freq_load(min({{ first }}u + thread, PAIRS - 1u));
#endfor
    var values = load_head(token, head, runs);
#for name, weight in norms if weight
    let {{ name }}_weights = {{ load_runs(name ~ "_weight", "0u") }};
#endfor
#if KV_HEADS
    let slot = find_slot(token / params.length, position);
#endif

#for first in range(0, PAIRS, THREADS)
    if {{ first }}u + thread < PAIRS {
        sines_cosines[{{ first }}u + thread] = params.scale * sin_cos(f32(position) * frequency{{ first }});
    }
#endfor
#if norms
    squares[thread] = dot8(values[0], values[0]) + select(0.0, dot8(values[1], values[1]), runs.count.y > 0u);
#endif
#if norms or PAIRS
    workgroupBarrier();
#endif
    if own_head >= ALL_HEADS {
        return;
    }

#for name, weight in norms
    if is_{{ name }} {
        var total = 0.0;
        for (var other = 0u; other < TEAM; other++) {
            total += squares[thread - member + other];
        }
        let inverse_rms = inverseSqrt(total / f32(DIM) + params.{{ name }}_eps);
#for run in range(2)
        values[{{ run }}] *= inverse_rms;
#if weight
        values[{{ run }}] = mul8(values[{{ run }}], {{ name }}_weights[{{ run }}] + splat8(params.{{ name }}_weight_offset));
#endif
#endfor
    }
#endfor
#if PAIRS
    if (is_q || is_k) && member < TURNING_THREADS {
        values = rotated(values, member);
    }
#endif

#if Q_HEADS
    if is_q {
#if KV_HEADS
        if slot == OUT_OF_RANGE {
            // These bits are a NaN, which WGSL does not allow as a constant.
            let nan = splat8(bitcast<f32>(slot));
            values = array(nan, nan);
        }
#endif
        {{ store_runs("q_out", "(token * Q_HEADS + head) * DIM") }}
        return;
    }
#endif
#if KV_HEADS
    let offset = (slot * KV_HEADS + (head - Q_HEADS) % KV_HEADS) * DIM;
    if slot >= OUT_OF_RANGE {
        if slot == OUT_OF_RANGE {
            flag_fault();
        }
    } else if is_k {
        {{ store_runs("k_cache", "offset") }}
    } else {
        {{ store_runs("v_cache", "offset") }}
    }
#endif
}
