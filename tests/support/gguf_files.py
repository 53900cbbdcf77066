"""Writes a transformers folder as a GGUF, with the gguf package and by the conventions of llama.cpp's converter."""

import json
import math
import re
import zlib

import gguf
import numpy as np
import safetensors.torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "ministral3": "mistral3",
    "qwen3_vl": "qwen3vl",
}

_INTERLEAVED = ("llama", "granite", "granitemoe", "mistral3", "smollm3")

_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_STRETCH = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
# No key holds Gemma's query scale or Gemma 3's pattern of windows, so these are as in the published models.
_GEMMA = {"query_pre_attn_scalar": 32}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 7, "sliding_window_pattern": 6}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
# Arguments for checkpoints.save_model.
TWINS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3 | _STRETCH, "tie_word_embeddings": True, "head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral_windowed": ("mistral", {}),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2_yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn"} | _STRETCH}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": []}),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3_linear": ("gemma3_text", _GEMMA3 | {"rope_scaling": _LINEAR, "rope_local_base_freq": 300.0}),
    "olmoe": ("olmoe", {"num_key_value_heads": 4}),
    "granitemoe": ("granitemoe", {}),
    "granite": ("granite", {}),
    # Older files do not say which layers skip RoPE.
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "no_rope_layer_interval": 4, "sliding_window": None}),
    "phi3_windowed": ("phi3", {"rope_parameters": None}),
    "phi3_longrope": ("phi3", {"sliding_window": None, "original_max_position_embeddings": 256}),
    "ministral3": ("mistral3_ministral3", {"tie_word_embeddings": True}),
    "mistral3": ("mistral3", {}),
    "qwen3_vl": ("qwen3_vl", {}),
}

_KEYS = {
    "max_position_embeddings": ("context_length", int),
    "hidden_size": ("embedding_length", int),
    "num_hidden_layers": ("block_count", int),
    "intermediate_size": ("feed_forward_length", int),
    "moe_intermediate_size": ("expert_feed_forward_length", int),
    "num_attention_heads": ("attention.head_count", int),
    "num_key_value_heads": ("attention.head_count_kv", int),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", float),
    "sliding_window": ("attention.sliding_window", int),
    "num_experts": ("expert_count", int),
    "num_local_experts": ("expert_count", int),
    "num_experts_per_tok": ("expert_used_count", int),
    "attn_logit_softcapping": ("attn_logit_softcapping", float),
    "final_logit_softcapping": ("final_logit_softcapping", float),
    "attention_multiplier": ("attention.scale", float),
    "embedding_multiplier": ("embedding_scale", float),
    "residual_multiplier": ("residual_scale", float),
    "logits_scaling": ("logit_scale", float),
}
# The package cannot encode these. For each, where a block has its scale, and then its min, as a multiple of it.
_RANDOM_BLOCKS = {
    Type.Q2_K: {80: 1, 82: 1.5},
    Type.Q3_K: {108: 1},
    Type.Q4_K: {0: 1, 2: 7.5},
    Type.Q5_K: {0: 1, 2: 15.5},
    Type.Q6_K: {208: 1},
    Type.IQ4_XS: {0: 1},
}


def convert(folder, path, **options):
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    config |= config.get("text_config", {})
    tensors = _tensors(folder, config, architecture)
    return write_gguf(folder, path, config["vocab_size"], architecture, common_keys(config), tensors, **options)


def write_gguf(
    folder, path, vocab_size, architecture, own_keys, tensors,
    *, types=lambda _: "F32", decoded=False, keys=None, edit=None, pre="gpt-2", **options,
):  # fmt: skip
    """`types` names each matrix's type, and `decoded` writes what that decodes to. A key of None is left out."""
    if edit:
        edit(tensors)
    values = {f"{architecture}.{key}": value for key, value in own_keys.items()}
    values |= vocabulary(folder, pre, vocab_size) if (folder / "tokenizer.json").exists() else {}

    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (values | (keys or {})).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in tensors.items():
        is_matrix = array.ndim > 1 and name.endswith(".weight") and not re.search(r"gate_inp|conv(1d)?\.w|norm", name)
        kind = Type[types(name)] if is_matrix else Type.F32
        data = _random_blocks(name, array, kind) if kind in _RANDOM_BLOCKS else gguf.quantize(array, kind)
        if decoded:
            data, kind = gguf.dequantize(data, kind), Type.F32
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary(folder, pre, size):
    layout = json.loads((folder / "tokenizer.json").read_text())
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    is_sentencepiece = layout["model"].get("byte_fallback")
    tokens, types = [f"[PAD{id_}]" for id_ in range(size)], [TokenType.UNUSED] * size
    for token, id_ in layout["model"]["vocab"].items():
        is_byte = is_sentencepiece and re.fullmatch("<0x..>", token)
        tokens[id_], types[id_] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in layout["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"] if added["special"] else added["content"].replace("▁", " ")
        types[added["id"]] = TokenType.UNKNOWN if added["content"] == "<unk>" else kind
    values = {
        "tokens": tokens,
        "token_type": list(map(int, types)),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": bool(tokenizer("").input_ids),
    }
    if is_sentencepiece:
        has_prefix = "Prepend" in str(layout["normalizer"])
        values |= {"model": "llama", "scores": [-float(id_) for id_ in range(size)], "add_space_prefix": has_prefix}
    else:
        merges = [each if isinstance(each, str) else " ".join(each) for each in layout["model"]["merges"]]
        # The package writes no empty list, so a vocabulary of bytes gets a merge that no text reaches.
        if not merges:
            first = types.index(TokenType.UNUSED)
            tokens[first], values["token_type"][first], merges = "ÿÿ", int(TokenType.NORMAL), ["ÿ ÿ"]
        values |= {"model": "gpt2", "pre": pre, "merges": merges}
    named = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return named | {"tokenizer.chat_template": tokenizer.chat_template}


def common_keys(config):
    values = {key: kind(config[theirs]) for theirs, (key, kind) in _KEYS.items() if config.get(theirs)}
    if head_dim := config.get("head_dim"):
        values |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    values["rope.freq_base"] = float(rope["rope_theta"])
    if (local := config["rope_parameters"].get("sliding_attention")) and local["rope_theta"] != 1e4:
        values["rope.freq_base_swa"] = float(local["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        values["rope.scaling.type"], values["rope.scaling.factor"] = rope["rope_type"], float(rope["factor"])
        values["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if "llama_4_scaling_beta" in rope:
        values["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        values["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    if "mrope_section" in rope:
        values |= {"rope.dimension_sections": [*rope["mrope_section"], 0], "n_deepstack_layers": 1}
    if config["model_type"] == "phi3":
        trained = config["original_max_position_embeddings"]
        head_dim = config["hidden_size"] // config["num_attention_heads"]
        values["rope.scaling.original_context_length"] = trained
        values["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
        values["attention.sliding_window"] = config["sliding_window"] or 0
        if rope["rope_type"] == "longrope":
            values["rope.scaling.attn_factor"] = math.sqrt(math.log(config["max_position_embeddings"], trained))
    return values


def saved_tensors(folder):
    """The text model's, in float32."""
    root = re.compile(r"^(model\.)?language_model\.(model\.)?")
    return {
        root.sub("" if "lm_head" in name else "model.", name): tensor.float().numpy()
        for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
        if not re.search("vis(ual|ion)|projector|audio", name)
    }


def renamed(architecture, tensors):
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, 64)
    return {names.get_name(name, (".weight", ".bias")): np.ascontiguousarray(x) for name, x in tensors.items()}


def interleaved(array, heads):
    return array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def _tensors(folder, config, architecture):
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    tensors = stacked(saved_tensors(folder))
    for name, array in tensors.items():
        if architecture in _INTERLEAVED and (found := re.search(r"\.([qk])_proj", name)):
            tensors[name] = interleaved(array, heads[found[1]])
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensors[name] = array + 1
    tensors = renamed(architecture, tensors)
    if config["rope_parameters"].get("rope_type") == "llama3":
        scaled = transformers.AutoModel.from_pretrained(folder).rotary_emb.inv_freq.numpy()
        plain = config["rope_parameters"]["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).astype(np.float32)
    for length in ("long", "short"):
        if factors := config["rope_parameters"].get(f"{length}_factor"):
            tensors[f"rope_factors_{length}.weight"] = np.array(factors, np.float32)
    return tensors


def stacked(saved):
    """Each layer's experts become three stacks."""
    roles, tensors, experts = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}, {}, {}
    for name, array in saved.items():
        stack = ".".join(name.split(".")[:3]) + ".mlp.experts.{}.weight"
        if found := re.search(r"experts\.(\d+)\.(\w+)", name):
            experts.setdefault(stack.format(roles.get(found[2], found[2])), {})[int(found[1])] = array
        elif "input_linear" in name:
            tensors[stack.format("gate_proj")], tensors[stack.format("up_proj")] = np.split(array, 2, axis=1)
        else:
            tensors[stack.format("down_proj") if "output_linear" in name else name] = array
    return tensors | {name: np.stack([each[at] for at in range(len(each))]) for name, each in experts.items()}


def _random_blocks(name, array, kind):
    """Of about the size of `array`'s values."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (array.size // block, block_bytes), "u1")

    def set_scale(scale):
        for start, multiple in _RANDOM_BLOCKS[kind].items():
            blocks[:, start : start + 2] = np.array([scale * multiple], np.float16).view(np.uint8)

    set_scale(1)
    set_scale(array.std() / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(*array.shape[:-1], -1)
