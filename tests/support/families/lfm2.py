from gguf_files import common_keys, renamed, stacked
from tiny_models import Tiny

_LAYERS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "intermediate_size": 96}
_EXPERTS = {"num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def _gguf(config, saved):
    is_sparse = "num_experts" in config
    keys = common_keys(config) | {
        "attention.head_count_kv": [0 if kind == "conv" else 2 for kind in config["layer_types"]],
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "feed_forward_length": len(saved["model.layers.0.feed_forward.w1.weight"]),
        "shortconv.l_cache": config["conv_L_cache"],
        "leading_dense_block_count": config.get("num_dense_layers"),
        "expert_gating_func": 2 if is_sparse else None,
    }
    tensors = {name + ".bias" * name.endswith("expert_bias"): x.squeeze() for name, x in stacked(saved).items()}
    architecture = "lfm2moe" if is_sparse else "lfm2"
    return architecture, keys, renamed(architecture, tensors)


MODELS = {
    "lfm2": Tiny("lfm2", _LAYERS | {"block_multiple_of": 32}, _gguf),
    "lfm2_moe": Tiny("lfm2_moe", _LAYERS | _EXPERTS, _gguf),
    "lfm2_with_biases": Tiny(
        "lfm2", {"full_attn_idxs": [1], "conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}
    ),
}
