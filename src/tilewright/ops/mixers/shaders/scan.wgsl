// A mixer's recurrence, on the convolved channels and the pool of states. With FUSES_NORM, a workgroup has one token of
// a whole head, and also applies the delta mixer's norm and gate.
#include "limits.wgsl"
#from "ops/activation/shaders/formulas.wgsl" import helpers
{{ helpers() }}
#set SCALE = KEY_DIM ** -0.5 if IS_DELTA else 1.0
#set QUERIES, KEYS, VALUES = convolved, convolved, convolved
#include "ops/scan/shaders/chunks.wgsl" if scratch else "ops/scan/shaders/recurrence.wgsl"

const STATE = VALUE_HEADS * KEY_DIM * VALUE_DIM;

fn q_at(token: u32, head: u32) -> u32 {
    return token * CHANNELS + Q + head * KEY_DIM;
}

fn k_at(token: u32, head: u32) -> u32 {
    return token * CHANNELS + K + head * KEY_DIM;
}

fn v_at(token: u32, head: u32) -> u32 {
    return token * CHANNELS + V + head * VALUE_DIM;
}

fn load_gates(token: u32, head: u32) -> vec4f {
    let row = token * STRIDE + head;
    return vec4(projected_load(row + A), projected_load(row + B), rate_load(head), step_bias_load(head));
}

fn decode_gates(loaded: vec4f) -> vec2f {
    var size = softplus(loaded.x + loaded.w);
#if IS_DELTA
    return vec2(loaded.z * size, sigmoid(loaded.y));
#else
    size = select(clamp(size, params.least_step, params.most_step), size, is_nan(size));
    return vec2(loaded.z * size, size);
#endif
}

fn load_state(slot: u32, cell: u32) -> f32 {
    return pool_load(slot * STATE + cell);
}

fn store_state(span: Span, cell: u32, value: f32) {
    if span.writes >= 0 {
        pool_store(u32(span.writes) * STATE + cell, value);
    }
}

#if FUSES_NORM
// What multiplies the normalised output.
var<workgroup> gains: array<f32, COLUMNS>;

fn store_output(span: Span, token: u32, head: u32, column: u32, values: vec4f) {
    var squares = vec4f();
    for (var at = 0u; at < COLUMNS; at += 4u) {
        squares += staged_quad(0u, at) * staged_quad(0u, at);
    }
    let rstd = inverseSqrt(dot(squares, vec4(1.0)) / f32(VALUE_DIM) + params.eps);
    let gain = vec4(gains[column], gains[column + 1u], gains[column + 2u], gains[column + 3u]);
    out_store4((token * VALUE_HEADS + head) * VALUE_DIM + column, VALUE_DIM - column, if_live(span, values * rstd * gain));
}
#else
fn store_output(span: Span, token: u32, head: u32, column: u32, values: vec4f) {
    out_store4((token * VALUE_HEADS + head) * VALUE_DIM + column, VALUE_DIM - column, values);
}
#endif

#if not PREPARES
fn run(dispatched: u32, thread: u32) {
    let group = in_launch(dispatched);
#if FUSES_NORM
    if thread < VALUE_DIM {
        let z = projected_load(group / VALUE_HEADS * STRIDE + Z + group % VALUE_HEADS * VALUE_DIM + thread);
        gains[thread] = z * sigmoid(z){{ " * (weight_load(thread) + params.weight_offset)" if weight }};
    }
#endif
    scan(group, thread, offsets_are_valid(thread));
}
#endif
