"""The fused MLP kernels' launch settings, which networks fit one launch, and each layer's parameter offsets."""

import functools
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import triton

from tilewright.ops.mlp.contract import FUSED_WIDTH, Form
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, target_of
from tilewright.runtime.triton.numerics import dot_precision
from tilewright.spec import next_power_of_two

# Of one sample's inputs to all layers, which the backward pass keeps in registers.
_MAX_ROW_BYTES = 1536
_ACC_PER_THREAD = 152
# Triton 3.9 brings a ptxas that keeps a running wgmma's register operands intact, and that spills sooner.
NEW_PTXAS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


# These two are constexprs. They are dataclasses because Triton would unpack a tuple.
@dataclass(frozen=True)
class LayerLayout:
    inputs: int
    outputs: int
    in_padded: int
    out_padded: int
    weight_offset: int
    bias_offset: int  # -1 if there is none


@dataclass(frozen=True)
class Network:
    layers: tuple[LayerLayout, ...]
    activation: str | None
    output_activation: str | None
    precision: str
    uses_ptx: bool


class Problem(NamedTuple):
    """All that launch settings depend on. `widths` are padded."""

    widths: tuple[int, ...]
    operand_bytes: int
    target: Target

    @property
    def weights(self) -> list[int]:
        return [inputs * outputs for inputs, outputs in pairwise(self.widths)]


class Config(NamedTuple):
    block_m: int
    num_warps: int
    num_stages: int
    resident: bool  # the weights are loaded once, before the loop
    programs_per_sm: int
    licm: bool = True  # the backward kernel's addresses are computed before its loop, and held in registers


def describe(form: Form, x: torch.Tensor) -> tuple[Network, Problem]:
    return _described(form, x.element_size(), dot_precision(x.dtype), target_of(x.device))


def fits_forward(problem: Problem) -> bool:
    return (
        max(problem.widths) <= FUSED_WIDTH
        and _forward_smem(problem, forward_config(problem)) <= problem.target.shared_bytes
    )


def fits_backward(problem: Problem) -> bool:
    return (
        fits_forward(problem)
        and problem.operand_bytes * sum(problem.widths) <= _MAX_ROW_BYTES
        and _backward_smem(problem, backward_config(problem)) <= problem.target.shared_bytes
    )


@launch_rule("triton.mlp")
def forward_config(problem: Problem) -> Config:
    is_narrow, is_half = max(problem.widths) <= 64, problem.operand_bytes == 2
    resident = Config(128, 4, 3, True, 4) if is_narrow else Config(128, 8, 3, True, 2)
    resident = resident if is_half else Config(64, 4, 1, True, 2)
    # Hopper's wgmma reads the weights from shared memory. Elsewhere, resident weights would fill the registers.
    if problem.target.is_hopper and _forward_smem(problem, resident) <= problem.target.shared_bytes:
        return resident
    return Config(64, 4, 1, False, 16) if is_narrow or not is_half else Config(128, 8, 1, False, 16)


@launch_rule("triton.mlp_backward")
def backward_config(problem: Problem) -> Config:
    num_warps, resident = 4 if max(problem.widths) <= 64 else 8, problem.target.is_hopper
    is_half = problem.operand_bytes == 2
    # float32 is compute-bound, so pipelining its loads only costs code and registers.
    config = Config(64 if is_half else 32, num_warps, 3 if resident and is_half else 1, resident, 8 // num_warps)
    config = config._replace(licm=not (NEW_PTXAS and is_half and num_warps == 8))
    smaller = config._replace(block_m=32, num_stages=min(config.num_stages, 2))
    return config if _backward_smem(problem, config) <= problem.target.shared_bytes else smaller


@functools.lru_cache(maxsize=256)
def backward_passes(problem: Problem, num_warps: int) -> list[tuple[int, int]]:
    """The range of layers whose gradients each launch accumulates: as many as fit in registers."""
    starts, held = [0], 0
    for index, count in enumerate(problem.weights):
        held += count
        if held > _ACC_PER_THREAD * 32 * num_warps and index > 0:
            starts.append(index)
            held = count
    return list(pairwise([*starts, len(problem.weights)]))


@functools.lru_cache(maxsize=256)
def _described(form: Form, item_bytes: int, precision: str, target: Target) -> tuple[Network, Problem]:
    layers, offset = [], 0
    for (inputs, outputs), has_bias in zip(pairwise(form.sizes), form.biased, strict=True):
        bias_offset = offset + inputs * outputs
        layers.append(
            LayerLayout(inputs, outputs, _padded(inputs), _padded(outputs), offset, bias_offset if has_bias else -1)
        )
        offset = bias_offset + has_bias * outputs
    # NVIDIA's tensor cores take no float32, so each operand is split into three bfloat16s, which keep all 24 bits.
    if item_bytes == 4 and precision == "ieee" and target.capability:
        item_bytes, precision = 6, "bf16x6"
    uses_ptx = item_bytes == 2 and target.capability >= 90
    network = Network(tuple(layers), form.activation, form.output_activation, precision, uses_ptx)
    return network, Problem(tuple(map(_padded, form.sizes)), item_bytes, target)


def _padded(width: int) -> int:
    return max(next_power_of_two(width), 16)


@functools.lru_cache(maxsize=256)
def _forward_smem(problem: Problem, config: Config) -> int:
    """An estimate of shared memory: the weights, the pipelined tiles of x, and scratch for a layout conversion."""
    if not config.resident:
        return problem.operand_bytes * (max(problem.weights) + config.block_m * max(problem.widths))
    held = sum(problem.weights) + config.num_stages * config.block_m * problem.widths[0]
    return problem.operand_bytes * held + 4 * config.block_m * max(problem.widths)


@functools.lru_cache(maxsize=256)
def _backward_smem(problem: Problem, config: Config) -> int:
    """The weights, each layer's inputs, two deltas, the pipelined x and float32 grad_out, and scratch for dx."""
    inputs, *hidden, outputs = problem.widths
    held = sum(problem.weights) + config.block_m * (sum(hidden) + 2 * max(problem.widths) + config.num_stages * inputs)
    return problem.operand_bytes * held + 4 * config.block_m * (config.num_stages * outputs + inputs)
