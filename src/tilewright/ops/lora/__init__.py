"""`linear` with a low-rank update that each row chooses from a stack, so that several adapters share one batch."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.lora import contract
from tilewright.ops.lora.contract import LoRA
from tilewright.ops.norm.contract import Norm, norm_weight
from tilewright.quant.weight import stored
from tilewright.spec import Tensor

__all__ = ["lora_linear"]


@fast_path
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
    """As `linear`, where a row with adapter i has the weight `weight + lora.b[i].T @ lora.a[i]`.

    `adapters` is int32, with x's shape less its last axis. Adapter -1 is none.
    """
    optional = bias, residual, norm_weight("lora_linear", "norm", norm)
    backend = common_backend("lora_linear", x, stored(weight), *lora, adapters, optional=optional)
    x, weight, dtype = contract.check(
        x, weight, bias, lora, adapters, norm, activation, gated, scale, residual, out_dtype
    )
    module = kernels("lora", backend)
    return module.multiply(
        x, weight, bias, lora, adapters, norm, activation, bool(gated), float(scale), residual, dtype
    )
