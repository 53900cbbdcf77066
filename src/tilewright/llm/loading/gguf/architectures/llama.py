"""Llama, and the architectures that differ from it by a few keys."""

from tilewright.llm.loading.gguf.architectures.common import (
    Architecture,
    Values,
    experts,
    interleaved_heads,
    trained_length,
)
from tilewright.llm.loading.gguf.keys import Keys


def _llama(model: Keys, _: Values) -> Values:
    """Mistral and Mixtral go by this name too."""
    window = model.optional("attention.sliding_window")
    if model.optional("expert_count"):
        model.require("expert_weights_norm", True)
        return {"model_type": "mixtral", "sliding_window": window, **experts(model)}
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _mistral3(model: Keys, values: Values) -> Values:
    """Mistral Small 3 goes by this name too, and is Ministral 3 with neither YaRN nor growing queries."""
    own = {
        "llama_4_scaling_beta": model.optional("attention.temperature_scale"),
        "original_max_position_embeddings": trained_length(model),
        # The converter drops mscale, which llama.cpp takes for 1.
        "mscale": 1,
        "mscale_all_dim": model.optional("rope.scaling.yarn_log_multiplier"),
    }
    window = model.optional("attention.sliding_window")
    return {"rope_scaling": own | (values["rope_scaling"] or {}), "sliding_window": window}


def _smollm3(model: Keys, values: Values) -> Values:
    """In a file with no pattern every fourth layer skips RoPE, which is the family's default too."""
    key, layers = "attention.rope_pattern", values["num_hidden_layers"]
    if (rotates := model.get(key)) is None:
        return {}
    if not isinstance(rotates, list) or len(rotates) != layers or any(each not in (0, 1) for each in rotates):
        raise model.error(f"{model.full(key)} must be true or false for each of the {layers} layers")
    return {"no_rope_layers": list(map(int, rotates))}


def _olmoe(model: Keys, _: Values) -> Values:
    return {
        **experts(model),
        "norm_topk_prob": model.flag("expert_weights_norm"),
        "clip_qkv": model.optional("attention.clamp_kqv"),
    }


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaved_heads),
    "mistral3": Architecture("ministral3", _mistral3, interleaved_heads),
    "olmoe": Architecture("olmoe", _olmoe),
    "smollm3": Architecture("smollm3", _smollm3, interleaved_heads),
}
