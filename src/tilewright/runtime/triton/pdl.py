"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts while the one before it drains.

A decode step is a hundred short kernels in a row, so the gaps between them are a large share of its time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from tilewright.runtime.fast_path import setting
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.settled import is_settled
from tilewright.runtime.triton.launch import Target, target_of


class Plan(NamedTuple):
    enabled: bool
    is_early: bool


@launch_rule("triton.pdl")
def _plan(target: Target, is_early: bool = False) -> Plan:
    return Plan(target.capability >= 90, is_early)


def with_pdl(device: torch.device) -> dict[str, bool]:
    """The launch constants of a kernel that calls `wait_for_inputs(USE_PDL)`."""
    return {"USE_PDL": True, "launch_pdl": True} if _plan(target_of(device)).enabled else {"USE_PDL": False}


def reads_early(device: torch.device) -> bool:
    """Whether a kernel may load what is `settled` before its wait."""
    return all(_plan(target_of(device), setting(is_settled)))


@triton.jit
def wait_for_inputs(USE_PDL: tl.constexpr) -> None:
    """Every program must call this before it stores, or loads what an earlier kernel may still be writing."""
    if USE_PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def wait_in_place(USE_PDL: tl.constexpr) -> None:
    """Waits, after what is `pinned`. ptxas would lift a plain wait above that, but not a loop, though it runs once."""
    if USE_PDL:
        tl.inline_asm_elementwise(
            """{
            .reg .pred never;
            mov.u32 $0, %nctaid.y;
            setp.eq.u32 never, $0, 0;
            again: griddepcontrol.wait;
            @never bra.uni again;
            }""",
            "=r", [], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def pinned(values: tl.tensor) -> tl.tensor:
    """The same values, computed by here. LLVM would put off their arithmetic until they are used, past the wait."""
    PACK: tl.constexpr = 32 // values.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=PACK)


@triton.jit
def release_and_wait(USE_PDL: tl.constexpr) -> None:
    """As `wait_for_inputs`, but the next kernel may start before the last has ended. It still waits for both."""
    if USE_PDL:
        cuda.gdc_launch_dependents()
    wait_for_inputs(USE_PDL)
