import numpy as np
from gguf_files import common_keys, renamed, stacked
from tiny_models import Tiny

_GLM = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "intermediate_size": 64,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_V3 = _GLM | {"n_group": 4, "topk_group": 2, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}


def _older_gguf(config, saved):
    """From before llama.cpp absorbed the up-projection."""
    mscale = config["rope_parameters"].get("mscale_all_dim")
    keys = common_keys(config) | {
        "leading_dense_block_count": config["first_k_dense_replace"],
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length": config["v_head_dim"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.scaling.yarn_log_multiplier": mscale and 0.1 * mscale,
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"] or None,
        "expert_gating_func": 2 if config.get("scoring_func") else None,
    }
    tensors = {name.replace("correction_bias", "correction.bias"): array for name, array in stacked(saved).items()}
    return "deepseek2", keys, renamed("deepseek2", tensors)


def _gguf(config, saved):
    architecture, keys, tensors = _older_gguf(config, saved)
    rank = config["kv_lora_rank"]
    for name in [name for name in tensors if "attn_kv_b" in name]:
        heads = tensors.pop(name).reshape(config["num_attention_heads"], -1, rank)
        k, tensors[name.replace("kv_b", "v_b")] = map(np.copy, np.split(heads, [config["qk_nope_head_dim"]], 1))
        tensors[name.replace("kv_b", "k_b")] = np.ascontiguousarray(k.swapaxes(1, 2))
    keys |= {f"attention.{side}_length_mla": keys[f"attention.{side}_length"] for side in ("key", "value")}
    as_one_head = {"head_count_kv": 1, "key_length": rank + config["qk_rope_head_dim"], "value_length": rank}
    return architecture, keys | {f"attention.{key}": value for key, value in as_one_head.items()}, tensors


MODELS = {
    "glm4_moe_lite": Tiny("glm4_moe_lite", _GLM, _gguf, in_software=True),
    "deepseek_v3": Tiny("deepseek_v3", _V3 | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}, _gguf),
    "moonlight": Tiny(
        "deepseek_v3",
        _GLM | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2, "scoring_func": "sigmoid"},
        _older_gguf,
    ),
    "deepseek_v3_halves": Tiny(
        "deepseek_v3",
        _V3
        | {"rope_interleave": False, "first_k_dense_replace": 0, "norm_topk_prob": False, "num_hidden_layers": 2}
        | {"rope_parameters": _YARN | {"mscale": 1.3, "mscale_all_dim": 0.6}},
    ),
}
