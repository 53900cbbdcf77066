"""Binds the mixture-of-experts Triton kernels to torch.

The quantised kernels have no derivatives. A call that needs one dequantises its weights, and takes the dense kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops.moe.triton import backward, forward
from tilewright.ops.moe.triton.combine import combine_backward, combine_forward
from tilewright.ops.moe.triton.dispatch import sort_tokens
from tilewright.ops.moe.triton.route import route_backward, route_forward
from tilewright.quant.triton.dequantize import dense_like
from tilewright.quant.weight import Quantized, stored
from tilewright.runtime.triton.binding import bind, needs_gradient
from tilewright.spec import Tensor

Gradients = tuple[torch.Tensor | None, ...]


def _fake_gradient(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


def _fake_gradients(operands: Sequence[torch.Tensor], wanted: Sequence[bool]) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x, wants in zip(operands, wanted, strict=True) if wants]


def _spread(gradients: list[torch.Tensor], wanted: Sequence[bool]) -> list[torch.Tensor | None]:
    """`gradients`, with None put in for each that was not wanted."""
    return [gradients[sum(wanted[:index])] if wants else None for index, wants in enumerate(wanted)]


def _fake_route(logits: torch.Tensor, _bias: object, top_k: int, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    logits, _, _, *ctx.options = inputs
    ctx.save_for_backward(logits, output[1])


def _route_gradients(ctx: Any, dweights: torch.Tensor, _dexperts: object) -> Gradients:
    return _route_backward(*ctx.saved_tensors, dweights, *ctx.options), *[None] * 4


_route_backward = bind("moe_route_backward", route_backward, fake=_fake_gradient)
route = bind("moe_route", route_forward, fake=_fake_route, save=_save_route, backward=_route_gradients)


def _fake_dispatch(experts: torch.Tensor, num_experts: int) -> tuple[torch.Tensor, ...]:
    shapes = (experts.shape, (experts.numel(),), (num_experts + 1,))
    return tuple(experts.new_empty(shape, dtype=torch.int32) for shape in shapes)


dispatch = bind("moe_dispatch", sort_tokens, fake=_fake_dispatch)


def _save_inputs(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _grouped_gradients(ctx: Any, dy: torch.Tensor) -> Gradients:
    wanted = ctx.needs_input_grad[:2]
    return *_spread(_grouped_backward(*ctx.saved_tensors, dy, *wanted), wanted), None


_grouped_backward = bind(
    "grouped_linear_backward", backward.grouped_linear, fake=lambda *args: _fake_gradients(args[:2], args[-2:])
)
_grouped = bind(
    "grouped_linear",
    forward.grouped_linear,
    fake=lambda x, weight, _: x.new_empty((x.shape[0], weight.shape[1])),
    save=_save_inputs,
    backward=_grouped_gradients,
)
_quantized_grouped = bind(
    "quantized_grouped_linear",
    forward.quantized_grouped_linear,
    fake=lambda x, words, _, offsets: x.new_empty((x.shape[0], words.shape[0] // (offsets.shape[0] - 1))),
)


def multiply_groups(x: torch.Tensor, weight: Tensor, offsets: torch.Tensor) -> torch.Tensor:
    if isinstance(weight, Quantized) and not needs_gradient(x):
        return _quantized_grouped(x, stored(weight), weight.format, offsets)
    return _grouped(x, dense_like(x, weight), offsets)


def _combine_gradients(ctx: Any, dy: torch.Tensor) -> Gradients:
    drows, dweights = _combine_backward(*ctx.saved_tensors, dy)
    return drows, None, dweights


_combine_backward = bind(
    "moe_combine_backward",
    combine_backward,
    fake=lambda rows, _slots, weights, _dy: (rows.new_empty(rows.shape), weights.new_empty(weights.shape)),
)
combine = bind(
    "moe_combine",
    combine_forward,
    fake=lambda rows, slots, _: rows.new_empty((*slots.shape[:-1], rows.shape[1])),
    save=_save_inputs,
    backward=_combine_gradients,
)


def _fake_layer(*inputs: Any) -> torch.Tensor:
    x, _, _, _, _, residual, *_ = inputs
    return (x if residual is None else residual).new_empty(x.shape)


def _fake_training_layer(*inputs: Any) -> tuple[torch.Tensor, ...]:
    x, gate_up, _, experts, *_ = inputs
    preact = x.new_empty((experts.numel(), gate_up.shape[1]))
    return _fake_layer(*inputs), *_fake_dispatch(experts, gate_up.shape[0]), preact


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    x, gate_up, down, _, weights, _, *ctx.options = inputs
    ctx.save_for_backward(x, gate_up, down, weights, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    # torch would otherwise fill a gradient of zeros for each saved output.
    ctx.set_materialize_grads(False)


def _layer_gradients(ctx: Any, dy: torch.Tensor | None, *_: object) -> Gradients:
    if dy is None:
        return (None,) * 8
    wants_x, wants_gate_up, wants_down, _, _, wants_residual, *_ = ctx.needs_input_grad
    x, gate_up, down, weights, slots, tokens, offsets, preact = ctx.saved_tensors
    # dy has the dtype of the residual, which may be wider than that of the GEMMs.
    dresidual, dy = dy if wants_residual else None, dy.to(x.dtype)
    results = _layer_backward(
        gate_up, down, weights, slots, tokens, offsets, preact, dy, *ctx.options, wants_x, wants_down
    )
    dpreact, dweights, dx, weighted = _spread(results, (True, True, wants_x, wants_down))
    # Memory peaks in the last GEMM. It is an op of its own, so that `preact` and `dpreact` can be freed before it.
    del results, preact
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
    dgate_up = _gate_up_gradient(gate_up, dpreact, x, tokens, offsets) if wants_gate_up else None
    del dpreact
    ddown = _down_gradient(down, weighted, dy, tokens, offsets) if wants_down else None
    return dx, dgate_up, ddown, None, dweights, dresidual, None, None


def _fake_layer_backward(*inputs: Any) -> list[torch.Tensor]:
    _, down, weights, _, _, _, preact, dy, _, _, wants_x, wants_down = inputs
    weighted = [preact.new_empty((preact.shape[0], down.shape[2]))] if wants_down else []
    return [*_fake_gradients((preact, weights, dy), (True, True, wants_x)), *weighted]


_layer_backward = bind("moe_backward", backward.layer, fake=_fake_layer_backward)
_gate_up_gradient = bind("moe_gate_up_gradient", backward.gate_up_gradient, fake=_fake_gradient)
_down_gradient = bind("moe_down_gradient", backward.down_gradient, fake=_fake_gradient)
_layer = bind("moe", forward.layer, fake=_fake_layer)
_quantized_layer = bind("quantized_moe", forward.quantized_layer, fake=_fake_layer)
_training_layer = bind(
    "moe_training", forward.training_layer, fake=_fake_training_layer, save=_save_layer, backward=_layer_gradients
)


def mix(
    x: torch.Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    activation: str | None,
    scale: float,
) -> torch.Tensor:
    rest = experts, weights, residual, activation, scale
    if needs_gradient(x, stored(gate_up), stored(down), weights, residual):
        return _training_layer(x, dense_like(x, gate_up), dense_like(x, down), *rest)[0]
    formats = [stack.format if isinstance(stack, Quantized) else None for stack in (gate_up, down)]
    if any(formats) and 0 not in down.shape and 0 not in experts.shape:
        return _quantized_layer(x, stored(gate_up), stored(down), *rest, *formats, down.shape[0])
    return _layer(x, dense_like(x, gate_up), dense_like(x, down), *rest)
