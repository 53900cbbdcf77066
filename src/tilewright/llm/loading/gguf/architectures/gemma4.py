"""Gemma 4, of every size. Its norms are stored as they are, and its proportional RoPE as factors that stop a pair."""

from tilewright.llm.loading.gguf.architectures.common import Architecture, Values, experts, listed, rotated_fraction
from tilewright.llm.loading.gguf.architectures.gemma import NORMS, layer_types
from tilewright.llm.loading.gguf.keys import Keys
from tilewright.llm.models.llama import FULL, SLIDING

_NAMES = {
    **NORMS,
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "experts": "experts",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_OUTER_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}


def _gemma4(model: Keys, values: Values) -> Values:
    layers, window = values["num_hidden_layers"], model.count("attention.sliding_window")
    types = layer_types(model, layers, period=6)
    if types[-1] != FULL:
        raise model.error("the last layer has a window, which no Gemma 4's has")
    dims = {FULL: values["head_dim"], SLIDING: model.count("attention.key_length_swa")}
    for key, dim in (("rope.dimension_count", dims[FULL]), ("rope.dimension_count_swa", dims[SLIDING])):
        model.require(key, dim)
    kv_heads = model.layer_counts("attention.head_count_kv", layers, values["num_attention_heads"])
    shared = model.count("attention.shared_kv_layers") if model.get("attention.shared_kv_layers") else 0
    table = model.tensors.get("per_layer_token_embd.weight")
    inner = model.layer_counts("feed_forward_length", layers, 0)
    if is_double := len(set(inner)) > 1:
        model.require("feed_forward_length", [inner[0] * (1 + (index >= layers - shared)) for index in range(layers)])
    k_eq_v = not model.tensors.keys() & {f"blk.{types.index(FULL)}.attn_{role}.weight" for role in ("v", "qkv")}
    return {
        "sliding_window": window,
        "layer_types": types,
        "per_layer_config": {
            str(index): {"head_dim": dims[kind], "num_key_value_heads": count}
            for index, (kind, count) in enumerate(zip(types, kv_heads, strict=True))
        },
        "rope_parameters": {
            FULL: {"rope_theta": model.number("rope.freq_base", 1e6), **_proportional(model, dims[FULL] // 2)},
            SLIDING: {"rope_theta": model.number("rope.freq_base_swa", 1e4)},
        },
        "attention_k_eq_v": k_eq_v,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": is_double,
        "final_logit_softcapping": model.optional("final_logit_softcapping"),
        "hidden_size_per_layer_input": model.optional("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": table and table.shape[0],
        **(_experts(model) if model.optional("expert_count") else {}),
    }


def _proportional(model: Keys, pairs: int) -> Values:
    stored = model.tensors.get("rope_freqs.weight")
    factors = listed(stored) if stored and stored.shape == (pairs,) else []
    turning = factors.count(1)
    if not turning or not all(factor > 1e29 for factor in factors[turning:]):
        raise model.error(f"rope_freqs.weight must hold {pairs} factors: 1 for each pair that turns, and then 1e30")
    return {"rope_type": "proportional", "partial_rotary_factor": rotated_fraction(turning, pairs)}


def _experts(model: Keys) -> Values:
    count, top_k = map(experts(model).get, ("num_local_experts", "num_experts_per_tok"))
    inner = model.count("expert_feed_forward_length")
    return {"enable_moe_block": True, "num_experts": count, "top_k_experts": top_k, "moe_intermediate_size": inner}


ARCHITECTURES = {
    "gemma4": Architecture(
        "gemma4_text", _gemma4, names=_NAMES, outer_names=_OUTER_NAMES, rotary=lambda *_: None, varies_by_layer=True
    )
}
