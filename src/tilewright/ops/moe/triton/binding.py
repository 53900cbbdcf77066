"""Binds the mixture-of-experts Triton kernels to torch.

A packed stack stays packed for the backward pass, whose dense kernels take a slab of experts at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.moe.contract import ClampedSwiGLU, Layer, Logits, Routing, shared_weights
from tilewright.ops.moe.triton import backward, forward, unsorted
from tilewright.ops.moe.triton.combine import combine_backward, combine_forward
from tilewright.ops.moe.triton.dispatch import sort_tokens
from tilewright.ops.moe.triton.gate import Gate
from tilewright.ops.moe.triton.route import route_backward, route_forward
from tilewright.ops.norm.contract import Norm
from tilewright.quant.triton.dequantize import dense_like, words_of
from tilewright.quant.weight import Quantized, stored
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.binding import bind, needs_gradient, suit_unbound_kernel
from tilewright.spec import Tensor

Gradients = tuple[torch.Tensor | None, ...]


def _fake_gradient(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


def _fake_gradients(operands: Sequence[torch.Tensor], wanted: Sequence[bool]) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x, wants in zip(operands, wanted, strict=True) if wants]


def _spread(gradients: list[torch.Tensor], wanted: Sequence[bool]) -> list[torch.Tensor | None]:
    """`gradients`, with None put in for each that was not wanted."""
    return [gradients[sum(wanted[:index])] if wants else None for index, wants in enumerate(wanted)]


def _fake_route(
    logits: torch.Tensor, _bias: object, _scales: object, top_k: int, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _save_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    logits, _, _, _, *ctx.options, _, _ = inputs
    ctx.save_for_backward(logits, output[1])


def _route_gradients(ctx: Any, dweights: torch.Tensor, _dexperts: object) -> Gradients:
    return _route_backward(*ctx.saved_tensors, dweights, *ctx.options), *[None] * 8


_route_backward = bind("moe_route_backward", route_backward, fake=_fake_gradient)
_route = bind("moe_route", route_forward, fake=_fake_route, save=_save_route, backward=_route_gradients)


def route(
    logits: torch.Tensor, bias: torch.Tensor | None, scales: torch.Tensor | None, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    if scales is None or not needs_gradient(logits, scales):
        return _route(logits, bias, scales, *routing)
    refuse_float64("moe_route", scales)
    weights, experts = _route(logits, bias, None, *routing)
    # Each route is combined alone, with rows of one column.
    return combine(scales.float()[:, None], experts[..., None], weights[..., None])[..., 0], experts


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


def _save_quantized(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, words, ctx.format, offsets = inputs
    ctx.save_for_backward(x, words, offsets)


def _quantized_gradients(ctx: Any, dy: torch.Tensor) -> Gradients:
    x, words, offsets = ctx.saved_tensors
    return _quantized_backward(x, words, ctx.format, offsets, dy), None, None, None


_quantized_backward = bind("quantized_grouped_linear_backward", backward.quantized_grouped_linear, fake=_fake_gradient)
_quantized_grouped = bind(
    "quantized_grouped_linear",
    forward.quantized_grouped_linear,
    fake=lambda x, words, _, offsets: x.new_empty((x.shape[0], words.shape[0] // (offsets.shape[0] - 1))),
    save=_save_quantized,
    backward=_quantized_gradients,
)


def multiply_groups(x: torch.Tensor, weight: Tensor, offsets: torch.Tensor) -> torch.Tensor:
    if isinstance(weight, Quantized):
        return _quantized_grouped(x, stored(weight), weight.format, offsets)
    return _grouped(x, weight, offsets)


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
    x, residual, *_ = inputs
    return (x if residual is None else residual).new_empty(x.shape)


def _fake_training_layer(*inputs: Any) -> tuple[torch.Tensor, ...]:
    x, _, gate_up, _, _, experts, _, ups, count, max_routes, *_ = inputs
    rows = gate_up.shape[1] if gate_up.ndim == 3 else gate_up.shape[0] // count * (1 + (ups is not None))
    routes = experts.numel() if max_routes is None else max_routes
    slots, tokens, offsets = _fake_dispatch(experts, count)
    return _fake_layer(*inputs), slots, tokens.new_empty(routes), offsets, x.new_empty((routes, rows))


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    x, _, gate_up, down, bias, _, weights, ups, _, _, *ctx.options = inputs
    ctx.save_for_backward(x, gate_up, down, bias, weights, ups, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    # torch would otherwise fill a gradient of zeros for each saved output.
    ctx.set_materialize_grads(False)


def _layer_gradients(ctx: Any, dy: torch.Tensor | None, *_: object) -> Gradients:
    if dy is None:
        return (None,) * 16
    wants_x, wants_residual, wants_gate_up, wants_down, wants_bias, *_ = ctx.needs_input_grad
    x, gate_up, down, bias, weights, ups, slots, tokens, offsets, preact = ctx.saved_tensors
    # dy has the dtype of the residual, which may be wider than that of the GEMMs.
    dresidual, dy = dy if wants_residual else None, dy.to(x.dtype)
    results = _layer_backward(
        gate_up, down, weights, slots, tokens, offsets, preact, dy, ups, *ctx.options, wants_x, wants_down
    )
    dpreact, dweights, dx, weighted = _spread(results, (True, True, wants_x, wants_down))
    # Memory peaks in the last GEMM. It is an op of its own, so that `preact` and `dpreact` can be freed before it.
    del results, preact
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
    dgate_up = _gate_up_gradient(gate_up, dpreact, x, tokens, offsets) if wants_gate_up else None
    dbias = _bias_gradient(bias, dpreact, offsets) if wants_bias else None
    del dpreact
    ddown = _down_gradient(down, weighted, dy, tokens, offsets) if wants_down else None
    return dx, dresidual, dgate_up, ddown, dbias, None, dweights, *[None] * 9


def _fake_layer_backward(*inputs: Any) -> list[torch.Tensor]:
    _, down, weights, _, _, _, preact, dy, *_, wants_x, wants_down = inputs
    weighted = [preact.new_empty((preact.shape[0], down.shape[2]))] if wants_down else []
    return [*_fake_gradients((preact, weights, dy), (True, True, wants_x)), *weighted]


_layer_backward = bind("moe_backward", backward.layer, fake=_fake_layer_backward)
_gate_up_gradient = bind("moe_gate_up_gradient", backward.gate_up_gradient, fake=_fake_gradient)
_bias_gradient = bind("moe_bias_gradient", backward.bias_gradient, fake=_fake_gradient)
_down_gradient = bind("moe_down_gradient", backward.down_gradient, fake=_fake_gradient)
_layer = bind("moe", forward.layer, fake=_fake_layer)
_training_layer = bind(
    "moe_training", forward.training_layer, fake=_fake_training_layer, save=_save_layer, backward=_layer_gradients
)


def mix(
    x: torch.Tensor,
    layer: Layer,
    experts: torch.Tensor,
    weights: torch.Tensor,
    norm: Norm | None,
    residual: torch.Tensor | None,
    scale: float,
    max_routes: int | None = None,
) -> torch.Tensor:
    (gate_up, down, gate_up_bias, down_bias, shared, _, _), gate = layer, _gate_options(layer)
    gain, eps, offset = (None, None, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
    shared_gate_up, shared_down, shared_gate = shared_weights(shared)
    matrices = [gate_up, down, shared_gate_up, shared_down]
    if needs_gradient(x, residual, *_arrays(layer), weights, gain):
        return _mix_for_training(forward.normed(x, norm), layer, gate, experts, weights, residual, scale, max_routes)
    is_empty = 0 in experts.shape or any(0 in each.shape for each in matrices if each is not None)
    matrices = [dense_like(x, each) if is_empty else each for each in matrices]
    arrays = [_parts(matrices[0]), stored(matrices[1]), _parts(matrices[2]), stored(matrices[3])]
    return _layer(
        x, residual, *arrays[:2], gate_up_bias, down_bias, *arrays[2:], shared_gate, experts, weights,
        gain, eps, offset, _formats(matrices), down.shape[0], *gate, scale,
    )  # fmt: skip


def mix_logits(
    x: torch.Tensor, layer: Layer, logits: Logits, norm: Norm | None, residual: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """The GEMVs that pick their own routes are not bound to torch, and take only the plainest operands."""
    operands = x, residual, *_arrays(layer), *logits[:3], norm and norm.weight
    if suit_unbound_kernel(*operands) and forward.suits_gemvs(layer):
        shape = (*x.shape[:-1], logits.routing.top_k)
        experts, weights = new_output(x, shape, torch.int32), new_output(x, shape, torch.float32)
        return unsorted.layer(x, layer, Gate(*_gate_options(layer)), experts, weights, norm, residual, scale, logits)
    weights, experts = route(*logits)
    return mix(x, layer, experts, weights, norm, residual, scale)


def _gate_options(layer: Layer) -> tuple[Any, ...]:
    activation, gated = layer.activation, layer.gated
    return (None, gated, *activation) if isinstance(activation, ClampedSwiGLU) else (activation, gated, None, 1.0)


def _arrays(layer: Layer) -> list[torch.Tensor | None]:
    return [stored(each) for each in (*layer[:4], *shared_weights(layer.shared))]


def _formats(weights: list[Tensor]) -> str:
    return ",".join([each.format if isinstance(each, Quantized) else "" for each in weights])


def _parts(weight: Tensor | None) -> list[torch.Tensor]:
    return words_of(weight) if isinstance(weight, Quantized) else [] if weight is None else [weight]


def _mix_for_training(
    x: torch.Tensor,
    layer: Layer,
    gate: tuple[Any, ...],
    experts: torch.Tensor,
    weights: torch.Tensor,
    residual: torch.Tensor | None,
    scale: float,
    max_routes: int | None,
) -> torch.Tensor:
    """The shared expert and the biases of `down` join the residual, in float32, by ops that have derivatives."""
    refuse_float64("moe", residual, layer.down_bias)
    dtype = (x if residual is None else residual).dtype
    rows, shares = forward.shared_terms(x, layer, Gate(*gate))
    terms = [] if rows is None else [rows.float() if shares is None else rows * shares]
    if layer.down_bias is not None:
        terms.append(combine(layer.down_bias.float(), experts, weights))
    for term in terms:
        residual = scale * term if residual is None else torch.add(residual, term, alpha=scale)
    is_empty = 0 in experts.shape or 0 in layer.down.shape
    stacks = [dense_like(x, each) if is_empty else each for each in (layer.gate_up, layer.down)]
    gate_up, ups = [*_parts(stacks[0]), None][:2]
    operands = gate_up, stored(stacks[1]), layer.gate_up_bias, experts, weights, ups, layer.down.shape[0], max_routes
    return _training_layer(x, residual, *operands, _formats(stacks), *gate, scale)[0].to(dtype)
