"""Qwen3-Next and Qwen3.5-MoE: Qwen 3.5 with experts, and a shared one that has a gate of its own."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.experts import EXPERT_COUNTS, read_experts
from tilewright.llm.models.layers import FeedForward
from tilewright.llm.models.qwen3_5 import Qwen3_5
from tilewright.llm.models.qwen3_moe import is_dense


class Qwen3Next(Qwen3_5):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Qwen3_5.DEFAULTS,
        **EXPERT_COUNTS,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "mlp_only_layers": None,
        "decoder_sparse_step": 1,
    }

    def feed_forward(self, layer: str) -> FeedForward:
        config = self.config
        if is_dense(config, layer):
            return super().feed_forward(layer)
        return read_experts(
            self, layer, inner_key="moe_intermediate_size", renormalize=config.flag("norm_topk_prob"),
            default_count=self.DEFAULTS["num_experts"], shared_inner=config.count("shared_expert_intermediate_size"),
            has_shared_gate=True,
        )  # fmt: skip


class Qwen3_5MoE(Qwen3Next):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Qwen3Next.DEFAULTS,
        "vocab_size": 248320,
        "num_hidden_layers": 40,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    # transformers ignores the key here, and other programs obey it.
    FIXED: ClassVar[Mapping[str, tuple[Any, ...]]] = {**Qwen3_5.FIXED, "norm_topk_prob": (True,)}
