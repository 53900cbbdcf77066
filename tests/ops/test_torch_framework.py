"""Every op under torch's machinery: each family's first case that is marked `compiled` stands for its op."""

import pytest
import torch
from case_sizes import sizes_of
from torch._inductor import config as inductor_config
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.check.runner import Call
from tilewright.ops._common import catalog
from tilewright.runtime.registry import get_device


def kernels_of(case):
    """A quantised weight takes an op to other kernels."""
    is_quantised = any(isinstance(value, tw.Quantized) for value in case.arguments.values())
    return case.op + " quantised" * is_quantised


CASES = list({kernels_of(case): case for case in reversed(catalog.cases()) if case.compiled}.values())
each_op = pytest.mark.parametrize("case", CASES, ids=kernels_of)


def arguments_of(case, device, gradients=False):
    return Call(case, get_device(device), gradients).arguments


def as_tuple(result):
    return () if result is None else result if isinstance(result, tuple) else (result,)


def is_written(name):
    return name in ("dst", "state", "states") or name.endswith("_cache")


def results_of(op, arguments):
    written = [x for name, x in arguments.items() if is_written(name) and x is not None]
    return [*as_tuple(op(**arguments)), *written]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def rounds_as_eager():
    """Where an input has several uses, inductor would sum their gradients with no rounding, or inside a matmul."""
    with inductor_config.patch(emulate_precision_casts=True, pattern_matcher=False):
        yield


@each_op
def test_compiles_whole_and_gives_the_same_bits(case, triton_device, rounds_as_eager):
    op = catalog.find_op(case.op)
    backend = "inductor" if triton_device == "cuda" else "aot_eager"
    runs = []
    for function in (op, torch.compile(op, fullgraph=True, backend=backend)):
        arguments = arguments_of(case, triton_device, case.gradients)
        results = results_of(function, arguments)
        if case.gradients:
            leaves = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
            results += torch.autograd.grad(sum(x.sum() for x in results if x.requires_grad), leaves)
        runs.append(results)
    outputs = len(as_tuple(op(**arguments_of(case, triton_device))))
    assert_same_bits(runs[1][:outputs], runs[0][:outputs])
    torch.testing.assert_close(runs[1], runs[0], equal_nan=True)


@each_op
def test_inference_mode(case, triton_device):
    op = catalog.find_op(case.op)
    expected = results_of(op, arguments_of(case, triton_device))
    with torch.inference_mode():
        assert_same_bits(results_of(op, arguments_of(case, triton_device)), expected)


def in_place_cases():
    """The smallest for each op that writes an argument."""
    cases = [
        case
        for case in catalog.cases()
        if any(is_written(name) and value is not None for name, value in case.arguments.items())
        and "triton" in case.backends
        and not (case.faults or case.unordered or case.arguments.get("atomic"))
        and min(sizes_of(case)) > 1
    ]
    return list({case.op: case for case in sorted(cases, key=lambda case: -sum(sizes_of(case)))}.values())


@pytest.mark.parametrize("case", in_place_cases(), ids=lambda case: case.op)
def test_the_first_call_of_an_in_place_op_is_as_the_tenth(case, triton_device):
    """A kernel that tunes itself at its first call would write its operand many times."""
    op = catalog.find_op(case.op)
    first, *_, tenth = (results_of(op, arguments_of(case, triton_device)) for _ in range(10))
    assert_same_bits(first, tenth)


@each_op
def test_a_cpu_tensor_runs_the_reference(case, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    arguments, twin = (arguments_of(case, "interpreter") for _ in range(2))
    monkeypatch.delenv("TRITON_INTERPRET")
    assert {tw.backend_of(x) for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)} == {"reference"}
    expected = results_of(catalog.find_op(case.op, reference=True), twin)
    assert_same_bits(results_of(catalog.find_op(case.op), arguments), expected)


@pytest.mark.gpu
@each_op
def test_side_stream_and_graph_capture(case):
    """Capture fails on any synchronisation with the host, or launch on another stream."""
    op = catalog.find_op(case.op)
    expected = results_of(op, arguments_of(case, "cuda"))
    on_stream, captured = arguments_of(case, "cuda"), arguments_of(case, "cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        streamed = results_of(op, on_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results_of(op, captured)
    graph.replay()
    torch.cuda.synchronize()
    assert_same_bits(streamed, expected)
    assert_same_bits(replayed, expected)
