"""The architectures that `patch` knows, and how they differ."""

from typing import Any, NamedTuple

from torch import nn


class Family(NamedTuple):
    # What its classes' names start with.
    prefix: str
    # Gemma's norms add 1 to their weight, and round once, to the input's dtype.
    has_gemma_norm: bool = False
    # Whether q and k are normalised by "head", as a "whole", or not at all.
    qk_norm: str | None = None
    caps_attention: bool = False
    caps_logits: bool = False
    divides_logits: bool = False
    clips_qkv: bool = False


# By the name of the folder in transformers.models.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3", qk_norm="head"),
    "gemma2": Family("Gemma2", has_gemma_norm=True, caps_attention=True, caps_logits=True),
    "gemma3": Family("Gemma3", has_gemma_norm=True, qk_norm="head", caps_logits=True),
    "mixtral": Family("Mixtral"),
    "qwen2_moe": Family("Qwen2Moe"),
    "qwen3_moe": Family("Qwen3Moe", qk_norm="head"),
    "olmoe": Family("Olmoe", qk_norm="whole", clips_qkv=True),
    "granitemoe": Family("GraniteMoe", divides_logits=True),
}
_BY_FILE = {f"transformers.models.{name}.modeling_{name}": family for name, family in FAMILIES.items()}


class Part(NamedTuple):
    """A module of a known family."""

    name: str
    module: Any
    family: Family
    # The class of transformers that it is, or derives from.
    stock: type[nn.Module]

    @property
    def role(self) -> str:
        return self.stock.__name__.removeprefix(self.family.prefix)


def known_parts(model: nn.Module) -> list[Part]:
    """Goes by where a class is defined. Remote code may share a family's names and model type, but not its maths."""
    parts = []
    for name, module in model.named_modules():
        stock = next((each for each in type(module).__mro__ if each.__module__ in _BY_FILE), None)
        if stock is not None:
            parts.append(Part(name, module, _BY_FILE[stock.__module__], stock))
    return parts
