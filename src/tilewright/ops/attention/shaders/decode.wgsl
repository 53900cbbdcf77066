// Decode: out = softmax(scale * q·k) v for ROWS rows (1 or 4), bound by reading the KV cache.
//
// The threads form SLICES slices. A slice's CHUNKS threads read a key side by side, eight channels each, and take BATCH
// keys of every tile. Q and the accumulators stay in registers, and the next tile is prefetched. Only the partial sums
// of each score pass through shared memory. Each slice runs its own online softmax, and they are merged at the end.
//
// In LATENT attention the eight channels are v's, and serve as key and then as value. Each thread also takes TAIL of k's.
#include "limits.wgsl"
#include "block.wgsl"
#set SCORED = ((V_DIM if LATENT else DIM) + 7) // 8
#set TAIL = (DIM + SCORED - 1) // SCORED if LATENT else 0
#set keys = "v" if LATENT else "k"
{% macro of_row(values, row) %}{{ values if ROWS == 1 else "%s[%s]" % (values, row) }}{% endmacro %}

// One value for each row.
alias Rows = {{ "f32" if ROWS == 1 else "vec4f" }};
const SLICES = THREADS / CHUNKS;
// A chunk's part of each key's score, and at the end its two quads of each slice's result.
const HALF = max(KEYS / 2u, 4u * SLICES);
struct Line {
    halves: array<array<Rows, HALF>, 2>,
    against_bank_conflicts: Rows,
}
var<workgroup> partials: array<Line, CHUNKS>;
var<workgroup> scores: array<Rows, KEYS>;
var<workgroup> slice_maxes: array<Rows, SLICES>;
var<workgroup> slice_sums: array<Rows, SLICES>;

// An absent key is masked, so any address will do, and the loads need no branch.
fn readable_offset(tile: Tile, slot: u32) -> u32 {
    let offset = key_offset(tile, slot);
    return select(0u, offset, is_readable(offset));
}

#macro fetch_key(step, declare)
    let offset{{ step }} = readable_offset(tile, slot{{ step }});
#if LATENT
    {{ declare }} key{{ step }} = v_fetch8(offset{{ step }} * V_DIM + v_channel, V_DIM - v_channel);
#for lane in range(TAIL)
    {{ declare }} tail{{ step }}_{{ lane }} = k_load(offset{{ step }} * DIM + min(tail_channel{{ lane }}, DIM - 1u));
#endfor
#else
    {{ declare }} at{{ step }} = offset{{ step }} * V_DIM + v_channel;
    {{ declare }} key{{ step }} = k_fetch8(offset{{ step }} * DIM + channel, DIM - channel);
#endif
#endmacro

// A wide head has few keys and many chunks, so FOLDS threads first sum each key's chunks into the first FOLDS.
fn fold(thread: u32) {
    let slot = thread % KEYS;
    let own = thread / KEYS;
    if own < FOLDS {
        var qk = partials[own].halves[slot / HALF][slot % HALF];
        for (var chunk = own + FOLDS; chunk < {{ SCORED }}u; chunk += FOLDS) {
            qk += partials[chunk].halves[slot / HALF][slot % HALF];
        }
        partials[own].halves[slot / HALF][slot % HALF] = qk;
    }
}

fn score_of(tile: Tile, slot: u32) -> Rows {
    var qk = partials[0].halves[slot / HALF][slot % HALF];
    for (var chunk = 1u; chunk < {{ [FOLDS, SCORED] | min if FOLDS > 1 else SCORED }}u; chunk++) {
        qk += partials[chunk].halves[slot / HALF][slot % HALF];
    }
    return masked4(scores4(vec4f(qk)), 0u, tile, slot){{ ".x" if ROWS == 1 }};
}

// A masked key's value must be left out, not multiplied by 0, since it may be NaN. Rows of one query mask alike.
fn add_value(acc: Floats8, prob: f32, value: Floats8, score: f32) -> Floats8 {
    let is_masked = bitcast<u32>(score) == bitcast<u32>(f32(LOWEST));
    return Floats8(
        fma(vec4f(prob), select(value[0], vec4f(), is_masked), acc[0]),
        fma(vec4f(prob), select(value[1], vec4f(), is_masked), acc[1]),
    );
}

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    let found = locate_block(group);
    if !found.has_rows {
        return;
    }
    let key_slice = thread / CHUNKS;
    let chunk = thread % CHUNKS;
    // A spare thread repeats the first, and nothing reads its results.
    let channel = select(0u, 8u * chunk, 8u * chunk < DIM);
    let v_channel = select(0u, 8u * chunk, 8u * chunk < V_DIM);
#for lane in range(TAIL)
    let tail_channel{{ lane }} = chunk + {{ lane * SCORED }}u;
#endfor
    // A tile's pages are loaded one step before its keys.
    var tile = tile_at(block.start);
    var next = tile_at(block.start + i32(KEYS));
#for step in range(BATCH)
    let slot{{ step }} = {{ step }}u * SLICES + key_slice;
{{ fetch_key(step, "var") }}
#if not LATENT
    var value{{ step }} = v_fetch8(at{{ step }}, V_DIM - v_channel);
#endif
#endfor
#for row in range(ROWS)
#if LATENT
    let query{{ row }} = q_load8(vector_of({{ row }}u) * Q_DIM + DIM + v_channel, V_DIM - v_channel);
#else
    let query{{ row }} = q_load8(vector_of({{ row }}u) * DIM + channel, DIM - channel);
#endif
    var acc{{ row }} = Floats8();
#endfor
#for lane in range(TAIL)
    var tail_query{{ lane }} = Rows();
    if tail_channel{{ lane }} < DIM {
        tail_query{{ lane }} = Rows({% for row in range(ROWS) %}q_load(vector_of({{ row }}u) * Q_DIM + tail_channel{{ lane }}), {% endfor %});
    }
#endfor
    // Above a masked score, whose probability is therefore 0.
    var row_max = Rows(LOWEST / 2.0);
    var row_sum = Rows();

    for (var first = found.start; first < found.stop; first += i32(KEYS)) {
#for step in range(BATCH)
        {
            let key = {{ keys }}_decode8(key{{ step }});
            var qk = Rows({% for row in range(ROWS) %}add_dot8(0.0, key, query{{ row }}), {% endfor %});
#for lane in range(TAIL)
            qk += tail{{ step }}_{{ lane }} * tail_query{{ lane }};
#endfor
            partials[chunk].halves[slot{{ step }} / HALF][slot{{ step }} % HALF] = qk;
        }
#if LATENT
        let value{{ step }} = key{{ step }};
#endif
#endfor
        let has_next = first + i32(KEYS) < block.stop;
        let scored = Tile(first, tile.pages);
        // The branch also stops a compiler from moving these loads down to their use.
        if has_next {
            tile = Tile(first + i32(KEYS), next.pages);
#for step in range(BATCH)
{{ fetch_key(step, "") }}
#endfor
            next = tile_at(first + 2 * i32(KEYS));
        }
        workgroupBarrier();
#if FOLDS > 1
        fold(thread);
        workgroupBarrier();
#endif
        for (var slot = thread; slot < KEYS; slot += THREADS) {
            scores[slot] = score_of(scored, slot);
        }
        workgroupBarrier();

        let old_max = row_max;
#for step in range(BATCH)
        let score{{ step }} = scores[slot{{ step }}];
        row_max = max(row_max, score{{ step }});
#endfor
        let rescale = exp(old_max - row_max);
        row_sum *= rescale;
#for row in range(ROWS)
        acc{{ row }} *= {{ of_row("rescale", row) }};
#endfor
#for step in range(BATCH)
        {
            let value = v_decode8(value{{ step }});
            let probs = exp(score{{ step }} - row_max);
            row_sum += probs;
#for row in range(ROWS)
            acc{{ row }} = add_value(acc{{ row }}, {{ of_row("probs", row) }}, value, {{ of_row("score%d" % step, 0 if ONE_QUERY else row) }});
#endfor
        }
#endfor
#if not LATENT
        if has_next {
#for step in range(BATCH)
            value{{ step }} = v_fetch8(at{{ step }}, V_DIM - v_channel);
#endfor
        }
#endif
    }

    if chunk == 0u {
        slice_maxes[key_slice] = row_max;
    }
    workgroupBarrier();
    var block_max = row_max;
    for (var other = 0u; other < SLICES; other++) {
        block_max = max(block_max, slice_maxes[other]);
    }
    let rescale = exp(row_max - block_max);
    if chunk == 0u {
        slice_sums[key_slice] = row_sum * rescale;
    }
#for lane in range(8)
    partials[chunk].halves[{{ lane // 4 }}][{{ lane % 4 }}u * SLICES + key_slice] = rescale * Rows({% for row in range(ROWS) %}acc{{ row }}[{{ lane // 4 }}][{{ lane % 4 }}], {% endfor %});
#endfor
    workgroupBarrier();
    for (var task = thread; task < ROWS * 2u * CHUNKS; task += THREADS) {
        let row = task % ROWS;
        let quad = task / ROWS;
        var acc = vec4f();
        var sum = 0.0;
        for (var other = 0u; other < SLICES; other++) {
            acc += vec4f({% for lane in range(4) %}{{ of_row("partials[quad / 2u].halves[quad & 1u][%du * SLICES + other]" % lane, "row") }}, {% endfor %});
            sum += {{ of_row("slice_sums[other]", "row") }};
        }
        store_row(row, 4u * quad, {{ of_row("block_max", "row") }}, sum, acc);
    }
}
