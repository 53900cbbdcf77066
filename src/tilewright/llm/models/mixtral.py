"""Mixtral: experts in every layer, and an optional window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.experts import EXPERT_COUNTS, Experts, read_experts
from tilewright.llm.models.llama import Llama


class Mixtral(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **EXPERT_COUNTS,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
        "sliding_window": None,
    }

    def window(self, layer: str) -> int | None:
        return self.config.optional_count("sliding_window")

    def feed_forward(self, layer: str) -> Experts:
        return read_experts(self, layer, inner_key="intermediate_size", renormalize=True, default_count=8)
