"""Turns a scatter's indices into rows of its destination, inside a kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import require_countable
from tilewright.runtime.triton.launch import fault_flag

# The arguments of `target_rows` that differ from call to call, and must not cause a new compilation.
INDEX_SIZES = ["count", "map_size", "table_rows", "idx_stride", "map_stride"]


class Indices(NamedTuple):
    """The leading arguments of `target_rows`, and of the kernels that call it."""

    idx: torch.Tensor
    row_map: torch.Tensor | None
    fault: torch.Tensor
    total: int
    map_size: int
    table_rows: int
    idx_stride: int
    map_stride: int


def indices_of(idx: torch.Tensor, table_rows: int, row_map: torch.Tensor | None = None) -> Indices:
    require_countable(idx.numel())
    idx = idx.reshape(-1)
    map_size, map_stride = (0, 0) if row_map is None else (row_map.shape[0], row_map.stride(0))
    return Indices(idx, row_map, fault_flag(idx), idx.numel(), map_size, table_rows, idx.stride(0), map_stride)


@triton.jit
def target_rows(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    map_size: tl.tensor,
    table_rows: tl.tensor,
    idx_stride: tl.tensor,
    map_stride: tl.tensor,
    positions: tl.tensor,
    FAULT: tl.constexpr,
) -> tl.tensor:
    """The int64 row that the index at each int64 position names, or -1. A bad one gives -1, and flags any FAULT."""
    rows = tl.load(idx + positions * idx_stride, mask=positions < count, other=-1).to(tl.int64)
    if row_map is not None:
        mapped = (rows >= 0) & (rows < map_size)
        entry = tl.load(row_map + rows * map_stride, mask=mapped, other=-1).to(tl.int64)
        rows = tl.where(mapped | (rows == -1), entry, -2)
    present = (rows >= 0) & (rows < table_rows)
    if FAULT is not None:
        tl.store(fault + tl.zeros_like(positions), FAULT, mask=~present & (rows != -1))
    return tl.where(present, rows, -1)
