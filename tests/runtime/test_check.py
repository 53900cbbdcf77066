"""The checker must itself fail when a kernel is wrong."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tilewright.check import CheckError, run_case
from tilewright.ops import elementwise, rows
from tilewright.ops._common.case import Case, given, normal
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array

CASE = Case("scaled", "under test", {"x": normal((8,)), "factor": 2.0})
scaled = tw.scaled


def slightly_wrong(x, factor):
    return scaled(x, factor * 1.00001)


def leaves_one_unwritten(x, factor):
    y = new_output(x, x.shape)
    tw.copy(scaled(x, factor)[:7], y[:7])
    return y


def changes_its_input(x, factor):
    return tw.copy(scaled(x, factor), x)


def writes_past_the_end(x, factor):
    y = scaled(x, factor)
    tw.copy(x[:1], Array(y.owner, y.allocation, y.offset + 8, (1,), y.dtype))
    return y


def does_not_repeat(x, factor, rng=np.random.default_rng(0)):  # noqa: B008
    return scaled(x, rng.random())


@pytest.mark.parametrize(
    ("kernel", "finding"),
    [
        (slightly_wrong, "values are wrong"),
        (leaves_one_unwritten, "1 of 8 values are wrong"),
        (changes_its_input, "x was overwritten"),
        (writes_past_the_end, "beside an output was overwritten"),
        (does_not_repeat, "differs between two runs"),
    ],
)
def test_a_faulty_kernel_is_caught(kernel, finding, monkeypatch):
    run_case(CASE, "webgpu")
    monkeypatch.setattr(elementwise, "scaled", kernel)
    with pytest.raises(CheckError, match=finding):
        run_case(CASE, "webgpu")


@pytest.mark.parametrize("factors", [[1e6, 1, 1, 1], [1, 1, 1, 1e-6]])
def test_large_rows_excuse_no_error_in_a_small_one(factors, monkeypatch):
    x = normal((4, 16)).edited(lambda values: np.multiply(values, np.float32(factors)[:, None], out=values))
    case = Case("scaled", "uneven rows", {"x": x, "factor": 2.0})
    run_case(case, "cpu")
    monkeypatch.setattr(
        elementwise, "scaled", lambda x, factor: scaled(x, factor) * np.float32([[1], [1], [1], [1.01]])
    )
    with pytest.raises(CheckError, match="16 of 64 values are wrong"):
        run_case(case, "cpu")


@pytest.mark.parametrize(
    ("arguments", "settings", "finding"),
    [
        ({"x": normal((8,)), "factor": 0.0}, {}, "all_zeros must be set"),
        ({"x": normal((8,)), "factor": 2.0}, {"all_zeros": True}, "all_zeros must be set"),
        ({"x": normal((8,)), "factor": 1e-9}, {"precision": "float16"}, "zeros would pass for 8 of 8"),
    ],
)
def test_a_case_that_zeros_would_pass_is_refused(arguments, settings, finding):
    with pytest.raises(CheckError, match=finding):
        run_case(Case("scaled", "weak", arguments, **settings), "cpu")


def test_a_plausible_result_for_a_bad_index_is_caught(monkeypatch):
    def flags_and_gives_a_row(table, idx):
        gather(table, idx)
        return table[:1]

    gather = tw.gather_rows
    monkeypatch.setattr(rows, "gather_rows", flags_and_gives_a_row)
    with pytest.raises(CheckError, match="no NaN"):
        run_case(Case("gather_rows", "bad", {"table": normal((4, 8)), "idx": given([9])}, faults=True), "webgpu")


def test_the_reference_takes_a_packed_gradient_as_it_does_beside_cuda():
    """With no interpreter, torch's CPU tensors are decoded by a CPU kernel, which needs NumPy's memory."""
    code = """from tilewright.check.runner import reference_results
from tilewright.ops._common import catalog
(case,) = (each for each in catalog.cases() if str(each) == "linear[quantised, a gradient, 3 rows]")
plain, exact, _ = reference_results(case, with_gradients=True)
print(abs(plain["the gradient of x"] - exact["the gradient of x"]).max() / abs(exact["the gradient of x"]).max())"""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and float(done.stdout) < 0.01, done.stderr
