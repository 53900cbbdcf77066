"""Granite-MoE: Granite with experts in every layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tilewright.llm.models.experts import EXPERT_COUNTS, Experts, read_experts
from tilewright.llm.models.granite import Granite


class GraniteMoE(Granite):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {**Granite.DEFAULTS, **EXPERT_COUNTS, "num_experts_per_tok": 2}

    def feed_forward(self, layer: str) -> Experts:
        # A softmax over the chosen logits is the whole softmax, renormalised.
        experts = read_experts(self, layer, inner_key="intermediate_size", renormalize=True, default_count=8)
        return replace(experts, out_scale=self.config.number("residual_multiplier", 1))
