"""DeepSeek-V3 and its kin: latent attention, a few dense layers, then experts chosen by sigmoid within groups."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.llm.cache.specs import KVCache, KVSpec
from tilewright.llm.models.config import Config
from tilewright.llm.models.experts import EXPERT_COUNTS, grouped_sigmoid, read_experts
from tilewright.llm.models.layers import (
    AttentionMetadata,
    Decoder,
    FeedForward,
    Projection,
    add_to_residual,
    picked,
    project_residual,
)
from tilewright.llm.models.llama import Llama, Part, Weights, layer_index
from tilewright.llm.models.rotary import score_growth
from tilewright.ops.latent import cache_latent, latent_attention
from tilewright.ops.latent.contract import Rotation, check_sizes
from tilewright.ops.norm.contract import Norm
from tilewright.spec import Tensor

# transformers gives the two inner norms this, whatever rms_norm_eps says.
_INNER_EPS = 1e-6


@dataclass(frozen=True)
class LatentAttention:
    norm: Norm
    # To the queries, or their own latent, then the latent of the keys and values, then the rotated key.
    down: Projection
    q_up: tuple[Norm, Projection] | None
    latent_norm: Norm
    kv_up: Tensor
    out: Projection
    rotation: Rotation
    score_scale: float
    state: KVSpec

    def __call__(self, x: Tensor, metadata: AttentionMetadata, cache: KVCache) -> Tensor:
        positions, caches = metadata.positions, (cache.keys, cache.values)
        projected = project_residual(x, self.norm, self.down)
        q = cache_latent(projected, positions, self.rotation, self.latent_norm, *caches, **cache.destination)
        if metadata.wanted is not None:
            q, x, positions = (picked(each, metadata.wanted) for each in (q, x, positions))
        if self.q_up is not None:
            q = project_residual(q, *self.q_up)
        is_packed = metadata.packing is not None and metadata.wanted is None
        mixed = latent_attention(
            q.reshape(*q.shape[:2], self.kv_up.shape[0], -1), positions, self.rotation, self.kv_up, *caches,
            cache.block_table, scale=self.score_scale,
            kv_len=None if is_packed else metadata.kv_len, offsets=metadata.packing if is_packed else None,
        )  # fmt: skip
        return add_to_residual(x, mixed.reshape(*x.shape[:2], -1), self.out, None)


class DeepSeekV3(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **EXPERT_COUNTS,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "qk_head_dim": None,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        # Of training, and of the layers that draft further tokens.
        **dict.fromkeys(("seq_aux", "ep_size", "num_mtp_layers")),
    }
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "attention_bias": (False,),
        "moe_layer_freq": (1,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }

    def __init__(self, config: Config, weights: Weights) -> None:
        # To `Llama`, a head is what RoPE rotates.
        rotated = {"head_dim": config.count("qk_rope_head_dim"), "num_key_value_heads": 1}
        super().__init__(config.with_values(rotated), weights)
        self.nope_dim, self.v_dim, self.rank = map(config.count, ("qk_nope_head_dim", "v_head_dim", "kv_lora_rank"))
        try:
            check_sizes("latent attention", self.nope_dim, self.head_dim, self.v_dim, self.rank)
        except ValueError as error:
            raise config.error(str(error)) from None

    def decoder(self) -> Decoder:
        later = (f"model.layers.{index}." for index in itertools.count(self.config.count("num_hidden_layers")))
        self.weights.ignore(*itertools.takewhile(lambda layer: self.weights.has(f"{layer}eh_proj.weight"), later))
        return super().decoder()

    def mixer(self, layer: str) -> LatentAttention:
        name, q_rank, q_dim = (
            f"{layer}.self_attn",
            self.config.optional_count("q_lora_rank"),
            self.nope_dim + self.head_dim,
        )
        queries, q_up = {f"{name}.q_proj": self.heads * q_dim}, None
        if q_rank is not None:
            queries = {f"{name}.q_a_proj": q_rank}
            q_b = self.projection({f"{name}.q_b_proj": self.heads * q_dim}, q_rank, "qkv")
            q_up = self.norm(f"{name}.q_a_layernorm", q_rank)._replace(eps=_INNER_EPS), q_b
        return LatentAttention(
            self.norm(f"{layer}.input_layernorm"),
            self.projection(queries | {f"{name}.kv_a_proj_with_mqa": self.rank + self.head_dim}, self.width, "qkv"),
            q_up,
            self.norm(f"{name}.kv_a_layernorm", self.rank)._replace(eps=_INNER_EPS),
            self._kv_up(name),
            self.projection({f"{name}.o_proj": self.width}, self.heads * self.v_dim, "out"),
            Rotation(self.rotary.inv_freq, self.config.flag("rope_interleave"), self.rotary.scale),
            q_dim**-0.5 * score_growth(self.config),
            KVSpec(kv_heads=1, head_dim=self.head_dim, value_dim=self.rank),
        )

    def is_dense(self, layer: str) -> bool:
        return layer_index(layer) < self.config.number("first_k_dense_replace", may_be_zero=True)

    def feed_forward(self, layer: str) -> FeedForward:
        if self.is_dense(layer):
            return super().feed_forward(layer)
        config = self.config
        shared = config.count("n_shared_experts") if config.values["n_shared_experts"] else 0
        return read_experts(
            self, layer, inner_key="moe_intermediate_size", renormalize=config.flag("norm_topk_prob"),
            default_count=self.DEFAULTS["n_routed_experts"], sigmoid=grouped_sigmoid(config),
            shared_inner=shared * config.count("moe_intermediate_size"),
        )  # fmt: skip

    def _kv_up(self, name: str) -> Tensor:
        heads, rows, rank = shape = self.heads, self.nope_dim + self.v_dim, self.rank
        if not self.weights.has(f"{name}.k_b_proj.weight"):
            return self.weights.joined([(f"{name}.kv_b_proj.weight", (heads * rows, rank))], shape)
        # Most GGUFs hold the keys' and the values' apart, with a row for each head.
        sides = (f"{name}.k_b_proj.weight", self.nope_dim), (f"{name}.v_b_proj.weight", self.v_dim)
        parts: list[Part] = [
            (side, (heads, dim * rank), range(head, head + 1)) for head in range(heads) for side, dim in sides
        ]
        return self.weights.joined(parts, shape)
