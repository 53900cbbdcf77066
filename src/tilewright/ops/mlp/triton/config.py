"""Where each layer lies in the flat parameters, what one launch can take, and the kernels' tile sizes."""

import functools
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch

from tilewright.ops.mlp.contract import FUSED_WIDTH, Form
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, target_of
from tilewright.runtime.triton.numerics import dot_precision
from tilewright.spec import next_power_of_two

# Of one sample's inputs to all layers, which the backward pass keeps in registers.
_MOST_ROW_BYTES = 1536
_SUMS_A_THREAD = 152


# These two are compiled in. They are not tuples, which Triton would take apart.
@dataclass(frozen=True)
class Place:
    inputs: int
    outputs: int
    in_tile: int
    out_tile: int
    weight_at: int
    bias_at: int  # -1 if there is none


@dataclass(frozen=True)
class Network:
    places: tuple[Place, ...]
    activation: str | None
    output_activation: str | None
    precision: str
    uses_ptx: bool


class Shape(NamedTuple):
    """What sets a launch."""

    tiles: tuple[int, ...]
    operand_bytes: int
    target: Target

    @property
    def weights(self) -> list[int]:
        return [inputs * outputs for inputs, outputs in pairwise(self.tiles)]


class Plan(NamedTuple):
    rows: int
    warps: int
    stages: int
    resident: bool  # the weights are loaded once, before the loop
    programs_per_sm: int


def describe(form: Form, x: torch.Tensor) -> tuple[Network, Shape]:
    return _described(form, x.element_size(), dot_precision(x.dtype), target_of(x.device))


def fits_forward(shape: Shape) -> bool:
    return max(shape.tiles) <= FUSED_WIDTH and _forward_bytes(shape, forward_plan(shape)) <= shape.target.shared_bytes


def fits_backward(shape: Shape) -> bool:
    return (
        fits_forward(shape)
        and shape.operand_bytes * sum(shape.tiles) <= _MOST_ROW_BYTES
        and _backward_bytes(shape, backward_plan(shape)) <= shape.target.shared_bytes
    )


@launch_rule("triton.mlp")
def forward_plan(shape: Shape) -> Plan:
    is_narrow, is_half = max(shape.tiles) <= 64, shape.operand_bytes == 2
    resident = Plan(128, 4, 3, True, 4) if is_narrow else Plan(128, 8, 3, True, 2)
    resident = resident if is_half else Plan(64, 4, 1, True, 2)
    # Hopper multiplies straight from shared memory. Elsewhere, weights loaded once would fill the registers.
    if shape.target.is_hopper and _forward_bytes(shape, resident) <= shape.target.shared_bytes:
        return resident
    return Plan(64, 4, 1, False, 16) if is_narrow or not is_half else Plan(128, 8, 1, False, 16)


@launch_rule("triton.mlp_backward")
def backward_plan(shape: Shape) -> Plan:
    warps, resident = 4 if max(shape.tiles) <= 64 else 8, shape.target.is_hopper
    is_half = shape.operand_bytes == 2
    # In float32 the products are the limit, so loading ahead only adds to the code and the registers.
    plan = Plan(64 if is_half else 32, warps, 3 if resident and is_half else 1, resident, 8 // warps)
    smaller = plan._replace(rows=32, stages=min(plan.stages, 2))
    return plan if _backward_bytes(shape, plan) <= shape.target.shared_bytes else smaller


@functools.lru_cache(maxsize=256)
def passes(shape: Shape, warps: int) -> list[tuple[int, int]]:
    """The layers whose gradients each launch sums: as many as the registers hold."""
    starts, held = [0], 0
    for index, count in enumerate(shape.weights):
        held += count
        if held > _SUMS_A_THREAD * 32 * warps and index > 0:
            starts.append(index)
            held = count
    return list(pairwise([*starts, len(shape.weights)]))


@functools.lru_cache(maxsize=256)
def _described(form: Form, item_bytes: int, precision: str, target: Target) -> tuple[Network, Shape]:
    places, at = [], 0
    for (inputs, outputs), has_bias in zip(pairwise(form.sizes), form.biased, strict=True):
        bias_at = at + inputs * outputs
        places.append(Place(inputs, outputs, _tile(inputs), _tile(outputs), at, bias_at if has_bias else -1))
        at = bias_at + has_bias * outputs
    # NVIDIA's matrix units take no float32, so there each operand is split in three, which keeps all its 24 bits.
    if item_bytes == 4 and precision == "ieee" and target.capability:
        item_bytes, precision = 6, "bf16x6"
    uses_ptx = item_bytes == 2 and target.capability >= 90
    network = Network(tuple(places), form.activation, form.output_activation, precision, uses_ptx)
    return network, Shape(tuple(map(_tile, form.sizes)), item_bytes, target)


def _tile(width: int) -> int:
    return max(next_power_of_two(width), 16)


@functools.lru_cache(maxsize=256)
def _forward_bytes(shape: Shape, plan: Plan) -> int:
    """An estimate of shared memory: the weights, the samples in flight, and room to rearrange a tile."""
    if not plan.resident:
        return shape.operand_bytes * (max(shape.weights) + plan.rows * max(shape.tiles))
    held = sum(shape.weights) + plan.stages * plan.rows * shape.tiles[0]
    return shape.operand_bytes * held + 4 * plan.rows * max(shape.tiles)


@functools.lru_cache(maxsize=256)
def _backward_bytes(shape: Shape, plan: Plan) -> int:
    """The weights, each layer's inputs, two deltas, the samples and float32 gradients in flight, and room for dx."""
    inputs, *hidden, outputs = shape.tiles
    held = sum(shape.weights) + plan.rows * (sum(hidden) + 2 * max(shape.tiles) + plan.stages * inputs)
    return shape.operand_bytes * held + 4 * plan.rows * (plan.stages * outputs + inputs)
