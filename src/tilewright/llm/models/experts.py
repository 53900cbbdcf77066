"""A layer of experts, read under any of the names and layouts that checkpoints use."""

from dataclasses import dataclass

from tilewright.llm.models.layers import normed
from tilewright.llm.models.llama import Llama, Weights
from tilewright.ops.linear import linear
from tilewright.ops.moe import moe, moe_route
from tilewright.ops.norm.contract import Norm
from tilewright.spec import Tensor

# transformers takes either key in every family, and has changed which one it writes.
EXPERT_COUNTS = dict.fromkeys(("num_local_experts", "num_experts"))
_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
# Gate over up, then down.
_STACKED = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


@dataclass(frozen=True)
class Experts:
    norm: Norm
    router: Tensor
    gate_up: Tensor
    down: Tensor
    activation: str
    top_k: int
    renormalize: bool
    out_scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        inputs = normed(x, self.norm)
        logits = linear(inputs, self.router, out_dtype="float32")
        weights, experts = moe_route(logits, self.top_k, renormalize=self.renormalize)
        return moe(
            inputs, self.gate_up, self.down, experts, weights,
            activation=self.activation, residual=x, scale=self.out_scale,
        )  # fmt: skip


def read_experts(family: Llama, layer: str, *, inner_key: str, renormalize: bool, default_count: int) -> Experts:
    config, weights = family.config, family.weights
    count = config.count("num_local_experts", config.count("num_experts", default_count))
    top_k = config.count("num_experts_per_tok")
    if top_k > count:
        raise config.error(f"num_experts_per_tok is {top_k}, but there are only {count} experts")
    routers = {f"{layer}.{block}.{name}": f"{layer}.{block}" for block in _BLOCKS for name in _ROUTERS}
    router_name = weights.first_of(*routers)
    router = weights.tensor(router_name, (count, family.width))
    gate_up, down = _stacks(weights, routers[router_name], count, family.width, config.count(inner_key))
    norm = family.norm(f"{layer}.post_attention_layernorm")
    return Experts(norm, router, gate_up, down, family.activation, top_k, renormalize)


def _stacks(weights: Weights, block: str, count: int, width: int, inner: int) -> tuple[Tensor, Tensor]:
    gate_up_shape, down_shape = (count, 2 * inner, width), (count, width, inner)
    for gate_up, down in _STACKED:
        if weights.has(f"{block}.{gate_up}") or weights.has(f"{block}.{down}"):
            return weights.tensor(f"{block}.{gate_up}", gate_up_shape), weights.tensor(f"{block}.{down}", down_shape)

    experts = [f"{block}.experts.{index}" for index in range(count)]
    is_numbered = any(weights.has(f"{expert}.w1.weight") for expert in experts)
    gate, up, down = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
    gates_and_ups = [(f"{expert}.{name}.weight", (inner, width)) for expert in experts for name in (gate, up)]
    downs = [(f"{expert}.{down}.weight", (width, inner)) for expert in experts]
    return weights.joined(gates_and_ups, gate_up_shape, gated=True), weights.joined(downs, down_shape)
