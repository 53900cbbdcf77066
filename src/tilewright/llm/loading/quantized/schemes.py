"""Reads how a checkpoint says that it is quantised. Each key is read, is known to change no value, or is refused.

The result is only the set of schemes. The tensors say which layer has which, so no list of targets is ever matched.
"""

import re
import reprlib
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from tilewright.llm.loading.text_files import is_present, read_json
from tilewright.llm.models.config import Config

MODELOPT_FILE = "hf_quant_config.json"
# compressed-tensors once wrote the second, and MLX writes the third.
KEYS = ("quantization_config", "compression_config", "quantization")
ALL = 0  # as the side of a block
BY_TENSOR, BY_CHANNEL = (ALL, ALL), (1, ALL)


class Scheme(NamedTuple):
    element: str  # "int4", "int8", "e4m3" or "e2m1"
    block: tuple[int, int]  # the rows and the columns that share a scale
    is_symmetric: bool = True


class Quantization(NamedTuple):
    """In GPTQ's and AWQ's layouts a row of the file is an input. "gptq" stores each zero point less 1."""

    layout: Literal["rows", "gptq", "gptq_v2", "awq"]
    schemes: frozenset[Scheme]
    fp8_activations: bool = False
    is_act_order: bool = False  # every matrix must say which group each column is in


NVFP4, MXFP4 = Scheme("e2m1", (1, 16)), Scheme("e2m1", (1, 32))
_FP8_UNBLOCKED = frozenset({Scheme("e4m3", BY_TENSOR), Scheme("e4m3", BY_CHANNEL)})
_MODELOPT = {
    "FP8": {Scheme("e4m3", BY_TENSOR)},
    "FP8_PER_CHANNEL_PER_TOKEN": {Scheme("e4m3", BY_CHANNEL)},
    "FP8_PB_WO": {Scheme("e4m3", (128, 128))},
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), frozenset({NVFP4})),
}
_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision",
)  # fmt: skip
_AUTO_ROUND: dict[str, Literal["gptq", "gptq_v2", "awq"]] = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_HARMLESS = re.compile(
    "|".join(
        (
            # Who wrote the file, and which kernels another runtime should use.
            r"_.*|quant_method|method|.*version|producer|provider|quant_library|meta|model_(name_or_path|file_base_name)",
            r"use_(cuda_fp16|exllama.*)|disable_exllama.*|exllama_config|do_fuse|fuse_max_seq_len|modules_to_fuse",
            r"max_input_length|dequantize|run_compressed|global_compression_ratio|registry_requires_subclass",
            r"pack_impl|packed_modules_mapping",
            # Which layers are quantised, and in what order their groups lie. The tensors settle these.
            r"modules_(to_not_convert|to_convert|in_block_to_quantize)|ignore(d_layers)?|exclude_modules|targets",
            r"lm_head|.*block_(name_to_quantize|names|list)|supported_types|sym|zero_point|desc_act|actorder",
            r"(scale|zp)_dtype",
            # How the codes were chosen.
            r"damp_.*|true_sequential|static_groups|act_group_aware|mse|observer(_kwargs)?|dataset|tokenizer",
            r"batch_size|pad_token_id|(model_)?seqlen|cache_block_outputs|module_name_preceding_first_block",
            r"amp|iters|(minmax_)?lr|n_?samples|gradient_accumulate_steps|train_bs|low_[cg]pu_mem_usage",
            r"enable_(minmax_tuning|quanted_input|norm_bias_tuning|alg_ext|torch_compile)|disable_opt_rtn",
            r"model_free|use_quant_input",
            # How activations and the KV cache may be rounded, where here they keep more bits.
            r"activation_scale_ub|(in|out)put_activations|act_(bits|data_type|group_size|sym|dynamic)",
            r"kv_cache_.*|static_(kv|attention)_(dtype|granularity)",
        )
    )
)


def read_quantization(config: Config) -> Quantization | None:
    """`config` is all of config.json."""
    holders = (
        (config, config.section("text_config")) if isinstance(config.values.get("text_config"), dict) else [config]
    )
    stated = next((each.section(key) for each in holders for key in KEYS if each.values.get(key)), None)
    if stated is None:
        path = config.path.with_name(MODELOPT_FILE)
        return _modelopt(Config(path, read_json(path))) if is_present(path) else None
    method = stated.values.get("quant_method") or (
        "modelopt" if {"quant_algo", "producer"} & {*stated.values} else None
    )
    if not isinstance(method, str) or method.lower() not in _METHODS:
        unnamed = "MLX" if {"bits", "group_size"} <= stated.values.keys() else "an unnamed method"
        raise stated.error(
            f"the weights are quantised with {method or unnamed}, which is not supported; use the original model, "
            "a GGUF, or one in fp8, NVFP4, MXFP4, GPTQ, AWQ or compressed-tensors"
        )
    return _METHODS[method.lower()](stated)


def _fp8(stated: Config) -> Quantization:
    formats = {"fmt": ("e4m3",), "scale_fmt": ("float", "ue8m0"), "activation_scheme": ("dynamic", "static")}
    _check(stated, "weight_block_size", expert_dtype=("fp8",), **formats)
    if not stated.is_set("weight_block_size"):
        return Quantization("rows", _FP8_UNBLOCKED, fp8_activations=True)
    return Quantization("rows", frozenset({Scheme("e4m3", _block(stated, "weight_block_size"))}), fp8_activations=True)


def _mxfp4(stated: Config) -> Quantization:
    _check(stated)
    return Quantization("rows", frozenset({MXFP4}))


def _modelopt(stated: Config) -> Quantization:
    stated = stated.section("quantization") if stated.is_set("quantization") else stated
    # ModelOpt derives config_groups from the algorithms.
    _check(stated, "quant_algo", "quantized_layers", "group_size", "config_groups")
    is_mixed = stated.values.get("quant_algo") == "MIXED_PRECISION"
    layers = _sections(stated, "quantized_layers") if is_mixed else [stated] * stated.is_set("quant_algo")
    for layer in layers * is_mixed:
        _check(layer, "quant_algo", "group_size")
    names = {layer.choice("quant_algo", _MODELOPT, "ModelOpt quantisation") for layer in layers}
    schemes = frozenset(scheme for name in names for scheme in _MODELOPT[name])
    return Quantization("rows", schemes, fp8_activations="FP8_PB_WO" not in names)


def _compressed_tensors(stated: Config) -> Quantization:
    _check(stated, "config_groups", "format", "sparsity_config", "quantization_status")
    # Zeros that are stored like any other weight need nothing.
    if (sparsity := stated.section("sparsity_config").values.get("format", "dense")) != "dense":
        raise stated.error(f"the weights are stored as {reprlib.repr(sparsity)}, and sparsity is not supported")
    schemes, fp8_activations, is_act_order = set(), True, True
    for group in _sections(stated, "config_groups"):
        _check(group, "weights", "format")
        if not group.is_set("weights"):
            continue
        (group if group.is_set("format") else stated).choice("format", _COMPRESSED_FORMATS, "compressed-tensors format")
        schemes.add(scheme := _compressed_scheme(group.section("weights")))
        is_act_order &= group.section("weights").values.get("actorder") in ("group", "dynamic", True)
        inputs = group.section("input_activations").values
        fp8_activations &= scheme.element != "e4m3" or (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
    return Quantization("rows", frozenset(schemes), fp8_activations, is_act_order)


def _compressed_scheme(weights: Config) -> Scheme:
    strategies = ("tensor", "channel", "group", "tensor_group", "block")
    read = ("num_bits", "symmetric", "group_size", "block_structure")
    _check(weights, *read, type=("int", "float"), strategy=strategies)
    bits, strategy = _bits(weights, "num_bits", 8), weights.values.get("strategy")
    element = {4: "e2m1", 8: "e4m3"}[bits] if weights.values.get("type") == "float" else f"int{bits}"
    if strategy == "block":
        block = _block(weights, "block_structure")
    elif strategy == "channel":
        block = BY_CHANNEL
    else:
        is_whole = strategy == "tensor" or (strategy is None and not weights.is_set("group_size"))
        block = BY_TENSOR if is_whole else _group(weights)
    scheme = Scheme(element, block, weights.flag("symmetric", True))
    if element == "e2m1" and scheme not in (NVFP4, MXFP4):
        raise weights.error("4-bit floats must be symmetric, in groups of 16 (NVFP4) or 32 (MXFP4)")
    if element == "e4m3" and not scheme.is_symmetric:
        raise weights.error("fp8 with zero points is not supported")
    return scheme


def _gptq(stated: Config) -> Quantization:
    stated = stated.with_aliases({"checkpoint_format": "format"})
    schemes = _integers(stated, "dynamic", "checkpoint_format", format=("gptq", "gptq_v2"))
    is_v2 = str(stated.values.get("format")).lower() == "gptq_v2"
    is_act_order = stated.flag("desc_act") and not stated.flag("static_groups")
    return Quantization("gptq_v2" if is_v2 else "gptq", schemes, is_act_order=is_act_order)


def _awq(stated: Config) -> Quantization:
    stated = stated.with_aliases({"w_bit": "bits", "q_group_size": "group_size"})
    if str(stated.values.get("backend")).lower() == "llm-awq":
        raise stated.error("AWQ in llm-awq's layout is not supported; use one in the gemm layout")
    layouts = dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",))
    return Quantization("awq", _integers(stated, "dynamic", "w_bit", "q_group_size", **layouts))


def _auto_round(stated: Config) -> Quantization:
    stated = stated.with_defaults({"packing_format": stated.values.get("backend")})
    layout = _AUTO_ROUND[stated.choice("packing_format", _AUTO_ROUND, "AutoRound format")]
    return Quantization(layout, _integers(stated, "extra_config", "packing_format"))


def _integers(stated: Config, overrides: str, *read: str, **allowed: Collection[str]) -> frozenset[Scheme]:
    """The schemes of GPTQ and its kin. Under `overrides`, some layers have their own settings."""
    allowed |= {"pack_dtype": ("int32",), "data_type": ("int", "int_sym", "int_asym")}
    _check(stated, "bits", "group_size", "backend", overrides, *read, **allowed)
    layers = [stated]
    for layer in _sections(stated, overrides):
        # With 16 bits it is dense.
        if layer.count("bits", 4) < 16:
            _check(layer, "bits", "group_size", **allowed)
            layers.append(layer.with_defaults(stated.values))
    return frozenset(Scheme(f"int{_bits(layer, 'bits')}", _group(layer), is_symmetric=False) for layer in layers)


def _check(stated: Config, *read: str, **allowed: Collection[str]) -> None:
    for key, value in stated.values.items():
        if key in allowed and value is not None and str(value).lower() not in allowed[key]:
            choices = ", ".join(allowed[key])
            raise stated.error(f"the quantisation's {key} is {reprlib.repr(value)}; Tilewright has only {choices}")
        if value and key not in allowed and key not in read and not _HARMLESS.fullmatch(key):
            raise stated.unsupported(key, value)


def _sections(stated: Config, key: str) -> list[Config]:
    outer = stated.section(key)
    # GPTQModel marks a layer that it skips with false.
    return [outer.section(name) for name, value in outer.values.items() if value]


def _bits(stated: Config, key: str, unset: int | None = None) -> int:
    if (bits := stated.count(key, unset)) not in (4, 8):
        raise stated.error(f"{bits}-bit weights are not supported in safetensors; use 4 or 8 bits, or a GGUF")
    return bits


def _group(stated: Config) -> tuple[int, int]:
    return BY_CHANNEL if stated.values.get("group_size") == -1 else (1, stated.count("group_size"))


def _block(stated: Config, key: str) -> tuple[int, int]:
    sides: Any = stated.values.get(key)
    if not isinstance(sides, list) or len(sides) != 2:
        raise stated.error(f"{key} must be two positive integers, and is {reprlib.repr(sides)}")
    rows, columns = (stated.with_values({key: side}).count(key) for side in sides)
    return rows, columns


_METHODS: dict[str, Callable[[Config], Quantization]] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _fp8),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _modelopt),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), _compressed_tensors),
    **dict.fromkeys(("auto-round", "intel/auto-round"), _auto_round),
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
}
