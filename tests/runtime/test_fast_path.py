"""A repeated eager call skips its checks and planning, and must give what the slow path gives."""

import ast
import ctypes
import gc
import itertools
import math
import os
import re
import subprocess
import sys
import threading
import warnings
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.nvidia.driver import CudaLauncher
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from tilewright.check.runner import Call
from tilewright.ops import elementwise
from tilewright.ops._common import catalog
from tilewright.ops._common.fast_path import fast_path
from tilewright.runtime.fast_path import MISS, cache, private
from tilewright.runtime.fast_path.guards import Guards
from tilewright.runtime.fast_path.trace import Trace, _byte_span
from tilewright.runtime.outputs import outputs_from
from tilewright.runtime.recording import arrays_in, recording_on
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced_settings
from tilewright.runtime.triton.launch import intercepted
from tilewright.runtime.triton.numerics import dot_precision

REPEATABLE = [
    case
    for case in catalog.cases()
    if "triton" in case.backends and not (case.faults or case.unordered or any("triton" in key for key in case.force))
]
# The interpreter is slow, so it takes a sample.
SAMPLE = [case for case in REPEATABLE if not (case.slow or case.compiled)][7::29]
CASES = REPEATABLE if torch.cuda.is_available() else SAMPLE
# torch 2.16 has none.
HAS_JIT_TRACE = hasattr(torch.jit, "trace")
only_if_enabled = pytest.mark.skipif(not private.ENABLED, reason="it tests the fast path's insides")


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def has_replays(op, count):
    found = [entries for key, entries in cache._known.items() if key[0].op is op.__wrapped__]
    return sum(entry.is_fast for entries in found for entry in entries) == (count if private.ENABLED else 0)


def the_slow_path():
    return mock.patch.dict(forced_settings, unused=None)


def trace_of(x):
    return Trace(Guards((x,), {}))


@pytest.fixture(autouse=True)
def forget_replays():
    cache.forget()


def rebuilder(like):
    """From an address to a tensor that is laid out as `like`."""
    if type(like) is tuple:
        parts = list(map(rebuilder, like))
        return lambda given: tuple(part(each) for part, each in zip(parts, given, strict=True))
    if not isinstance(like, torch.Tensor):
        return lambda given: given
    memory, dtype, layout = ctypes.c_char * _byte_span(like), like.dtype, (like.shape, like.stride())
    if not like.numel():
        return lambda _: torch.empty(layout[0], dtype=dtype)
    return lambda address: torch.frombuffer(memory.from_address(address), dtype=dtype).as_strided(*layout)


@pytest.fixture
def by_address(monkeypatch):
    """As on a GPU, a replay hands kernels only addresses. Given tensors, it would merge no scratch and skip no view."""
    launched = Trace.launched

    def launched_by_address(trace, run, head, args, by_address, is_packed):
        if by_address:
            return launched(trace, run, head, args, by_address, is_packed)
        rebuild = rebuilder(args)
        return launched(trace, lambda given: run(*rebuild(given)), head, args, by_address=True, is_packed=True)

    monkeypatch.setattr(Trace, "launched", launched_by_address)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_third_call_on_other_values(case, triton_device, by_address, monkeypatch):
    # Half of them as a large call is replayed.
    if len(case.name) % 2:
        monkeypatch.setattr("tilewright.runtime.fast_path.trace._MOST_HELD_BYTES", 0)

    def outcome(each):
        arguments = Call(each, get_device(triton_device), case.gradients).arguments
        results, inputs = arrays_in(catalog.find_op(case.op)(**arguments)), arrays_in(arguments)
        tracked, leaves = ([x for x in side if x.requires_grad] for side in (results, inputs))
        incoming = [x.detach().nan_to_num(0, 1, -1).sin() for x in tracked]
        return results, inputs, torch.autograd.grad(tracked, leaves, incoming, allow_unused=True) if tracked else ()

    with the_slow_path():
        expected = outcome(replace(case, name=""))
    # A first call need launch nothing. It may trace an op that it runs twice, so the mock lies below what replays keep.
    with mock.patch("triton.runtime.interpreter.GridExecutor.__call__"):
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
    assert has_replays(tw.rms_norm, len(calls))
    assert tw.rms_norm(x[0], weight[:64].requires_grad_(), eps=1.0).requires_grad
    with pytest.raises(TypeError, match="scale must be a number"):
        tw.rms_norm(x[0], weight[:64], scale=True)


def test_one_tensor_given_twice_is_not_taken_for_a_rule(place):
    x, other = torch.randn(2, 3, 16, device=place)
    for _ in range(3):
        torch.testing.assert_close(tw.rms_norm(x, residual=x), tw.reference.rms_norm(x, residual=x))
    assert has_replays(tw.rms_norm, 1)
    torch.testing.assert_close(tw.rms_norm(x, residual=other), tw.reference.rms_norm(x, residual=other))


def test_autocast_and_faults_still_apply(place):
    table, rows = torch.randn(4, 16, device=place), torch.tensor([1], device=place)
    for _ in range(3):
        tw.linear(tw.gather_rows(table, rows), table)
    assert has_replays(tw.linear, 1) and has_replays(tw.gather_rows, 1)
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
    class HalfMatmuls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result.half() if function is torch.mm else result

    x = torch.ones(4, 4, device=place)
    with torch.device(place):
        for _ in range(3):
            tw.linear(x[1:], x)
    assert has_replays(tw.linear, 1)
    with HalfMatmuls():
        assert tw.linear(x[1:], x).dtype == torch.float32


def test_tf32_is_heeded_from_the_next_call(place):
    @fast_path
    def op(x):
        return x + 1 if dot_precision(x.dtype) == "tf32" else x - 1

    x, matmul = torch.zeros(1, device=place), torch.backends.cuda.matmul
    before = matmul.fp32_precision
    try:
        for matmul.fp32_precision in ["ieee"] * 3 + ["tf32"] * 3 + ["ieee"]:
            assert op(x).item() == (1 if matmul.fp32_precision == "tf32" else -1)
    finally:
        matmul.fp32_precision = before
    assert has_replays(op, 2)


@dataclass(eq=False)
class Holder:
    held: object


@only_if_enabled
def test_no_two_of_these_arguments_share_a_replay(place, monkeypatch):
    monkeypatch.setattr(cache, "_outline", lambda _: [])
    monkeypatch.setattr(cache, "_MOST_ENTRIES_FOR_A_KEY", 64)
    x = torch.zeros(1, device=place)
    scalars = [None, False, 0, 0.0, -0.0, True, 1, 1.0, math.nan, "1", "{0}", torch.half, np.float32(1), np.float32(2)]
    kinds = [*scalars, (), [], {}, (1,), [1], (1, 1), ((1,),), {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"b": 1, "a": 1}]
    kinds += [x, x.clone(), x.view(1, 1), x.to_sparse(), torch.nn.Parameter(x, False), Holder(1)]
    holders = [Holder(each) for each in kinds]
    slow_calls = []

    @fast_path
    def op(x, holder):
        slow_calls.append(holder)
        return x + holders.index(holder)

    for _ in range(3):
        slow_calls.clear()
        assert [op(x, each).item() for each in holders] == list(range(len(kinds)))
    assert [type(each.held) for each in slow_calls] == [np.float32, np.float32, torch.Tensor]


def test_gradient_modes_are_told_apart(place):
    x = torch.randn(2, 16, device=place, requires_grad=True)
    for mode in [torch.enable_grad, torch.no_grad, torch.inference_mode] * 3:
        with mode():
            y = tw.rms_norm(x)
        assert (y.requires_grad, y.is_inference()) == (mode is torch.enable_grad, mode is torch.inference_mode)
    assert has_replays(tw.rms_norm, 3)


def test_torchs_tracers_still_see_the_op(place):
    x = torch.randn(2, 16, device=place)
    for _ in range(3):
        tw.rms_norm(x)
    assert "tilewright.rms_norm" in make_fx(lambda rows: tw.rms_norm(rows))(x).code
    if HAS_JIT_TRACE:
        with warnings.catch_warnings(action="ignore"):
            assert "tilewright::rms_norm" in str(torch.jit.trace(lambda rows: tw.rms_norm(rows), x).graph)


@only_if_enabled
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_latest_replay_misses_under_whatever_watches_or_changes_a_call(place):
    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    slow_calls = []

    @fast_path
    def op(x):
        slow_calls.append(None)
        return x + 1

    def under(context):
        with context:
            op(x)

    disturbances = {
        "forced": lambda: under(the_slow_path()),
        "recorded": lambda: under(recording_on(get_device("cpu"))),
        "redirected": lambda: under(outputs_from(None)),
        "intercepted": lambda: under(intercepted(print)),
        "traced": lambda: trace_of(x).follow(lambda: op(x)),
        "function mode": lambda: under(BaseTorchFunctionMode()),
        "dispatch mode": lambda: under(Dispatches()),
        "forward AD": lambda: under(forward_ad.dual_level()),
        "autocast": lambda: under(torch.autocast(place)),
        "vmap": lambda: torch.vmap(lambda other: other + op(x))(x),
        "grad": lambda: torch.func.grad(lambda other: (other + op(x)).sum())(x.clone()),
    }
    if HAS_JIT_TRACE:
        disturbances["jit"] = lambda: torch.jit.trace(lambda other: other + op(x), x.clone(), check_trace=False)
    for is_inference, (name, disturbed) in itertools.product((False, True), disturbances.items()):
        with torch.inference_mode(is_inference):
            x = torch.ones(2, device=place)
        cache.forget()
        slow_calls.clear()
        for _ in range(4):
            op(x)
        assert len(slow_calls) == 2
        disturbed()
        assert len(slow_calls) == 3, name


def test_a_write_is_still_counted_and_checked(place):
    pool, idx = torch.zeros(12, 4, device=place), torch.tensor([0, 1], device=place)
    for calls in range(1, 5):
        dst = pool[:4]
        assert tw.scatter_add_rows(torch.ones(2, 4, device=place), idx, dst) is dst
        assert pool._version == pool[0, 0].item() == calls
    assert has_replays(tw.scatter_add_rows, 1)
    for start in (3, 7):
        with pytest.raises(ValueError, match="cannot share memory with src"):
            tw.scatter_add_rows(pool[start : start + 2], idx, pool[4:8])


@only_if_enabled
def test_a_copy_between_views_that_come_to_overlap(place):
    pool = torch.arange(64.0, device=place)
    for _ in range(3):
        tw.copy(pool[:16], pool[48:])
    assert tw.copy(pool[:16], pool[4:20]).tolist() == list(range(16))
    tw.copy(pool[:16], pool[4:20])
    with mock.patch.object(elementwise.contract, "check_copy") as check:
        tw.copy(pool[:16], pool[48:])
    check.assert_not_called()


def test_a_repeated_copy_is_counted_and_follows_its_thread_and_stream(place):
    pool = torch.zeros(8, 5, device=place)
    for row in range(1, 4):
        assert tw.copy(torch.full_like(pool[0], row), pool[row])._version == row
    thread = threading.Thread(target=tw.copy, args=(pool[3], pool[7]))
    thread.start()
    thread.join()
    assert pool.tolist() == [[value] * 5 for value in (0, 1, 2, 3, 0, 0, 0, 3)]
    if pool.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tw.copy(pool[1], pool[5])
        pool[1] = 9
        graph.replay()
        assert pool[5].tolist() == [9] * 5


@only_if_enabled
def test_alignment_is_guarded_once_an_address_is_used(place):
    pool = torch.ones(8, device=place)
    first, shifted = pool[:4], pool[1:5]
    assert trace_of(first).follow(lambda: first + 1)[1]((shifted,), {}).tolist() == [2] * 4
    for op in (lambda: first + first.data_ptr() % 16, lambda: tw.rms_norm(first)):
        replay = trace_of(first).follow(op)[1]
        assert replay((shifted,), {}) is MISS is not replay((pool[4:],), {})


def test_a_schedule_inside_a_list_is_not_traced(place):
    @fast_path
    def op(x, numbers):
        return x * numbers[0]

    x = torch.ones(1, device=place)
    assert [op(x, [float(step)]).item() for step in range(40)] == list(range(40))
    assert has_replays(op, 0)


def test_nothing_is_learnt_while_another_thread_compiles(place):
    x = torch.ones(1, device=place)
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        assert [tw.scaled(x, 2.0).item() for _ in range(3)] == [2] * 3
    assert has_replays(tw.scaled, 0)


@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_a_refusal_under_torch_compile_is_plain_and_spoils_no_later_call(place, earlier_calls):
    """torch.compile then runs the op eagerly, and tries to compile each function that it calls."""
    x, weight = torch.randn(2, 16, device=place), torch.randn(16, device=place)
    for _ in range(earlier_calls):
        tw.rms_norm(x, weight)
    compiled = torch.compile(lambda gain: tw.rms_norm(x, gain), backend="eager")
    try:
        with pytest.raises(ValueError, match="weight"):
            compiled(weight[1:])
        for _ in range(4):
            torch.testing.assert_close(compiled(weight), tw.reference.rms_norm(x, weight))
    finally:
        torch.compiler.reset()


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
@only_if_enabled
def test_what_no_guard_settles_aborts_a_trace(op, place):
    x, outside = torch.ones(2, 4, device=place)
    assert trace_of(x).follow(lambda: x.clone().zero_() + 1)[1]((x,), {}).tolist() == [1] * 4
    assert trace_of(x).follow(lambda: op(x, lambda: outside))[1] is None


@pytest.mark.parametrize("is_packed", [False, True])
@only_if_enabled
def test_a_launch_gets_the_new_addresses(is_packed):
    """As on a GPU, where a kernel takes numbers for tensors."""
    received, x, other = [], torch.ones(4, 8), torch.ones(4, 8)
    trace = trace_of(x)

    def op():
        args = x[1:].view(torch.int16)[:, 2:], (x, 8), TensorDescriptor.from_tensor(x[2:], [2, 8]), x.new_empty(3)
        with trace.paused():
            trace.launched(lambda *given: received.extend(given), ("head",), args, by_address=True, is_packed=is_packed)
        return args[-1]

    made, address = trace.follow(op)[1]((other,), {}), other.data_ptr()
    if is_packed:
        received.extend(received.pop())
    assert received.pop(3).base.data_ptr() == address + 64
    assert received == ["head", address + 36, (address, 8), made.data_ptr()]


@only_if_enabled
def test_scratch_is_one_allocation_whose_parts_are_apart():
    received, x = [], torch.ones(4)
    trace = trace_of(x)

    def op():
        first, returned, second, read, third = (x.new_empty(size) for size in (129, 1, 128, 1, 1))
        args = third, first, second[1:], returned, read
        with trace.paused():
            trace.launched(lambda *given: received.extend(given), (), args, by_address=True, is_packed=False)
        return returned, read.clone()

    with mock.patch.object(trace, "_empty", wraps=private.empty_strided_cpu) as empty:
        returned, _ = trace.follow(op)[1]((x,), {})
    assert [call.args[0] for call in empty.call_args_list] == [(1,), (1,), (2048,)]
    assert [address - received[0] for address in received[:3]] == [0, 512, 1540]
    assert received[3] == returned.data_ptr()


@only_if_enabled
def test_a_large_temporary_lives_until_its_last_launch_and_no_longer(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.fast_path.trace._MOST_HELD_BYTES", 0)
    made, alive, x = [], [], torch.ones(4)
    trace = trace_of(x)

    def empty(*layout):
        made.append(weakref.ref(tensor := private.empty_strided_cpu(*layout)))
        return tensor

    def launch(*args):
        with trace.paused():
            trace.launched(lambda *_: alive.append([each() is not None for each in made]), (), args, True, False)

    def op():
        launch(first := x.new_empty(8))
        launch(first[4:], second := x.new_empty(8))
        launch(second, returned := x.new_empty(8))
        launch(x)
        return returned[1:]

    monkeypatch.setattr(trace, "_empty", empty)
    assert trace.follow(op)[1]((x,), {}).shape == (7,)
    assert alive == [[True], [True, True], [False, True, True], [False, False, True]]


def test_views_that_only_torch_ops_see(place):
    @fast_path
    def op(x, dst):
        scratch = x.new_empty((5, 8))
        torch.mm(x[1:].T[2:], x[:3, :3], out=scratch[1:3, 2:5])
        dst[1:].mul_(2)
        bits = x.view(torch.int32)[1:, 1] & 255
        return (
            scratch.view(-1, 4)[2:6].reshape(2, 8)[:, 2:5] + x[:][2, 1:],
            bits,
            x[2:].add_(0)[1],
            x.T.T.exp(),
            x[1].unsqueeze_(0),
        )

    for _ in range(4):
        x, dst = torch.randn(5, 4, device=place)[1:], torch.ones(3, device=place)
        results = op(x, dst)
        assert (dst.tolist(), dst._version, x._version, results[2]._base) == ([1, 2, 2], 1, 2, x._base)
        assert_same_bits(results, op.__wrapped__(x, dst))
    assert has_replays(op, 1)


@pytest.mark.gpu
def test_scratch_is_lent_only_on_the_default_stream():
    src, idx, dst = torch.ones(64, 8).cuda(), torch.arange(64).cuda() % 4, torch.zeros(4, 8).cuda()

    def allocations():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        tw.scatter_add_rows(src, idx, dst)
        torch.cuda.synchronize()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    assert [allocations() for _ in range(3)][-1] == (not private.ENABLED)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert allocations() == 1
    assert dst.unique().tolist() == [64]


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:.*torch.jit.script")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_small_sums_and_products_have_torchs_bits(dtype, place):
    a, b = (torch.randn(2, 1500, device=place) * 2.0 ** torch.randint(-20, 12, (1500,), device=place)).to(dtype)
    a[:3] = b[1:4] = torch.tensor([math.inf, -math.inf, math.nan])
    for _ in range(3):
        assert_same_bits((tw.add(a, b), tw.scaled(a, 0.3)), (a + b, a * 0.3))
    assert_same_bits(torch.func.jvp(lambda x: tw.scaled(x, 0.3), (a,), (b,)), (a * 0.3, b * 0.3))
    assert_same_bits(torch.vmap(tw.add)(a, b), a + b)


@only_if_enabled
def test_replays_hold_no_tensor_and_are_few(place, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_KEYS", 4)
    for width in range(1, 10):
        x = torch.ones(width, device=place)
        results = [weakref.ref(tw.scaled(x, 2.0)) for _ in range(3)] + [weakref.ref(x)]
    del x
    gc.collect()
    assert not any(result() is not None for result in results)
    assert 0 < len(cache._known) <= 4


@only_if_enabled
def test_a_trace_sees_only_its_own_thread(place):
    x, outside = torch.ones(2, 4, device=place)

    def op():
        thread = threading.Thread(target=lambda: tw.copy(tw.scaled(outside, 2.0), outside))
        thread.start()
        thread.join()
        return x + 1

    assert trace_of(x).follow(op)[1]((x,), {}).tolist() == outside.tolist() == [2] * 4


@pytest.mark.gpu
def test_a_replay_follows_the_stream_and_can_be_captured():
    x = torch.randn(4, 64, device="cuda")
    for _ in range(3):
        tw.rms_norm(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tw.rms_norm(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, tw.reference.rms_norm(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused(place):
    x = torch.randn(2, 16, device=place)
    for _ in range(3):
        tw.rms_norm(x)
    with forward_ad.dual_level(), pytest.raises(tw.UnsupportedError, match="forward-mode"):
        tw.rms_norm(forward_ad.make_dual(x, x.clone()))
    # Here the tangent is on an outer wrapper, where the operand does not show it.
    for inner in (torch.vmap(tw.rms_norm), torch.func.grad(lambda rows: tw.rms_norm(rows).sum())):
        with pytest.raises(tw.UnsupportedError, match="forward-mode"):
            torch.func.jvp(inner, (x,), (x.clone(),))


@only_if_enabled
@pytest.mark.parametrize("scratch", [0, 64])
def test_a_direct_launch_passes_what_tritons_launcher_would(scratch):
    run = object.__new__(CudaLauncher)
    named = "launch_cooperative_grid", "launch_pdl", "arg_annotations", "kernel_signature"
    vars(run).update({name: name for name in named}, launch=mock.Mock(), gsan_enabled=False, num_ctas=1)
    vars(run).update(
        global_scratch_size=scratch, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1
    )
    launcher = private.launcher_of(SimpleNamespace(run=run, function="function", packed_metadata="metadata"), (8,))
    args = "x", *launcher.constexprs
    with mock.patch("triton.runtime.driver"), mock.patch("triton.runtime._allocation._allocator"):
        run(5, 1, 1, "stream", "function", "metadata", None, None, None, *args)
        launcher.run(5, 1, 1, "stream", *launcher.header, *((args,) if launcher.is_packed else args))
    theirs, ours = run.launch.call_args_list
    assert ours == theirs and (launcher.run is run) == bool(scratch)


def private_names(source):
    """Those reached from an import of torch or Triton, and attributes that are private to a tensor or an op."""
    of_objects = {name for kind in (torch.Tensor, torch.ops.aten.add.Tensor) for name in dir(kind)}
    nodes = list(ast.walk(ast.parse(source)))
    imported = {
        each.asname or each.name: f"{node.module}.{each.name}" if isinstance(node, ast.ImportFrom) else each.name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for each in node.names
    }
    paths = list(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            is_of_object = node.attr in of_objects and root != "self"
            paths.append(f"torch.{node.attr}" if is_of_object else f"{imported.get(root)}.{rest}")
    return {path for path in paths if re.match(r"(torch|triton)\b.*\._(?!_)", path)}


def test_one_file_of_the_runtime_holds_every_private_name():
    for line in (
        "import torch as t; t._C",
        "from torch.utils._device import X",
        "from triton import a; a._b",
        "x._version",
    ):
        assert private_names(line), line
    home = Path(private.__file__)
    assert [path for path in home.parents[1].rglob("*.py") if private_names(path.read_text())] == [home]


def test_the_fast_path_is_on_only_for_tested_releases(monkeypatch):
    for switch, torch_version, triton_version, expected in [
        ("", "2.13.0+cpu", "3.9.0", True),
        ("1", "2.11.1", "3.6.0+git1234", True),
        ("0", "2.13.0", "3.9.0", False),
        ("", "2.130.0", "3.9.0", False),
        ("", "2.13.0.dev20260101", "3.9.0", False),
        ("1", "2.13.0", "3.7.1", False),
    ]:
        monkeypatch.setenv("TILEWRIGHT_FAST_PATH", switch)
        with mock.patch("torch.__version__", torch_version), mock.patch("triton.__version__", triton_version):
            assert private._is_enabled() == expected
    monkeypatch.setenv("TILEWRIGHT_FAST_PATH", "off")
    with pytest.raises(ValueError, match="TILEWRIGHT_FAST_PATH must be 0 or 1, got 'off'"):
        private._is_enabled()


def test_the_switch_is_heeded_and_the_pinned_releases_are_tested_ones():
    assert (os.environ.get("TILEWRIGHT_FAST_PATH") != "0") == private.ENABLED


@only_if_enabled
def test_all_of_this_holds_with_the_fast_path_off(triton_device):
    framework = Path(__file__).parents[1] / "ops" / "test_torch_framework.py"
    quick = "not (third_call or compiles_whole or cpu_tensor)"
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", quick, __file__, framework
    done = subprocess.run(command, env=os.environ | {"TILEWRIGHT_FAST_PATH": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_sizes_that_never_recur_leave_the_replays_alone(place, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_KEYS", 8)
    for width in 4, 4, 4, *range(5, 25):
        tw.rms_norm(torch.ones(1, width, device=place))
    assert has_replays(tw.rms_norm, 1) and len(cache._known) <= 8
