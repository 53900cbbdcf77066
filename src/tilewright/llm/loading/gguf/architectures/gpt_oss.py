"""gpt-oss. No key holds its SwiGLU's limit or alpha, so those are the published models', as in llama.cpp."""

from tilewright.llm.loading.gguf.architectures.common import Architecture, Values, experts
from tilewright.llm.loading.gguf.architectures.gemma import layer_types
from tilewright.llm.loading.gguf.keys import Keys


def _settings(model: Keys, values: Values) -> Values:
    model.require("rope.freq_base_swa", values["rope_theta"])
    scaling = values["rope_scaling"] or {"rope_type": "default"}
    if scaling["rope_type"] == "yarn":
        # Older files lack the key, and the models were trained without truncation.
        scaling |= {"truncate": model.flag("rope.scaling.yarn_truncate", False)}
    return {
        **experts(model),
        "intermediate_size": model.count("expert_feed_forward_length", values["intermediate_size"]),
        "sliding_window": model.count("attention.sliding_window"),
        "layer_types": layer_types(model, values["num_hidden_layers"], period=2),
        "rope_scaling": scaling,
    }


_NAMES = {"post_attention_norm": "post_attention_layernorm", "attn_sinks.weight": "self_attn.sinks"}
ARCHITECTURES = {"gpt-oss": Architecture("gpt_oss", _settings, names=_NAMES)}
