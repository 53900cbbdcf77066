"""Each activation and its derivative, `slope`, as float32 device functions. NaN passes through all of them."""

import triton
import triton.language as tl

from tilewright.runtime.triton.numerics import tanh

# gelu_tanh(x) = x * sigmoid(x * (A + B x²))
_GELU_A = tl.constexpr(1.5957691216057308)
_GELU_B = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + t) loses a small t's digits, where its series does not.
    t = tl.exp(-tl.abs(x))
    return tl.where(x <= 0, 0.0, x) + tl.where(t < 0.02, t * (1 - t * (0.5 - t * (1 / 3 - 0.25 * t))), tl.log(1 + t))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    y = x
    if ACTIVATION == "relu":
        y = tl.where(x <= 0, 0.0, x)
    elif ACTIVATION == "relu2":
        y = tl.where(x <= 0, 0.0, x * x)
    elif ACTIVATION == "leaky_relu":
        y = tl.where(x <= 0, 0.01 * x, x)
    elif ACTIVATION == "sigmoid":
        y = tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        y = tanh(x)
    elif ACTIVATION == "exp":
        y = tl.exp(x)
    elif ACTIVATION == "sine":
        y = tl.sin(x)
    elif ACTIVATION == "softplus":
        y = _softplus(x)
    elif ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        y = x * _normal_cdf(x)
    elif ACTIVATION == "gelu_tanh":
        y = x * tl.sigmoid(x * (_GELU_A + _GELU_B * x * x))
    elif ACTIVATION == "quick_gelu":
        y = x * tl.sigmoid(1.702 * x)
    elif ACTIVATION == "softplus10":
        y = 0.1 * _softplus(10 * x)
    elif ACTIVATION == "squareplus10":
        y = 0.5 * (x + tl.sqrt(x * x + 0.04))
    return y


@triton.jit
def _swish_slope(x: tl.tensor, inner: tl.tensor, inner_slope: tl.tensor) -> tl.tensor:
    """Of x * sigmoid(inner(x))."""
    return tl.sigmoid(inner) * (1 + x * inner_slope * tl.sigmoid(-inner))


@triton.jit
def slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    d = tl.full(x.shape, 1.0, tl.float32)
    if ACTIVATION == "relu":
        d = tl.where(x <= 0, 0.0, d)
    elif ACTIVATION == "relu2":
        d = tl.where(x <= 0, 0.0, 2 * x)
    elif ACTIVATION == "leaky_relu":
        d = tl.where(x <= 0, 0.01, d)
    elif ACTIVATION == "sigmoid":
        d = tl.sigmoid(x) * tl.sigmoid(-x)
    elif ACTIVATION == "tanh":
        d = 4 * tl.sigmoid(2 * x) * tl.sigmoid(-2 * x)
    elif ACTIVATION == "exp":
        d = tl.exp(x)
    elif ACTIVATION == "sine":
        d = tl.cos(x)
    elif ACTIVATION == "softplus":
        d = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        d = _swish_slope(x, x, 1.0)
    elif ACTIVATION == "gelu":
        d = _normal_cdf(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        d = _swish_slope(x, x * (_GELU_A + _GELU_B * x * x), _GELU_A + 3 * _GELU_B * x * x)
    elif ACTIVATION == "quick_gelu":
        d = _swish_slope(x, 1.702 * x, 1.702)
    elif ACTIVATION == "softplus10":
        d = tl.sigmoid(10 * x)
    elif ACTIVATION == "squareplus10":
        d = 0.5 + 0.5 * x / tl.sqrt(x * x + 0.04)
    return d
