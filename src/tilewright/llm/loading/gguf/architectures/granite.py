"""Granite 3 and 4. The converter files a Granite 4 with no Mamba layer under Granite 3's names."""

from tilewright.llm.loading.gguf.architectures.common import (
    MAMBA_NAMES,
    Architecture,
    Values,
    experts,
    has_tensor,
    mamba_or_llama,
)
from tilewright.llm.loading.gguf.keys import Keys
from tilewright.llm.models.llama import FULL, LINEAR


def _granite(model: Keys, values: Values) -> Values:
    layers = range(values["num_hidden_layers"])
    shared, has_experts = model.optional("expert_shared_feed_forward_length"), model.optional("expert_count")
    return {
        "layer_types": [LINEAR if f"blk.{index}.ssm_a" in model.tensors else FULL for index in layers],
        # For Granite, llama.cpp takes this key to say whether positions are rotated at all.
        "position_embedding_type": "rope" if model.flag("rope.scaling.finetuned", True) else "nope",
        "attention_multiplier": model.optional("attention.scale") or values["head_dim"] ** -0.5,
        "embedding_multiplier": model.optional("embedding_scale"),
        "residual_multiplier": model.optional("residual_scale"),
        "logits_scaling": model.optional("logit_scale"),
        "attention_bias": has_tensor(model, "attn_output.bias"),
        "shared_intermediate_size": shared,
        # With no experts, the only MLP is the shared one.
        **(
            experts(model)
            if has_experts
            else {"num_local_experts": 0, "intermediate_size": shared or values["intermediate_size"]}
        ),
        "mamba_d_conv": model.optional("ssm.conv_kernel"),
        "mamba_d_state": model.optional("ssm.state_size"),
        "mamba_n_groups": model.optional("ssm.group_count"),
        "mamba_n_heads": model.optional("ssm.time_step_rank"),
        "mamba_expand": (model.optional("ssm.inner_size") or 0) / values["hidden_size"],
        "mamba_conv_bias": has_tensor(model, "ssm_conv1d.bias"),
        "mamba_proj_bias": has_tensor(model, "ssm_in.bias"),
    }


_GRANITE = Architecture(
    "granitemoehybrid", _granite, mamba_or_llama, {role: f"mamba.{name}" for role, name in MAMBA_NAMES.items()}
)
ARCHITECTURES = dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE)
