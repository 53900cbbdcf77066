// `rope_and_attend` for one new token of a few short sequences, where a step is bound by latency and by its launches.
//
// A workgroup owns one head of q and one tile of keys, so it issues every load at once. It rotates its q and the new k
// while those are in flight. No workgroup reads the new token's slot: each has its own copy, and one of them stores it.
//
// The threads form SLICES slices. A slice's CHUNKS threads read BATCH keys side by side, eight channels each.
#include "ops/attention/shaders/block.wgsl"
#set normed = Q_NORM or K_NORM or V_NORM
#set heads = [("q", Q_NORM, q_weight), ("k", K_NORM, k_weight), ("v", V_NORM, v_weight)]

const HEADS = KV_HEADS * GROUP;
const CHUNKS = V_DIM / 8u;
const SLICES = KEYS / BATCH;
// A thread has its scores in fours.
const QUADS = BATCH / 4u;
// Padded against bank conflicts.
const LINE = QUADS * SLICES + 1u;

// The token's q, k and v. A norm's factor commutes with the rotation, and comes after it.
var<workgroup> rotated: array<f32, 3u * V_DIM>;
#if normed
var<workgroup> squares: array<f32, 3u * V_DIM>;
#endif
var<workgroup> query: array<Floats8, CHUNKS>;
var<workgroup> new_key: array<k_Fetched, CHUNKS>;
var<workgroup> new_value: array<v_Fetched, CHUNKS>;
// A chunk's part of each score, and at the end each thread's part of the result.
var<workgroup> partials: array<vec4f, max(CHUNKS * LINE, 2u * THREADS)>;
var<workgroup> scores: array<vec4f, QUADS * SLICES>;
var<workgroup> slice_maxes: array<f32, SLICES>;
var<workgroup> slice_sums: array<f32, SLICES>;

{% macro quad(values, at) %}vec4f({% for lane in range(4) %}{{ values }}[{{ at }} + {{ lane }}u], {% endfor %}){% endmacro %}

// As `key_offset`, whichever tile the token is in.
fn offset_of_token(position: i32) -> u32 {
    if position < 0 || position != block.kv_len - 1 {
        return ABSENT;
    }
    let page = bitcast<u32>(table_load(block.batch_idx * (params.capacity / PAGE) + u32(position) / PAGE));
    return select(ABSENT, (page * PAGE + u32(position) % PAGE) * KV_HEADS + block.kv_head, page < params.pool);
}

// The one query sees all of its block's keys that are not absent.
fn masked(values: vec4f, offsets: vec4u) -> vec4f {
    var bits = bitcast<vec4u>(select(values, vec4f(LOWEST), offsets == vec4u(ABSENT)));
    if any(offsets == vec4u(BAD_PAGE)) {
        flag_fault();
        bits |= vec4u(hidden_nan_bits());
    }
    return bitcast<vec4f>(bits);
}

// Normalises a chunk of q, k or v, which is `head` 0, 1 or 2, and rounds k and v as the cache does.
fn finish_chunk(head: u32, chunk: u32, new_offset: u32) {
    let first = head * V_DIM + 8u * chunk;
    var values = Floats8({{ quad("rotated", "first") }}, {{ quad("rotated", "first + 4u") }});
#if normed
    var sums = vec4f();
    for (var channel = 0u; channel < V_DIM; channel += 4u) {
        sums += {{ quad("squares", "head * V_DIM + channel") }};
    }
#for name, has_norm, _ in heads
#if has_norm
    if head == {{ loop.index0 }}u {
        values *= inverseSqrt(dot(sums, vec4f(1.0)) / f32(V_DIM) + params.{{ name }}_eps);
    }
#endif
#endfor
#endif
    let stores = new_offset != ABSENT && block.first_row == 0u && block.split == 0u;
    if head == 0u {
        query[chunk] = values;
#for cache, copy in (("k", "new_key"), ("v", "new_value"))
    } else if head == {{ loop.index }}u {
        let encoded = {{ cache }}_encode8(values);
        {{ copy }}[chunk] = encoded;
        if stores {
            {{ cache }}_put8(new_offset * V_DIM + 8u * chunk, 8u, encoded);
        }
#endfor
    }
}

fn run(group: u32, thread: u32) {
    locate_block(group);
    let key_slice = thread / CHUNKS;
    let chunk = thread % CHUNKS;
    let tile = tile_at(block.start);
    let position = positions_load(block.batch_idx % params.position_count);

    let channel = thread % V_DIM;
    let is_rotary = channel < 2u * PAIRS;
    let partner = select(channel, (channel + PAIRS) % (2u * PAIRS), is_rotary);
    let frequency = inv_freq_load(channel % PAIRS);
    let token = block.batch_idx * (HEADS + {{ 1 if K_EQ_V else 2 }}u * KV_HEADS);
    let q_first = (token + head_of(0u)) * V_DIM;
    let k_first = (token + HEADS + block.kv_head) * V_DIM;
    let v_first = k_first{{ " + KV_HEADS * V_DIM" if not K_EQ_V }};
#for name, _, weight in heads
#set other = "channel" if name == "v" else "partner"
    let {{ name }}_pair = vec2f(x_load({{ name }}_first + channel), x_load({{ name }}_first + {{ other }}));
#if weight
    let {{ name }}_gain = vec2f({{ name }}_weight_load(channel), {{ name }}_weight_load({{ other }})) + params.{{ name }}_weight_offset;
#endif
#endfor

    let new_offset = offset_of_token(position);
#for step in range(BATCH)
    let offset{{ step }} = key_offset(tile, {{ step }}u * SLICES + key_slice);
#endfor
    // A masked key's value stays 0, since its slot may hold NaN.
#for cache, name in (("k", "key"), ("v", "value"))
#for step in range(BATCH)
    var {{ name }}{{ step }} = {{ cache }}_Fetched();
    if is_readable(offset{{ step }}) && offset{{ step }} != new_offset {
        {{ name }}{{ step }} = {{ cache }}_fetch8(offset{{ step }} * V_DIM + 8u * chunk, 8u);
    }
#endfor
#endfor

    if position != -1 && position != block.kv_len - 1 {
        flag_fault();
        block.nan_bits = QUIET_NAN;
    }
    if thread < V_DIM {
        let sine_cosine = params.rope_scale * sin_cos(f32(position) * frequency);
        let sine = select(sine_cosine.x, -sine_cosine.x, channel < PAIRS);
#for name, _, weight in heads
        {
            let pair = {{ name }}_pair{{ " * %s_gain" % name if weight }};
            rotated[{{ loop.index0 }}u * V_DIM + channel] = {{ "pair.x" if name == "v" else "select(pair.x, pair.x * sine_cosine.y + pair.y * sine, is_rotary)" }};
#if normed
            squares[{{ loop.index0 }}u * V_DIM + channel] = {{ name }}_pair.x * {{ name }}_pair.x;
#endif
        }
#endfor
    }
    workgroupBarrier();
    if key_slice < 3u {
        finish_chunk(key_slice, chunk, new_offset);
    }
    workgroupBarrier();

    let own_query = query[chunk];
#for step in range(BATCH)
    let is_new{{ step }} = offset{{ step }} == new_offset && new_offset != ABSENT;
    if is_new{{ step }} {
        key{{ step }} = new_key[chunk];
    }
#endfor
#for steps in range(BATCH) | batch(4)
    partials[chunk * LINE + {{ loop.index0 }}u * SLICES + key_slice] = vec4f({% for step in steps %}add_dot8(0.0, k_decode8(key{{ step }}), own_query), {% endfor %});
#endfor
    workgroupBarrier();
    for (var task = thread; task < QUADS * SLICES; task += THREADS) {
        var qk = vec4f();
        for (var other = 0u; other < CHUNKS; other++) {
            qk += partials[other * LINE + task];
        }
        scores[task] = scores4(qk);
    }
    workgroupBarrier();

    // Above a masked score, whose probability is therefore 0.
    var row_max = LOWEST / 2.0;
#for steps in range(BATCH) | batch(4)
    let quad{{ loop.index0 }} = masked(scores[{{ loop.index0 }}u * SLICES + key_slice], vec4u({% for step in steps %}offset{{ step }}, {% endfor %}));
    row_max = max(row_max, max4(quad{{ loop.index0 }}));
#endfor
    if chunk == 0u {
        slice_maxes[key_slice] = row_max;
    }
    workgroupBarrier();
    for (var other = 0u; other < SLICES; other += 4u) {
        row_max = max(row_max, max4({{ quad("slice_maxes", "other") }}));
    }
    var row_sum = 0.0;
    var acc = Floats8();
#for step in range(BATCH)
    if is_new{{ step }} {
        value{{ step }} = new_value[chunk];
    }
    let prob{{ step }} = exp(quad{{ step // 4 }}[{{ step % 4 }}] - row_max);
    row_sum += prob{{ step }};
    acc += prob{{ step }} * v_decode8(value{{ step }});
#endfor
    partials[thread] = acc[0];
    partials[THREADS + thread] = acc[1];
    if chunk == 0u {
        slice_sums[key_slice] = row_sum;
    }
    workgroupBarrier();
    if key_slice < 2u {
        var result = vec4f();
        var sum = 0.0;
        for (var other = 0u; other < SLICES; other++) {
            result += partials[key_slice * THREADS + other * CHUNKS + chunk];
            sum += slice_sums[other];
        }
        store_row(0u, 8u * chunk + 4u * key_slice, row_max, sum, result);
    }
}
