"""Gemma 2: `1 + w` norms on both sides of each branch, soft caps, and a window on every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import Attention, Decoder, FeedForward
from tilewright.llm.models.llama import Llama, Role, layer_index
from tilewright.ops.norm.contract import Norm


class Gemma2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "eos_token_id": 1,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        **dict.fromkeys(("layer_types", "hidden_activation", "use_bidirectional_attention")),
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }

    @classmethod
    def settings(cls, config: Config) -> Config:
        if config.flag("use_bidirectional_attention"):
            raise config.error("use_bidirectional_attention is set: this model embeds text, and cannot generate it")
        # Some files also have a hidden_act, which is wrong and which transformers ignores.
        activation = config.values.get("hidden_activation") or "gelu_pytorch_tanh"
        return super().settings(config).with_values({"hidden_act": activation})

    def decoder(self) -> Decoder:
        return replace(
            super().decoder(),
            embedding_scale=self.width**0.5,
            logit_softcap=self.config.optional_number("final_logit_softcapping"),
            # Trained Gemmas carry values past float16's range from layer to layer.
            residual_dtype="float32",
        )

    def attention(self, layer: str) -> Attention:
        return replace(
            super().attention(layer),
            score_scale=self.config.number("query_pre_attn_scalar") ** -0.5,
            softcap=self.config.optional_number("attn_logit_softcapping"),
            out_norm=self.norm(f"{layer}.post_attention_layernorm"),
        )

    def feed_forward(self, layer: str) -> FeedForward:
        mlp = self.mlp(layer, "pre_feedforward_layernorm")
        return replace(mlp, out_norm=self.norm(f"{layer}.post_feedforward_layernorm"))

    def window(self, layer: str) -> int | None:
        is_sliding = self.is_sliding(layer, unlisted=(layer_index(layer) + 1) % self.window_period() != 0)
        return self.config.count("sliding_window") if is_sliding else None

    def window_period(self) -> int:
        """One layer in this many has no window."""
        return 2

    def has_bias(self, role: Role) -> bool:
        return role in ("qkv", "out") and self.config.flag("attention_bias")

    def norm(self, name: str, width: int | None = None) -> Norm:
        return super().norm(name, width)._replace(weight_offset=1.0)
