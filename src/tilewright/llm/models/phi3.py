"""Phi-3 and Phi-4: fused projections, RoPE on part of a head, and LongRoPE as far as its short factors reach."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import Projection
from tilewright.llm.models.llama import Llama, Role
from tilewright.llm.models.rotary import allow_partial, limit_context, replace_rotary, stated_rotary

# Older files call LongRoPE by the last two names.
_ROTARY_TYPES = ("default", "longrope", "su", "yarn")


class Phi3(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    @classmethod
    def settings(cls, config: Config) -> Config:
        config = allow_partial(super().settings(config))
        rope = stated_rotary(config)
        if rope.choice("rope_type", _ROTARY_TYPES, "rotary type") == "default":
            return config
        trained = config.count("original_max_position_embeddings")
        stretch = rope.number("factor", config.count("max_position_embeddings") / trained)
        scale = rope.number("attention_factor", math.sqrt(1 + math.log(max(stretch, 1), max(trained, 2))))
        short = {"factors": rope.numbers("short_factor"), "attention_factor": scale}
        config = replace_rotary(config, {"rope_type": "factors", "short_factor": None, "long_factor": None, **short})
        # transformers then drops its cache and starts again, since every earlier key changes.
        return limit_context(config, trained, "LongRoPE changes the frequencies of the whole sequence")

    def has_bias(self, role: Role) -> bool:
        return False

    def window(self, layer: str) -> int | None:
        return self.config.optional_count("sliding_window")

    def qkv_projection(self, layer: str, letters: str) -> Projection:
        rows = (self.heads + 2 * self.kv_heads) * self.head_dim
        return self.projection({f"{layer}.self_attn.qkv_proj": rows}, self.width, "qkv")

    def gate_up_projection(self, layer: str, inner: int) -> Projection:
        return self.projection({f"{layer}.mlp.gate_up_proj": 2 * inner}, self.width, "gate_up")
