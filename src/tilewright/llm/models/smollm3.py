"""SmolLM3: Llama, with some layers that skip RoPE and may have a window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.layers import QKV, FusedQKV
from tilewright.llm.models.llama import Llama, layer_index


class SmolLM3(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        **dict.fromkeys(("no_rope_layers", "no_rope_layer_interval")),
        **dict.fromkeys(("use_sliding_window", "sliding_window", "layer_types")),
    }

    def qkv(self, layer: str) -> QKV:
        return FusedQKV(self.qkv_projection(layer, "qkv"), self.rotary if self._rotates(layer) else self.no_rotary)

    def window(self, layer: str) -> int | None:
        unlisted = self.config.flag("use_sliding_window") and not self._rotates(layer)
        return self.config.optional_count("sliding_window") if self.is_sliding(layer, unlisted) else None

    def _rotates(self, layer: str) -> bool:
        index = layer_index(layer)
        if not self.config.is_set("no_rope_layers"):
            return (index + 1) % self.config.count("no_rope_layer_interval", 4) != 0
        # Despite the name, a 1 marks a layer that rotates.
        flags = self.config.integers("no_rope_layers")
        if index >= len(flags):
            raise self.config.error(f"no_rope_layers has no entry for layer {index}")
        return flags[index] != 0
