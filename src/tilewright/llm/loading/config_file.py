"""Reads config.json. Each key is one that the family reads, or is known to change no logit, or is refused by name."""

import re
from pathlib import Path
from typing import Any

from tilewright.llm.loading.quantized.schemes import KEYS, Quantization, read_quantization
from tilewright.llm.loading.text_files import read_json
from tilewright.llm.models import find_family
from tilewright.llm.models.config import Config
from tilewright.llm.models.llama import FULL, Llama
from tilewright.llm.models.rotary import context_limit

_HARMLESS = re.compile(
    "|".join(
        (
            # What transformers and other tools note about a file, and how they should run it.
            r"_.*|model_type|architectures|auto_map|custom_pipelines|.*(version|dtype|name|path|implementation)",
            r"(unsloth|transformers[._]js|neuron|onnx|peft|lora|tokenizer|task_specific|finetun|train).*",
            r"serialize_explicit_per_layer_config|allow_global_per_layer_attribute_access",
            r"is_llama_config|is_decoder|torchscript|tf_legacy_loss|use_bfloat16|[bf][fp](16|32)|.*_(tp|pp|ep)_plan",
            r".*(flash_att|fuse|liger|kernel|cache|checkpointing|recompute).*|pretraining_tp|chunk_size_feed_forward",
            r"output_(attentions|hidden_states|router_logits|scores|past)|return_dict.*|tie_encoder_decoder",
            r"id2label|label2id|num_labels|problem_type|prefix|keys_to_ignore_at_inference|use_return_dict",
            # Training alone reads these.
            r".*(dropout|pdrop|loss).*|init(ializer)?_.*|router_jitter_noise",
            # Tokens, and generation's settings, which older releases saved here.
            r".*_token_(id|ids|index)|(begin_)?suppress_tokens|bad_words_ids|.*_penalty|.*no_repeat_ngram_size",
            r"do_sample|temperature|top_[kp]|(min|typical)_p|.*_cutoff|num_beams?(_groups)?|early_stopping",
            r"num_return_sequences|remove_invalid_values|(min|max)_(length|new_tokens)",
            # The tensors settle these, since the model must use them all.
            r"(use_|add_)?(qkv_|attention_|attn_|attention_out_|mlp_|lm_head_)?bias|(use_)?qk_norm|kv_channels",
            r"(moe|shared|shared_expert)_intermediate_size|(padded|unpadded|ori|original)_vocab_size",
            r"num_nextn_predict_layers|mtp_.*",
            # Older names and left-overs beside the keys that are read. transformers ignores them too.
            r"(model_)?max_(seq_|sequence_)?len(gth)?|seq_length|layer_norm_eps(ilon)?|sliding_window_size",
            r"max_window_layers|dual_chunk_attention_config",
            # Images and sound.
            r"audio_config|vision_soft_tokens_per_image",
            r"vision_(config|feature_layer)|mm_tokens_per_image|spatial_merge_size",
            r"projector_hidden_act|multimodal_projector_bias",
        )
    )
)
# Keys that no family reads, with the only values that describe what Tilewright computes.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("is_causal", "causal", "use_rope", "rotary", "norm_topk_prob", "scale_attn_weights"), (True,)),
    **dict.fromkeys(("rotary_pct", "rope_pct", "rope_ratio", "routed_scaling_factor", "logit_scale"), (1,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
    **dict.fromkeys(("full_attn_mod", "interpolate_factor"), (1,)),
    **dict.fromkeys(("activation_function", "hidden_activation"), ("silu", "swiglu")),
    "position_embedding_type": ("rope", "rotary"),
    "rope_type": ("default",),
    "norm_type": ("rms_norm", "rmsnorm", "RMSNorm"),
    "scoring_func": ("softmax",),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
# Text under any other name is someone's note.
_ABOUT_ARITHMETIC = re.compile(r"att(n|ention)|rope|rotary|position|norm|activ|_act|expert|rout|embed|layer|quant|mlp")


def read_config(path: Path) -> tuple[type[Llama], Config, Quantization | None]:
    """The family, its text model's settings, and how it is quantised. No code that `auto_map` names is ever run."""
    stated = Config(path, read_json(path))
    quantization = read_quantization(stated)
    family, config = find_family(stated)
    is_multimodal = stated.values["model_type"] != config.values["model_type"]
    for section in (stated, stated.section("text_config")) if is_multimodal else (stated,):
        for key, value in section.values.items():
            is_read = key in family.DEFAULTS or key in KEYS or (is_multimodal and key == "text_config")
            if key in family.FIXED:
                is_known = value in (None, *family.FIXED[key])
            else:
                is_known = is_read or _is_harmless(key, value, config)
            if not is_known:
                raise stated.unsupported(key, value)
    return family, config, quantization


def _is_harmless(key: str, value: Any, config: Config) -> bool:
    # transformers takes a null is_causal for false.
    if (value is None and key != "is_causal") or _HARMLESS.fullmatch(key):
        return True
    if key in _NEUTRAL:
        return value in _NEUTRAL[key]
    # These reach here only in a family with no sliding window.
    if key == "sliding_window":
        is_off = config.values.get("use_sliding_window") is False or not value
        return is_off or config.count(key) >= context_limit(config).tokens
    if key == "layer_types":
        return isinstance(value, list) and all(each in (FULL, "attention") for each in value)
    # A switch that is off, or a note.
    return not value or (isinstance(value, str) and not _ABOUT_ARITHMETIC.search(key))
