"""gathered[i] = the decoded row idx[i], or zeros where that is no row. With no indices, it is row i.

A program takes a tile of output rows and groups. A table of several parts takes a launch for each: a row is written
by the part that holds it, and by the first part if none does.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.quantized.triton.decode import LOWERED, layout_of, load_values
from tilewright.ops.rows.contract import GATHER_FAULT
from tilewright.quant.formats import GROUP
from tilewright.quant.weight import Rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, fault_flag, launch, target_of
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two

_GATHER_FAULT = tl.constexpr(GATHER_FAULT.code)


class Plan(NamedTuple):
    rows: int
    groups: int


@launch_rule("triton.quantized_gather")
def plan(width: int, target: Target) -> Plan:
    groups = min(next_power_of_two(width // GROUP), 32)
    # The interpreter's time goes by the count of programs.
    return Plan(64 if target.name == "interpreter" else 128 // groups, groups)


@triton.jit(do_not_specialize=["count", "first", "end", "table_rows"])
def quantized_gather(
    words: tl.tensor,
    idx: tl.tensor,
    gathered: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    table_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 32 * LAYOUT.groups
    BLOCKS: tl.constexpr = (LAYOUT.groups + GROUPS - 1) // GROUPS
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first_group, exists = tl.program_id(0) % BLOCKS * GROUPS, rows < count
    wait_for_inputs(USE_PDL)
    if idx is None:
        rows += first
        wanted = rows
    else:
        wanted = tl.load(idx + rows, mask=exists, other=-1).to(tl.int64)
        tl.store(fault + tl.zeros_like(rows), _GATHER_FAULT, mask=(wanted < -1) | (wanted >= table_rows))
    is_held = (wanted >= first) & (wanted < end)
    is_written = exists & (is_held | ((wanted < 0) | (wanted >= table_rows)) & (first + tl.zeros_like(rows) == 0))
    sources = tl.ravel(tl.broadcast_to(tl.where(is_held, wanted - first, 0)[:, None], (ROWS, GROUPS)))
    groups = first_group + tl.arange(0, ROWS * GROUPS) % GROUPS
    values = tl.reshape(load_values(words + sources * LAYOUT.row_words, groups, LAYOUT), (ROWS, 32 * GROUPS))
    values = tl.where(is_held[:, None], values * 2.0**LOWERED, 0.0)
    columns = 32 * first_group + tl.arange(0, 32 * GROUPS)[None, :]
    store_float(gathered + rows[:, None] * WIDTH + columns, values, is_written[:, None] & (columns < WIDTH))


def decode_rows(parts: list[Rows], idx: torch.Tensor | None, gathered: torch.Tensor) -> None:
    """Each part has at least one row."""
    width, first = gathered.shape[-1], 0
    rows, groups = plan(width, target_of(gathered.device))
    table_rows = sum(len(part.words) for part in parts)
    for words, format in parts:
        count = len(words) if idx is None else math.prod(idx.shape)
        launch(
            quantized_gather, ceil_div(count, rows) * ceil_div(width, GROUP * groups),
            words, None if idx is None else idx.contiguous(), gathered, None if idx is None else fault_flag(words),
            count, first, first + len(words), table_rows,
            LAYOUT=layout_of(format, width), ROWS=rows, GROUPS=groups, num_warps=4, **with_pdl(words.device),
        )  # fmt: skip
        first += len(words)
