"""Granite-MoE: experts in every layer, and multipliers on the embedding, scores, residual branches and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tilewright.llm.models.experts import EXPERT_COUNTS, read_experts
from tilewright.llm.models.layers import Attention, Decoder, Experts
from tilewright.llm.models.llama import Llama


class GraniteMoE(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **EXPERT_COUNTS,
        "num_experts_per_tok": 2,
        **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")),
    }

    def decoder(self) -> Decoder:
        return replace(
            super().decoder(),
            embedding_scale=self.config.number("embedding_multiplier", 1),
            logit_scale=1 / self.config.number("logits_scaling", 1),
        )

    def attention(self, layer: str) -> Attention:
        return replace(
            super().attention(layer),
            score_scale=self.config.number("attention_multiplier", 1),
            out_scale=self.config.number("residual_multiplier", 1),
        )

    def feed_forward(self, layer: str) -> Experts:
        # A softmax over the chosen logits is the whole softmax, renormalised.
        experts = read_experts(self, layer, inner_key="intermediate_size", renormalize=True, default_count=8)
        return replace(experts, out_scale=self.config.number("residual_multiplier", 1))
