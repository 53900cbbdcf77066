"""One file for each architecture. All but Llama's say only how they differ from it."""

from tilewright.llm.models.config import Config
from tilewright.llm.models.deepseek_v3 import DeepSeekV3
from tilewright.llm.models.gemma2 import Gemma2
from tilewright.llm.models.gemma3 import Gemma3
from tilewright.llm.models.gemma4 import Gemma4
from tilewright.llm.models.gemma4_unified import Gemma4Unified
from tilewright.llm.models.glm4_moe_lite import GLM4MoELite
from tilewright.llm.models.gpt_oss import GptOss
from tilewright.llm.models.granite import Granite
from tilewright.llm.models.granite_hybrid import GraniteHybrid
from tilewright.llm.models.granite_moe import GraniteMoE
from tilewright.llm.models.lfm2 import LFM2, LFM2MoE
from tilewright.llm.models.llama import Llama
from tilewright.llm.models.ministral3 import Ministral3
from tilewright.llm.models.mistral import Mistral
from tilewright.llm.models.mistral3 import Mistral3
from tilewright.llm.models.mixtral import Mixtral
from tilewright.llm.models.multimodal import text_settings
from tilewright.llm.models.nemotron_h import NemotronH
from tilewright.llm.models.olmoe import OLMoE
from tilewright.llm.models.phi3 import Phi3
from tilewright.llm.models.qwen2 import Qwen2
from tilewright.llm.models.qwen3 import Qwen3
from tilewright.llm.models.qwen3_5 import Qwen3_5
from tilewright.llm.models.qwen3_moe import Qwen3MoE
from tilewright.llm.models.qwen3_next import Qwen3_5MoE, Qwen3Next
from tilewright.llm.models.qwen3_vl import Qwen3VL
from tilewright.llm.models.rotary import check_rotary
from tilewright.llm.models.smollm3 import SmolLM3

# By config.json's model_type.
FAMILIES: dict[str, type[Llama]] = {
    "deepseek_v3": DeepSeekV3,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "gpt_oss": GptOss,
    "glm4_moe_lite": GLM4MoELite,
    "granite": Granite,
    "granitemoe": GraniteMoE,
    "granitemoehybrid": GraniteHybrid,
    "kimi_k2": DeepSeekV3,
    "lfm2": LFM2,
    "lfm2_moe": LFM2MoE,
    "llama": Llama,
    "ministral": Mistral,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mistral3": Mistral3,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "olmoe": OLMoE,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen3_5,
    "qwen3_5_moe": Qwen3_5MoE,
    "qwen3_5_moe_text": Qwen3_5MoE,
    "qwen3_5_text": Qwen3_5,
    "qwen3_moe": Qwen3MoE,
    "qwen3_next": Qwen3Next,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_text": Qwen3VL,
    "smollm3": SmolLM3,
}
# The text models that Mistral 3's text_config may name.
_IN_MISTRAL3 = {"mistral": Mistral3, "ministral3": Ministral3}


def find_family(config: Config) -> tuple[type[Llama], Config]:
    """The family and its text model's settings, with defaults. Bad rotary settings are refused before any download."""
    model_type = config.choice("model_type", FAMILIES, "architecture")
    family = FAMILIES[model_type]
    if model_type == "gemma3" and config.is_set("text_config"):
        # transformers' multimodal class has a head of its own, with no soft cap.
        config = text_settings(config).with_values({"model_type": "gemma3_text", "final_logit_softcapping": None})
    elif model_type == "mistral3":
        config = text_settings(config.with_defaults({"tie_word_embeddings": True}))
        config = config.with_defaults({"model_type": "mistral"})
        family = _IN_MISTRAL3[config.choice("model_type", _IN_MISTRAL3, "text model")]
    elif model_type != "gemma3" and f"{model_type}_text" in FAMILIES:
        config = text_settings(config).with_values({"model_type": f"{model_type}_text"})
    config = family.settings(config)
    check_rotary(config)
    return family, config
