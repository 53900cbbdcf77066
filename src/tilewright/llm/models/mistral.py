"""Mistral and Ministral: a window on every layer, on those that `layer_types` names, or on none."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.llama import Llama, Role


class Mistral(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "layer_types": None,
    }

    def has_bias(self, role: Role) -> bool:
        return False

    def window(self, layer: str) -> int | None:
        return self.config.optional_count("sliding_window") if self.is_sliding(layer, unlisted=True) else None
