import numpy as np
from gguf_files import common_keys, renamed, stacked
from tiny_models import Tiny

_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
_HYBRID = {
    "num_hidden_layers": 4,
    "intermediate_size": 64,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64, "patch_size": 2}


def _gguf(config, saved):
    is_next = config["model_type"] == "qwen3_next"
    architecture = "qwen3next" if is_next else "qwen35moe" if "num_experts" in config else "qwen35"
    heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    value_heads, value_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    keys = common_keys(config) | {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": key_dim,
        "ssm.group_count": heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * value_dim,
        "full_attention_interval": 4,
        "rope.dimension_count": config["head_dim"] // 4,
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "n_deepstack_layers": None,
    }

    def tiled(array, first=0):
        values = array[first:].reshape(heads, value_heads // heads, -1).swapaxes(0, 1).reshape(array[first:].shape)
        return array if is_next else np.concatenate([array[:first], values])

    tensors = {}
    for name, array in stacked(saved).items():
        role = name.partition("linear_attn.")[2].removesuffix(".weight")
        if role == "in_proj_qkvz":
            ends = np.cumsum([key_dim, key_dim, value_heads // heads * value_dim])
            *qkv, z = (
                x.reshape(-1, array.shape[1]) for x in np.split(array.reshape(heads, -1, array.shape[1]), ends, 1)
            )
            tensors[name.replace("qkvz", "qkv")], tensors[name.replace("qkvz", "z")] = np.concatenate(qkv), z
        elif role in ("in_proj_qkv", "conv1d"):
            tensors[name] = tiled(array.squeeze(), 2 * heads * key_dim)
        elif role == "out_proj":
            tensors[name] = tiled(array.T).T
        elif role not in ("", "norm"):
            tensors[name.replace("dt_bias", "dt_proj.bias")] = tiled(-np.exp(array) if role == "A_log" else array)
        else:
            tensors[name] = array + 1 if name.endswith("norm.weight") and not role else array
    return architecture, keys, renamed(architecture, tensors)


MODELS = {
    "qwen3_5": Tiny("qwen3_5", _HYBRID, _gguf, {"vision_config": _TOWER}, in_software=True),
    "qwen3_5_moe": Tiny("qwen3_5_moe", _HYBRID | _EXPERTS, _gguf, {"vision_config": _TOWER}),
    "qwen3_next": Tiny("qwen3_next", _HYBRID | _EXPERTS | {"rope_parameters": _ROPE}, _gguf),
    "qwen3_next_with_dense_layers": Tiny(
        "qwen3_next", _HYBRID | _EXPERTS | {"rope_parameters": _ROPE, "decoder_sparse_step": 2, "norm_topk_prob": False}
    ),
    "qwen3_5_text": Tiny(
        "qwen3_5_text",
        _HYBRID
        | {
            "layer_types": ["full_attention", "linear_attention"] * 2,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
}
