// A mixer's recurrence, on the convolved channels and the pool of states. With FUSES_NORM, a workgroup has one token of
// a whole head, and also applies the delta mixer's norm and gate.
#from "ops/activation/shaders/formulas.wgsl" import helpers
{{ helpers() }}
#set SCALE = KEY_DIM ** -0.5 if IS_DELTA else 1.0
#include "ops/scan/shaders/recurrence.wgsl"

const STATE = VALUE_HEADS * KEY_DIM * VALUE_DIM;

fn load_q(token: u32, head: u32, channel: u32) -> vec4f {
    return convolved_load4(token * CHANNELS + Q + head * KEY_DIM + channel, KEY_DIM - channel);
}

fn load_k(token: u32, head: u32, channel: u32) -> vec4f {
    return convolved_load4(token * CHANNELS + K + head * KEY_DIM + channel, KEY_DIM - channel);
}

fn load_v(token: u32, head: u32, column: u32) -> vec4f {
    return convolved_load4(token * CHANNELS + V + head * VALUE_DIM + column, VALUE_DIM - column);
}

fn load_gates(token: u32, head: u32) -> vec2f {
    return vec2(projected_load(token * STRIDE + A + head), projected_load(token * STRIDE + B + head));
}

fn decode_gates(loaded: vec2f, head: u32) -> vec2f {
    var size = softplus(loaded.x + step_bias_load(head));
#if IS_DELTA
    return vec2(rate_load(head) * size, sigmoid(loaded.y));
#else
    size = select(clamp(size, params.least_step, params.most_step), size, is_nan(size));
    return vec2(rate_load(head) * size, size);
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

fn store_output(span: Span, token: u32, head: u32, column: u32, values: vec4f) {
    let remaining = VALUE_DIM - column;
    var result = values;
#if FUSES_NORM
    let z = projected_load4(token * STRIDE + Z + head * VALUE_DIM + column, remaining);
    result *= z * vec4(sigmoid(z.x), sigmoid(z.y), sigmoid(z.z), sigmoid(z.w));
#if weight
    result *= weight_load4(column, remaining) + params.weight_offset;
#endif
    var squares = vec4f();
    for (var at = 0u; at < COLUMNS; at += 4u) {
        let other = vec4(staged_values[at], staged_values[at + 1u], staged_values[at + 2u], staged_values[at + 3u]);
        squares = fma(other, other, squares);
    }
    result = if_live(span, result * inverseSqrt(dot(squares, vec4(1.0)) / f32(VALUE_DIM) + params.eps));
#endif
    out_store4((token * VALUE_HEADS + head) * VALUE_DIM + column, remaining, result);
}

fn run(group: u32, thread: u32) {
    scan(group, thread, offsets_are_valid(thread));
}
