"""Every op under torch.ops.tilewright passes torch.library.opcheck, on a call caught from a real use of it."""

import contextlib
import functools

import pytest
import torch
from case_sizes import sizes_of
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton_sources import import_kernels

import tilewright as tw
from tilewright.check.runner import Call
from tilewright.ops._common import catalog
from tilewright.runtime.outputs import outputs_from
from tilewright.runtime.registry import get_device
from tilewright.runtime.triton.launch import intercepted

# Kernels too: one that was first imported during the search below would stay interpreted, on a GPU as well.
import_kernels()
OPS = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tilewright::"))
each_caught_op = pytest.mark.parametrize("name", [name for name in OPS if name != "tilewright::table_lookup"])


class Calls(TorchDispatchMode):
    """Keeps a copy of the arguments of each op's first call."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tilewright" and op.name() not in self.arguments:
            # The ops of a backward pass have no derivative themselves.
            is_forward = torch._C._current_graph_task_id() == -1
            needs_gradient = [is_forward and getattr(x, "requires_grad", False) for x in args]
            self.arguments[op.name()] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args), needs_gradient
        return op(*args, **kwargs or {})


def run_case(case, device):
    arguments = Call(case, get_device(device), case.gradients).arguments
    outputs = differentiable(catalog.find_op(case.op)(**arguments))
    if outputs:
        incoming = [torch.randn_like(x) for x in outputs]
        gradients = torch.autograd.grad(
            outputs, differentiable(arguments), incoming, create_graph=True, allow_unused=True
        )
        # Some ops serve only a second derivative. Most families refuse to give one.
        with contextlib.suppress(RuntimeError):
            (differentiable(gradients) or outputs)[0].sum().backward()


def differentiable(values):
    return [x for x in tree_leaves(values) if getattr(x, "requires_grad", False)]


def run_table(device):
    """A lookup has no cases, and those of an update hold scalars."""
    place = get_device(device).place
    table = tw.nn.SparseEmbedding(8, 4, device=place)
    table(torch.tensor([1, 5, 1], device=place)).sum().backward()
    tw.optim.RowwiseAdam([table]).step()


def given_names(case):
    return [(name, isinstance(value, tw.Quantized)) for name, value in case.arguments.items() if value is not None]


def uses():
    """The smallest case for each op and set of arguments. Those with gradients come first."""
    cases = [case for case in catalog.cases() if "triton" in case.backends and not case.faults]
    cases = sorted((case for case in cases if min(sizes_of(case)) > 1), key=lambda case: sum(sizes_of(case)))
    smallest = {(case.op, case.gradients, case.compiled, *given_names(case)): case for case in reversed(cases)}.values()
    cases = sorted(smallest, key=lambda case: (not case.gradients, sum(sizes_of(case))))
    return [run_table, *(functools.partial(run_case, case) for case in cases)]


def calls_of(use, device):
    with Calls() as calls:
        use(device)
    return calls.arguments


@pytest.fixture(scope="module")
def use_of():
    """For each op, the first use that calls it. The search launches no kernel."""
    found = {}
    with pytest.MonkeyPatch.context() as patch, intercepted(lambda *_: None):
        patch.setenv("TRITON_INTERPRET", "1")
        for use in uses():
            found = dict.fromkeys(calls_of(use, "interpreter"), use) | found
    return found


def opcheck(op, args):
    """The last check runs the op four times more. On a CPU, test_torch_framework.py compiles each op instead."""
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(op.default, tuple(args), test_utils=checks if torch.cuda.is_available() else checks[:-1])


def test_the_tables_lookup(place):
    """It is made of other ops, so no call of it can be caught."""
    opcheck(
        torch.ops.tilewright.table_lookup, (torch.randn(8, 4, device=place), torch.tensor([1, 5], device=place), -1)
    )


@each_caught_op
def test_opcheck(name, use_of, triton_device):
    assert name in use_of, "no case calls this op"
    args, needs_gradient = calls_of(use_of[name], triton_device)[name]
    args = [x.requires_grad_() if needs else x for x, needs in zip(args, needs_gradient, strict=True)]
    opcheck(getattr(torch.ops.tilewright, name.partition("::")[2]), args)


@each_caught_op
def test_symbolic_sizes_give_the_same_shapes(name, use_of, triton_device):
    args, _ = calls_of(use_of[name], triton_device)[name]

    def shapes(static_shapes):
        with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=static_shapes) as mode:
            op = getattr(torch.ops.tilewright, name.partition("::")[2])
            results = tree_leaves(op(*tree_map_only(torch.Tensor, mode.from_tensor, args)))
            return [list(map(int, x.shape)) for x in results if x is not None]

    assert shapes(static_shapes=False) == shapes(static_shapes=True)


@each_caught_op
def test_results_hold_nothing_of_their_memorys_past(name, use_of, triton_device, place):
    args, _ = calls_of(use_of[name], triton_device)[name]

    def results(fill):
        with outputs_from(lambda shape, dtype: torch.full(shape, fill, dtype=getattr(torch, dtype), device=place)):
            op = getattr(torch.ops.tilewright, name.partition("::")[2])
            return [x for x in tree_leaves(op(*tree_map_only(torch.Tensor, torch.clone, args))) if x is not None]

    torch.testing.assert_close(results(0), results(100), equal_nan=True)
