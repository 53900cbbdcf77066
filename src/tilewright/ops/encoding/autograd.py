"""Binds the encodings' Triton kernels to torch. Kernels give first derivatives, and the reference higher ones."""

from typing import Any

import torch

from tilewright.ops.encoding import reference, triton_parts
from tilewright.ops.encoding.parts import Encoding, width_of
from tilewright.ops.encoding.tracing import remembered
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
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that each derivative is a partial one even where grad_out was computed from x.
        x, table, grad_out = operands = [_variable(saved) for saved in ctx.saved_tensors]
        sources = [source for source, wanted in zip((x, table), ctx.wanted, strict=True) if wanted]
        used = [(source, grad) for source, grad in zip(sources, grads, strict=True) if grad is not None]
        features = reference.forward(x, table, triton_parts.from_text(ctx.text), dtype_of(grad_out))
        firsts = _pull_back([(features, grad_out)], [source for source, _ in used], True)
        needs = ctx.needs_input_grad[:3]
        needed = [operand for operand, need in zip(operands, needs, strict=True) if need]
        pairs = [(first, grad) for first, (_, grad) in zip(firsts, used, strict=True)]
        results = iter(_pull_back(pairs, needed, keeps_graph))
    return *[next(results) if need else None for need in needs], None, None, None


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
