"""Each format decodes to the values that its own library gives, in about the memory that its file takes."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import Case, normal
from tilewright.ops._common.quantized_data import random_rows, random_weight
from tilewright.quant.blocks import from_blocks
from tilewright.quant.codebooks import codebook_on
from tilewright.quant.formats import ALL_FORMATS, FORMATS
from tilewright.quant.packing import decode, from_codes
from tilewright.quant.weight import Rows

# Where a block's float16 scales have their top bytes, if not in its second.
SCALE_BYTES = {"q4_1": [1, 3], "q5_1": [1, 3], "q4_k": [1, 3], "q5_k": [1, 3], "q2_k": [81, 83], "q3_k": [109]}
SCALE_BYTES |= {"q6_k": [209], "iq1_m": [55], "mxfp4": [], "nvfp4": []}
INTEGERS = ["int4_g32_bf16", "int4_g64_f16_zp", "int4_g128_bf16_zp", "int4_row_f16", "int8_g128_f16", "int8_row_f32_zp"]


def decoded(words, format, width, device):
    weight = tw.Quantized((Rows(tw.asarray(words, device=device), format),), (len(words), width), "float32")
    return tw.to_numpy(weight.dequantize())


@pytest.mark.parametrize("name", FORMATS)
def test_any_blocks_decode_to_the_bits_that_the_gguf_package_gives(name, device):
    format, rng = FORMATS[name], np.random.default_rng(1)
    width = 3 * format.block
    data = rng.integers(0, 256, (8192 // width, 3, format.file_bytes), np.uint8)
    # With this bit clear, a float16 is finite.
    data[..., SCALE_BYTES.get(name, [1])] &= 0xBF
    if name == "mxfp4":
        # WebGPU may flush subnormals.
        data[..., 0] = rng.integers(2, 253, data.shape[:2])
    data = data.reshape(len(data), -1)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(decoded(from_blocks(data, format), format, width, device), expected)


def test_a_device_holds_little_more_than_the_file():
    for format in FORMATS.values():
        assert 4 * format.planes(4096).row_words <= 1.04 * 4096 / format.block * format.file_bytes, format.name


def spread(factors, block, width):
    return np.repeat(factors.astype(np.float32), block or width, axis=1)[:, :width]


def finite_e4m3(rng, shape):
    return rng.choice(np.setdiff1d(np.arange(256), [127, 255]), shape).astype(np.uint8)


def from_e4m3(codes):
    return torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy()


@pytest.mark.parametrize(("name", "shape"), [("fp8", ()), ("fp8", (9, 1)), ("fp8_g128", (9, 3))])
def test_fp8(name, shape, device):
    format, rng = ALL_FORMATS[name], np.random.default_rng(0)
    codes, scales = finite_e4m3(rng, (9, 288)), np.asarray(10 ** rng.uniform(-30, 6, shape), np.float32)
    expected = from_e4m3(codes) * (spread(scales, format.scale.block, 288) if shape else scales)
    np.testing.assert_array_equal(decoded(from_codes(format, codes, scales), format, 288, device), expected)


def test_nvfp4_rows_have_their_own_global_scales(device):
    format, rng = ALL_FORMATS["nvfp4"], np.random.default_rng(0)
    codes, sub_scales = rng.integers(0, 16, (40, 96), np.uint8), finite_e4m3(rng, (40, 6))
    scales = rng.uniform(1e-5, 1e-3, (40, 1)).astype(np.float32)
    elements = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)[codes & 7] * np.where(codes < 8, 1, -1).astype("f4")
    expected = elements * spread(from_e4m3(sub_scales) * scales, 16, 96)
    words = from_codes(format, codes, scales, sub_scales=sub_scales)
    np.testing.assert_array_equal(decoded(words, format, 96, device), expected)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(name, device):
    format, rng, width = ALL_FORMATS[name], np.random.default_rng(0), 672
    codes, shape = rng.integers(0, 2**format.bits, (5, width), np.uint8), (5, format.scale.count(width))
    scales = rng.normal(0, 0.01, shape).astype(getattr(ml_dtypes, format.scale.dtype, format.scale.dtype))
    zero_points = rng.integers(0, 2**format.bits, shape, np.uint8) if name.endswith("zp") else None
    zeros = (
        np.float32(2 ** (format.bits - 1)) if zero_points is None else spread(zero_points, format.scale.block, width)
    )
    expected = (codes - zeros) * spread(scales, format.scale.block, width)
    words = from_codes(format, codes, scales, zero_points=zero_points)
    np.testing.assert_array_equal(decoded(words, format, width, device), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (5, "bfloat16"), (70, "float16"), (300, "bfloat16")])
@pytest.mark.parametrize("name", [*FORMATS, "fp8", "fp8_g128", *INTEGERS, "bfloat16", "float16", "float32"])
def test_every_format_in_each_matmul(name, rows, dtype, kernel_device):
    arguments = {"x": normal((rows, 1280), dtype), "weight": random_weight(name, (260, 1280))}
    run_case(Case("linear", name, arguments, precision=dtype), kernel_device)


def test_a_stack_has_each_experts_gate_over_its_up(device):
    values = np.random.default_rng(0).standard_normal((2, 3, 4, 32), np.float32)
    gates, ups = (
        tw.quantize(tw.asarray(side, device=device), name) for side, name in zip(values, ("q4_0", "q8_0"), strict=True)
    )
    stack = tw.Quantized(gates.parts + ups.parts, (3, 8, 32), "float32")
    expected = np.concatenate([tw.to_numpy(side.dequantize()) for side in (gates, ups)], axis=1)
    np.testing.assert_array_equal(tw.to_numpy(stack.dequantize()), expected)
    with pytest.raises(ValueError, match=r"weight must have one format, got q4_0\+q8_0"):
        tw.grouped_linear(tw.zeros((1, 32), device=device), stack, tw.asarray([0, 1, 1, 1], device=device))


CODES, ONE = np.zeros((2, 64), np.uint8), np.ones((2, 1), np.float32)


@pytest.mark.parametrize(
    ("name", "codes", "scales", "others", "message"),
    [
        ("fp8", CODES + 255, ONE, {}, "a weight is NaN"),
        ("fp8", CODES, ONE * np.nan, {}, "one of the scales is NaN, or too large"),
        ("fp8", CODES, ONE * 1e9, {}, "one of the scales is NaN, or too large"),
        ("mxfp4", CODES, CODES[:, :2] + 255, {}, "one of the scales is NaN, or too large"),
        ("nvfp4", CODES, ONE, {"sub_scales": CODES[:, :4] + 127}, "one of the sub-scales is NaN"),
        ("nvfp4", CODES, ONE, {}, "needs sub-scales"),
        ("fp8", CODES, ONE[:, 0], {}, r"the scales must have the shape \(2, 1\), got \(2,\)"),
        ("fp8", CODES[:, :48], ONE, {}, "whole groups of 32"),
        ("int4_row_f16", CODES, ONE, {}, "the scales must be float16, got float32"),
        ("int4_row_f32", CODES + 16, ONE, {}, "more than 4 bits"),
        ("int4_row_f32", CODES, ONE, {"zero_points": CODES[:, :1]}, "has no zero points"),
        ("q4_1", CODES, ONE, {}, "q4_1 is not made from codes and scales alone"),
    ],
)
def test_bad_codes_and_scales_are_refused(name, codes, scales, others, message):
    with pytest.raises(ValueError, match=message):
        from_codes(ALL_FORMATS[name], codes, scales, **others)


def test_a_codebook_outlives_recordings_and_replays(kernel_device):
    """The first call uploads it, and the third on Triton takes the fast path."""
    codebook_on.cache_clear()
    words, format = random_rows("iq3_xxs", 3, 256)
    words, ones = words.values(np.random.default_rng(0)), np.ones((1, 256), np.float32)
    weight = tw.Quantized((Rows(tw.asarray(words, device=kernel_device), format),), (3, 256), "float32")
    x = tw.asarray(ones, device=kernel_device)
    step = tw.record(lambda x: tw.linear(x, weight), x)
    results = [tw.to_numpy(step())]
    del step
    results += [tw.to_numpy(tw.linear(x, weight)) for _ in range(3)]
    np.testing.assert_allclose(results, [ones @ decode(words, format, 256).T] * 4, atol=1e-5)
