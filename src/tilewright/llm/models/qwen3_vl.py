"""The text of Qwen3-VL, which is Qwen 3 with no window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.config import Config
from tilewright.llm.models.llama import Llama
from tilewright.llm.models.multimodal import Multimodal
from tilewright.llm.models.qwen3 import Qwen3
from tilewright.llm.models.rotary import without_mrope


class Qwen3VL(Multimodal, Qwen3):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
    }

    @classmethod
    def settings(cls, config: Config) -> Config:
        return without_mrope(super().settings(config))
