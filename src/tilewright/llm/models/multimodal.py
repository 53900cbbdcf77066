"""The text model of a checkpoint that also has a vision tower."""

from typing import ClassVar

from tilewright.llm.models.config import Config
from tilewright.llm.models.llama import Llama

_TOWERS = ("vision_tower.", "multi_modal_projector.", "visual.")
# What a multimodal configuration decides for the text model inside it.
_OUTER_KEYS = ("eos_token_id", "tie_word_embeddings")


class Multimodal(Llama):
    IGNORED: ClassVar[tuple[str, ...]] = (*_TOWERS, *(f"model.{tower}" for tower in _TOWERS))
    ROOTS = ("model", "language_model.model", "model.language_model", "model.language_model.model", "language_model")
    HEADS = ("lm_head.weight", "language_model.lm_head.weight")


def text_settings(config: Config) -> Config:
    if not config.is_set("text_config"):
        raise config.error("text_config is missing, so the text model is unknown")
    outer = {key: config.values[key] for key in _OUTER_KEYS if config.is_set(key)}
    return config.section("text_config").with_values(outer)
