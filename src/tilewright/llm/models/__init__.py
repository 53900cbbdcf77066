"""One file for each architecture. All but Llama's say only how they differ from it."""

from tilewright.llm.models.config import Config
from tilewright.llm.models.gemma2 import Gemma2
from tilewright.llm.models.gemma3 import Gemma3
from tilewright.llm.models.granite_moe import GraniteMoE
from tilewright.llm.models.llama import Llama
from tilewright.llm.models.mistral import Mistral
from tilewright.llm.models.mixtral import Mixtral
from tilewright.llm.models.olmoe import OLMoE
from tilewright.llm.models.qwen2 import Qwen2
from tilewright.llm.models.qwen3 import Qwen3
from tilewright.llm.models.qwen3_moe import Qwen3MoE
from tilewright.llm.models.rotary import check_rotary

# By config.json's model_type.
FAMILIES: dict[str, type[Llama]] = {
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "granitemoe": GraniteMoE,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "olmoe": OLMoE,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3MoE,
}
# What a multimodal configuration decides for the text model inside it.
_OUTER_KEYS = ("eos_token_id", "tie_word_embeddings")


def find_family(config: Config) -> tuple[type[Llama], Config]:
    """The family and its text model's settings, with defaults. Bad rotary settings are refused before any download."""
    model_type = config.choice("model_type", FAMILIES, "architecture")
    if model_type == "gemma3" and config.is_set("text_config"):
        outer = {key: config.values[key] for key in _OUTER_KEYS if config.is_set(key)}
        # transformers' multimodal class has a head of its own, with no soft cap.
        outer |= {"model_type": "gemma3_text", "final_logit_softcapping": None}
        config = config.section("text_config").with_values(outer)
    family = FAMILIES[model_type]
    config = family.settings(config)
    check_rotary(config)
    return family, config
