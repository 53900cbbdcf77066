"""What only WebGPU does with a packed weight: several bindings, views, a GPU's plans, and subnormal float16."""

import numpy as np
import pytest
from adapters import LARGE_GPU, LEAST_GPU, pretending

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import Case, integers, map_data, normal
from tilewright.ops._common.quantized_data import random_rows, random_weight
from tilewright.ops.norm.contract import Norm
from tilewright.quant.formats import FORMATS
from tilewright.quant.packing import Fields, decode, pack
from tilewright.quant.weight import Quantized, Rows

# Rows straddle the ends of these bindings.
SMALL_BINDINGS = {"webgpu.device.binding_bytes": 4096}


def normed_matmul(weight, force, rows=1):
    k = weight.shape[1]
    arguments = {"x": normal((rows, k), "bfloat16"), "weight": weight, "norm": Norm(normal((k,), "bfloat16"))}
    return Case("linear", "packed", arguments, force=force)


@pytest.mark.parametrize("rows", [1, pytest.param(9, marks=pytest.mark.gpu)])
def test_a_weight_spans_bindings(webgpu, rows):
    run_case(normed_matmul(random_weight("q6_k", (30, 256)), SMALL_BINDINGS, rows), webgpu)


def test_a_table_spans_bindings(webgpu):
    arguments = {"table": random_weight("q5_k", (50, 256)), "idx": integers((60,), -1, 50)}
    run_case(Case("gather_rows", "packed", arguments, force=SMALL_BINDINGS), webgpu)


def test_experts_span_bindings(webgpu):
    arguments = {
        "x": normal((1, 64), "bfloat16"),
        "gate_up": random_weight("q4_0", (2, 64, 64)),
        "down": random_weight("q8_0", (2, 64, 32)),
        "experts": integers((1, 2), 1, 2),
        "weights": normal((1, 2)),
    }
    run_case(Case("moe", "packed", arguments, force=SMALL_BINDINGS, precision="bfloat16"), webgpu)


def test_parts_that_end_with_a_workgroup(webgpu):
    weight = Quantized((random_rows("q4_0", 32, 1312), random_rows("q8_0", 19, 1312)), (51, 1312), "bfloat16")
    plan = {"team": 24, "quads": 4, "block_m": 4}
    run_case(normed_matmul(weight, {f"webgpu.quantized_gemv.{field}": plan[field] for field in plan}, 2), webgpu)


@pytest.mark.parametrize(
    ("adapter", "rows", "k"),
    [(LARGE_GPU, 1, 8448), (LARGE_GPU, 3, 2304), (LEAST_GPU, 4, 2304), (LEAST_GPU | {"byte_dots": False}, 6, 1280)],
)
def test_the_plans_of_gpus(webgpu, adapter, rows, k):
    weight = Quantized((random_rows("q4_k", 24, k), random_rows("q6_k", 13, k)), (37, k), "bfloat16")
    with pretending(adapter):
        run_case(normed_matmul(weight, {}, rows), webgpu)


@pytest.mark.parametrize("name", ["q4_k", "q8_0"])
def test_inputs_of_any_size_keep_their_digits(webgpu, name):
    rng = np.random.default_rng(0)
    words, format = map_data(lambda data: data.values(rng), random_rows(name, 16, 256))
    weight = Quantized((Rows(tw.asarray(words, device=webgpu), format),), (16, 256), "bfloat16")
    x = rng.standard_normal((8, 256), np.float32) * np.float32([1, 1, 1e-25, 1e25, 0, 1, 1, 1])[:, None]
    # An outlier, the largest value that a scale allows, and two that no integer holds.
    x[0, 5], x[1, :32], x[5, 40], x[6, 255] = 3000, 1.9921875, np.nan, np.inf
    x = tw.asarray(x, "bfloat16", device=webgpu)
    y = np.concatenate([tw.linear(x[at : at + 2], weight, out_dtype="float32").numpy() for at in range(0, 8, 2)])
    assert np.isnan(y[5]).all() and not np.isfinite(y[6]).any()
    finite = [0, 1, 2, 3, 4, 7]
    expected = x.numpy().astype(np.float64)[finite] @ decode(words, format, 256).T
    assert (np.abs(y[finite] - expected) <= 2**-11 * np.abs(expected).max(1, keepdims=True)).all()


def test_a_gate_under_a_plan_of_one_quad(webgpu):
    arguments = {"x": normal((1, 64), "bfloat16"), "weight": random_weight("q8_0", (24, 64)), "gated": True}
    run_case(Case("linear", "one quad", arguments, force={"webgpu.quantized_gemv.quads": 1}), webgpu)


@pytest.mark.parametrize("skipped_words", [1, 4])
def test_words_may_be_a_view(webgpu, skipped_words):
    rng = np.random.default_rng(0)
    words, format = map_data(lambda data: data.values(rng), random_rows("q8_0", 5, 64))
    flat = tw.asarray(np.concatenate([np.full(skipped_words, -1, np.int32), words.ravel()]), device=webgpu)
    weight = Quantized((Rows(flat[skipped_words:].reshape(words.shape), format),), (5, 64), "float32")
    x = rng.standard_normal(64, np.float32)
    y = tw.linear(tw.asarray(x, device=webgpu), weight)
    np.testing.assert_allclose(y.numpy(), decode(words, format, 64) @ x, atol=1e-5)


def test_subnormal_scales_are_kept(webgpu):
    rng, format = np.random.default_rng(0), FORMATS["q6_k"]
    scales = np.array([[1], [3], [1023], [1024]], np.uint16).view(np.float16)
    fields = Fields(rng.integers(0, 64, (4, 256), np.uint8), rng.integers(0, 256, (4, 16), np.uint8), scales)
    words = pack(fields, format)
    weight = Quantized((Rows(tw.asarray(words, device=webgpu), format),), (2, 2, 256), "float32")
    np.testing.assert_array_equal(weight.dequantize().numpy(), decode(words, format, 256).reshape(2, 2, 256))
