"""Encodings as torch ops, which launch each part on its own columns. A registered op takes the encoding as text.

Kernels give first derivatives, and a grid's second ones for a loss on dx. The reference gives all the others.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.encoding import contract, reference
from tilewright.ops.encoding.levels import placed, reads_each_column_once, table_size
from tilewright.ops.encoding.parts import Encoding, Grid, Padding, width_of
from tilewright.ops.encoding.tracing import KINDS, fields_of, traceable_cache
from tilewright.ops.encoding.triton import fixed, grid
from tilewright.ops.encoding.triton.rows import Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.binding import bind
from tilewright.spec import dtype_of


def forward(x: torch.Tensor, table: torch.Tensor | None, encoding: Encoding, out_dtype: str) -> torch.Tensor:
    return _encode(x, table, as_text(encoding), getattr(torch, out_dtype))


def backward(
    x: torch.Tensor,
    table: torch.Tensor | None,
    grad_out: torch.Tensor,
    encoding: Encoding,
    dst: torch.Tensor | None,
    input_gradient: bool,
) -> torch.Tensor | None:
    text = as_text(encoding)
    if dst is not None:
        _accumulate(x, table, grad_out, dst, text)
    return _gradients(x, table, grad_out, text, True, False)[0] if input_gradient else None


def _fake_encode(x: torch.Tensor, _table: object, text: str, out_dtype: torch.dtype) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], width_of(from_text(text))), dtype=out_dtype)


def _fake_gradients(x: torch.Tensor, table: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    return [like.new_empty(like.shape) for like, wanted in zip((x, table), rest[-2:], strict=True) if wanted]


def _fake_curvature(*args: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape, dtype=torch.float32) for x, need in zip(args[:3], args[-1], strict=True) if need]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, table, ctx.text, _ = inputs
    ctx.save_for_backward(x, table)


def _first_derivatives(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    wants_x, wants_table = ctx.needs_input_grad[:2]
    results = _gradients(*ctx.saved_tensors, grad_out, ctx.text, wants_x, wants_table)
    return results[0] if wants_x else None, results[-1] if wants_table else None, None, None


def _save_with_gradient(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, table, grad_out, ctx.text, *ctx.wanted = inputs
    ctx.save_for_backward(x, table, grad_out)
    # An eikonal loss uses dx alone, and zeros for the table's gradient would be differentiated for nothing.
    ctx.set_materialize_grads(False)


def _higher_derivatives(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    operands, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    encoding, given = from_text(ctx.text), iter(grads)
    direction, table_direction = (next(given) if wanted else None for wanted in ctx.wanted)
    has_grid = any(isinstance(part, Grid) for part in encoding)
    if torch.is_grad_enabled() or direction is None or table_direction is not None or not has_grid:
        results = _by_reference(operands, encoding, (direction, table_direction), needs)
    else:
        results = _grid_curvature(*operands, direction, ctx.text, needs)
        rest = tuple(Padding(part.width) if isinstance(part, Grid) else part for part in encoding)
        if not all(isinstance(part, Padding) for part in rest):
            others = _by_reference(operands, rest, (direction, None), needs)
            results = [result + other for result, other in zip(results, others, strict=True)]
    found = iter(results)
    return *[next(found).to(x.dtype) if need else None for x, need in zip(operands, needs, strict=True)], *[None] * 3


def _by_reference(
    saved: Sequence[torch.Tensor], encoding: Encoding, directions: Sequence[torch.Tensor | None], needs: list[bool]
) -> list[torch.Tensor]:
    """The gradients of `directions · (dx, dtable)`, for those of x, table and grad_out that `needs`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that each derivative is a partial one even where grad_out was computed from x.
        x, table, grad_out = operands = [_variable(each) for each in saved]
        used = [(source, grad) for source, grad in zip((x, table), directions, strict=True) if grad is not None]
        features = reference.forward(x, table, encoding, dtype_of(grad_out))
        firsts = _vjp([(features, grad_out)], [source for source, _ in used], True)
        pairs = [(first, grad) for first, (_, grad) in zip(firsts, used, strict=True)]
        return _vjp(pairs, [operand for operand, need in zip(operands, needs, strict=True) if need], create_graph)


def _variable(x: torch.Tensor | None) -> Any:
    return None if x is None else x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _vjp(
    pairs: list[tuple[torch.Tensor, torch.Tensor]], inputs: list[torch.Tensor], create_graph: bool
) -> list[torch.Tensor]:
    """The gradients of `inputs`, from outputs paired with theirs. An output that is a constant gives zeros."""
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    if not pairs or not inputs:
        return [torch.zeros_like(x) for x in inputs]
    outputs, grads = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, inputs, grads, create_graph=create_graph, materialize_grads=True))


_KINDS: dict[str, Any] = {kind.__name__: kind for kind in KINDS}


@traceable_cache
def as_text(encoding: Encoding) -> str:
    return ";".join([",".join([type(part).__name__, *map(str, fields_of(part))]) for part in encoding])


@functools.lru_cache(maxsize=256)
def from_text(text: str) -> Encoding:
    parts = []
    for name, *words in (part.split(",") for part in text.split(";")):
        kinds = (kind if kind in (int, float) else str for kind in _KINDS[name].__annotations__.values())
        parts.append(_KINDS[name](*(kind(word) for kind, word in zip(kinds, words, strict=True))))
    return tuple(parts)


def _encode_op(x: torch.Tensor, table: torch.Tensor | None, text: str, out_dtype: torch.dtype) -> torch.Tensor:
    encoding = from_text(text)
    out = new_output(x, (*x.shape[:-1], width_of(encoding)), out_dtype)
    refuse_float64("encode", x, table, out)
    if not out.numel():
        return out
    points, features = Rows.of(x), Rows.of(out)
    for part, column, start, stop in placed(encoding):
        own = points if isinstance(part, Padding) else points.from_column(part.first)
        if isinstance(part, Grid):
            grid.features(part, own, None, _span(table, start, stop), features.from_column(column))
        elif part.width:
            fixed.run(part, features.from_column(column), own)
    return out


def _gradients_op(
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


def _accumulate_op(
    x: torch.Tensor, table: torch.Tensor | None, grad_out: torch.Tensor, dst: torch.Tensor, text: str
) -> None:
    refuse_float64("encode_backward", x, table, grad_out, dst)
    contract.require_own_memory(dst, x, table, grad_out)
    total = dst.contiguous()
    _add_table_gradient(x, grad_out, total, from_text(text))
    if total is not dst:
        dst.copy_(total)


def _curvature_op(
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
        own, tangent = (Rows.of(each.contiguous()).from_column(part.first) for each in (x, direction))
        values, grad = _span(table, start, stop), Rows.of(grad_out).from_column(column)
        if dx is not None:
            grid.input_gradient(part, own, tangent, values, grad, Rows.of(dx).from_column(part.first), True)
        if dtable is not None:
            grid.add_table_gradient(part, own, tangent, grad, _span(dtable, start, stop))
        if dgrad is not None:
            grid.features(part, own, tangent, values, Rows.of(dgrad).from_column(column))
    return [total for total in totals if total is not None]


def _add_table_gradient(x: torch.Tensor, grad_out: torch.Tensor, dst: torch.Tensor, encoding: Encoding) -> None:
    if not grad_out.numel():
        return
    points, grads = Rows.of(x), Rows.of(grad_out)
    for part, column, start, stop in placed(encoding):
        if isinstance(part, Grid):
            own, grad = points.from_column(part.first), grads.from_column(column)
            grid.add_table_gradient(part, own, None, grad, _span(dst, start, stop))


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
                grid.input_gradient(part, own, None, _span(table, start, stop), grad, total, add)
            else:
                fixed.run(part, grad, own, total, add)
    return dx.to(x.dtype)


def _span(table: torch.Tensor | None, start: int, stop: int) -> torch.Tensor:
    assert table is not None
    return (table if stop - start == table.shape[0] else table[start:stop]).contiguous()


_encode = bind("encode", _encode_op, fake=_fake_encode, save=_save_inputs, backward=_first_derivatives)
_gradients = bind(
    "encode_backward",
    _gradients_op,
    fake=_fake_gradients,
    save=_save_with_gradient,
    backward=_higher_derivatives,
)
_accumulate = bind("encode_accumulate", _accumulate_op, mutates=("dst",))
_grid_curvature = bind("encode_curvature", _curvature_op, fake=_fake_curvature)
