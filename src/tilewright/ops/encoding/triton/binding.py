"""Binds the encodings' Triton kernels to torch.

Kernels give first derivatives, and a grid's second ones for a loss on dx. The reference gives all the others.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops.encoding import reference
from tilewright.ops.encoding.parts import Encoding, Grid, Padding, width_of
from tilewright.ops.encoding.tracing import remembered
from tilewright.ops.encoding.triton import parts as triton_parts
from tilewright.runtime.triton.binding import bind
from tilewright.spec import dtype_of

_as_text = remembered(triton_parts.as_text)


def forward(x: torch.Tensor, table: torch.Tensor | None, encoding: Encoding, out_dtype: str) -> torch.Tensor:
    return _encode(x, table, _as_text(encoding), getattr(torch, out_dtype))


def backward(
    x: torch.Tensor,
    table: torch.Tensor | None,
    grad_out: torch.Tensor,
    encoding: Encoding,
    dst: torch.Tensor | None,
    input_gradient: bool,
) -> torch.Tensor | None:
    text = _as_text(encoding)
    if dst is not None:
        _accumulate(x, table, grad_out, dst, text)
    return _gradients(x, table, grad_out, text, True, False)[0] if input_gradient else None


def _fake_encode(x: torch.Tensor, _table: object, text: str, out_dtype: torch.dtype) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], width_of(triton_parts.from_text(text))), dtype=out_dtype)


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
    encoding, given = triton_parts.from_text(ctx.text), iter(grads)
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
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that each derivative is a partial one even where grad_out was computed from x.
        x, table, grad_out = operands = [_variable(each) for each in saved]
        used = [(source, grad) for source, grad in zip((x, table), directions, strict=True) if grad is not None]
        features = reference.forward(x, table, encoding, dtype_of(grad_out))
        firsts = _pull_back([(features, grad_out)], [source for source, _ in used], True)
        pairs = [(first, grad) for first, (_, grad) in zip(firsts, used, strict=True)]
        return _pull_back(pairs, [operand for operand, need in zip(operands, needs, strict=True) if need], keeps_graph)


def _variable(x: torch.Tensor | None) -> Any:
    return None if x is None else x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _pull_back(
    pairs: list[tuple[torch.Tensor, torch.Tensor]], inputs: list[torch.Tensor], keeps_graph: bool
) -> list[torch.Tensor]:
    """The gradients of `inputs`, from outputs paired with theirs. An output that is a constant gives zeros."""
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    if not pairs or not inputs:
        return [torch.zeros_like(x) for x in inputs]
    outputs, grads = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, inputs, grads, create_graph=keeps_graph, materialize_grads=True))


_encode = bind("encode", triton_parts.forward, fake=_fake_encode, save=_save_inputs, backward=_first_derivatives)
_gradients = bind(
    "encode_backward",
    triton_parts.gradients,
    fake=_fake_gradients,
    save=_save_with_gradient,
    backward=_higher_derivatives,
)
_accumulate = bind("encode_accumulate", triton_parts.accumulate, mutates=("dst",))
_grid_curvature = bind("encode_curvature", triton_parts.grid_curvature, fake=_fake_curvature)
