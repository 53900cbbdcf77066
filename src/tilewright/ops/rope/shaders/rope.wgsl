// (a, b) -> scale * (a cos θ - b sin θ, b cos θ + a sin θ), with θ = position * inv_freq, after an optional norm.
//
// One shader serves all three ops. A token has Q_HEADS heads of q, which go to `q_out`, then KV_HEADS each of k and v,
// which go to the KV cache. They come from `x`, or from `k` and `v`. With K_EQ_V, x's heads of k are also those of v.
//
// A workgroup owns some heads of one token, with THREADS_PER_HEAD threads on each. A thread takes two chunks of eight
// channels: eight pairs for the first ROTARY_THREADS of a head, and for the others sixteen that pass through.
//
// A decode step is too small to fill the GPU, so it is bound by memory latency. Every load is issued before the one
// barrier, and only the page depends on another load. The workgroup computes each sine and cosine once.
//
// No two tokens may name the same slot.
#include "limits.wgsl"
#include "math.wgsl"
{# Those past the last pair are never stored, but FXC refuses to read what nothing wrote. #}
#set ANGLES = (PAIRS + 7) // 8 * 8
{# The name and the weight of each norm that is on. #}
#set norms = [("q", q_weight)] * Q_NORM + [("k", k_weight)] * K_NORM + [("v", v_weight)] * V_NORM

const ALL_HEADS = Q_HEADS + 2u * KV_HEADS;
const ROTARY_THREADS = (PAIRS + 7u) / 8u;

#if PAIRS
var<workgroup> sines_cosines: array<vec2f, 8u * ROTARY_THREADS>;
#endif
#if norms
// Each thread's partial sum of its head's squares.
var<workgroup> squares: array<f32, THREADS>;
#endif

// Where a thread's two chunks start in a head, and how many channels remain from there. The second may be empty.
struct Chunks {
    start: vec2u,
    count: vec2u,
}

fn chunks_of(lane: u32) -> Chunks {
    var start = vec2u(0u, 8u) + 2u * PAIRS + 16u * (lane - ROTARY_THREADS);
    var end = vec2u(DIM);
    if lane < ROTARY_THREADS {
#if INTERLEAVED
        start = vec2u(0u, 8u) + 16u * lane;
        end = vec2u(2u * PAIRS);
#else
        start = vec2u(0u, PAIRS) + 8u * lane;
        end = vec2u(PAIRS, 2u * PAIRS);
#endif
    }
    // An empty chunk points at the first, so that loading it needs no branch.
    return Chunks(select(start.xx, start, start < end), end - min(start, end));
}

#macro load_chunks(operand, offset)
array({{ operand }}_load8({{ offset }} + chunks.start.x, chunks.count.x), {{ operand }}_load8({{ offset }} + chunks.start.y, chunks.count.y))
#endmacro

#macro store_chunks(operand, offset)
    {{ operand }}_put8({{ offset }} + chunks.start.x, chunks.count.x, {{ operand }}_chunks[0]);
    if chunks.count.y > 0u {
        {{ operand }}_put8({{ offset }} + chunks.start.y, chunks.count.y, {{ operand }}_chunks[1]);
    }
#endmacro

fn load_head(token: u32, head: u32, chunks: Chunks) -> array<Floats8, 2> {
#if K_EQ_V
    let source = select(head, head - KV_HEADS, head >= Q_HEADS + KV_HEADS);
    return {{ load_chunks("x", "(token * (Q_HEADS + KV_HEADS) + source) * DIM") }};
#elif x
    return {{ load_chunks("x", "(token * ALL_HEADS + head) * DIM") }};
#else
    let offset = (token * KV_HEADS + head % KV_HEADS) * DIM;
    if head < KV_HEADS {
        return {{ load_chunks("k", "offset") }};
    }
    return {{ load_chunks("v", "offset") }};
#endif
}

{# One of a thread's sixteen channels: its chunk, its vector of four, and its place in that. #}
#macro channel(index)
[{{ index // 8 }}][{{ index // 4 % 2 }}][{{ index % 4 }}]
#endmacro

#if PAIRS
fn rotated(values: array<Floats8, 2>, lane: u32) -> array<Floats8, 2> {
    var result: array<Floats8, 2>;
#for pair in range(8)
#set a = channel(2 * pair if INTERLEAVED else pair)
#set b = channel(2 * pair + 1 if INTERLEAVED else pair + 8)
    {
        let sine_cosine = sines_cosines[8u * lane + {{ pair }}u];
        let sine = sine_cosine.x;
        let cosine = sine_cosine.y;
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
// With `slots`, the whole pool is one sequence, and a token's slot is its position there.
fn find_slot(sequence: u32, position: i32) -> u32 {
    if position < 0 || u32(position) >= params.capacity {
        return select(OUT_OF_RANGE, SKIPPED, position == -1);
    }
#if block_table
    let page = block_table_load(sequence * params.pages + u32(position) / params.page_size);
    let slot = u32(page) * params.page_size + u32(position) % params.page_size;
    return select(select(OUT_OF_RANGE, SKIPPED, page == -1), slot, page >= 0 && u32(page) < params.num_pages);
#else
    return sequence * params.capacity + u32(position);
#endif
}
#endif

fn run(group: u32, thread: u32) {
    let token = group / GROUPS_PER_TOKEN;
    let lane = thread % THREADS_PER_HEAD;
    // A spare thread loads the last head again, and stores nothing.
    let own_head = group % GROUPS_PER_TOKEN * (THREADS / THREADS_PER_HEAD) + thread / THREADS_PER_HEAD;
    let head = min(own_head, ALL_HEADS - 1u);
    let is_q = head < Q_HEADS;
    let is_k = !is_q && head < Q_HEADS + KV_HEADS;
    let is_v = !is_q && !is_k;
    let chunks = chunks_of(lane);

    // Sequences may share one row of positions.
    let position = positions_load(token % params.position_count);
#for first in range(0, ANGLES, THREADS)
    let frequency{{ first }} = inv_freq_load(min({{ first }}u + thread, PAIRS - 1u));
#endfor
    var values = load_head(token, head, chunks);
#for name, weight in norms if weight
    let {{ name }}_weights = {{ load_chunks(name ~ "_weight", "0u") }};
#endfor
#if slots
    let slot = find_slot(0u, slots_load(token));
#elif KV_HEADS
    let slot = find_slot(token / params.length, position);
#endif

#for first in range(0, ANGLES, THREADS)
    if {{ first }}u + thread < {{ ANGLES }}u {
        sines_cosines[{{ first }}u + thread] = params.scale * sin_cos(f32(position) * frequency{{ first }});
    }
#endfor
#if norms
    squares[thread] = dot8(values[0], values[0]) + select(0.0, dot8(values[1], values[1]), chunks.count.y > 0u);
#endif
#if norms or PAIRS
    workgroupBarrier();
#endif
    if own_head >= ALL_HEADS {
        return;
    }

#for name, weight in norms
    if is_{{ name }} {
        var sum_of_squares = 0.0;
        for (var other = 0u; other < THREADS_PER_HEAD; other++) {
            sum_of_squares += squares[thread - lane + other];
        }
        let rstd = inverseSqrt(sum_of_squares / f32(DIM) + params.{{ name }}_eps);
#for chunk in range(2)
        values[{{ chunk }}] *= rstd;
#if weight
        values[{{ chunk }}] = mul8(values[{{ chunk }}], {{ name }}_weights[{{ chunk }}] + splat8(params.{{ name }}_weight_offset));
#endif
#endfor
    }
#endfor
#if PAIRS
    if !is_v && lane < ROTARY_THREADS {
        values = rotated(values, lane);
    }
#endif

#if Q_HEADS and KV_HEADS
    if slot == OUT_OF_RANGE {
        // These bits are a NaN, which WGSL does not allow as a constant. Only q is stored.
        let nan = splat8(bitcast<f32>(slot));
        values = array(nan, nan);
    }
#endif
    // Ahead of the branches, so that outputs of one dtype share the code.
#for name in ["q_out"] * (Q_HEADS > 0) + ["k_cache", "v_cache"] * (KV_HEADS > 0)
    let {{ name }}_chunks = array({{ name }}_encode8(values[0]), {{ name }}_encode8(values[1]));
#endfor
#if Q_HEADS
    if is_q {
        {{ store_chunks("q_out", "(token * Q_HEADS + head) * DIM") }}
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
        {{ store_chunks("k_cache", "offset") }}
    } else {
        {{ store_chunks("v_cache", "offset") }}
    }
#endif
}
