"""Gemma 4 E2B and E4B, which have per-layer embeddings, 26B-A4B, which has experts beside each MLP, and 31B."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from tilewright.llm.models.experts import Router, read_stacks
from tilewright.llm.models.gemma4_layers import (
    EmbeddingGate,
    Gemma4Decoder,
    Gemma4FeedForward,
    ParallelExperts,
    PerLayerEmbeddings,
)
from tilewright.llm.models.gemma4_unified import Gemma4Unified
from tilewright.ops.moe.contract import Routing
from tilewright.ops.norm.contract import Norm

_PER_LAYER = "hidden_size_per_layer_input"
# Gemma 4's longest context, which a trainer may pack into one pass.
_MOST_TOKENS = 1 << 18


class Gemma4(Gemma4Unified):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma4Unified.DEFAULTS,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        _PER_LAYER: 256,
        **dict.fromkeys(("enable_moe_block", "num_experts", "top_k_experts")),
        **dict.fromkeys(("moe_intermediate_size", "expert_intermediate_size")),
    }

    def decoder(self) -> Gemma4Decoder:
        decoder = super().decoder()
        if not self.config.values[_PER_LAYER]:
            return decoder
        count, width = len(decoder.layers), self.config.count(_PER_LAYER)
        rows = self.config.count("vocab_size_per_layer_input")
        per_layer = PerLayerEmbeddings(
            self.weights.tensor(f"{self.root}.embed_tokens_per_layer.weight", (rows, count * width)),
            self.weights.linear(f"{self.root}.per_layer_model_projection", (count * width, self.width)),
            self.norm(f"{self.root}.per_layer_projection_norm", width),
            [self._gate(f"{self.root}.layers.{index}", width) for index in range(count)],
            self.weights.constant(count * np.arange(_MOST_TOKENS, dtype=np.int32)),
        )
        return replace(decoder, per_layer=per_layer)

    def feed_forward(self, layer: str) -> Gemma4FeedForward:
        dense = super().feed_forward(layer)
        return replace(dense, experts=self._experts(layer)) if self.config.flag("enable_moe_block") else dense

    def stream_scale(self, layer: str) -> float:
        """A layer that ends with its embedding is scaled after that."""
        return 1.0 if self.config.values[_PER_LAYER] else super().stream_scale(layer)

    def _gate(self, layer: str, width: int) -> EmbeddingGate:
        gate = self.weights.linear(f"{layer}.per_layer_input_gate", (width, self.width))
        out = self.weights.linear(f"{layer}.per_layer_projection", (self.width, width))
        norm = self.norm(f"{layer}.post_per_layer_input_norm")
        return EmbeddingGate(gate, self.activation, out, norm, super().stream_scale(layer))

    def _experts(self, layer: str) -> ParallelExperts:
        config, weights = self.config, self.weights
        count, top_k = config.count("num_experts"), config.count("top_k_experts")
        if top_k > count:
            raise config.error(f"top_k_experts is {top_k}, but there are only {count} experts")
        norm = self.norm(f"{layer}.pre_feedforward_layernorm_2")
        gain = weights.computed(f"{layer}.router.scale", (self.width,), lambda scale: scale * self.width**-0.5)
        scales = weights.computed(f"{layer}.router.per_expert_scale", (count,))
        router = Router(weights.linear(f"{layer}.router.proj", (count, self.width)), Routing(top_k), scales=scales)
        inner = config.count("moe_intermediate_size", config.optional_count("expert_intermediate_size"))
        gate_up, down = read_stacks(weights, layer, count, self.width, inner)
        mlp_norm, out_norm = (self.norm(f"{layer}.post_feedforward_layernorm_{side}") for side in (1, 2))
        return ParallelExperts(norm, router, gate_up, down, self.activation, Norm(gain, norm.eps), out_norm, mlp_norm)
