"""The CPU's matmuls, on each instruction set that this processor has."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import Case, Data, normal
from tilewright.ops._common.quantized_data import random_rows, random_weight
from tilewright.quant.cpu.interleaving import interleave, interleaved_view
from tilewright.quant.formats import FORMATS
from tilewright.quant.packing import decode
from tilewright.quant.weight import Rows
from tilewright.runtime.cpu.targets import usable_targets

NAMES = [*FORMATS, "fp8_g128", "int4_g64_f16_zp", "int8_row_f32_zp", "bfloat16"]
# Each other target runs one format of each kind of element.
RUNS = [(name, usable_targets()[0]) for name in NAMES]
RUNS += [
    (name, target)
    for target in set(usable_targets()[1:]) & {"avx2", "portable"}
    for name in ("q4_k", "q8_0", "iq4_xs", "iq3_xxs", "bfloat16")
]


def whole_bytes(rows, width):
    """Values that 8 bits hold exactly, with a scale for each group."""

    def draw(rng):
        values = rng.integers(-127, 128, (rows, width))
        values[:, ::32] = 127
        return values / 2.0 ** rng.integers(4, 8, (rows, width // 32)).repeat(32, axis=1)

    return Data((rows, width), "bfloat16", draw)


@pytest.mark.parametrize(("name", "target"), sorted(RUNS))
def test_activations_that_fit_in_8_bits_lose_nothing(name, target, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_TARGET", target)
    rng, (words, format) = np.random.default_rng(0), random_rows(name, 37, 512)
    words, x = words.values(rng), whole_bytes(21, 512).values(rng)
    weight = tw.Quantized((Rows(words, format),), (37, 512), "bfloat16")
    expected = x.astype(np.float64) @ decode(words, format, 512).T
    for rows in 1, 3, 21:
        np.testing.assert_allclose(tw.linear(x[:rows], weight, out_dtype="float32"), expected[:rows], atol=3e-5, rtol=0)


@pytest.mark.parametrize("target", sorted({usable_targets()[0], "portable"}))
def test_interleaved_rows_give_the_same_bits(target, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_TARGET", target)
    rng, (words, format) = np.random.default_rng(0), random_rows("q4_k", 48, 512)
    words, x, idx = words.values(rng), whole_bytes(21, 512).values(rng), np.array([47, -1, 0, 21])
    assert interleaved_view(Rows(words, format), experts=8) is None
    view = interleaved_view(Rows(moved := words.copy(), format), experts=3)
    interleave(moved)

    def results(part):
        matrix, stack = (tw.Quantized((part,), shape, "bfloat16") for shape in ((48, 512), (3, 16, 512)))
        yield from (tw.linear(x, matrix), tw.linear(x[:2], matrix), stack.dequantize(), tw.reference.linear(x, matrix))
        yield from (tw.gather_rows(matrix, idx), tw.reference.gather_rows(matrix, idx))
        yield tw.grouped_linear(x, stack, np.array([0, 1, 9, 21]))
        with pytest.raises(IndexError):
            tw.gather_rows(matrix, idx + 1)

    for actual, expected in zip(results(view), results(Rows(words, format)), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("rows", [1, 7, 19])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_only_bfloat16_rounds_activations(rows, dtype):
    arguments = {"x": normal((rows, 512), dtype), "weight": random_weight("q4_k", (37, 512))}
    run_case(Case("linear", "exact", arguments | {"out_dtype": "float32"}), "cpu")


@pytest.mark.parametrize("rows", [2, 21])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_hides_no_nan_or_infinity(rows, bad):
    rng, (words, format) = np.random.default_rng(0), random_rows("q4_k", 37, 512)
    weight = tw.Quantized((Rows(words.values(rng), format),), (37, 512), "bfloat16")
    x = whole_bytes(rows, 512).values(rng)
    x[0, 77], x[1] = bad, 0
    y = tw.linear(x, weight, out_dtype="float32")
    assert not np.isfinite(y[0]).any()
    assert not y[1].any()
    assert np.isfinite(y[1:]).all()


@pytest.mark.parametrize("target", sorted({usable_targets()[0], "portable"}))
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "q4_k"])
def test_a_few_rows_and_ragged_edges(kind, target, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_TARGET", target)
    dtype, k = ("bfloat16", 512) if kind == "q4_k" else (kind, 77)
    weight = random_weight(kind, (37, k)) if kind == "q4_k" else normal((37, k), dtype)
    for rows in 2, 4, 5, 8, 11, 16:
        run_case(
            Case("linear", "a few rows", {"x": normal((rows, k), dtype), "weight": weight}, precision=dtype), "cpu"
        )


def test_more_rows_than_a_slab():
    arguments = {"x": normal((1100, 40)), "weight": normal((70, 40)), "residual": normal((1100, 70))}
    run_case(Case("linear", "three slabs", arguments), "cpu")
