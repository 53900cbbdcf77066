"""Gemma 3, alone or beside a vision tower: Gemma 2 with normalised queries and keys, and two rotary tables."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from tilewright.llm.models.config import Config
from tilewright.llm.models.gemma2 import Gemma2
from tilewright.llm.models.layers import QKV, FusedQKV, Rotary
from tilewright.llm.models.llama import FULL, SLIDING
from tilewright.llm.models.multimodal import Multimodal
from tilewright.llm.models.rotary import check_rotary

_LOCAL_ROTARY = "local_rope_parameters"


class Gemma3(Multimodal, Gemma2):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma2.DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    }

    @classmethod
    def settings(cls, config: Config) -> Config:
        """The usual rotary keys are left describing the global layers, which alone `rope_scaling` reaches."""
        config = super().settings(config)
        rope = config.section("rope_parameters")
        full = {**rope.section(FULL).values, **config.section("rope_scaling").values}
        for key, value in rope.values.items():
            # transformers would drop it without a word, and nothing says which layers it is for.
            if key not in (FULL, SLIDING) and value not in (None, "default", full.get(key, config.values.get(key))):
                raise config.error(f"rope_parameters.{key} names no type of layer; move it under {FULL} or {SLIDING}")
        config = config.with_values(
            {
                "rope_parameters": full,
                "rope_scaling": None,
                "original_max_position_embeddings": None,
                _LOCAL_ROTARY: {"rope_theta": config.number("rope_local_base_freq"), **rope.section(SLIDING).values},
                # The head norms took this cap's place, and transformers ignores the key.
                "attn_logit_softcapping": None,
            }
        )
        check_rotary(local_settings(config))
        return config

    def qkv(self, layer: str) -> QKV:
        # This comes first, since its shape checks the head's size, for which the frequencies are then allocated.
        projection = self.qkv_projection(layer, "qkv")
        rotary = self.rotary if self.window(layer) is None else self._local_rotary
        return FusedQKV(projection, rotary, *self.head_norms(layer))

    def window_period(self) -> int:
        return self.config.count("sliding_window_pattern", 6)

    @cached_property
    def _local_rotary(self) -> Rotary:
        return self.rotary_for(local_settings(self.config))


def local_settings(config: Config) -> Config:
    return config.with_values({"rope_parameters": config.values[_LOCAL_ROTARY]})
