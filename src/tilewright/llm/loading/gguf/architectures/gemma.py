"""Gemma 2 and 3. Most of what sets them apart is built into llama.cpp, and in no key."""

from tilewright.llm.loading.gguf.architectures.common import Architecture, Values, plus_one
from tilewright.llm.loading.gguf.keys import Keys
from tilewright.llm.models.llama import FULL, SLIDING

NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _gemma2(model: Keys, values: Values) -> Values:
    model.require("rope.freq_base_swa", values["rope_theta"])
    return {
        **_gemma(model, values, model.optional("attention.sliding_window", 4096), period=2, layers_of_27b=46),
        "attn_logit_softcapping": model.optional("attn_logit_softcapping", 50),
        "final_logit_softcapping": model.optional("final_logit_softcapping", 30),
    }


def _gemma3(model: Keys, values: Values) -> Values:
    """Ollama's converter has names of its own for the two rotary bases, and left out the scaling of 4B, 12B and 27B."""
    is_large = values["num_hidden_layers"] in (34, 48, 62) or values["max_position_embeddings"] >= 131072
    is_ollamas = model.get("mm.tokens_per_image") or model.get("vision.block_count")
    is_stated = model.get("rope.scaling.type") or model.get("rope.scaling.factor")
    scaling = {"rope_type": "linear", "factor": 8} if is_large and is_ollamas and not is_stated else None
    # The head norms took this cap's place, and llama.cpp ignores the key.
    model.get("attn_logit_softcapping")
    return {
        **_gemma(model, values, model.optional("attention.sliding_window"), period=6, layers_of_27b=62),
        "rope_scaling": values["rope_scaling"] or scaling,
        "rope_theta": model.number("rope.freq_base", model.number("rope.global.freq_base", 1e6)),
        "rope_local_base_freq": model.number("rope.freq_base_swa", model.number("rope.local.freq_base", 1e4)),
        "final_logit_softcapping": model.optional("final_logit_softcapping"),
    }


def layer_types(model: Keys, layers: int, period: int) -> list[str]:
    pattern = "attention.sliding_window_pattern"
    is_windowed = model.get(pattern)
    if not isinstance(is_windowed, list):
        period = model.count(pattern, period)
        is_windowed = [(index + 1) % period != 0 for index in range(layers)]
    if len(is_windowed) != layers:
        raise model.error(f"{model.full(pattern)} has {len(is_windowed)} entries, for {layers} layers")
    return [SLIDING if each else FULL for each in is_windowed]


def _gemma(model: Keys, values: Values, window: float | None, period: int, layers_of_27b: int) -> Values:
    layers = values["num_hidden_layers"]
    # The converter stores no query scale. The one size that differs is known by its depth.
    scalar = values["hidden_size"] / values["num_attention_heads"] if layers == layers_of_27b else values["head_dim"]
    scale = model.optional("attention.scale")
    return {
        "sliding_window": window,
        "layer_types": [each if window else FULL for each in layer_types(model, layers, period)],
        "query_pre_attn_scalar": scale**-2 if scale else scalar,
    }


ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _gemma2, plus_one, NORMS),
    "gemma3": Architecture("gemma3_text", _gemma3, plus_one, NORMS),
}
