{#
`activation(name, kind)` defines `name(x)` and `name4(x)`, and `slope(name, kind)` the same for the derivative.
A shader that uses either calls `helpers()` once.
#}
#macro helpers()
#include "math.wgsl"

// Compares bits: a driver turns a select on `x <= 0` into a max, which would drop a NaN.
fn is_at_most_zero(x: f32) -> bool {
    return bitcast<u32>(x) - 0x80000000u <= 0x7f800000u;
}

fn rectified(x: f32) -> f32 {
    return select(x, 0.0, is_at_most_zero(x));
}

fn softplus(x: f32) -> f32 {
    // log(1 + t) loses a small t's digits, where its series does not.
    let t = exp(-abs(x));
    let series = t * (1.0 - t * (0.5 - t * (1.0 / 3.0 - 0.25 * t)));
    return rectified(x) + select(log(1.0 + t), series, t < 0.02);
}

fn normal_cdf(x: f32) -> f32 {
    let tail = 0.5 * erf_tail(x * 0.7071067811865476);
    return select(1.0 - tail, tail, x < 0.0);
}

// gelu_tanh(x) = x * sigmoid(x * (A + B x²))
const GELU_A = 1.5957691216057308;
const GELU_B = GELU_A * 0.044715;

// Of x * sigmoid(inner(x)).
fn swish_slope(x: f32, inner: f32, inner_slope: f32) -> f32 {
    return sigmoid(inner) * (1.0 + x * inner_slope * sigmoid(-inner));
}
#endmacro

#macro elementwise(name, formula)
fn {{ name }}(x: f32) -> f32 {
    return {{ formula }};
}

fn {{ name }}4(x: vec4f) -> vec4f {
    return vec4f({{ name }}(x.x), {{ name }}(x.y), {{ name }}(x.z), {{ name }}(x.w));
}
#endmacro

#macro activation(name, kind)
{{ elementwise(name, {
    none: "x",
    "relu": "rectified(x)",
    "relu2": "rectified(x) * rectified(x)",
    "leaky_relu": "select(x, 0.01 * x, x <= 0.0)",
    "sigmoid": "sigmoid(x)",
    "tanh": "stable_tanh(x)",
    "exp": "exp(x)",
    "sine": "sin_cos(x).x",
    "softplus": "softplus(x)",
    "silu": "x * sigmoid(x)",
    "gelu": "x * normal_cdf(x)",
    "gelu_tanh": "x * sigmoid(x * (GELU_A + GELU_B * x * x))",
    "quick_gelu": "x * sigmoid(1.702 * x)",
    "softplus10": "0.1 * softplus(10.0 * x)",
    "squareplus10": "0.5 * (x + sqrt(x * x + 0.04))",
}[kind]) }}
#endmacro

#macro slope(name, kind)
{{ elementwise(name, {
    none: "1.0",
    "relu": "select(1.0, 0.0, x <= 0.0)",
    "relu2": "2.0 * rectified(x)",
    "leaky_relu": "select(1.0, 0.01, x <= 0.0)",
    "sigmoid": "sigmoid(x) * sigmoid(-x)",
    "tanh": "4.0 * sigmoid(2.0 * x) * sigmoid(-2.0 * x)",
    "exp": "exp(x)",
    "sine": "sin_cos(x).y",
    "softplus": "sigmoid(x)",
    "silu": "swish_slope(x, x, 1.0)",
    "gelu": "normal_cdf(x) + x * 0.3989422804014327 * exp(-0.5 * x * x)",
    "gelu_tanh": "swish_slope(x, x * (GELU_A + GELU_B * x * x), GELU_A + 3.0 * GELU_B * x * x)",
    "quick_gelu": "swish_slope(x, 1.702 * x, 1.702)",
    "softplus10": "sigmoid(10.0 * x)",
    "squareplus10": "0.5 + 0.5 * x / sqrt(x * x + 0.04)",
}[kind]) }}
#endmacro
