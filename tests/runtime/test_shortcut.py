"""A repeated eager call skips its checks and planning, and must give what the long way gives."""

import gc
import math
import threading
import warnings
import weakref
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from tilewright.check.runner import Call
from tilewright.ops import elementwise
from tilewright.ops._common import catalog
from tilewright.runtime.recording import arrays_in
from tilewright.runtime.registry import get_device
from tilewright.runtime.triton import shortcut
from tilewright.runtime.triton.numerics import dot_precision
from tilewright.runtime.triton.signature import Signature
from tilewright.runtime.triton.tracing import Trace

REPEATABLE = [
    case
    for case in catalog.cases()
    if "triton" in case.backends and not (case.faults or case.unordered or any("triton" in key for key in case.force))
]
# The interpreter is slow, so it takes a sample.
SAMPLE = [case for case in REPEATABLE if not (case.slow or case.compiled)][7::29]
CASES = REPEATABLE if torch.cuda.is_available() else SAMPLE


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def shortcuts(op):
    found = [entries for key, entries in shortcut._known.items() if key[0] is getattr(op, "__wrapped__", op)]
    return sum(entry.is_shortcut for entries in found for entry in entries)


def the_long_way():
    return mock.patch.object(shortcut, "forced_settings", True)


def trace_of(x):
    return Trace(Signature((x,), {}))


@pytest.fixture(autouse=True)
def forget_shortcuts():
    shortcut._known.clear()
    shortcut._latest.clear()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_third_call_on_other_values(case, triton_device):
    def outcome(each):
        arguments = Call(each, get_device(triton_device), case.gradients).arguments
        results, inputs = arrays_in(catalog.find_op(case.op)(**arguments)), arrays_in(arguments)
        tracked, leaves = ([x for x in side if x.requires_grad] for side in (results, inputs))
        incoming = [x.detach().nan_to_num(0, 1, -1).sin() for x in tracked]
        return results, inputs, torch.autograd.grad(tracked, leaves, incoming, allow_unused=True) if tracked else ()

    with the_long_way():
        expected = outcome(replace(case, name=""))
    # A first call only notes its keys, so one that launches nothing will do.
    with mock.patch("tilewright.runtime.triton.launch._interpret"):
        outcome(case)
    outcome(case)
    assert_same_bits(outcome(replace(case, name="")), expected)


def test_each_change_of_signature_takes_effect(place):
    x, weight = torch.randn(2, 4, 64, device=place), torch.randn(65, device=place)
    calls = [
        (x[0], weight[:64], {"eps": 1.0}),
        (x[0], weight[:64], {"scale": 1.0}),
        (x[0], weight[:64], {"scale": 2.0}),
        (x[0], weight[1:], {}),
        (x[:, 0], weight[:64], {}),
        (x[0, :2], weight[:64], {}),
        (x[0, :2].view(1, 2, 64), weight[:64], {}),
        (x[0], weight[:64].half(), {}),
        (x[0], None, {"residual": x[1], "return_sum": True}),
    ]
    for rows, gain, options in calls * 3:
        torch.testing.assert_close(tw.rms_norm(rows, gain, **options), tw.reference.rms_norm(rows, gain, **options))
    assert shortcuts(tw.rms_norm) == len(calls)
    assert tw.rms_norm(x[0], weight[:64].requires_grad_(), eps=1.0).requires_grad
    with pytest.raises(TypeError, match="scale must be a number"):
        tw.rms_norm(x[0], weight[:64], scale=True)


def test_one_tensor_given_twice_is_not_taken_for_a_rule(place):
    x, other = torch.randn(2, 3, 16, device=place)
    for _ in range(3):
        torch.testing.assert_close(tw.rms_norm(x, residual=x), tw.reference.rms_norm(x, residual=x))
    assert shortcuts(tw.rms_norm) == 1
    torch.testing.assert_close(tw.rms_norm(x, residual=other), tw.reference.rms_norm(x, residual=other))


def test_autocast_and_faults_still_apply(place):
    table, rows = torch.randn(4, 16, device=place), torch.tensor([1], device=place)
    for _ in range(3):
        tw.linear(tw.gather_rows(table, rows), table)
    assert shortcuts(tw.linear) == shortcuts(tw.gather_rows) == 1
    for dtype in [torch.bfloat16] * 3 + [torch.float16]:
        with torch.autocast(place, dtype):
            assert tw.linear(table[:1].clone(), table).dtype == dtype
    tw.gather_rows(table, rows + 3)
    rows.cpu()
    with pytest.raises(IndexError):
        tw.gather_rows(table, rows)


def test_a_lazily_negated_view(place):
    z = torch.tensor([[1 + 2j]], device=place)
    for _ in range(3):
        assert tw.rms_norm(z.imag).item() > 0
    for _ in range(3):
        assert tw.rms_norm(z.conj().imag).item() < 0


def test_a_gradient_of_zeros_that_has_no_memory(place):
    x = torch.randn(1, 16, device=place, requires_grad=True)
    for _ in range(3):
        assert torch.autograd.grad(tw.rms_norm(x).sgn().sum(), x)[0].tolist() == [[0] * 16]


def test_the_two_zeros_are_told_apart(place):
    x = torch.ones(1, device=place)
    assert [tw.scaled(x, zero).signbit().item() for zero in (0.0, 0.0, 0.0, -0.0)] == [False, False, False, True]


def test_a_function_mode_sees_every_call(place):
    class HalfProducts(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result.half() if function is torch.nn.functional.linear else result

    x = torch.ones(4, 4, device=place)
    with torch.device(place):
        for _ in range(3):
            tw.linear(x[1:], x)
    assert shortcuts(tw.linear) == 1
    with HalfProducts():
        assert tw.linear(x[1:], x).dtype == torch.float32


def test_tf32_is_heeded_from_the_next_call(place):
    def op(x):
        return x + 1 if dot_precision(x.dtype) == "tf32" else x - 1

    x, matmul = torch.zeros(1, device=place), torch.backends.cuda.matmul
    before = matmul.fp32_precision
    try:
        for matmul.fp32_precision in ["ieee"] * 3 + ["tf32"] * 3 + ["ieee"]:
            assert shortcut.call(op, (x,), {}).item() == (1 if matmul.fp32_precision == "tf32" else -1)
    finally:
        matmul.fp32_precision = before
    assert shortcuts(op) == 2


@dataclass(eq=False)
class Holder:
    held: object


def test_no_two_of_these_arguments_share_a_shortcut(place, monkeypatch):
    monkeypatch.setattr(shortcut, "_outline", lambda _: [])
    monkeypatch.setattr(shortcut, "_MOST_ENTRIES_FOR_A_KEY", 64)
    x = torch.zeros(1, device=place)
    scalars = [None, False, 0, 0.0, -0.0, True, 1, 1.0, math.nan, "1", "{0}", torch.half, np.float32(1), np.float32(2)]
    kinds = [*scalars, (), [], {}, (1,), [1], (1, 1), ((1,),), {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"b": 1, "a": 1}]
    kinds += [x, x.clone(), x.view(1, 1), x.to_sparse(), torch.nn.Parameter(x, False), Holder(1)]
    holders = [Holder(each) for each in kinds]
    long_calls = []

    def op(x, holder):
        long_calls.append(holder)
        return x + holders.index(holder)

    for _ in range(3):
        long_calls.clear()
        assert [shortcut.call(op, (x, each), {}).item() for each in holders] == list(range(len(kinds)))
    assert [type(each.held) for each in long_calls] == [np.float32, np.float32, torch.Tensor]


def test_gradient_modes_are_told_apart(place):
    x = torch.randn(2, 16, device=place, requires_grad=True)
    for mode in [torch.enable_grad, torch.no_grad, torch.inference_mode] * 3:
        with mode():
            y = tw.rms_norm(x)
        assert (y.requires_grad, y.is_inference()) == (mode is torch.enable_grad, mode is torch.inference_mode)
    assert shortcuts(tw.rms_norm) == 3


def test_torchs_tracers_still_see_the_op(place):
    x = torch.randn(2, 16, device=place)
    for _ in range(3):
        tw.rms_norm(x)
    assert "tilewright.rms_norm" in make_fx(lambda rows: tw.rms_norm(rows))(x).code
    with warnings.catch_warnings(action="ignore"):
        assert "tilewright::rms_norm" in str(torch.jit.trace(lambda rows: tw.rms_norm(rows), x).graph)


def test_a_write_is_still_counted_and_checked(place):
    pool, idx = torch.zeros(12, 4, device=place), torch.tensor([0, 1], device=place)
    for calls in range(1, 5):
        dst = pool[:4]
        assert tw.scatter_add_rows(torch.ones(2, 4, device=place), idx, dst) is dst
        assert pool._version == pool[0, 0].item() == calls
    assert shortcuts(tw.scatter_add_rows) == 1
    for start in (3, 7):
        with pytest.raises(ValueError, match="cannot share memory with src"):
            tw.scatter_add_rows(pool[start : start + 2], idx, pool[4:8])


def test_a_copy_between_views_that_come_to_overlap(place):
    pool = torch.arange(64.0, device=place)
    for _ in range(3):
        tw.copy(pool[:16], pool[48:])
    assert tw.copy(pool[:16], pool[4:20]).tolist() == list(range(16))
    tw.copy(pool[:16], pool[4:20])
    with mock.patch.object(elementwise.contract, "check_copy") as check:
        tw.copy(pool[:16], pool[48:])
    check.assert_not_called()


def test_a_schedule_inside_a_list_is_not_traced(place):
    def op(x, numbers):
        return x * numbers[0]

    x = torch.ones(1, device=place)
    assert [shortcut.call(op, (x, [float(step)]), {}).item() for step in range(40)] == list(range(40))
    assert shortcuts(op) == 0


def test_nothing_is_learnt_while_another_thread_compiles(place):
    x = torch.ones(1, device=place)
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        assert [tw.scaled(x, 2.0).item() for _ in range(3)] == [2] * 3
    assert shortcuts(tw.scaled) == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_an_error_and_not_a_crash(place):
    x = torch.ones(4, 16, device=place)
    for _ in range(3):
        tw.rms_norm(x)
    with pytest.raises(RuntimeError, match="Nested"):
        tw.rms_norm(torch.nested.nested_tensor([x[:1], x[1:]]))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, _: x * x[0].item(),
        lambda x, _: x + 1 if x[0] > 0 else x - 1,
        lambda x, _: x[x > 0],
        lambda x, _: x[: x.sum().int()],
        lambda x, _: x + x.storage_offset(),
        lambda x, outside: x + outside(),
        lambda x, _: torch.no_grad()(torch.exp)(x),
    ],
    ids=["a value", "a branch", "a mask", "a slice", "an offset", "a tensor from nowhere", "a change of mode"],
)
def test_what_no_signature_settles_spoils_a_trace(op, place):
    x, outside = torch.ones(2, 4, device=place)
    assert trace_of(x).follow(lambda: x.clone().zero_() + 1)[1]((x,), {}).tolist() == [1] * 4
    assert trace_of(x).follow(lambda: op(x, lambda: outside))[1] is None


def test_a_launch_gets_the_new_addresses():
    """As on a GPU, where a kernel takes numbers for tensors."""
    received, x, other = [], torch.ones(4, 8), torch.ones(4, 8)
    trace = trace_of(x)

    def op():
        args = x[1:].view(torch.int16)[:, 2:], (x, 8), TensorDescriptor.from_tensor(x[2:], [2, 8]), x.new_empty(3)
        with trace.paused():
            trace.launched(lambda *given: received.extend(given), ("head",), args, by_address=True)
        return args[-1]

    made, address = trace.follow(op)[1]((other,), {}), other.data_ptr()
    assert received.pop(3).base.data_ptr() == address + 64
    assert received == ["head", address + 36, (address, 8), made.data_ptr()]


def test_shortcuts_hold_no_tensor_and_are_few(place, monkeypatch):
    monkeypatch.setattr(shortcut, "_MOST_KEYS", 4)
    for width in range(1, 10):
        x = torch.ones(width, device=place)
        results = [weakref.ref(tw.scaled(x, 2.0)) for _ in range(3)] + [weakref.ref(x)]
    del x
    gc.collect()
    assert not any(result() is not None for result in results)
    assert 0 < len(shortcut._known) <= 4


def test_a_trace_sees_only_its_own_thread(place):
    x, outside = torch.ones(2, 4, device=place)

    def op():
        thread = threading.Thread(target=lambda: tw.copy(tw.scaled(outside, 2.0), outside))
        thread.start()
        thread.join()
        return x + 1

    assert trace_of(x).follow(op)[1]((x,), {}).tolist() == outside.tolist() == [2] * 4


@pytest.mark.gpu
def test_a_shortcut_follows_the_stream_and_can_be_captured():
    x = torch.randn(4, 64, device="cuda")
    for _ in range(3):
        tw.rms_norm(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tw.rms_norm(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, tw.reference.rms_norm(x))
