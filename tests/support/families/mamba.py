import inspect

import numpy as np
from gguf_files import common_keys, interleaved, renamed, stacked
from tiny_models import Tiny
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridRMSNormGated

# transformers 5.17 normalises over all groups together, unlike Mamba-2, llama.cpp and later releases.
_GROUPS = 1 + ("group_size" in inspect.signature(GraniteMoeHybridRMSNormGated).parameters)
_GRANITE = {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "intermediate_size": 32,
    "shared_intermediate_size": 64,
    "num_local_experts": 4,
    "mamba_n_heads": 2,
    "mamba_d_state": 16,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
_NEMOTRON = {"head_dim": 32, "intermediate_size": 64, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2}
_NEMOTRON |= {"ssm_state_size": 16, "n_routed_experts": 4, "routed_scaling_factor": 2.5}
_NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}


def _with_mamba(architecture, keys, saved, config, taps, state, groups, heads, inner):
    sizes = {"conv_kernel": taps, "state_size": state, "group_count": groups, "time_step_rank": heads}
    keys |= {f"ssm.{key}": value for key, value in (sizes | {"inner_size": inner}).items()}
    keys["attention.head_count_kv"] = [2 * ("full" in kind) for kind in config["layer_types"]]
    tensors = {}
    for name, array in saved.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            array = interleaved(array, 4 if "q_proj" in name else 2)
        elif name.endswith((".A_log", ".D")):
            array = (array if name.endswith("D") else -np.exp(array))[:, None]
        elif name.endswith(("mamba.norm.weight", "mixer.norm.weight")):
            array = array.reshape(groups, -1)
        elif name.endswith("conv1d.weight"):
            array = array.squeeze()
        tensors[name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")] = array
    return architecture, keys | {"rope.scaling.finetuned": False}, renamed(architecture, tensors)


def _granite(config, saved):
    block = "mlp.shared_expert" if config["num_local_experts"] else "mlp"
    for name in [name for name in saved if "shared_mlp" in name]:
        roles = ("gate", "up") if "input" in name else ("down",)
        for role, part in zip(roles, np.split(saved.pop(name), len(roles)), strict=True):
            saved[f"{name.partition('.shared_mlp')[0]}.{block}.{role}_proj.weight"] = part
    keys = common_keys(config) | {"expert_shared_feed_forward_length": config["shared_intermediate_size"]}
    sizes = (config[f"mamba_{key}"] for key in ("d_conv", "d_state", "n_groups", "n_heads"))
    return _with_mamba("granitehybrid", keys, stacked(saved), config, *sizes, 2 * config["hidden_size"])


def _nemotron(config, saved):
    config["layer_types"] = types = config["layers_block_type"]
    keys = common_keys(
        config | {"num_hidden_layers": len(types), "rope_parameters": {"rope_type": "", "rope_theta": 1}}
    )
    keys["attention.layer_norm_epsilon"] = config["layer_norm_epsilon"]
    keys["feed_forward_length"] = [{"mlp": 64, "moe": 32}.get(kind, 0) for kind in types]
    if "moe" in types:
        keys |= {"expert_count": 4, "expert_shared_feed_forward_length": 64, "expert_shared_count": 1}
        keys |= {"expert_weights_norm": True, "expert_weights_scale": 2.5, "moe_latent_size": config["moe_latent_size"]}
    else:
        keys |= {"expert_used_count": None, "expert_feed_forward_length": None}
    tensors = {
        name.replace("backbone", "model") if ".mlp.experts" in name else name: x for name, x in stacked(saved).items()
    }
    sizes = (config[key] for key in ("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads"))
    return _with_mamba("nemotron_h_moe" if "moe" in types else "nemotron_h", keys, tensors, config, *sizes, 64)


MODELS = {
    "granitemoehybrid": Tiny("granitemoehybrid", _GRANITE, _granite),
    "granite_4_dense": Tiny(
        "granitemoehybrid",
        _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 64},
        _granite,
    ),
    "granite_4_with_rope_and_limits": Tiny(
        "granitemoehybrid",
        _GRANITE
        | {"position_embedding_type": "rope", "time_step_limit": (0.3, 1.0), "mamba_n_groups": _GROUPS}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "attention_bias": True},
    ),
    "granite_4_with_no_attention": Tiny("granitemoehybrid", _GRANITE | {"layer_types": None, "num_local_experts": 0}),
    "nemotron_h": Tiny("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-M*--"}, _nemotron),
    "nemotron_3": Tiny(
        "nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "ME*EM", "moe_latent_size": 32}, _nemotron
    ),
}
