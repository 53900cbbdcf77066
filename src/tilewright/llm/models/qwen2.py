"""Qwen 2 and 2.5: biases on the queries, keys and values, and an optional window on the later layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.llama import Llama, Role, layer_index


class Qwen2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "layer_types": None,
        "max_window_layers": 28,
    }

    def has_bias(self, role: Role) -> bool:
        return role == "qkv"

    def window(self, layer: str) -> int | None:
        if not self.config.flag("use_sliding_window"):
            return None
        # Despite its name, this counts the first layers, which have no window.
        is_late = layer_index(layer) >= self.config.number("max_window_layers", 0, may_be_zero=True)
        return self.config.optional_count("sliding_window") if self.is_sliding(layer, unlisted=is_late) else None
