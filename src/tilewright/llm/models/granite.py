"""Granite: Llama with multipliers on the embedding, scores, residual branches and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tilewright.llm.models.layers import Attention, Decoder, GatedMLP
from tilewright.llm.models.llama import Llama


class Granite(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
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

    def mlp(self, layer: str, norm_name: str, inner: int | None = None) -> GatedMLP:
        return replace(super().mlp(layer, norm_name, inner), out_scale=self.config.number("residual_multiplier", 1))
