"""The two products of quantised experts, on rows that are sorted by expert.

With few rows for each expert, a tile decodes its own weights. With many, each of an expert's tiles would decode them
again. So a slab of experts is decoded into a bounded scratch instead, and the dense kernels multiply its rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from tilewright.ops.moe.triton import config as triton_plans
from tilewright.ops.moe.triton import gate_up as triton_gate_up
from tilewright.ops.moe.triton import grouped as triton_grouped
from tilewright.ops.moe.triton.tiles import Groups
from tilewright.ops.quantized.triton import tiles as triton_tiles
from tilewright.ops.quantized.triton.epilogue import Epilogue
from tilewright.quant.triton.dequantize import dequantize_into
from tilewright.quant.weight import Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.spec import ceil_div


class Plan(NamedTuple):
    expands: bool
    slab_bytes: int  # or one expert, if that is more


@launch_rule("triton.quantized_experts")
def plan(typical_rows: int) -> Plan:
    return Plan(expands=typical_rows >= 256, slab_bytes=256 << 20)


def _expands(stack: Rows, groups: Groups) -> bool:
    return plan(groups.typical_rows).expands and stack.words.numel() > 0


def _slabs(x: torch.Tensor, stack: Rows, groups: Groups) -> Iterator[tuple[torch.Tensor, Groups]]:
    """Each slab's weights in x's dtype, which the next slab overwrites, and the rows that it owns."""
    num_experts, lines, depth = groups.num_experts, len(stack.words) // groups.num_experts, x.shape[-1]
    most = max(plan(groups.typical_rows).slab_bytes // (lines * depth * x.element_size()), 1)
    share = ceil_div(num_experts, ceil_div(num_experts, most))
    scratch = new_output(x, (share, lines, depth))
    for first in range(0, num_experts, share):
        end = min(first + share, num_experts)
        slab = scratch[: end - first]
        dequantize_into([stack._replace(words=stack.words[first * lines : end * lines])], slab)
        yield slab, groups.part(first, end)


def gated_rows(
    x: torch.Tensor, gate_up: Rows, routes: torch.Tensor, groups: Groups, top_k: int, activation: str | None
) -> torch.Tensor:
    gated = new_output(x, (groups.row_count, len(gate_up.words) // groups.num_experts // 2))
    if _expands(gate_up, groups):
        for slab, part in _slabs(x, gate_up, groups):
            triton_gate_up.gated_rows(x, slab, routes, part, top_k, activation, None, out=gated)
    else:
        gate = Epilogue(gated, activation=activation, gated=True)
        triton_tiles.multiply(x, gate_up, gate, groups, routes=routes, top_k=top_k)
    return gated


def multiply(x: torch.Tensor, stack: Rows, groups: Groups, *, zero_unowned: bool = False) -> torch.Tensor:
    """Rows that no expert owns may be left unwritten, unless `zero_unowned`."""
    out = new_output(x, (groups.row_count, len(stack.words) // groups.num_experts))
    if _expands(stack, groups):
        if zero_unowned:
            out.zero_()
        for slab, part in _slabs(x, stack, groups):
            triton_grouped.multiply(x, slab, part, triton_plans.product, out=out)
    else:
        triton_tiles.multiply(x, stack, Epilogue(out), groups)
    return out
