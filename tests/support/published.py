"""Writers of quantised safetensors. tools/against_quantizers.py checks them with each format's own library.

A writer takes a float32 weight, and gives the tensors that replace it, by what follows its name, and their values.
"""

import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from checkpoints import edit_json, edit_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIZES = {"hidden_size": 128, "intermediate_size": 288}


class Method(NamedTuple):
    config: dict
    write: Callable
    format: str | None  # of a matrix that is 288 wide, if it stays packed


def _largest(weight, block):
    """In each block, and the same for each weight."""
    *stack, rows, columns = weight.shape
    down, across = block[0] or rows, block[1] or columns
    sizes = torch.nn.functional.max_pool2d(weight.abs().reshape(-1, rows, columns), (down, across), ceil_mode=True)

    def spread(each):
        return each.float().repeat_interleave(down, -2).repeat_interleave(across, -1)[..., :rows, :columns]

    return sizes.reshape(*stack, *sizes.shape[1:]), spread


def fp8(weight, block=(0, 0), name="_scale_inv", dtype=torch.float32, extra=()):
    largest, spread = _largest(weight, block)
    scales = (largest / 200).to(dtype)
    codes = (weight / spread(scales)).to(torch.float8_e4m3fn)
    stored = scales.reshape(weight.shape[:-2]) if block == (0, 0) else scales
    return {"": codes, name: stored, **{key: torch.tensor(0.1) for key in extra}}, codes.float() * spread(scales)


def nvfp4(weight):
    largest, spread = _largest(weight, (1, 16))
    outer = largest.amax((-2, -1), keepdim=True) / (6 * 448)
    scales = (largest / 6 / outer).to(torch.float8_e4m3fn)
    codes = ((weight / spread(scales) / outer)[..., None] - E2M1).abs().argmin(-1)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    tensors = {"": pairs, "_scale": scales, "_scale_2": outer.reshape(weight.shape[:-2])}
    return tensors | {"input_scale": torch.tensor(0.1)}, E2M1[codes] * (spread(scales) * outer)


def _words(codes, bits):
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _integers(weight, bits, group, act_order=False):
    rng, (rows, width) = torch.Generator().manual_seed(weight.numel()), weight.shape
    groups = torch.arange(width) // (group if group > 0 else width)
    # Layers that take the same input have the same order.
    groups = groups[torch.randperm(width, generator=torch.Generator().manual_seed(0))] if act_order else groups
    shape, middle = (rows, int(groups.max()) + 1), 2 ** (bits - 1)
    scales = (weight.abs().max() / middle * (0.5 + torch.rand(shape, generator=rng))).half()
    zeros = torch.randint(0, 2 * middle, shape, generator=rng)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(weight, bits=4, group=128, version=1, act_order=False):
    codes, scales, zeros, groups, values = _integers(weight, bits, group, act_order)
    qzeros = _words(zeros.T - int(version == 1), bits)
    return {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, values


def awq(weight, group=32):
    codes, scales, zeros, _, values = _integers(weight, 4, group)
    qweight, qzeros = (
        _words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]], 4)[..., 0] for x in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def compressed_with_act_order(weight):
    """As compressed-tensors wrote it, until it dropped this order."""
    codes, scales, zeros, groups, values = _integers(weight, 8, 32, act_order=True)
    tensors = {"_packed": _words(codes, 8), "_scale": scales, "_zero_point": _words(zeros.T, 8).T, "_g_idx": groups}
    return tensors | {"_shape": torch.tensor(weight.shape)}, values


def _by_shape(square, other, weight):
    return (square if weight.shape[0] == weight.shape[1] else other)(weight)


def _gptq(format, bits=4, group=128, version=1, act_order=False):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False, "desc_act": act_order}
    config |= {"checkpoint_format": "gptq_v2"} if version == 2 else {"damp_percent": 0.1, "true_sequential": True}
    return Method(config, partial(gptq, bits=bits, group=group, version=version, act_order=act_order), format)


_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_MODELOPT_FP8 = partial(fp8, name="_scale", extra=["input_scale", "k_scale"])
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int", "iters": 200}
METHODS = {
    "fp8 by block": Method(_BLOCKS, partial(fp8, block=(128, 128)), "fp8_g128"),
    "fp8 with ue8m0": Method(
        _BLOCKS | {"scale_fmt": "ue8m0"}, partial(fp8, block=(128, 128), dtype=torch.float8_e8m0fnu), "fp8_g128"
    ),
    "fp8 by small blocks": Method(_BLOCKS | {"weight_block_size": [32, 64]}, partial(fp8, block=(32, 64)), None),
    "fp8 by tensor": Method(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False},
        partial(fp8, dtype=torch.bfloat16, extra=["activation_scale"]),
        "fp8",
    ),
    "fbgemm": Method(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, partial(fp8, block=(1, 0), name="_scale"), "fp8"
    ),
    "modelopt fp8": Method({"quant_method": "modelopt", "quant_algo": "FP8"}, _MODELOPT_FP8, "fp8"),
    "modelopt nvfp4": Method({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4, "nvfp4"),
    "modelopt mixed": Method(
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}},
        },
        partial(_by_shape, _MODELOPT_FP8, nvfp4),
        "nvfp4",
    ),
    "gptq": _gptq("int4_g128_f16_zp"),
    "gptq v2": _gptq("int4_g64_f16_zp", group=64, version=2),
    "gptq in 8 bits": _gptq("int8_g32_f16_zp", bits=8, group=32),
    "gptq by channel": _gptq("int4_row_f16_zp", group=-1),
    "gptq in long groups": _gptq("int4_g128_f16_zp", group=256),
    "gptq in short groups": _gptq(None, group=16),
    "gptq with act-order": _gptq(None, group=32, act_order=True),
    "compressed-tensors with act-order": Method(
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {
                "a": {"weights": {"num_bits": 8, "group_size": 32, "symmetric": False, "actorder": "group"}}
            },
            "sparsity_config": {"format": "dense", "global_sparsity": 0.1},
        },
        compressed_with_act_order,
        None,
    ),
    "awq": Method(
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
        awq,
        "int4_g32_f16_zp",
    ),
    "auto-round": Method(
        _AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": {"a": {"bits": 8}, "b": {"bits": 16}}},
        partial(_by_shape, partial(gptq, bits=8, group=32), partial(gptq, group=32)),
        "int4_g32_f16_zp",
    ),
    "auto-round v2": Method(
        _AUTO_ROUND | {"packing_format": "auto_round"}, partial(gptq, group=32, version=2), "int4_g32_f16_zp"
    ),
}


def in_a_layer(name, tensor):
    return ".layers." in name and "conv1d" not in name and tensor.ndim == 2 and "vision" not in name


def publish(original, root, method, picks=in_a_layer):
    """A quantised copy of a checkpoint, and a dense one with the same values."""
    packed, dense = (shutil.copytree(original, root / name) for name in ("packed", "dense"))
    values = {}

    def quantize(tensors):
        for name in [name for name, tensor in tensors.items() if picks(name, tensor)]:
            written, values[name] = method.write(tensors.pop(name))
            stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            for key, tensor in written.items():
                tensors[(stem if key[:1].isalpha() else name) + key] = tensor.contiguous()

    edit_tensors(packed, quantize)
    edit_tensors(dense, lambda tensors: tensors.update({name: x.float().contiguous() for name, x in values.items()}))
    edit_json(packed / "config.json", quantization_config=method.config)
    assert values
    return packed, dense
