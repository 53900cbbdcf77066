"""out[i] = the dequantised row idx[i]: zeros for -1, and NaN for any other index that is no row

A program takes a tile of output rows and groups. A table of several parts takes a launch for each: a row is written
by the part that holds it, and by the first part if none does. The table has at least one row.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import GATHER_FAULT
from tilewright.quant.formats import GROUP
from tilewright.quant.triton.decode import codebook_for, layout_of
from tilewright.quant.triton.dequantize import dequantize_config, load_rows, parts_of, words_of
from tilewright.quant.weight import Quantized
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.binding import bind
from tilewright.runtime.triton.launch import fault_flag, launch, target_of
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_GATHER_FAULT = tl.constexpr(GATHER_FAULT.code)


@triton.jit(do_not_specialize=["count", "first", "end", "table_rows"])
def quantized_gather(
    words: tl.tensor,
    codebook: tl.tensor,
    idx: tl.tensor,
    out: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    table_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 32 * LAYOUT.groups
    COLUMN_TILES: tl.constexpr = (LAYOUT.groups + BLOCK_GROUPS - 1) // BLOCK_GROUPS
    rows = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first_group, in_rows = tl.program_id(0) % COLUMN_TILES * BLOCK_GROUPS, rows < count
    wait_for_inputs(USE_PDL)
    index = tl.load(idx + rows, mask=in_rows, other=-1).to(tl.int64)
    is_bad = (index < -1) | (index >= table_rows)
    tl.store(fault + tl.zeros_like(rows), _GATHER_FAULT, mask=is_bad)
    is_held = (index >= first) & (index < end)
    is_written = in_rows & (is_held | (is_bad | (index == -1)) & (first + tl.zeros_like(rows) == 0))
    values = load_rows(words, codebook, tl.where(is_held, index - first, 0), first_group, LAYOUT, BLOCK_GROUPS)
    values = tl.where(is_held[:, None], values, tl.where(is_bad, float("nan"), 0.0)[:, None])
    columns = 32 * first_group + tl.arange(0, 32 * BLOCK_GROUPS)[None, :]
    store_float(out + rows[:, None] * WIDTH + columns, values, is_written[:, None] & (columns < WIDTH))


def _forward(
    words: list[torch.Tensor], formats: str, idx: torch.Tensor, width: int, dtype: torch.dtype
) -> torch.Tensor:
    out = new_output(words[0], (*idx.shape, width), dtype)
    block_rows, block_groups = dequantize_config(width, target_of(out.device))
    count, table_rows, first = idx.numel(), sum(map(len, words)), 0
    fault = fault_flag(out)
    for part, format in parts_of(words, formats):
        launch(
            quantized_gather, ceil_div(count, block_rows) * ceil_div(width, GROUP * block_groups),
            part, codebook_for(part, format), idx.contiguous(), out, fault,
            count, first, first + len(part), table_rows,
            LAYOUT=layout_of(format, width), BLOCK_ROWS=block_rows, BLOCK_GROUPS=block_groups,
            num_warps=4, **with_pdl(part.device),
        )  # fmt: skip
        first += len(part)
    return out


def _fake(words: list[torch.Tensor], _formats: str, idx: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    return words[0].new_empty((*idx.shape, width), dtype=dtype)


_gather = bind("quantized_gather", _forward, fake=_fake)


def gather_quantized(table: Quantized, idx: torch.Tensor) -> torch.Tensor:
    return _gather(words_of(table), table.format, idx, table.shape[1], getattr(torch, table.dtype))
