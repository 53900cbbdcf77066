"""Each op's launches, with arguments that torch can register: a weight is its parts' words, and its `.format`."""

import math

import torch

from tilewright.ops.moe.triton import config as triton_plans
from tilewright.ops.moe.triton import gate_up as triton_gate_up
from tilewright.ops.moe.triton import grouped as triton_grouped
from tilewright.ops.moe.triton import layer as triton_layer
from tilewright.ops.moe.triton.combine import sum_routes
from tilewright.ops.moe.triton.dispatch import sort_routes
from tilewright.ops.moe.triton.tiles import Groups
from tilewright.ops.quantized.triton import experts as triton_experts
from tilewright.ops.quantized.triton import matvec as triton_matvec
from tilewright.ops.quantized.triton import tiles as triton_tiles
from tilewright.ops.quantized.triton.epilogue import Epilogue
from tilewright.ops.quantized.triton.matvec import Routes
from tilewright.quant.formats import FORMATS
from tilewright.quant.weight import Rows
from tilewright.runtime.outputs import new_output

# The mat-vec decodes the weight again for each row. Past this, matrix units win.
MATVEC_ROWS = 2


def _rows(words: torch.Tensor, format: str) -> Rows:
    return Rows(words.contiguous(), FORMATS[format])


def _parts(words: list[torch.Tensor], formats: str) -> list[Rows]:
    return [_rows(each, format) for each, format in zip(words, formats.split("+"), strict=True) if len(each)]


def linear(
    x: torch.Tensor,
    words: list[torch.Tensor],
    formats: str,
    bias: torch.Tensor | None,
    gain: torch.Tensor | None,
    residual: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
    activation: str | None,
    gated: bool,
    scale: float,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """There is a norm if `eps` is given, which it may be only for up to MATVEC_ROWS rows."""
    y = new_output(x, (*x.shape[:-1], sum(map(len, words)) // (2 if gated else 1)), out_dtype)
    first = 0
    for part in _parts(words, formats) if x.numel() else ():
        epilogue = Epilogue(y, first, bias, residual, activation, gated, scale)
        if math.prod(x.shape[:-1]) <= MATVEC_ROWS:
            triton_matvec.multiply(x, part, epilogue, gain=gain, eps=eps, weight_offset=weight_offset)
        else:
            triton_tiles.multiply(x, part, epilogue)
        first += len(part.words)
    return y


def grouped(x: torch.Tensor, words: torch.Tensor, format: str, offsets: torch.Tensor) -> torch.Tensor:
    return triton_experts.multiply(x, _rows(words, format), Groups(offsets, len(x)), zero_unowned=True)


def layer(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    gate_up_format: str | None,
    down: torch.Tensor,
    down_format: str | None,
    num_experts: int,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    scale: float,
) -> torch.Tensor:
    """A stack with no format is dense."""
    top_k = experts.shape[-1]
    is_few = math.prod(x.shape[:-1]) <= triton_layer.plan(num_experts, top_k).few_tokens
    if is_few and gate_up_format and down_format:
        slots = new_output(x, experts.shape, torch.int32)
        routes = Routes(experts.contiguous(), slots, num_experts, top_k)
        inner = new_output(x, (experts.numel(), len(gate_up) // num_experts // 2))
        gate = Epilogue(inner, activation=activation, gated=True)
        triton_matvec.multiply(x, _rows(gate_up, gate_up_format), gate, routes)
        rows = new_output(x, (experts.numel(), x.shape[-1]))
        triton_matvec.multiply(inner, _rows(down, down_format), Epilogue(rows), routes._replace(per_row=1))
        return sum_routes(rows, slots, weights, residual, scale)

    slots, sources, offsets = sort_routes(experts, num_experts, routes_per_source=1)
    groups = Groups(offsets, len(sources))
    if gate_up_format:
        rows = triton_experts.gated_rows(x, _rows(gate_up, gate_up_format), sources, groups, top_k, activation)
    else:
        rows = triton_gate_up.gated_rows(x, gate_up, sources, groups, top_k, activation, None)
    if down_format:
        rows = triton_experts.multiply(rows, _rows(down, down_format), groups)
    else:
        rows = triton_grouped.multiply(rows, down, groups, triton_plans.product)
    return sum_routes(rows, slots, weights, residual, scale)
