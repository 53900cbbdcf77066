"""A repeated eager call skips its checks and planning, and must give what the long way gives."""

from dataclasses import replace

import pytest
import torch

import tilewright as tw
from tilewright.check.runner import Call
from tilewright.ops import catalog
from tilewright.runtime.registry import get_device
from tilewright.runtime.triton import shortcut

QUICK = [case for case in catalog.cases() if hasattr(catalog.find_op(case.op), "__wrapped__") and not case.faults]
# The interpreter is slow, so it takes a sample.
CASES = QUICK if torch.cuda.is_available() else QUICK[5::11]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def shortcuts():
    return sum(isinstance(known, shortcut._Shortcut) for known in shortcut._known.values())


@pytest.fixture(autouse=True)
def forget_shortcuts():
    shortcut._known.clear()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_third_call_on_other_values(case, triton_device):
    op = catalog.find_op(case.op)
    first, other = (Call(each, get_device(triton_device), False).arguments for each in (case, replace(case, name="")))
    for _ in range(2):
        op(**first)
    assert_same_bits(op(**other), op.__wrapped__(**other))


def test_each_change_of_signature_takes_effect(place):
    x, weight = torch.randn(2, 4, 64, device=place), torch.randn(65, device=place)
    calls = [
        (x[0], weight[:64], {"eps": 1.0}),
        (x[0], weight[:64], {"scale": 1.0}),
        (x[0], weight[:64], {"scale": 2.0}),
        (x[0], weight[1:], {}),
        (x[:, 0], weight[:64], {}),
        (x[0, :2], weight[:64], {}),
        (x[0], weight[:64].half(), {}),
        (x[0], None, {"residual": x[1], "return_sum": True}),
    ]
    for rows, gain, options in calls * 3:
        assert_same_bits(tw.rms_norm(rows, gain, **options), tw.rms_norm.__wrapped__(rows, gain, **options))
    assert shortcuts() == len(calls)
    assert tw.rms_norm(x[0], weight[:64].requires_grad_(), eps=1.0).requires_grad
    with pytest.raises(TypeError, match="scale must be a number"):
        tw.rms_norm(x[0], weight[:64], scale=True)


def test_one_tensor_given_twice_is_not_taken_for_a_rule(place):
    x, other = torch.randn(2, 3, 16, device=place)
    for _ in range(2):
        tw.rms_norm(x, residual=x)
    torch.testing.assert_close(tw.rms_norm(x, residual=other), tw.reference.rms_norm(x, residual=other))


def test_autocast_and_faults_still_apply(place):
    table, rows = torch.randn(4, 16, device=place), torch.tensor([1], device=place)
    for _ in range(3):
        tw.linear(tw.gather_rows(table, rows), table)
    assert shortcuts() == 2
    with torch.autocast(place, torch.bfloat16):
        assert tw.linear(table[:1].clone(), table).dtype == torch.bfloat16
    tw.gather_rows(table, rows + 3)
    with pytest.raises(IndexError):
        tw.synchronize()


def test_a_lazily_negated_view(place):
    z = torch.tensor([[1 + 2j]], device=place)
    for _ in range(3):
        assert tw.rms_norm(z.imag).item() > 0
    assert tw.rms_norm(z.conj().imag).item() < 0
