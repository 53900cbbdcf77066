"""out = the weight's values, in out's dtype

A program decodes a tile of rows and groups, so every byte moves once. A weight of several parts takes a launch for
each. Ops that are registered with torch take a weight as `words_of(weight)` and its `.format`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.quant.formats import ALL_FORMATS, GROUP
from tilewright.quant.triton.decode import codebook_for, layout_of, load_values
from tilewright.quant.weight import Quantized, Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.binding import bind
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import Tensor, ceil_div, dtype_of, next_power_of_two


class Config(NamedTuple):
    block_rows: int
    block_groups: int


@launch_rule("triton.dequantize")
def dequantize_config(width: int, target: Target) -> Config:
    block_groups = min(next_power_of_two(width // GROUP), 32)
    # The interpreter's time goes by the number of programs.
    return Config(64 if target.name == "interpreter" else 128 // block_groups, block_groups)


@triton.jit
def load_rows(
    words: tl.tensor,
    codebook: tl.tensor,
    rows: tl.tensor,
    first_group: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> tl.tensor:
    """The exact float32 values of BLOCK_GROUPS groups of each of `rows`, which must exist."""
    BLOCK_ROWS: tl.constexpr = rows.shape[0]
    sources = tl.ravel(tl.broadcast_to(rows[:, None], (BLOCK_ROWS, BLOCK_GROUPS)))
    groups = first_group + tl.arange(0, BLOCK_ROWS * BLOCK_GROUPS) % BLOCK_GROUPS
    values = load_values(words + sources * LAYOUT.row_words, groups, LAYOUT, codebook, EXACT=True)
    return tl.reshape(values, (BLOCK_ROWS, 32 * BLOCK_GROUPS))


@triton.jit(do_not_specialize=["row_count", "first_row"])
def dequantize_rows(
    words: tl.tensor,
    codebook: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    first_row: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 32 * LAYOUT.groups
    COLUMN_TILES: tl.constexpr = (LAYOUT.groups + BLOCK_GROUPS - 1) // BLOCK_GROUPS
    rows = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first_group, in_rows = tl.program_id(0) % COLUMN_TILES * BLOCK_GROUPS, rows < row_count
    wait_for_inputs(USE_PDL)
    values = load_rows(words, codebook, tl.where(in_rows, rows, 0), first_group, LAYOUT, BLOCK_GROUPS)
    columns = 32 * first_group + tl.arange(0, 32 * BLOCK_GROUPS)[None, :]
    store_float(out + (first_row + rows)[:, None] * WIDTH + columns, values, in_rows[:, None] & (columns < WIDTH))


def words_of(weight: Quantized) -> list[torch.Tensor]:
    return [part.words for part in weight.parts]


def part_of(words: torch.Tensor, format: str) -> Rows:
    return Rows(words.contiguous(), ALL_FORMATS[format])


def parts_of(words: list[torch.Tensor], formats: str) -> list[Rows]:
    """Those that have rows."""
    return [part_of(each, format) for each, format in zip(words, formats.split("+"), strict=True) if len(each)]


def dequantize_into(parts: list[Rows], out: torch.Tensor) -> None:
    width, first_row = out.shape[-1], 0
    block_rows, block_groups = dequantize_config(width, target_of(out.device))
    for words, format in parts:
        launch(
            dequantize_rows, ceil_div(len(words), block_rows) * ceil_div(width, GROUP * block_groups),
            words, codebook_for(words, format), out, len(words), first_row,
            LAYOUT=layout_of(format, width), BLOCK_ROWS=block_rows, BLOCK_GROUPS=block_groups,
            num_warps=4, **with_pdl(words.device),
        )  # fmt: skip
        first_row += len(words)


def _forward(words: list[torch.Tensor], formats: str, width: int, dtype: torch.dtype) -> torch.Tensor:
    out = new_output(words[0], (sum(map(len, words)), width), dtype)
    dequantize_into(parts_of(words, formats), out)
    return out


def _fake(words: list[torch.Tensor], _formats: str, width: int, dtype: torch.dtype) -> torch.Tensor:
    return words[0].new_empty((sum(each.shape[0] for each in words), width), dtype=dtype)


_dequantize = bind("dequantize", _forward, fake=_fake)


def dequantize(weight: Quantized, dtype: str) -> torch.Tensor:
    # The kernel's float32 values are exact.
    decoded = torch.float32 if dtype == "float64" else getattr(torch, dtype)
    rows = _dequantize(words_of(weight), weight.format, weight.shape[-1], decoded)
    if weight.ndim == 3 and len(weight.parts) > 1:
        stacks = rows.split([len(part.words) for part in weight.parts])
        rows = torch.cat([stack.unflatten(0, (weight.shape[0], -1)) for stack in stacks], dim=1)
    return rows.reshape(weight.shape).to(getattr(torch, dtype))


def dense_like(x: torch.Tensor, weight: Tensor) -> torch.Tensor:
    """A quantised weight in x's dtype, or a dense one as it is."""
    return dequantize(weight, dtype_of(x)) if isinstance(weight, Quantized) else weight
