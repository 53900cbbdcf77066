"""Tiny random transformers models, with weights large enough for a wrong mask or rotation to show."""

import copy

import torch
import transformers

import tilewright as tw

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WINDOWED | {"query_pre_attn_scalar": 9, "final_logit_softcapping": 3.0}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.22}
_GEMMA4 = _WINDOWED | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
_GEMMA4["rope_parameters"] = _GEMMA_ROPE | {
    "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25}
}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SHARES_KV = {"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_SHARED = _ROUTED | {"num_experts": 3, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24}
_SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "routed_scaling_factor": 2.5}
_LATENT = _SIGMOID | {"num_key_value_heads": 2, "kv_lora_rank": 24, "first_k_dense_replace": 1}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "head_dim": 8}
_CONV = {"layer_types": ["conv", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": _WINDOWED | {"use_sliding_window": True, "rope_parameters": _YARN},
    "qwen3": {},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"rope_parameters": _GEMMA_ROPE},
    "mixtral": _ROUTED | {"num_local_experts": 3, "sliding_window": 4},
    "qwen2_moe": _SHARED,
    "qwen3_moe": _ROUTED | {"num_experts": 3, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    "olmoe": _ROUTED | {"num_experts": 3, "clip_qkv": 1.5},
    "granitemoe": _MULTIPLIERS | {"num_local_experts": 3, "num_experts_per_tok": 2, "logits_scaling": 6.0},
    "granite": _MULTIPLIERS | {"logits_scaling": 6.0, "attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _MULTIPLIERS
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 3, "shared_intermediate_size": 24}
    | {"mamba_n_heads": 4, "mamba_d_state": 24, "mamba_chunk_size": 4, "time_step_limit": (0.3, 1.0)}
    | {"position_embedding_type": "rope", "logits_scaling": 6.0},
    "nemotron_h": _SIGMOID
    | {"layers_block_type": ["linear_attention", "full_attention", "moe", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 24, "chunk_size": 4}
    | {"moe_shared_expert_intermediate_size": 24},
    "ministral": _WINDOWED,
    "ministral3": {"rope_parameters": _YARN | {"original_max_position_embeddings": 2, "llama_4_scaling_beta": 0.5}},
    "phi3": {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}, "sliding_window": 4},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gpt_oss": _ROUTED | _WINDOWED | {"num_local_experts": 3, "rope_parameters": _YARN, "swiglu_limit": 1.0},
    "deepseek_v3": _LATENT | {"q_lora_rank": 24, "n_group": 4, "topk_group": 2, "rope_parameters": _YARN},
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None, "rope_interleave": False},
    "gemma4_text": _GEMMA4
    | _SHARES_KV
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
    | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gemma4_unified_text": _GEMMA4 | _K_AS_V,
    "lfm2": _CONV | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONV
    | {"num_dense_layers": 1, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _SHARED,
    "qwen3_next": _DELTA | _SHARED | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}},
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
# With a vision tower: the text model's family, and the tower's settings.
WRAPPERS = {
    "gemma3": ("gemma3_text", _TOWER | {"image_size": 64, "patch_size": 4, "vision_use_head": False}),
    "gemma4": ("gemma4_text", _TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4}),
    "gemma4_unified": ("gemma4_unified_text", {"mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}),
    "mistral3": ("ministral3", _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
}
_TEXTS = FAMILIES | {"qwen3_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}}}


def config_of(family, **changes):
    if family in WRAPPERS:
        text, tower = copy.deepcopy(WRAPPERS[family])
        return transformers.AutoConfig.for_model(family, text_config=config_of(text, **changes), vision_config=tower)
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(_SIZES | _TEXTS.get(family, {}) | changes))


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 0.3 if parameter.ndim == 1 else 1.5 * parameter.shape[-1] ** -0.5
            # These add 1. With gains of 2, stock float32 is itself further from float64 than `assert_close` allows.
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            is_centred = owner in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm")
            parameter.normal_(float("norm" in name and not is_centred), spread, generator=generator)
        for name, buffer in model.named_buffers():
            if name.endswith(("bias", "layer_scalar")):
                buffer.normal_(1.0, 0.2, generator=generator)
    return model


def tiny(family="llama", place="cpu", **changes):
    """SDPA has no cap and no sinks. Elsewhere it is the oracle, since it also gives 0 to a query with no key."""
    attention = changes.pop("attn_implementation", "eager" if family in ("gemma2", "gpt_oss") else "sdpa")
    kind = transformers.AutoModelForImageTextToText if family in WRAPPERS else transformers.AutoModelForCausalLM
    model = kind.from_config(
        config_of(family, **changes), attn_implementation=attention, experts_implementation="eager"
    )
    return randomised(model).to(place).train()


def twins(family="llama", place="cpu", **changes):
    """A patched model, and a stock one with the same weights."""
    patched = tiny(family, place, **changes)
    tw.hf.patch(patched)
    return patched, tiny(family, place, **changes)


def chosen(family, **changes):
    """As `tiny`, with Tilewright chosen by name."""
    tw.hf.register()
    experts = {"experts_implementation": "tilewright"} if "num_local_experts" in changes else {}
    config = config_of(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="tilewright", **experts)
    return randomised(model).train()


def tokens(place="cpu", batch=2, length=7):
    return torch.randint(2, VOCABULARY - 3, (batch, length), generator=torch.Generator().manual_seed(1)).to(place)


def step(model, **inputs):
    """The loss, and every gradient."""
    model.zero_grad()
    loss = model(**{"labels": inputs["input_ids"]} | inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
