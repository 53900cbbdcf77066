"""`lora_linear` in plain array code."""

from tilewright.ops._common.array_api import namespace, widened
from tilewright.ops.linear.reference import finish, matmul
from tilewright.ops.lora import contract
from tilewright.ops.lora.contract import LoRA
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.reference import normalized
from tilewright.quant.weight import dense
from tilewright.spec import Tensor

__all__ = ["lora_linear"]


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora: LoRA,
    adapters: Tensor,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out_dtype: object = None,
) -> Tensor:
    x, weight, dtype = contract.check(
        x, weight, bias, lora, adapters, norm, activation, gated, scale, residual, out_dtype
    )
    return multiply(x, weight, bias, lora, adapters, norm, activation, bool(gated), float(scale), residual, dtype)


def multiply(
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
    out_dtype: str,
) -> Tensor:
    xp, weight = namespace(x), dense(weight)
    contract.ADAPTER_FAULT.raise_if(xp.any((adapters < -1) | (adapters >= lora.a.shape[0])))
    x, _, bias, gain, residual = widened(x, weight[:0], bias, None if norm is None else norm.weight, residual)
    if norm is not None:
        x = normalized(x, gain, norm.eps, norm.weight_offset)
    y = matmul(x, weight)
    for index, (a, b) in enumerate(zip(*lora, strict=True)):
        y = xp.where(adapters[..., None] == index, y + matmul(matmul(x, a), b.T), y)
    return finish(y, bias, activation, gated, scale, residual, out_dtype)
