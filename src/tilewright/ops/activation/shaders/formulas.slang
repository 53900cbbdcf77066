{#
VALUES and SLOPES give each activation and its derivative as a formula in `a`. A shader that uses one calls `helpers()`
once. They are right to well within float16, the precision of the matmuls that feed them.
#}
#macro helpers()
float sigmoid(float x) {
    let decay = exp(-abs(x));
    return (x < 0.0 ? decay : 1.0) / (1.0 + decay);
}

// The quotient loses a small x's digits, where the series does not.
float stable_tanh(float x) {
    let decay = exp(-2.0 * abs(x));
    let far = (1.0 - decay) / (1.0 + decay);
    return abs(x) < 0.05 ? x - x * x * x * (1.0 / 3.0) : x < 0.0 ? -far : far;
}

float softplus(float x) {
    let t = exp(-abs(x));
    return (x <= 0.0 ? 0.0 : x) + (t < 0.01 ? t - 0.5 * t * t + t * t * t * (1.0 / 3.0) : log(1.0 + t));
}

// Vulkan's sine is accurate only within ±π.
float wrapped(float x) {
    let turns = round(x * 0.15915494309189535);
    return fma(turns, 1.7484555e-7, fma(turns, -6.2831854820251465, x));
}

// Abramowitz and Stegun 7.1.26.
float normal_cdf(float x) {
    let t = 1.0 / (1.0 + 0.2316418883 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return x < 0.0 ? tail : 1.0 - tail;
}

// gelu_tanh(x) = x * sigmoid(x * (A + B x²))
static const float GELU_A = 1.5957691216057308;
static const float GELU_B = GELU_A * 0.044715;

// Of x * sigmoid(inner(x)).
float swish_slope(float x, float inner, float inner_slope) {
    return sigmoid(inner) * (1.0 + x * inner_slope * sigmoid(-inner));
}
#endmacro

#set VALUES = {
    none: "a",
    "relu": "(a <= 0.0 ? 0.0 : a)",
    "relu2": "(a <= 0.0 ? 0.0 : a * a)",
    "leaky_relu": "(a <= 0.0 ? 0.01 * a : a)",
    "sigmoid": "sigmoid(a)",
    "tanh": "stable_tanh(a)",
    "exp": "exp(a)",
    "sine": "sin(wrapped(a))",
    "softplus": "softplus(a)",
    "silu": "a * sigmoid(a)",
    "gelu": "a * normal_cdf(a)",
    "gelu_tanh": "a * sigmoid(a * (GELU_A + GELU_B * a * a))",
    "quick_gelu": "a * sigmoid(1.702 * a)",
    "softplus10": "0.1 * softplus(10.0 * a)",
    "squareplus10": "0.5 * (a + sqrt(a * a + 0.04))",
}

#set SLOPES = {
    none: "1.0",
    "relu": "(a <= 0.0 ? 0.0 : 1.0)",
    "relu2": "(a <= 0.0 ? 0.0 : 2.0 * a)",
    "leaky_relu": "(a <= 0.0 ? 0.01 : 1.0)",
    "sigmoid": "sigmoid(a) * sigmoid(-a)",
    "tanh": "4.0 * sigmoid(2.0 * a) * sigmoid(-2.0 * a)",
    "exp": "exp(a)",
    "sine": "cos(wrapped(a))",
    "softplus": "sigmoid(a)",
    "silu": "swish_slope(a, a, 1.0)",
    "gelu": "(normal_cdf(a) + a * 0.3989422804014327 * exp(-0.5 * a * a))",
    "gelu_tanh": "swish_slope(a, a * (GELU_A + GELU_B * a * a), GELU_A + 3.0 * GELU_B * a * a)",
    "quick_gelu": "swish_slope(a, 1.702 * a, 1.702)",
    "softplus10": "sigmoid(10.0 * a)",
    "squareplus10": "(0.5 + 0.5 * a / sqrt(a * a + 0.04))",
}
