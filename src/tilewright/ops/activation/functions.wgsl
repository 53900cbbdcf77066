// `activate` and `activate4` apply the activation that the constant ACTIVATION names.
#include "math.wgsl"

// Compares bits: a driver turns a select on `x <= 0` into a max, which would drop a NaN.
fn rectified(x: f32) -> f32 {
    return select(x, 0.0, bitcast<u32>(x) - 0x80000000u <= 0x7f800000u);
}

fn activate(x: f32) -> f32 {
#if ACTIVATION == "relu"
    return rectified(x);
#elif ACTIVATION == "leaky_relu"
    return select(x, 0.01 * x, x <= 0.0);
#elif ACTIVATION == "sigmoid"
    return sigmoid(x);
#elif ACTIVATION == "tanh"
    return stable_tanh(x);
#elif ACTIVATION == "exp"
    return exp(x);
#elif ACTIVATION == "sine"
    return sin_cos(x).x;
#elif ACTIVATION == "softplus"
    // log(1 + t) loses a small t's digits, where its series does not.
    let t = exp(-abs(x));
    let series = t * (1.0 - t * (0.5 - t * (1.0 / 3.0 - 0.25 * t)));
    return rectified(x) + select(log(1.0 + t), series, t < 0.02);
#elif ACTIVATION == "silu"
    return x * sigmoid(x);
#elif ACTIVATION == "gelu"
    let tail = 0.5 * erf_tail(x * 0.7071067811865476);
    return x * select(1.0 - tail, tail, x < 0.0);
#elif ACTIVATION == "gelu_tanh"
    return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x));
#elif ACTIVATION == "quick_gelu"
    return x * sigmoid(1.702 * x);
#else
    return x;
#endif
}

fn activate4(x: vec4f) -> vec4f {
    return vec4f(activate(x.x), activate(x.y), activate(x.z), activate(x.w));
}
