"""OLMoE: experts in every layer, and queries and keys that are normalised across all their heads at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.llm.cache.specs import KVCache
from tilewright.llm.models.experts import EXPERT_COUNTS, Experts, read_experts
from tilewright.llm.models.layers import QKV, Projection, Rotary
from tilewright.llm.models.llama import Llama
from tilewright.ops.norm import rms_norm
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope import rope, write_kv
from tilewright.spec import Tensor


@dataclass(frozen=True)
class WideNormedQKV:
    projections: list[Projection]
    rotary: Rotary
    q_norm: Norm
    k_norm: Norm

    def queries(self, x: Tensor, norm: Norm, positions: Tensor, cache: KVCache) -> Tensor:
        q, k, v = self.heads(x, norm, positions, cache.keys.shape[3])
        write_kv(k, v, cache.keys, cache.values, positions, **cache.destination)
        return q

    def heads(self, x: Tensor, norm: Norm, positions: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
        in_heads = (*x.shape[:2], -1, dim)
        q, k, v = (projection(x, norm) for projection in self.projections)
        q, k = (rms_norm(y, own.weight, eps=own.eps) for y, own in ((q, self.q_norm), (k, self.k_norm)))
        q, k = (rope(y.reshape(in_heads), positions, self.rotary.inv_freq, scale=self.rotary.scale) for y in (q, k))
        return q, k, v.reshape(in_heads)


class OLMoE(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **EXPERT_COUNTS,
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "clip_qkv": None,
    }

    def qkv(self, layer: str) -> QKV:
        if self.config.is_set("clip_qkv"):
            raise self.config.error("clip_qkv is set, and Tilewright cannot clip queries, keys and values")
        return WideNormedQKV(
            [self.qkv_projection(layer, letter) for letter in "qkv"],
            self.rotary,
            self.norm(f"{layer}.self_attn.q_norm", self.heads * self.head_dim),
            self.norm(f"{layer}.self_attn.k_norm", self.kv_heads * self.head_dim),
        )

    def feed_forward(self, layer: str) -> Experts:
        renormalize = self.config.flag("norm_topk_prob")
        return read_experts(self, layer, inner_key="intermediate_size", renormalize=renormalize, default_count=64)
