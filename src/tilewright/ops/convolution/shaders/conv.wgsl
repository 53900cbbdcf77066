// y[t] = activation(bias + Σ_j weight[:, j] * x[t - (TAPS - 1) + j]), and the final state. If GATED, a row of x is
// b, c and x, and the result is c * conv(b * x).
//
// A thread owns four channels. Only a sequence's first TAPS - 1 tokens read its state. An edge workgroup takes those,
// and then writes the final state, which in a `pool` may replace the initial one. The rest take BLOCK_T tokens each.
#include "ops/activation/shaders/functions.wgsl"
#include "ops/_common/sequences.wgsl"
#set source = "pool" if pool else "initial" if initial else none

const KEPT = TAPS - 1u;
const BLOCKS = (CHANNELS + 4u * THREADS - 1u) / (4u * THREADS);

var<workgroup> spans: array<Span, BLOCK_T>;

fn load_token(token: u32, channel: u32) -> vec4f {
    let at = token * STRIDE + FIRST + channel;
    var value = x_load4(at, CHANNELS - channel);
#if GATED
    value *= x_load4(at + 2u * CHANNELS, CHANNELS - channel);
#if pool.dtype != "float32"
    // Rounded as the state will hold it.
    value = vec4(unpack_{{ pool.dtype }}(pack_{{ pool.dtype }}(value.xy)), unpack_{{ pool.dtype }}(pack_{{ pool.dtype }}(value.zw)));
#endif
#endif
    return value;
}

fn load_tap(tap: u32, channel: u32) -> vec4f {
    let at = min(channel + vec4u(0u, 1u, 2u, 3u), vec4(CHANNELS - 1u)) * TAPS + tap;
    return vec4(weight_load(at.x), weight_load(at.y), weight_load(at.z), weight_load(at.w));
}

fn store_output(span: Span, token: u32, channel: u32, total: vec4f) {
    var result = activate4(total{{ " + bias_load4(channel, CHANNELS - channel)" if bias }});
#if GATED
    result *= x_load4(token * STRIDE + CHANNELS + channel, CHANNELS - channel);
#endif
    y_store4(token * CHANNELS + channel, CHANNELS - channel, if_live(span, result));
}

// The window of inputs stays in registers, so the loads of the state are all in flight at once.
fn run_edge(span: Span, index: u32, channel: u32) {
#if TAPS > 1
    var window: array<vec4f, KEPT>;
#if source
    if span.reads >= 0 {
        for (var row = 0u; row < KEPT; row++) {
            window[row] = {{ source }}_load4((u32(span.reads) * KEPT + row) * CHANNELS + channel, CHANNELS - channel);
        }
    }
#endif
    for (var position = 0u; position < min(span.length, KEPT); position++) {
        let newest = load_token(span.start + position, channel);
        var total = vec4f();
        for (var tap = 0u; tap < KEPT; tap++) {
            total += window[tap] * load_tap(tap, channel);
            window[tap] = select(window[min(tap + 1u, KEPT - 1u)], newest, tap + 1u == KEPT);
        }
        store_output(span, span.start + position, channel, total + newest * load_tap(KEPT, channel));
    }
#if pool or last
    if span.length > KEPT {
        for (var row = 0u; row < KEPT; row++) {
            window[row] = load_token(span.start + span.length - KEPT + row, channel);
        }
    }
    for (var row = 0u; row < KEPT; row++) {
#if last
        last_store4((index * KEPT + row) * CHANNELS + channel, CHANNELS - channel, if_live(span, window[row]));
#else
        if span.writes >= 0 {
            pool_store4((u32(span.writes) * KEPT + row) * CHANNELS + channel, CHANNELS - channel, window[row]);
        }
#endif
    }
#endif
#endif
}

// A window that reaches outside its sequence is summed too, and then dropped.
fn run_body(first: u32, channel: u32) {
#for row in range(BLOCK_T)
    var total{{ row }} = vec4f();
#endfor
    for (var tap = 0u; tap < TAPS; tap++) {
        let weights = load_tap(tap, channel);
#for row in range(BLOCK_T)
        total{{ row }} += load_token(min(first + {{ row }}u + tap - KEPT, params.tokens - 1u), channel) * weights;
#endfor
    }
    var totals = array({% for row in range(BLOCK_T) %}total{{ row }}, {% endfor %});
    for (var row = 0u; row < BLOCK_T; row++) {
        let span = spans[row];
        if first + row < params.tokens && (span.length == 0u || first + row - span.start >= KEPT) {
            store_output(span, first + row, channel, totals[row]);
        }
    }
}

fn run(group: u32, thread: u32) {
    let block = group / BLOCKS;
    let channel = 4u * (group % BLOCKS * THREADS + thread);
    let first = (block - params.count) * BLOCK_T;
    let is_valid = offsets_are_valid(thread);
    if block >= params.count && thread < BLOCK_T {
        spans[thread] = checked(span_of(sequence_of(first + thread)), is_valid);
    }
    workgroupBarrier();
    if channel < CHANNELS {
        if block < params.count {
            let span = checked(span_of(block), is_valid);
            run_edge(span, block, channel);
#if slots
            if span.is_bad && is_valid {
                flag_fault();
            }
#endif
        } else {
            run_body(first, channel);
        }
    }
#if offsets
    if !is_valid {
        atomicStore(&fault_flag, BAD_OFFSETS);
    }
#endif
}
