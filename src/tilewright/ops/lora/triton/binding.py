"""`lora_linear` on torch: `shrink`, the base's bare matmul, and `expand`, which a GEMV does itself. No derivatives."""

from typing import Any

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.linear.triton import binding as linear
from tilewright.ops.linear.triton import update
from tilewright.ops.lora.contract import LoRA
from tilewright.ops.lora.triton import expand, shrink
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.triton.binding import normalize
from tilewright.runtime.triton.binding import bind, is_traced
from tilewright.spec import Tensor

# Past this, the base's result stays in bfloat16 if x is, which halves its traffic.
_FLOAT32_ROWS = 64


def _fake_shrink(x: torch.Tensor, gain: Any, a: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    return shrink.new_results(x, a, rest[-1])


def _fake_expand(base: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, gated, dtype = rest
    return base.new_empty((*base.shape[:-1], base.shape[-1] // (1 + gated)), dtype=dtype)


_shrink = bind("lora_shrink", shrink.forward, fake=_fake_shrink)
_expand = bind("lora_expand", expand.forward, fake=_fake_expand)


def multiply(
    x: torch.Tensor,
    weight: Tensor,
    bias: torch.Tensor | None,
    lora: LoRA,
    adapters: torch.Tensor,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: torch.Tensor | None,
    out_dtype: str,
) -> torch.Tensor:
    gain, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
    refuse_float64("lora_linear", x, *lora, gain, bias, residual)
    if linear.takes_update(x, weight, bias, gain, residual) and lora.a.shape[1] <= update.MOST_RANK:
        (low,) = _shrink(x, gain, *lora, adapters, offset, False)
        own = low, lora.b.contiguous(), adapters.contiguous()
        return linear.multiply(x, weight, bias, norm, activation, gated, scale, residual, out_dtype, own)
    if norm is not None and not shrink.can_prepare(x, lora.a):
        x, norm, gain = normalize(x, gain, None, None, eps, offset, 1.0, False)[0], None, None
    low, *prepared = _shrink(x, gain, *lora, adapters, offset, norm is not None)
    squares, x = prepared or (None, x)
    is_narrow = x.dtype == torch.bfloat16 and adapters.numel() > _FLOAT32_ROWS and out_dtype == "bfloat16"
    dtype = "bfloat16" if is_narrow else "float32"
    base = linear.multiply(x, weight, None, None, None, False, 1.0, None, dtype, releases=True)
    # A compiler is free to put the matmul first.
    is_early = not (torch.compiler.is_compiling() or is_traced())
    return _expand(
        base, low, squares, lora.b, adapters, bias, residual, x.shape[-1], eps, activation, is_early, scale, gated,
        getattr(torch, out_dtype),
    )  # fmt: skip
