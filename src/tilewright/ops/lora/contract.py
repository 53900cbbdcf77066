"""What `lora_linear` accepts."""

from typing import NamedTuple

from tilewright.ops._common.operands import (
    require_axes,
    require_dtype,
    require_floats,
    require_same_dtype,
    require_shape,
)
from tilewright.ops.linear import contract as linear
from tilewright.ops.norm.contract import Norm
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

ADAPTER_FAULT = Fault("lora_linear: an adapter is neither -1 nor in the stack")


class LoRA(NamedTuple):
    """`a` is (adapters, rank, in) and `b` is (adapters, rank, out). An adapter of lower rank is padded with zeros.

    All values must be finite, since a kernel may leave an adapter out of a row by multiplying it by 0.
    """

    a: Tensor
    b: Tensor


def check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora: LoRA,
    adapters: Tensor,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Tensor | None,
    out_dtype: object,
) -> tuple[Tensor, Tensor, str]:
    """Returns what `linear`'s does."""
    checked = linear.check(x, weight, bias, norm, activation, gated, scale, residual, out_dtype)
    a, b = lora
    require_floats("lora_linear", a=a, b=b)
    require_same_dtype("lora_linear", a=a, b=b)
    require_axes("lora_linear", "adapters, rank, in", a=a)
    require_shape("lora_linear", (*a.shape[:2], weight.shape[1]), a=a)
    require_shape("lora_linear", (*a.shape[:2], weight.shape[0]), b=b)
    if 0 in (*a.shape, *b.shape):
        raise ValueError(f"lora_linear: no axis of a or b may be empty, got {tuple(a.shape)} and {tuple(b.shape)}")
    require_dtype("lora_linear", "int32", adapters=adapters)
    require_shape("lora_linear", x.shape[:-1], adapters=adapters)
    return checked
