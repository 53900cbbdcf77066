"""A layer of experts, read under any of the names and layouts that checkpoints use."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import Projection, normed
from tilewright.llm.models.llama import Llama, Weights
from tilewright.ops.activation import gated
from tilewright.ops.linear import linear
from tilewright.ops.moe import moe_of_logits
from tilewright.ops.moe.contract import Activation, Layer, Logits, Routing, SharedExpert, check_groups
from tilewright.ops.norm.contract import Norm
from tilewright.spec import Tensor, dtype_of

# transformers takes either key in every family, and has changed which one it writes.
EXPERT_COUNTS = dict.fromkeys(("num_local_experts", "num_experts"))
_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
# Gate over up, then down.
_STACKED = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
# Up to here the router's and the experts' GEMVs each apply the norm, which saves its launch.
_FUSED_NORM_TOKENS = 2


@dataclass(frozen=True)
class Router:
    projection: Projection
    routing: Routing
    bias: Tensor | None = None
    scales: Tensor | None = None

    def __call__(self, x: Tensor, norm: Norm | None) -> Logits:
        return Logits(self.projection(x, norm, out_dtype="float32"), self.bias, self.scales, self.routing)


class Shared(NamedTuple):
    """An expert that takes every token, weighted by the sigmoid of any `gate`."""

    gate_up: Projection
    down: Projection
    gate: Projection | None = None
    # (inner, 1), to spread the gate's one logit over the inner width.
    ones: Tensor | None = None

    def fused(self) -> SharedExpert | None:
        """For `moe` to compute, unless an adapter or a trainer stands in for a projection."""
        if any(each is not None and type(each) is not Projection for each in self[:3]):
            return None
        return SharedExpert(self.gate_up.weight, self.down.weight, None if self.gate is None else self.gate.weight)

    def inner(self, x: Tensor, norm: Norm | None, **activation: Any) -> Tensor:
        inner = self.gate_up(x, norm, **activation)
        if self.gate is None:
            return inner
        logits = linear(self.gate(x, norm, out_dtype="float32"), self.ones, out_dtype=dtype_of(inner))
        return gated(logits, inner, activation="sigmoid")


@dataclass(frozen=True)
class RoutedExperts:
    """What every layer of experts has."""

    norm: Norm
    router: Router
    gate_up: Tensor
    down: Tensor
    activation: Activation


@dataclass(frozen=True)
class Experts(RoutedExperts):
    gated: bool = True
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    shared: Shared | None = None
    # The matrices into and out of a narrower space, in which the routed experts work.
    latent: tuple[Projection, Projection] | None = None
    out_scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        inputs, norm = (x, self.norm) if math.prod(x.shape[:-1]) <= _FUSED_NORM_TOKENS else (normed(x, self.norm), None)
        logits, fused = self.router(inputs, norm), self.shared.fused() if self.shared and not self.latent else None
        layer = Layer(self.gate_up, self.down, self.gate_up_bias, self.down_bias, fused, self.activation, self.gated)
        if self.latent is None:
            x = moe_of_logits(inputs, layer, logits, norm, x, self.out_scale)
        else:
            into, out_of = self.latent
            x = out_of(moe_of_logits(into(inputs, norm), layer, logits), residual=x, scale=self.out_scale)
        if self.shared is None or fused:
            return x
        inner = self.shared.inner(inputs, norm, activation=self.activation, gated=self.gated)
        return self.shared.down(inner, residual=x, scale=self.out_scale)


class Sigmoid(NamedTuple):
    """Routing by sigmoids, as `moe_route` takes it. `scale` multiplies every weight."""

    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    eps: float = 0.0
    has_bias: bool = True


def grouped_sigmoid(config: Config) -> Sigmoid:
    """DeepSeek-V3's routing, under its keys."""
    groups = config.count("n_group", 1)
    return Sigmoid(config.number("routed_scaling_factor", 1), groups, config.count("topk_group", groups))


def read_experts(
    family: Llama,
    layer: str,
    *,
    inner_key: str,
    renormalize: bool,
    default_count: int,
    norm: Norm | None = None,
    sigmoid: Sigmoid | None = None,
    shared_inner: int | None = None,
    has_shared_gate: bool = False,
    gated: bool = True,
    has_biases: bool = False,
    latent: int | None = None,
) -> Experts:
    """`has_biases` is about the router and the routed experts. `latent` is their width, if not the model's."""
    config, weights, width = family.config, family.weights, family.width
    count = config.count("n_routed_experts", default_count)
    count = config.count("num_local_experts", config.count("num_experts", count))
    top_k, inner = config.count("num_experts_per_tok"), config.count(inner_key)
    if top_k > count:
        raise config.error(f"num_experts_per_tok is {top_k}, but there are only {count} experts")
    routers = {f"{layer}.{block}.{name}": f"{layer}.{block}" for block in _BLOCKS for name in _ROUTERS}
    router_name = weights.first_of(*routers)
    block = routers[router_name]
    logit_bias = weights.tensor(f"{router_name.removesuffix('.weight')}.bias", (count,)) if has_biases else None
    # It is no linear layer in transformers, so it has no parts for an adapter to target.
    projection = Projection(weights.tensor(router_name, (count, width)), logit_bias)
    router = Router(projection, Routing(top_k, renormalize=renormalize))
    if sigmoid is not None:
        router = _by_sigmoid(router, family, block, count, sigmoid)
    gate_up, down = read_stacks(weights, block, count, latent or width, inner, gated)
    gate_up_bias, down_bias = _biases(weights, block, count, width, inner) if has_biases else (None, None)
    shared = _shared(weights, layer, block, width, shared_inner, gated, has_shared_gate) if shared_inner else None
    projections = None
    if latent is not None:
        into = weights.linear(f"{block}.fc1_latent_proj", (latent, width))
        projections = into, weights.linear(f"{block}.fc2_latent_proj", (width, latent))
    norm = norm or family.norm(f"{layer}.post_attention_layernorm")
    return Experts(norm, router, gate_up, down, family.activation, gated, gate_up_bias, down_bias, shared, projections)


def _by_sigmoid(router: Router, family: Llama, block: str, count: int, sigmoid: Sigmoid) -> Router:
    weights, routing, (scale, groups, top_groups, eps, has_bias) = family.weights, router.routing, sigmoid
    try:
        check_groups("the groups of experts are wrong", routing.top_k, count, groups, top_groups)
    except ValueError as error:
        raise family.config.error(str(error)) from None
    bias = weights.first_of(f"{block}.gate.e_score_correction_bias", f"{block}.expert_bias")
    eps = eps if routing.renormalize else 0.0
    return Router(
        router.projection,
        routing._replace(score="sigmoid", eps=eps, groups=groups, top_groups=top_groups),
        # Its entries are often large and nearly equal, so they stay in float32.
        weights.computed(bias, (count,)) if has_bias else None,
        None if scale == 1 else weights.constant(np.full(count, scale, np.float32)),
    )


def read_stacks(
    weights: Weights, block: str, count: int, width: int, inner: int, gated: bool = True
) -> tuple[Tensor, Tensor]:
    """`gate_up` and `down`, as `moe` takes them."""
    gate_up_shape, down_shape = (count, (1 + gated) * inner, width), (count, width, inner)
    for gate_up, down in _STACKED if gated else [("experts.up_proj", "experts.down_proj")]:
        if weights.has(f"{block}.{gate_up}") or weights.has(f"{block}.{down}"):
            return weights.tensor(f"{block}.{gate_up}", gate_up_shape), weights.tensor(f"{block}.{down}", down_shape)

    experts = [f"{block}.experts.{index}" for index in range(count)]
    is_numbered = any(weights.has(f"{expert}.w1.weight") for expert in experts)
    gate, up, down = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
    sides = (gate, up) if gated else (up,)
    gates_and_ups = [(f"{expert}.{name}.weight", (inner, width)) for expert in experts for name in sides]
    downs = [(f"{expert}.{down}.weight", (width, inner)) for expert in experts]
    return weights.joined(gates_and_ups, gate_up_shape, gated=gated), weights.joined(downs, down_shape)


def _biases(weights: Weights, block: str, count: int, width: int, inner: int) -> tuple[Tensor, Tensor]:
    gate_up_shape, down_shape, stem = (count, 2 * inner), (count, width), f"{block}.experts"
    if weights.has(f"{stem}.gate_up_proj") or weights.has(f"{stem}.gate_up_proj_bias"):
        gate_up = weights.tensor(f"{stem}.gate_up_proj_bias", gate_up_shape)
        return gate_up, weights.tensor(f"{stem}.down_proj_bias", down_shape)
    gates_and_ups = [(f"{stem}.{at}.{name}_proj.bias", (inner,)) for at in range(count) for name in ("gate", "up")]
    downs = [(f"{stem}.{at}.down_proj.bias", (width,)) for at in range(count)]
    return weights.joined(gates_and_ups, gate_up_shape), weights.joined(downs, down_shape)


def _shared(weights: Weights, layer: str, block: str, width: int, inner: int, gated: bool, has_gate: bool) -> Shared:
    shape = ((1 + gated) * inner, width)
    names = [f"{block}.{name}.down_proj.weight" for name in ("shared_expert", "shared_experts")]
    down = weights.first_of(*names, f"{layer}.shared_mlp.output_linear.weight")
    stem = down.rsplit(".", 2)[0]
    if down in names:
        parts = [(f"{stem}.{side}_proj.weight", (inner, width)) for side in (("gate", "up") if gated else ("up",))]
        gate_up = Projection(weights.joined(parts, shape, gated=gated), None, parts=tuple(parts))
    else:
        gate_up = weights.linear(f"{stem}.input_linear", shape)
    shared = Shared(gate_up, weights.linear(down.removesuffix(".weight"), (width, inner)))
    if not has_gate:
        return shared
    gate = weights.linear(f"{block}.shared_expert_gate", (1, width))
    return shared._replace(gate=gate, ones=weights.constant(np.ones((inner, 1), np.float32)))
