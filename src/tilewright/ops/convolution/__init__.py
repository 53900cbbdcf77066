"""The short depthwise convolution of recurrent layers."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.convolution import contract
from tilewright.spec import Tensor

__all__ = ["causal_conv"]


@fast_path
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    offsets: Tensor | None = None,
) -> Tensor:
    """`y[t] = activation(bias + Σ_j weight[:, j] * x[t - (taps - 1) + j])`, for `x` of (batch, length, channels).

    `weight` is (channels, taps), newest tap last. The state is the last `taps - 1` inputs, oldest first, as
    (batch, taps - 1, channels), and starts at zero. With `offsets`, `x` is (tokens, channels), sequence i is
    `x[offsets[i]:offsets[i + 1]]` with a state of its own, and tokens of no sequence give 0.
    Returns `y`, or with `return_state` also the final state. Both have x's dtype.
    """
    backend = common_backend("causal_conv", x, weight, optional=(bias, initial_state, offsets))
    contract.check(x, weight, bias, activation, initial_state, offsets)
    module = kernels("convolution", backend)
    outputs = module.convolve(x, weight, bias, initial_state, offsets, activation, bool(return_state))
    return (outputs[0], outputs[1]) if return_state else outputs[0]
