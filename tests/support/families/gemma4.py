import numpy as np
from gguf_files import common_keys, renamed
from tiny_models import Tiny

SLIDING, FULL = "sliding_attention", "full_attention"
_DENSE = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "pad_token_id": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 4,
    "final_logit_softcapping": 2.0,
    # With a tied head, a random Gemma soon repeats one token whatever its cache holds.
    "tie_word_embeddings": False,
    "intermediate_size": 64,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 30.0},
        FULL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
    },
}
_LARGE = _DENSE | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_SMALL = _DENSE | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 310,
}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_TOWERS = {
    "vision_config": _SIZES | {"intermediate_size": 8, "num_key_value_heads": 1, "position_embedding_size": 4},
    "audio_config": _SIZES | {"output_proj_dims": 8},
    "tie_word_embeddings": False,
}
_EMBEDDERS = {
    "vision_config": {"mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8, "patch_size": 2},
    "audio_config": {"audio_embed_dim": 8},
    "tie_word_embeddings": False,
}


def _gguf(config, saved):
    layers, shared = config["num_hidden_layers"], config["num_kv_shared_layers"]
    own = [config | config["per_layer_config"].get(str(index), {}) for index in range(layers)]
    dim, local_dim, inner = own[-1]["head_dim"], config["head_dim"], config["intermediate_size"]
    keys = common_keys(config) | {
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config["layer_types"]],
        "expert_used_count": config.get("top_k_experts"),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: dim, f"{key}_swa": local_dim}
    if config["use_double_wide_mlp"]:
        keys["feed_forward_length"] = [inner] * (layers - shared) + [2 * inner] * shared
    if config["attention_k_eq_v"]:
        keys["attention.head_count_kv"] = [each["num_key_value_heads"] for each in own]

    turning = int(dim * config["rope_parameters"][FULL]["partial_rotary_factor"] / 2)
    tensors = {"rope_freqs.weight": np.float32([1] * turning + [1e30] * (dim // 2 - turning))}
    scales = {"router.scale": "ffn_gate_inp", "router.per_expert_scale": "ffn_down_exps"}
    for name, array in saved.items():
        if role := scales.get(name.split(".", 3)[-1]):
            tensors[f"blk.{name.split('.')[2]}.{role}.scale"] = array
        else:
            tensors |= renamed("gemma4", {name if name.endswith((".weight", ".bias")) else f"{name}.weight": array})
    return "gemma4", keys, tensors


MODELS = {
    "gemma4": Tiny("gemma4", _SMALL, _gguf, _TOWERS),
    "gemma4_moe": Tiny("gemma4_text", _LARGE | _EXPERTS | {"hidden_size_per_layer_input": 0}, _gguf),
    "gemma4_unified": Tiny("gemma4_unified", _LARGE, _gguf, _EMBEDDERS),
}
