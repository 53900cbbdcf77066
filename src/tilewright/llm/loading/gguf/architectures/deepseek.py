"""DeepSeek-V3 and GLM-4.7-Flash, which share DeepSeek-V2's name. Its own softmax routing is refused."""

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.gguf.architectures.common import Architecture, Named, Values, experts
from tilewright.llm.loading.gguf.keys import Keys

_SIGMOID = 2
_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{side}_shexp": f"mlp.shared_experts.{side}_proj" for side in ("gate", "up", "down")},
}


def _settings(model: Keys, values: Values) -> Values:
    # In newer files, the plain keys describe the latent as one KV head.
    key_dim, v_dim = (
        model.count(f"attention.{side}_length_mla", model.count(f"attention.{side}_length"))
        for side in ("key", "value")
    )
    # The converter stores a tenth of mscale_all_dim, and drops mscale, which llama.cpp takes to be the same.
    mscale = 10 * (model.optional("rope.scaling.yarn_log_multiplier") or 0)
    scaling, dense = values["rope_scaling"], model.optional("leading_dense_block_count") or 0
    return {
        "q_lora_rank": model.optional("attention.q_lora_rank"),
        "kv_lora_rank": model.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": values["head_dim"],
        "qk_nope_head_dim": key_dim - values["head_dim"],
        "v_head_dim": v_dim,
        "rope_scaling": scaling and scaling | {"mscale": mscale, "mscale_all_dim": mscale},
        "first_k_dense_replace": dense,
        **(_routing(model, values) if dense < values["num_hidden_layers"] else {}),
    }


def _routing(model: Keys, values: Values) -> Values:
    # Early files of GLM-4.7-Flash name no function. Only sigmoid routers have this bias.
    has_bias = f"blk.{values['num_hidden_layers'] - 1}.exp_probs_b.bias" in model.tensors
    if (function := model.get("expert_gating_func") or (_SIGMOID if has_bias else 1)) != _SIGMOID:
        raise model.error(
            f"{model.full('expert_gating_func')} is not sigmoid ({function!r}), so this is DeepSeek-V2's routing or "
            "another that is not supported"
        )
    routed = experts(model)
    # Files from before llama.cpp had groups do not state DeepSeek-V3's, which is known by its sizes.
    is_v3 = (values["num_hidden_layers"], values["hidden_size"], routed["num_local_experts"]) == (61, 7168, 256)
    return routed | {
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
        "n_shared_experts": model.optional("expert_shared_count"),
        "n_group": model.optional("expert_group_count") or (8 if is_v3 else 1),
        "topk_group": model.optional("expert_group_used_count") or (4 if is_v3 else None),
        "norm_topk_prob": model.flag("expert_weights_norm"),
        "routed_scaling_factor": model.optional("expert_weights_scale") or 1,
    }


def _undo(name: str, stored: FileTensor, values: Values) -> Named:
    """The two up-projections get a row for each head. The converter has transposed each of the keys' matrices."""
    heads, rank, nope_dim = values["num_attention_heads"], values["kv_lora_rank"], values["qk_nope_head_dim"]
    shapes = {"attn_k_b.weight": (heads, rank, nope_dim), "attn_v_b.weight": (heads, values["v_head_dim"], rank)}
    if name not in shapes:
        return [(name, stored)]
    if stored.shape != shapes[name]:
        raise FileFormatError(stored.path, f"{stored.name} has shape {stored.shape}, but the keys imply {shapes[name]}")
    encoding, (_, rows, width) = stored.encoding, stored.shape

    def decode(data: np.ndarray) -> np.ndarray:
        import gguf

        matrices = gguf.dequantize(data, gguf.GGMLQuantizationType[encoding.code]).reshape(-1, rows, width)
        return (matrices.swapaxes(1, 2) if name == "attn_k_b.weight" else matrices).reshape(len(data), -1)

    # No kernel's format may match a packed one's name.
    own = encoding._replace(code=encoding.code if encoding.dtype else f"{encoding.code} by head", decode=decode)
    return [(name, stored._replace(shape=(heads, rows * width), encoding=own))]


ARCHITECTURES = {
    "deepseek2": Architecture("deepseek_v3", _settings, _undo, _NAMES, head_dim_key="rope.dimension_count"),
}
