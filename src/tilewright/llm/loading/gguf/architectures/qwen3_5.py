"""Qwen3-Next and Qwen 3.5. The converter puts the latter's value heads in tiled order, in which they stay."""

from functools import partial

from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.gguf.architectures.common import (
    MAMBA_NAMES,
    Architecture,
    Named,
    Values,
    partial_rotary,
    plus_one,
    recurrent_parts,
)
from tilewright.llm.loading.gguf.architectures.qwen import qwen_experts
from tilewright.llm.loading.gguf.keys import Keys
from tilewright.llm.models.llama import FULL, LINEAR

_MIXER = {
    **MAMBA_NAMES,
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_in": "in_proj_qkvz",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_ba": "in_proj_ba",
}
_NAMES = {"post_attention_norm": "post_attention_layernorm"} | {
    role: f"linear_attn.{name}" for role, name in _MIXER.items()
}


def _hybrid(model: Keys, values: Values, is_tiled: bool = True) -> Values:
    # Only images reach the first, and the tensors settle the others.
    for key in "rope.dimension_sections", "full_attention_interval", "attention.recurrent_layers":
        model.get(key)
    value_heads, layers = model.count("ssm.time_step_rank"), range(values["num_hidden_layers"])
    return {
        "layer_types": [LINEAR if f"blk.{index}.ssm_a" in model.tensors else FULL for index in layers],
        "linear_conv_kernel_dim": model.count("ssm.conv_kernel"),
        "linear_num_key_heads": model.count("ssm.group_count"),
        "linear_key_head_dim": model.count("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": model.count("ssm.inner_size") // value_heads,
        "tiled_value_heads": is_tiled,
    }


def _with_experts(model: Keys, values: Values, is_tiled: bool = True) -> Values:
    return {
        **_hybrid(model, values, is_tiled),
        **qwen_experts(model, values),
        "shared_expert_intermediate_size": model.count("expert_shared_feed_forward_length"),
    }


def _undo(name: str, stored: FileTensor, values: Values) -> Named:
    heads = values["linear_num_value_heads"]
    if name == "attn_qkv_gate.weight":
        return _in_two(stored, "attn_qkv", "attn_gate", heads * values["linear_value_head_dim"])
    if name == "ssm_beta_alpha.weight":
        return _in_two(stored, "ssm_beta", "ssm_alpha", heads)
    return (recurrent_parts if name.startswith("ssm_") else plus_one)(name, stored, values)


def _in_two(stored: FileTensor, first: str, second: str, second_rows: int) -> Named:
    middle = max(stored.rows - second_rows, 0)
    return [
        (f"{first}.weight", stored.cut(range(middle))),
        (f"{second}.weight", stored.cut(range(middle, stored.rows))),
    ]


_architecture = partial(Architecture, undo=_undo, names=_NAMES, rotary=partial_rotary)
ARCHITECTURES = {
    "qwen35": _architecture("qwen3_5_text", _hybrid),
    "qwen35moe": _architecture("qwen3_5_moe_text", _with_experts),
    "qwen3next": _architecture("qwen3_next", partial(_with_experts, is_tiled=False)),
}
