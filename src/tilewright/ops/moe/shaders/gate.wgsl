// What lies between an expert's two matmuls: an activation, a gate, or with a LIMIT, a clamped SwiGLU.
#include "ops/activation/shaders/functions.wgsl"

#if LIMIT is not none
// NaN is found by its bits, since `min` and `clamp` may drop it.
fn unless_nan(clamped: vec4f, values: vec4f) -> vec4f {
    return select(clamped, values, (bitcast<vec4u>(values) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u));
}
#endif

fn apply_gate(gate: vec4f, up: vec4f) -> vec4f {
#if LIMIT is not none
    let limit = vec4f({{ LIMIT }});
    let low = unless_nan(min(gate, limit), gate);
    let scaled = {{ ALPHA }} * low;
    let shares = vec4f(sigmoid(scaled.x), sigmoid(scaled.y), sigmoid(scaled.z), sigmoid(scaled.w));
    return low * shares * (unless_nan(clamp(up, -limit, limit), up) + 1.0);
#else
    return activate4(gate){{ " * up" if GATED }};
#endif
}
