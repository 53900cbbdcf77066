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
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": _WINDOWED | {"use_sliding_window": True, "rope_parameters": _YARN},
    "qwen3": {},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"rope_parameters": _GEMMA_ROPE},
    "mixtral": _ROUTED | {"num_local_experts": 3, "sliding_window": 4},
    "qwen2_moe": _ROUTED | {"num_experts": 3, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24},
    "qwen3_moe": _ROUTED | {"num_experts": 3, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    "olmoe": _ROUTED | {"num_experts": 3, "clip_qkv": 1.5},
    "granitemoe": _MULTIPLIERS | {"num_local_experts": 3, "num_experts_per_tok": 2, "logits_scaling": 6.0},
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(_SIZES | FAMILIES.get(family, {}) | changes))


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 0.3 if parameter.ndim == 1 else 1.5 * parameter.shape[-1] ** -0.5
            parameter.normal_(float("norm" in name), spread, generator=generator)
    return model


def tiny(family="llama", place="cpu", **changes):
    """SDPA drops Gemma 2's cap. Elsewhere it is the oracle, since it also gives 0 to a query with no key."""
    attention = changes.pop("attn_implementation", "eager" if family == "gemma2" else "sdpa")
    model = transformers.AutoModelForCausalLM.from_config(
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
