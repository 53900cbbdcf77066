"""Binds the quantised Triton kernels to torch.

They have no derivatives. A call that needs one expands its weight, and goes to the dense op, which has.
"""

import math
from typing import Any

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.linear.triton import binding as dense_linear
from tilewright.ops.moe.triton import binding as dense_moe
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.triton.binding import normalize
from tilewright.ops.quantized.triton import ops as triton_ops
from tilewright.quant.weight import Quantized, Rows, stored
from tilewright.runtime.triton.binding import bind, needs_gradient
from tilewright.spec import Tensor, ceil_div, dtype_of

# Past this, decoding the weight once for torch's matmul beats decoding it for each tile of x.
_TILED_ROWS = 256
_SLAB_BYTES, _SLAB_ALIGNMENT = 32 << 20, 128


def _fake_linear(x: torch.Tensor, words: list[torch.Tensor], *rest: Any) -> torch.Tensor:
    *_, gated, _scale, out_dtype = rest
    return x.new_empty((*x.shape[:-1], _row_count(words) // (2 if gated else 1)), dtype=out_dtype)


def _fake_grouped(x: torch.Tensor, words: torch.Tensor, _format: str, offsets: torch.Tensor) -> torch.Tensor:
    return x.new_empty((x.shape[0], words.shape[0] // (offsets.shape[0] - 1)))


def _fake_layer(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, residual, _activation, _scale = rest
    return (x if residual is None else residual).new_empty(x.shape)


def _row_count(words: list[torch.Tensor]) -> int:
    return sum(each.shape[0] for each in words)


_linear = bind("quantized_linear", triton_ops.linear, fake=_fake_linear)
_grouped = bind("quantized_grouped_linear", triton_ops.grouped, fake=_fake_grouped)
_layer = bind("quantized_moe", triton_ops.layer, fake=_fake_layer)


def _words(weight: Quantized) -> list[torch.Tensor]:
    return [part.words for part in weight.parts]


def _dense_for(x: torch.Tensor, weight: Tensor) -> torch.Tensor:
    return weight.dequantize(dtype_of(x)) if isinstance(weight, Quantized) else weight


def multiply(
    x: torch.Tensor,
    weight: Quantized,
    bias: torch.Tensor | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: torch.Tensor | None,
    out_dtype: str,
) -> torch.Tensor:
    gain, eps, offset = (None, None, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
    refuse_float64("linear", x, bias, gain, residual)
    if needs_gradient(x, bias, gain, residual):
        dense = _dense_for(x, weight)
        return dense_linear.multiply(x, dense, bias, norm, activation, gated, scale, residual, out_dtype)
    rows = math.prod(x.shape[:-1])
    if eps is not None and rows > triton_ops.MATVEC_ROWS:
        x, gain, eps = normalize(x, gain, None, None, eps, offset, 1.0, False)[0], None, None
    if rows > _TILED_ROWS and weight.shape[0]:
        return _multiply_slabs(x, weight, bias, activation, gated, scale, residual, out_dtype)
    dtype = getattr(torch, out_dtype)
    return _linear(x, _words(weight), weight.format, bias, gain, residual, eps, offset, activation, gated, scale, dtype)


def _multiply_slabs(
    x: torch.Tensor,
    weight: Quantized,
    bias: torch.Tensor | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: torch.Tensor | None,
    out_dtype: str,
) -> torch.Tensor:
    """Expands a bounded slab of the weight at a time, for the dense op."""
    sides, depth = 2 if gated else 1, weight.shape[1]
    outputs = weight.shape[0] // sides
    slabs = ceil_div(weight.shape[0] * depth * x.element_size(), _SLAB_BYTES)
    step = ceil_div(outputs, slabs * _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT
    y = None if step >= outputs else x.new_empty((*x.shape[:-1], outputs), dtype=getattr(torch, out_dtype))
    for start in range(0, outputs, step):
        stop = min(start + step, outputs)
        spans = [(side * outputs + start, side * outputs + stop) for side in range(sides)]
        parts = tuple(part for span in spans for part in _rows_between(weight, *span))
        slab = Quantized(parts, (sides * (stop - start), depth), weight.dtype)
        own_bias = None if bias is None else bias.reshape(sides, outputs)[:, start:stop].flatten()
        own_residual = None if residual is None else residual[..., start:stop]
        piece = dense_linear.multiply(
            x, _dense_for(x, slab), own_bias, None, activation, gated, scale, own_residual, out_dtype
        )
        if y is None:
            return piece
        y[..., start:stop] = piece
    assert y is not None
    return y


def _rows_between(weight: Quantized, start: int, stop: int) -> list[Rows]:
    found, first = [], 0
    for words, format in weight.parts:
        found.append(Rows(words[max(start - first, 0) : max(stop - first, 0)], format))
        first += words.shape[0]
    return found


def multiply_groups(x: torch.Tensor, weight: Quantized, offsets: torch.Tensor) -> torch.Tensor:
    refuse_float64("grouped_linear", x)
    if needs_gradient(x):
        return dense_moe.multiply_groups(x, _dense_for(x, weight), offsets)
    return _grouped(x, stored(weight), weight.format, offsets)


def mix(
    x: torch.Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    scale: float,
) -> torch.Tensor:
    floats = x, stored(gate_up), stored(down), weights, residual
    refuse_float64("moe", *floats)
    if needs_gradient(*floats) or 0 in down.shape or 0 in experts.shape:
        return dense_moe.mix(
            x, _dense_for(x, gate_up), _dense_for(x, down), experts, weights, residual, activation, scale
        )
    first, second = (stack.format if isinstance(stack, Quantized) else None for stack in (gate_up, down))
    return _layer(
        x, stored(gate_up), first, stored(down), second, down.shape[0], experts, weights, residual, activation, scale
    )
