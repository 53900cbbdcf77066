// Prefill: out = softmax(scale * q·k) v for 32 rows, in tiles of 64 keys, with 128 threads.
//
// Both matmuls are tiled through shared memory. A thread holds 4 rows: of the scores, for 4 keys, and of the output,
// for 4 channels in every 64. One staging array serves in turn for Q and K, 32 channels at a time, for the row max,
// and for V, which keeps the whole within 24 KiB at any head size.
// Twice the rows were slower on an H200, from lower occupancy.
//
// With FINISHES, it follows tensor_prefill.wgsl, and takes only the blocks where that left a row UNFINISHED.
#include "limits.wgsl"
#include "block.wgsl"
#set SPANS = (V_DIM + 63) // 64

const ROW_QUADS = ROWS / 4u;
const LINE = ROW_QUADS + 16u;
var<workgroup> stage: array<vec4f, 1024>;
var<workgroup> probs: array<vec4f, 64u * ROW_QUADS>;
var<workgroup> unfinished: atomic<u32>;

// The channels of a score. Those that are v's start on a multiple of four.
const V_FIRST = (DIM + 3u) / 4u * 4u;
const CHANNELS = {{ "V_FIRST + V_DIM" if LATENT else "DIM" }};

fn query_channels(row: u32, channel: u32) -> vec4f {
#if LATENT
    if channel >= V_FIRST {
        return q_load4(vector_of(row) * Q_DIM + DIM + channel - V_FIRST, CHANNELS - channel);
    }
#endif
    return q_load4(vector_of(row) * Q_DIM + channel, DIM - channel);
}

fn key_channels(tile: Tile, index: u32, channel: u32) -> vec4f {
    let offset = key_offset(tile, index);
    if !is_readable(offset) {
        return vec4f();
    }
#if LATENT
    if channel >= V_FIRST {
        return v_load4(offset * V_DIM + channel - V_FIRST, CHANNELS - channel);
    }
#endif
    return k_load4(offset * DIM + channel, DIM - channel);
}

// Stages 32 channels of the rows and of the keys, one line for each channel.
fn stage_operands(tile: Tile, first_channel: u32, thread: u32) {
    for (var piece = thread; piece < 8u * LINE; piece += THREADS) {
        // Two neighbours share a 32-byte sector, and the rest spread over the banks.
        let quad = piece / 2u % LINE;
        let line = (piece / (2u * LINE) * 2u + piece % 2u) * 4u;
        let channel = first_channel + line;
        var values = mat4x4f();
        if channel < CHANNELS && quad < ROW_QUADS {
#for lane in range(4)
            values[{{ lane }}] = query_channels(4u * quad + {{ lane }}u, channel);
#endfor
        } else if channel < CHANNELS {
#for lane in range(4)
            values[{{ lane }}] = key_channels(tile, quad - ROW_QUADS + {{ 16 * lane }}u, channel);
#endfor
        }
        let by_channel = transpose(values);
#for lane in range(4)
        stage[(line + {{ lane }}u) * LINE + quad] = by_channel[{{ lane }}];
#endfor
    }
}

fn stage_values(tile: Tile, first_channel: u32, thread: u32) {
    let channel = first_channel + thread % 16u * 4u;
    for (var piece = thread; piece < 1024u; piece += THREADS) {
        let offset = key_offset(tile, piece / 16u);
        var values = vec4f();
        if is_readable(offset) && channel < V_DIM {
            values = v_load4(offset * V_DIM + channel, V_DIM - channel);
        }
        stage[piece] = values;
    }
}

// A masked key's probability is negative. Its value must be left out, not multiplied by 0, since it may be NaN.
fn probs4(scores: vec4f, row_max: vec4f) -> vec4f {
    return select(exp(scores - row_max), vec4f(-1.0), bitcast<vec4u>(scores) == bitcast<vec4u>(vec4f(LOWEST)));
}

// Compares bits: a driver turns `select(w, 0, w < 0)` into a max, which would drop a NaN.
fn unmasked(probs: vec4f) -> vec4f {
    return select(probs, vec4f(), bitcast<vec4u>(probs) == bitcast<vec4u>(vec4f(-1.0)));
}

fn weighted(prob: f32, values: vec4f) -> vec4f {
    return select(prob * values, vec4f(), prob < 0.0);
}

// Sixteen threads share each row. This gives all of them the maximum or the sum over the sixteen.
#macro across_row(values, combine)
    stage[row_quad * 17u + column] = {{ values }};
    workgroupBarrier();
    {{ values }} = stage[row_quad * 17u];
    for (var other = 1u; other < 16u; other++) {
        {{ values }} = {{ combine % (values, "stage[row_quad * 17u + other]") }};
    }
    workgroupBarrier();
#endmacro

// Rotated, so that neighbouring keys write to different banks.
fn prob_slot(key: u32, quad: u32) -> u32 {
    return key * ROW_QUADS + (quad + key) % ROW_QUADS;
}

fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
    let found = locate_block(group);
    if !found.has_rows {
        return;
    }
#if FINISHES
    atomicStore(&unfinished, 0u);
    workgroupBarrier();
    if thread < ROWS && is_stored(thread) && lse_load(result_of(thread)) == bitcast<u32>(UNFINISHED) {
        atomicStore(&unfinished, 1u);
    }
    if workgroupUniformLoad(&unfinished) == 0u {
        return;
    }
#endif
    let row_quad = thread / 16u;
    let column = thread % 16u;
    var row_max = vec4f(LOWEST);
    var row_sum = vec4f();
#for span in range(SPANS)
    var acc{{ span }} = mat4x4f();
#endfor

    for (var first = found.start; first < found.stop; first += 64) {
        let tile = tile_at(first);
        // scores[j] is for the key `first + column + 16 j`.
        var scores = mat4x4f();
        for (var channel = 0u; channel < CHANNELS; channel += 32u) {
            stage_operands(tile, channel, thread);
            workgroupBarrier();
            for (var line = 0u; line < 32u * LINE; line += LINE) {
                let keys = stage[line + ROW_QUADS + column];
                let rows = stage[line + row_quad];
                scores += mat4x4f({% for lane in range(4) %}rows * keys[{{ lane }}], {% endfor %});
            }
            workgroupBarrier();
        }

        let is_whole = has_no_gaps(tile) && first >= visible_keys(ROWS - 1u).x && first + 64 <= min(visible_keys(0u).y, block.stop);
        var new_max = row_max;
#for lane in range(4)
        scores[{{ lane }}] = scores4(scores[{{ lane }}]);
        if !is_whole {
            scores[{{ lane }}] = masked4(scores[{{ lane }}], 4u * row_quad, tile, column + {{ 16 * lane }}u);
        }
        new_max = max(new_max, scores[{{ lane }}]);
#endfor
{{ across_row("new_max", "max(%s, %s)") }}

        let rescale = exp(row_max - new_max);
        row_max = new_max;
        row_sum *= rescale;
#for lane in range(4)
        {
            let own = probs4(scores[{{ lane }}], row_max);
            probs[prob_slot(column + {{ 16 * lane }}u, row_quad)] = own;
            row_sum += unmasked(own);
        }
#for span in range(SPANS)
        acc{{ span }}[{{ lane }}] *= rescale[{{ lane }}];
#endfor
#endfor

#for span in range(SPANS)
        stage_values(tile, {{ 64 * span }}u, thread);
        workgroupBarrier();
#for term in ("%s * values", "weighted(%s, values)")
        if {{ "is_whole" if loop.first else "!is_whole" }} {
            for (var key = 0u; key < 64u; key++) {
                let values = stage[key * 16u + column];
                let own = probs[prob_slot(key, row_quad)];
                acc{{ span }} += mat4x4f({% for lane in range(4) %}{{ term % ("own[%d]" % lane) }}, {% endfor %});
            }
        }
#endfor
        workgroupBarrier();
#endfor
    }

{{ across_row("row_sum", "%s + %s") }}
#for span in range(SPANS)
    for (var lane = 0u; lane < 4u; lane++) {
        let acc = acc{{ span }};
        let row = select(select(acc[0], acc[1], lane == 1u), select(acc[2], acc[3], lane == 3u), lane >= 2u);
        store_row(4u * row_quad + lane, {{ 64 * span }}u + 4u * column, row_max[lane], row_sum[lane], row);
    }
#endfor
}
