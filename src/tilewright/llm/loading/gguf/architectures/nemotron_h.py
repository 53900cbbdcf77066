"""Nemotron-H. With no RoPE, only an adapter would notice that the converter reorders each head of q and k."""

from functools import partial

from tilewright.llm.loading.gguf.architectures.common import (
    MAMBA_NAMES,
    Architecture,
    Values,
    experts,
    has_tensor,
    mamba_or_llama,
)
from tilewright.llm.loading.gguf.keys import Keys

_IN_MIXER = {
    **MAMBA_NAMES,
    **{f"attn_{letter}": f"{letter}_proj" for letter in "qkv"},
    "attn_output": "o_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
}
_NAMES = {"attn_norm": "norm"} | {role: f"mixer.{name}" for role, name in _IN_MIXER.items()}
_OUTER_NAMES = {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
# A tensor that only this type of block has.
_BLOCKS = {"ssm_a": "M", "attn_output.weight": "*", "ffn_gate_inp.weight": "E"}


def _dense(model: Keys, values: Values) -> Values:
    # The converter takes the first from Granite, and llama.cpp ignores both.
    for key in "rope.scaling.finetuned", "attention.scale":
        model.get(key)
    heads = model.count("ssm.time_step_rank")
    pattern = (
        next((letter for name, letter in _BLOCKS.items() if f"blk.{index}.{name}" in model.tensors), "-")
        for index in range(values["num_hidden_layers"])
    )
    ups = (stored for name, stored in model.tensors.items() if name.endswith(".ffn_up.weight"))
    return {
        # Where there are experts too, the converter gives the MLPs no size.
        "intermediate_size": next((up.shape[0] for up in ups), None),
        "hybrid_override_pattern": "".join(pattern),
        "n_groups": model.count("ssm.group_count"),
        "mamba_num_heads": heads,
        "mamba_head_dim": model.count("ssm.inner_size") // heads,
        "ssm_state_size": model.count("ssm.state_size"),
        "conv_kernel": model.count("ssm.conv_kernel"),
        "use_conv_bias": has_tensor(model, "ssm_conv1d.bias"),
        "use_bias": has_tensor(model, "ssm_in.bias"),
        "mlp_bias": has_tensor(model, "ffn_down.bias"),
    }


def _with_experts(model: Keys, values: Values) -> Values:
    model.require("expert_gating_func", 2)
    model.get("expert_shared_count")
    return {
        **_dense(model, values),
        **experts(model),
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": model.count("expert_shared_feed_forward_length"),
        "moe_latent_size": model.optional("moe_latent_size"),
        "norm_topk_prob": model.flag("expert_weights_norm"),
        "routed_scaling_factor": model.optional("expert_weights_scale"),
        "n_group": model.optional("expert_group_count"),
        "topk_group": model.optional("expert_group_used_count"),
    }


def _no_rotary(model: Keys, _: int) -> None:
    model.get("rope.dimension_count")


_architecture = partial(
    Architecture, "nemotron_h", undo=mamba_or_llama, names=_NAMES, outer_names=_OUTER_NAMES, rotary=_no_rotary
)
ARCHITECTURES = {"nemotron_h": _architecture(_dense), "nemotron_h_moe": _architecture(_with_experts)}
