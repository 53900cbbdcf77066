"""Every CPU kernel runs a case on each instruction set that this processor has, and is compiled for Arm."""

import functools
import sys

import pytest

from tilewright.check import run_case
from tilewright.check.runner import Call
from tilewright.ops._common import catalog
from tilewright.runtime.cpu import kernel
from tilewright.runtime.cpu.targets import TARGETS, usable_targets
from tilewright.runtime.registry import get_device

ELF_AARCH64 = 183


@functools.cache
def first_uses():
    """For each kernel, the first case that launches it, and its arguments' kinds there. No kernel runs."""
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CPU_TARGET", "portable")
        patch.setattr(kernel, "submit", lambda *_: None)
        patch.setattr(kernel.Kernel, "address", lambda self, *kinds: found.setdefault(self, (case, kinds)))
        for case in catalog.cases():
            family = catalog.find_op(case.op).__module__
            if "cpu" in case.backends and not (case.faults or case.force or family.endswith(("mlp", "encoding"))):
                catalog.find_op(case.op)(**Call(case, get_device("cpu"), False).arguments)
    return found


def test_each_kernel_of_an_op_has_a_case():
    used = first_uses()
    modules = [module for name, module in sys.modules.items() if name.startswith("tilewright.ops.")]
    kernels = {each for module in modules for each in vars(module).values() if isinstance(each, kernel.Kernel)}
    assert len(kernels) > 25
    assert not [each.function.__qualname__ for each in kernels - used.keys()]


@pytest.mark.parametrize("target", sorted(set(usable_targets()[1:]) & {"avx2", "portable"}))
def test_on_a_lesser_instruction_set(target, monkeypatch):
    cases = {str(case): case for case, _ in first_uses().values()}
    monkeypatch.setenv("TILEWRIGHT_CPU_TARGET", target)
    for case in cases.values():
        run_case(case, "cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_compiled_for_arm():
    for each, (_, kinds) in first_uses().items():
        code, _ = each.machine_code(TARGETS["neon"], kinds)
        assert int.from_bytes(code[18:20], "little") == ELF_AARCH64
