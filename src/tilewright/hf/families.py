"""The architectures that `patch` knows, and how they differ."""

from typing import Any, NamedTuple

from torch import nn


class Family(NamedTuple):
    """A pickled model holds these by position, so a new field goes last."""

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
    # Whether a norm's result has its input's dtype, however wide its weight is.
    norm_keeps_dtype: bool = False
    # Gemma normalises each branch's output too.
    has_post_norms: bool = False
    # Whether the head's cap holds with a vision tower too.
    always_caps: bool = False
    # Whether q_proj also gives a gate for attention's output.
    gates_attention: bool = False
    has_latent: bool = False


_GEMMA = Family("Gemma", has_gemma_norm=True, caps_logits=True, has_post_norms=True)
_GEMMA4 = _GEMMA._replace(has_gemma_norm=False, norm_keeps_dtype=True, qk_norm="head", always_caps=True)
_QWEN3_NEXT = Family("Qwen3Next", has_gemma_norm=True, qk_norm="head", gates_attention=True)


# By the name of the folder in transformers.models.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "ministral": Family("Ministral"),
    "ministral3": Family("Ministral3"),
    "mistral3": Family("Mistral3"),
    "phi3": Family("Phi3"),
    "smollm3": Family("SmolLM3"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3", qk_norm="head"),
    "qwen3_vl": Family("Qwen3VL", qk_norm="head"),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5": _QWEN3_NEXT._replace(prefix="Qwen3_5"),
    "qwen3_5_moe": _QWEN3_NEXT._replace(prefix="Qwen3_5Moe"),
    "gemma2": _GEMMA._replace(prefix="Gemma2", caps_attention=True),
    "gemma3": _GEMMA._replace(prefix="Gemma3", qk_norm="head"),
    "gemma4": _GEMMA4._replace(prefix="Gemma4"),
    "gemma4_unified": _GEMMA4._replace(prefix="Gemma4Unified"),
    "mixtral": Family("Mixtral"),
    "qwen2_moe": Family("Qwen2Moe"),
    "qwen3_moe": Family("Qwen3Moe", qk_norm="head"),
    "olmoe": Family("Olmoe", qk_norm="whole", clips_qkv=True),
    "granitemoe": Family("GraniteMoe", divides_logits=True),
    "granite": Family("Granite", divides_logits=True),
    "granitemoehybrid": Family("GraniteMoeHybrid", divides_logits=True),
    "gpt_oss": Family("GptOss", norm_keeps_dtype=True),
    "deepseek_v3": Family("DeepseekV3", has_latent=True),
    "glm4_moe_lite": Family("Glm4MoeLite", has_latent=True),
    "lfm2": Family("Lfm2", qk_norm="head"),
    "lfm2_moe": Family("Lfm2Moe", qk_norm="head"),
    "nemotron_h": Family("NemotronH", norm_keeps_dtype=True),
}
_BY_FILE = {f"transformers.models.{name}.modeling_{name}": family for name, family in FAMILIES.items()}
# In transformers 5.17, Nemotron-H has Zamba2's gated norm.
_BORROWED = {"transformers.models.zamba2.modeling_zamba2.Zamba2RMSNormGated": Family("Zamba2", norm_keeps_dtype=True)}


class Part(NamedTuple):
    """A module of a known family."""

    name: str
    module: Any
    family: Family
    # The class of transformers that it is, or derives from.
    stock: type[nn.Module]

    @property
    def role(self) -> str:
        """Its class's name, less its family's. Those of a vision or audio tower keep that word."""
        return self.stock.__name__.removeprefix(self.family.prefix).removeprefix("Text")


def known_parts(model: nn.Module) -> list[Part]:
    """Goes by where a class is defined. Remote code may share a family's names and model type, but not its maths."""
    parts = []
    for name, module in model.named_modules():
        for stock in type(module).__mro__:
            if family := _BY_FILE.get(stock.__module__) or _BORROWED.get(f"{stock.__module__}.{stock.__name__}"):
                parts.append(Part(name, module, family, stock))
                break
    return parts
