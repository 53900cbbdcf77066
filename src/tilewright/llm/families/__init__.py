"""One file for each architecture. All but Llama's say only how they differ from it."""

from tilewright.llm.families.granite_moe import GraniteMoE
from tilewright.llm.families.llama import Llama
from tilewright.llm.families.mixtral import Mixtral
from tilewright.llm.families.olmoe import OLMoE
from tilewright.llm.families.qwen3_moe import Qwen3MoE

# By config.json's model_type.
FAMILIES: dict[str, type[Llama]] = {
    "granitemoe": GraniteMoE,
    "llama": Llama,
    "mixtral": Mixtral,
    "olmoe": OLMoE,
    "qwen3_moe": Qwen3MoE,
}
