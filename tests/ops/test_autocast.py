"""Autocast rounds the operands of matmuls to its dtype, and changes nothing else."""

import pytest
import torch
from case_sizes import sizes_of
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.check.runner import Call
from tilewright.ops._common import catalog
from tilewright.runtime.registry import get_device
from tilewright.runtime.triton.launch import intercepted

# docs/ops.md repeats this.
ROUNDED = {
    "attention": ("q", "k", "v"),
    "attention_packed": ("q", "k", "v"),
    "gated_delta_rule": ("q", "k", "v"),
    "linear": ("x", "weight"),
    "linear_cross_entropy": ("x", "weight"),
    "grouped_linear": ("x", "weight"),
    "moe": ("x", "gate_up", "down"),
    "mlp": ("x",),
}


def chosen_cases():
    """For each public op, a small case that is not empty, with gradients if any has them. Then mlp's other path."""
    cases = [case for case in catalog.cases() if case.op in tw.__all__ and "triton" in case.backends]
    plain = [
        case
        for case in cases
        if not (case.faults or case.force or case.arguments.get("atomic"))
        and not any(isinstance(value, tw.Quantized) for value in case.arguments.values())
        and min(sizes_of(case)) > 0
    ]
    plain.sort(key=lambda case: (case.gradients, case.compiled, -sum(sizes_of(case))))
    return [*{case.op: case for case in plain}.values(), *(case for case in cases if case.name == "wide ReLU layers")]


each_op = pytest.mark.parametrize("case", chosen_cases(), ids=str)


def tensors_in(nest):
    return [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]


def results_of(case, device, *, by_hand=False, reference=False):
    """The outputs with the arguments as they are left, and the gradients."""
    arguments = Call(case, get_device(device), case.gradients).arguments
    leaves = [x for x in tensors_in(arguments) if x.requires_grad]
    # Not the operands' own, which would hide a missing cast, and which torch's `cat` takes more kindly.
    dtype = torch.bfloat16 if tensors_in(arguments)[0].dtype == torch.float16 else torch.float16
    rounded = {name: arguments[name].to(dtype) for name in ROUNDED.get(case.op, ()) if by_hand}
    if by_hand and case.op == "linear" and arguments.get("residual") is not None:
        rounded["out_dtype"] = arguments["x"].dtype
    kind = "cuda" if device == "cuda" else "cpu"
    with torch.autocast(kind, dtype, enabled=not by_hand):
        outputs = tensors_in(catalog.find_op(case.op, reference=reference)(**arguments | rounded))
    # The reference's backward pass is torch's, which is not meant to run under autocast.
    with torch.autocast(kind, dtype, enabled=not (by_hand or reference)):
        ends = [x for x in outputs if x.requires_grad]
        incoming = [torch.linspace(-1, 1, x.numel()).view(x.shape).to(x) for x in ends]
        gradients = torch.autograd.grad(ends, leaves, incoming, materialize_grads=True) if ends else ()
    return outputs + tensors_in(arguments), gradients


def assert_as_by_hand(case, device, reference):
    actual, expected = (results_of(case, device, by_hand=each, reference=reference) for each in (False, True))
    exactly = {"atol": 1e-4, "rtol": 1e-4} if case.unordered else {"atol": 0, "rtol": 0}
    torch.testing.assert_close(actual[0], expected[0], equal_nan=True, **exactly)
    # By hand, a float32 leaf's gradient passes through 16 bits.
    for ours, theirs in zip(actual[1], expected[1], strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02 * float(theirs.abs().max()))


@each_op
def test_the_reference(case, triton_device):
    assert_as_by_hand(case, triton_device, reference=True)


@each_op
def test_the_torch_code_around_the_kernels(case, triton_device):
    """No kernel runs, so only the dtypes and shapes can be compared."""
    with intercepted(lambda *launch: None):
        results = [results_of(case, triton_device, reference=each) for each in (False, True)]
    actual, expected = ([(x.dtype, x.shape) for x in tensors_in(each)] for each in results)
    assert actual == expected


@pytest.mark.gpu
@each_op
def test_the_kernels(case):
    assert_as_by_hand(case, "cuda", reference=False)
