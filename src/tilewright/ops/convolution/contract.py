"""What `causal_conv` accepts."""

from tilewright.ops._common.operands import require_axes, require_floats, require_shape
from tilewright.ops._common.sequences import count_sequences
from tilewright.ops.activation.contract import require_activation
from tilewright.spec import Tensor


def check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    offsets: Tensor | None,
) -> None:
    op = "causal_conv"
    require_floats(op, x=x, initial_state=initial_state)
    sequences = count_sequences(op, "channels", offsets, x=x)
    check_taps(op, weight, bias, x.shape[-1])
    require_shape(op, (sequences, weight.shape[1] - 1, x.shape[-1]), initial_state=initial_state)
    require_activation(op, activation)


def check_taps(op: str, weight: Tensor, bias: Tensor | None, channels: int) -> None:
    require_floats(op, weight=weight, bias=bias)
    require_axes(op, "channels, taps", weight=weight)
    if weight.shape[1] == 0:
        raise ValueError(f"{op}: weight must have at least one tap, got shape {tuple(weight.shape)}")
    require_shape(op, (channels, weight.shape[1]), weight=weight)
    require_shape(op, (channels,), bias=bias)
