"""The checker must itself fail when a kernel is wrong."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.check import CheckError, run_case
from tilewright.ops import elementwise
from tilewright.ops._common.case import Case, normal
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
