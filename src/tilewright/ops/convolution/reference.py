"""The causal convolution in plain array code."""

from tilewright.ops._common.array_api import cast, namespace, widened
from tilewright.ops._common.sequences import counts, over_sequences
from tilewright.ops.activation.reference import activate
from tilewright.ops.convolution import contract
from tilewright.spec import Tensor, dtype_of

__all__ = ["causal_conv"]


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
    contract.check(x, weight, bias, activation, initial_state, offsets)
    outputs = convolve(x, weight, bias, initial_state, offsets, activation, bool(return_state))
    return tuple(outputs) if return_state else outputs[0]


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_state: Tensor | None,
    offsets: Tensor | None,
    activation: str | None,
    return_state: bool,
) -> list[Tensor]:
    xp, dtype, (channels, taps) = namespace(x), dtype_of(x), weight.shape
    x, weight, bias, state = widened(x, weight, bias, initial_state)
    if state is None:
        state = xp.zeros((counts(x, offsets)[0], taps - 1, channels), dtype=x.dtype, device=x.device)

    def batched(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        history, length = xp.concat([state, x], axis=1), x.shape[1]
        y = sum(history[:, tap : tap + length] * weight[:, tap] for tap in range(taps))
        return activate(y if bias is None else y + bias, activation), history[:, length:]

    return [cast(each, dtype) for each in over_sequences(batched, [x], state, offsets)[: 1 + return_state]]
