"""Tiny random checkpoints, saved by transformers, with weights large enough for a wrong mask or rotation to show."""

import copy
import json

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 300
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, 21).tolist()
CONTROL_TOKENS = ["<s>", "</s>", "<turn>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n<turn>{{ message.role }}: {{ message.content }}{{ eos_token }}\n"
    "{% endfor %}\n{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.22}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 4}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [2.0, 4.0, 8.0, 16.0, 32.0, 64.0],
}
GROWING_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 64.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = {
    "llama": {},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "granitemoe": _EXPERTS | _MULTIPLIERS | {"logits_scaling": 6.0, "tie_word_embeddings": True},
    "mixtral": _EXPERTS | {"sliding_window": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": False},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "head_dim": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    "granite": _MULTIPLIERS | {"logits_scaling": 6.0},
    "phi3": {"sliding_window": 4, "rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "ministral3": {"head_dim": 32, "rope_parameters": GROWING_QUERIES},
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8}
_PIXTRAL = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
# The model_type, its text model's settings, and its vision tower's.
MULTIMODAL = {
    "mistral3": ("mistral3", {"model_type": "mistral", "sliding_window": None, "head_dim": 32}, _PIXTRAL),
    "mistral3_ministral3": ("mistral3", {"model_type": "ministral3", **FAMILIES["ministral3"]}, _PIXTRAL),
    "qwen3_vl": (
        "qwen3_vl",
        {"head_dim": 32, "rope_parameters": _MROPE},
        _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "patch_size": 2, "deepstack_visual_indexes": [0]},
    ),
}


def save_model(folder, family="llama", dtype=torch.float32, saving=None, **changes):
    """For a multimodal family, `changes` are to the outer settings."""
    if family in MULTIMODAL:
        family, text, vision = MULTIMODAL[family]
        settings = {"text_config": SIZES | text, "vision_config": vision, "tie_word_embeddings": False}
    else:
        settings = SIZES | FAMILIES[family]
    return save_random(folder, family, settings | changes, dtype, saving)


def save_random(folder, model_type, settings, dtype=torch.float32, saving=None):
    # transformers writes into the dictionaries that it is given.
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    return _save_random(folder, config, dtype, saving)


def save_multimodal_gemma(folder, **changes):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=SIZES | FAMILIES["gemma3_text"] | changes,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    return _save_random(folder, config, torch.float32, None)


def _auto_class(config):
    is_causal = config.get_text_config() is config
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText


def _save_random(folder, config, dtype, saving):
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    # Gemma adds 1 to its norms' weights.
    gain = float(not config.model_type.startswith("gemma"))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(
                gain * ("norm" in name), 0.3 if parameter.ndim == 1 else 1.5 * parameter.shape[-1] ** -0.5
            )
            if name.endswith("A_log"):
                # A memory of tens of tokens, so that a wrong state shows.
                parameter.normal_(-2.5, 1)
        for name, buffer in model.named_buffers():
            if name.endswith(("_bias", "layer_scalar")):
                buffer.normal_(float("scalar" in name), 0.2)
        if not gain:
            # Gemma scales its embedding up, and at full size a tied head would only ever repeat the last token.
            model.get_input_embeddings().weight *= 0.3
    model.to(dtype).save_pretrained(folder, **(saving or {}))
    return folder


def save_tokenizer(folder):
    """A token for each byte, so that most characters take several. It adds a start token, as the template does."""
    pieces = [*CONTROL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def edit_json(path, *removed, **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(values | changes))


def edit_tensors(folder, edit):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def their_model(source, dtype=torch.float32):
    # Only eager attention applies a soft cap.
    return _auto_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(
        source, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def their_logits(source, tokens, dtype=torch.float32):
    with torch.no_grad():
        return their_model(source, dtype)(torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()
