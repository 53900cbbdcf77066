"""Mistral Small 3.1 and later: Mistral beside a vision tower, with a window on every layer or on none."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tilewright.llm.models.mistral import Mistral
from tilewright.llm.models.multimodal import Multimodal


class Mistral3(Multimodal, Mistral):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {key: x for key, x in Mistral.DEFAULTS.items() if key != "layer_types"}

    def window(self, layer: str) -> int | None:
        return self.config.optional_count("sliding_window")
