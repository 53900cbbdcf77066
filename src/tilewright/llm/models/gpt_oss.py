"""gpt-oss: sinks, a window in every other layer, and biased experts with a clamped SwiGLU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tilewright.llm.models.config import Config
from tilewright.llm.models.experts import EXPERT_COUNTS, Experts, read_experts
from tilewright.llm.models.layers import Attention
from tilewright.llm.models.llama import Llama, layer_index
from tilewright.ops.moe.contract import ClampedSwiGLU

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class GptOss(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        **EXPERT_COUNTS,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
        "layer_types": None,
        # OpenAI's own names for two settings that are read under transformers'.
        **dict.fromkeys(("experts_per_token", "initial_context_length")),
    }

    @classmethod
    def settings(cls, config: Config) -> Config:
        is_stated = config.is_set("rope_parameters") or config.is_set("rope_scaling")
        return super().settings(config if is_stated else config.with_values({"rope_parameters": _YARN}))

    def attention(self, layer: str) -> Attention:
        sinks = self.weights.computed(f"{layer}.self_attn.sinks", (self.heads,))
        return replace(super().attention(layer), sinks=sinks)

    def window(self, layer: str) -> int | None:
        return self.config.count("sliding_window") if self.is_sliding(layer, layer_index(layer) % 2 == 0) else None

    def feed_forward(self, layer: str) -> Experts:
        # A softmax over the chosen logits is the whole softmax, renormalised.
        experts = read_experts(
            self, layer, inner_key="intermediate_size", renormalize=True, default_count=128, has_biases=True
        )
        return replace(experts, activation=ClampedSwiGLU(*map(self.config.number, ("swiglu_limit", "swiglu_alpha"))))
