"""Programmatic dependent launch (PDL): on Hopper and later, a kernel starts while the one before it drains.

A decode step is a hundred short kernels in a row, so the gaps between them are a large share of its time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, target_of


class Plan(NamedTuple):
    enabled: bool


@launch_rule("triton.pdl")
def _plan(target: Target) -> Plan:
    return Plan(enabled=target.capability >= 90)


def with_pdl(device: torch.device) -> dict[str, bool]:
    """The launch constants of a kernel that calls `wait_for_inputs(USE_PDL)`."""
    return {"USE_PDL": True, "launch_pdl": True} if _plan(target_of(device)).enabled else {"USE_PDL": False}


@triton.jit
def wait_for_inputs(USE_PDL: tl.constexpr) -> None:
    """Every program must call this before it stores, or loads what an earlier kernel may still be writing."""
    if USE_PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def release_and_wait(USE_PDL: tl.constexpr) -> None:
    """As `wait_for_inputs`, but the next kernel may start before the last has ended. It still waits for both."""
    if USE_PDL:
        cuda.gdc_launch_dependents()
    wait_for_inputs(USE_PDL)
