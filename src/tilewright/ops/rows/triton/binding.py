"""Picks the kernels for each call of a row op, and binds them to torch. docs/kernels.md lists the paths."""

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.rows.contract import require_own_memory
from tilewright.ops.rows.triton.gather import gather_dense
from tilewright.ops.rows.triton.quantized_gather import gather_quantized
from tilewright.ops.rows.triton.scatter_sorted import add_narrow, add_segments, is_narrow
from tilewright.ops.rows.triton.scatter_unsorted import add_atomic, copy_many, has_native_atomics, is_few, scatter_few
from tilewright.quant.weight import Quantized
from tilewright.runtime.triton.binding import bind
from tilewright.spec import Tensor


def _scatter_add(
    src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, row_map: torch.Tensor | None, atomic: bool
) -> None:
    refuse_float64("scatter_add_rows", src, dst)
    require_own_memory("scatter_add_rows", dst, src=src, idx=idx, row_map=row_map)
    atomic = atomic and has_native_atomics(dst)
    if is_few(idx, dst, beside_atomics=atomic):
        scatter_few(src, idx, dst, row_map, add=True)
    elif atomic:
        add_atomic(src, idx, dst, row_map)
    elif is_narrow(idx, dst):
        add_narrow(src, idx, dst, row_map)
    else:
        add_segments(src, idx, dst, row_map)


def _scatter_copy(src: torch.Tensor, idx: torch.Tensor, dst: torch.Tensor, unique: bool) -> None:
    require_own_memory("scatter_copy_rows", dst, src=src, idx=idx)
    if not unique and is_few(idx, dst):
        scatter_few(src, idx, dst, None, add=False)
    else:
        copy_many(src, idx, dst, unique)


_gather = bind("gather_rows", gather_dense, fake=lambda table, idx: table.new_empty((*idx.shape, table.shape[1])))
scatter_add = bind("scatter_add_rows", _scatter_add, fake=lambda *_: None, mutates=("dst",))
scatter_copy = bind("scatter_copy_rows", _scatter_copy, fake=lambda *_: None, mutates=("dst",))


def gather(table: Tensor, idx: Tensor) -> Tensor:
    if isinstance(table, Quantized):
        return gather_quantized(table, idx) if table.shape[0] else _gather(table.dequantize(), idx)
    return _gather(table, idx)
