"""GGUFs of random weights in real models' shapes, which llama.cpp runs too."""

import math
from pathlib import Path

import numpy as np

from tilewright.bench.chat_checkpoint import CONTROL_TOKENS, vocabulary
from tilewright.bench.models import RandomModel
from tilewright.quant.formats import Format
from tilewright.spec import NUMPY_DTYPES, Shape

_COUNTS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
}
_NUMBERS = {
    "rope_theta": "rope.freq_base",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_DENSE_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# Where a block has its float16 scales, and values that keep the activations finite.
_SCALES = {"q4_k": {0: 8e-5, 2: 6e-4}, "q6_k": {208: 1.5e-5}, "q5_0": {0: 2e-3}, "q8_0": {0: 2.5e-4}}
_DRAWN_BLOCKS = 4099


def write_gguf(model: RandomModel, path: Path, dtype: str = "bfloat16", has_tokenizer: bool = False) -> None:
    """Of a Llama, a Qwen3-MoE or a Granite-MoE, a tensor at a time. An unquantised model's matrices are in `dtype`."""
    import gguf

    writer, tensors = gguf.GGUFWriter(path, _architecture(model)), _tensors(model)
    for keys, add in ((_COUNTS, writer.add_uint32), (_NUMBERS, writer.add_float32)):
        for theirs in keys.keys() & model.config.keys():
            add(f"{writer.arch}.{keys[theirs]}", model.config[theirs])
    if head_dim := model.config.get("head_dim"):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(1e-6)
    if has_tokenizer:
        pieces, merges = vocabulary(model.config["vocab_size"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(pieces)
        writer.add_token_types([gguf.TokenType["CONTROL" if each in CONTROL_TOKENS else "NORMAL"] for each in pieces])
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_eos_token_id(len(CONTROL_TOKENS) - 1)
    dense = {
        name: dtype if len(shape) > 1 and "ffn_gate_inp" not in name else "float32"
        for name, (shape, format) in tensors.items()
        if format is None
    }
    for name, (shape, format) in tensors.items():
        kind = gguf.GGMLQuantizationType[format.name.upper() if format else _DENSE_TYPES[dense[name]]]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // block * block_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, (shape, format) in tensors.items():
        writer.write_tensor_data(_blocks(shape, format, rng) if format else _values(shape, dense[name], rng))
    writer.close()


def _architecture(model: RandomModel) -> str:
    return str(model.config["model_type"]).replace("_", "")


def _tensors(model: RandomModel) -> dict[str, tuple[Shape, Format | None]]:
    """Under llama.cpp's names, with each layer's experts in one stack for each of gate, up and down."""
    import gguf

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == _architecture(model))
    names = gguf.get_tensor_name_map(architecture, model.config["num_hidden_layers"])
    tensors: dict[str, tuple[Shape, Format | None]] = {}
    for name, shape in model.shapes().items():
        format = model.format(name, shape)
        if "input_linear" in name:
            for half in ("gate", "up"):
                tensors[f"blk.{name.split('.')[2]}.ffn_{half}_exps.weight"] = (
                    (shape[0], shape[1] // 2, shape[2]),
                    format,
                )
        elif ".experts." not in name or ".experts.0." in name:
            own = str(names.get_name(name.replace(".experts.0.", ".experts."), (".weight",)))
            tensors[own] = (model.config["num_experts"], *shape) if ".experts." in name else shape, format
    return tensors


def _values(shape: Shape, dtype: str, rng: np.random.Generator) -> np.ndarray:
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    drawn = 0.02 * rng.standard_normal(min(math.prod(shape), 257 * _DRAWN_BLOCKS), np.float32)
    return np.resize(drawn.astype(NUMPY_DTYPES[dtype]), shape).view(np.uint8)


def _blocks(shape: Shape, format: Format, rng: np.random.Generator) -> np.ndarray:
    blocks = rng.integers(0, 256, (_DRAWN_BLOCKS, format.file_bytes), np.uint8)
    for start, scale in _SCALES[format.name].items():
        blocks[:, start : start + 2] = np.array([scale], np.float16).view(np.uint8)
    return np.resize(blocks, (math.prod(shape) // format.block, format.file_bytes))
