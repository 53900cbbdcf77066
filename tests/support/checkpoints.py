"""Tiny random checkpoints, saved by transformers, with weights large enough for a wrong mask or rotation to show."""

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

_SIZES = {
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
}


def save_model(folder, family="llama", dtype=torch.float32, saving=None, **changes):
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | changes)
    return _save_random(folder, config, dtype, saving)


def save_multimodal_gemma(folder, **changes):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=_SIZES | FAMILIES["gemma3_text"] | changes,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    return _save_random(folder, config, torch.float32, None)


def _save_random(folder, config, dtype, saving):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Gemma adds 1 to its norms' weights.
    gain = float(not config.model_type.startswith("gemma"))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(
                gain * ("norm" in name), 0.3 if parameter.ndim == 1 else 1.5 * parameter.shape[-1] ** -0.5
            )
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
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def their_logits(source, tokens, dtype=torch.float32):
    with torch.no_grad():
        return their_model(source, dtype)(torch.tensor([tokens])).logits[0].float().numpy()
