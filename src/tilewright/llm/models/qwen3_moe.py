"""Qwen3-MoE: a norm on each head of the queries and keys, and experts in some layers or all."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.config import Config
from tilewright.llm.models.experts import EXPERT_COUNTS, read_experts
from tilewright.llm.models.layers import QKV, FeedForward, FusedQKV
from tilewright.llm.models.llama import Llama, layer_index


class Qwen3MoE(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **EXPERT_COUNTS,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "mlp_only_layers": None,
        "decoder_sparse_step": 1,
    }

    def qkv(self, layer: str) -> QKV:
        return FusedQKV(self.qkv_projection(layer, "qkv"), self.rotary, *self.head_norms(layer))

    def window(self, layer: str) -> int | None:
        return self.config.optional_count("sliding_window") if self.config.flag("use_sliding_window") else None

    def feed_forward(self, layer: str) -> FeedForward:
        if is_dense(self.config, layer):
            return super().feed_forward(layer)
        renormalize = self.config.flag("norm_topk_prob")
        return read_experts(self, layer, inner_key="moe_intermediate_size", renormalize=renormalize, default_count=128)


def is_dense(config: Config, layer: str) -> bool:
    index = layer_index(layer)
    return index in config.integers("mlp_only_layers") or (index + 1) % config.count("decoder_sparse_step", 1) != 0
