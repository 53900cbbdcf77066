"""Launches each part of an encoding on its own columns. A registered op takes the encoding as text."""

import functools
from typing import Any

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.encoding import contract
from tilewright.ops.encoding.levels import placed, reads_each_column_once, table_size
from tilewright.ops.encoding.parts import Encoding, Grid, Padding, width_of
from tilewright.ops.encoding.tracing import KINDS, fields_of
from tilewright.ops.encoding.triton import fixed as triton_fixed
from tilewright.ops.encoding.triton import grid as triton_grid
from tilewright.ops.encoding.triton.rows import Rows
from tilewright.runtime.outputs import new_output

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in KINDS}


def as_text(encoding: Encoding) -> str:
    return ";".join([",".join([type(part).__name__, *map(str, fields_of(part))]) for part in encoding])


@functools.lru_cache(maxsize=256)
def from_text(text: str) -> Encoding:
    parts = []
    for name, *words in (part.split(",") for part in text.split(";")):
        kinds = (kind if kind in (int, float) else str for kind in _KINDS[name].__annotations__.values())
        parts.append(_KINDS[name](*(kind(word) for kind, word in zip(kinds, words, strict=True))))
    return tuple(parts)


def forward(x: torch.Tensor, table: torch.Tensor | None, text: str, out_dtype: torch.dtype) -> torch.Tensor:
    encoding = from_text(text)
    out = new_output(x, (*x.shape[:-1], width_of(encoding)), out_dtype)
    refuse_float64("encode", x, table, out)
    if not out.numel():
        return out
    points, features = Rows.of(x), Rows.of(out)
    for part, column, start, stop in placed(encoding):
        own = points if isinstance(part, Padding) else points.from_column(part.first)
        if isinstance(part, Grid):
            triton_grid.features(part, own, None, _span(table, start, stop), features.from_column(column))
        elif part.width:
            triton_fixed.run(part, features.from_column(column), own)
    return out


def gradients(
    x: torch.Tensor, table: torch.Tensor | None, grad_out: torch.Tensor, text: str, wants_x: bool, wants_table: bool
) -> list[torch.Tensor]:
    """Those that are wanted, in the dtypes of x and of the table."""
    refuse_float64("encode_backward", x, table, grad_out)
    encoding = from_text(text)
    results = [_input_gradient(x, table, grad_out, encoding)] if wants_x else []
    if wants_table and table is not None:
        total = new_output(table, (table_size(encoding),), torch.float32).zero_()
        _add_table_gradient(x, grad_out, total, encoding)
        results.append(total.to(table.dtype))
    return results


def accumulate(
    x: torch.Tensor, table: torch.Tensor | None, grad_out: torch.Tensor, dst: torch.Tensor, text: str
) -> None:
    refuse_float64("encode_backward", x, table, grad_out, dst)
    contract.require_own_memory(dst, x, table, grad_out)
    total = dst.contiguous()
    _add_table_gradient(x, grad_out, total, from_text(text))
    if total is not dst:
        dst.copy_(total)


def grid_curvature(
    x: torch.Tensor, table: torch.Tensor, grad_out: torch.Tensor, direction: torch.Tensor, text: str, needs: list[bool]
) -> list[torch.Tensor]:
    """The gradients of `direction · dx` through the grids, in float32, for those of x, table, grad_out that `needs`."""
    totals = [
        new_output(like, like.shape, torch.float32).zero_() if need else None
        for like, need in zip((x, table, grad_out), needs, strict=True)
    ]
    dx, dtable, dgrad = totals
    for part, column, start, stop in placed(from_text(text)) if x.numel() else ():
        if not isinstance(part, Grid):
            continue
        own, heading = (Rows.of(each.contiguous()).from_column(part.first) for each in (x, direction))
        values, grad = _span(table, start, stop), Rows.of(grad_out).from_column(column)
        if dx is not None:
            triton_grid.input_gradient(part, own, heading, values, grad, Rows.of(dx).from_column(part.first), True)
        if dtable is not None:
            triton_grid.add_table_gradient(part, own, heading, grad, _span(dtable, start, stop))
        if dgrad is not None:
            triton_grid.features(part, own, heading, values, Rows.of(dgrad).from_column(column))
    return [total for total in totals if total is not None]


def _add_table_gradient(x: torch.Tensor, grad_out: torch.Tensor, dst: torch.Tensor, encoding: Encoding) -> None:
    if not grad_out.numel():
        return
    points, grads = Rows.of(x), Rows.of(grad_out)
    for part, column, start, stop in placed(encoding):
        if isinstance(part, Grid):
            own, grad = points.from_column(part.first), grads.from_column(column)
            triton_grid.add_table_gradient(part, own, None, grad, _span(dst, start, stop))


def _input_gradient(
    x: torch.Tensor, table: torch.Tensor | None, grad_out: torch.Tensor, encoding: Encoding
) -> torch.Tensor:
    add = not reads_each_column_once(encoding, x.shape[-1])
    dx = new_output(x, x.shape, torch.float32).zero_() if add else new_output(x, x.shape)
    if grad_out.numel():
        points, grads, sums = Rows.of(x), Rows.of(grad_out), Rows.of(dx)
        for part, column, start, stop in placed(encoding):
            if isinstance(part, Padding):
                continue
            own, grad, total = points.from_column(part.first), grads.from_column(column), sums.from_column(part.first)
            if isinstance(part, Grid):
                triton_grid.input_gradient(part, own, None, _span(table, start, stop), grad, total, add)
            else:
                triton_fixed.run(part, grad, own, total, add)
    return dx.to(x.dtype)


def _span(table: torch.Tensor | None, start: int, stop: int) -> torch.Tensor:
    assert table is not None
    return (table if stop - start == table.shape[0] else table[start:stop]).contiguous()
