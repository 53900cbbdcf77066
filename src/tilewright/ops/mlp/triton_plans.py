"""Where each layer lies in the flat parameters, and the tile sizes of the perceptron's kernels."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch

from tilewright.ops.mlp.contract import FUSED_WIDTH, Layers
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, target_of
from tilewright.spec import next_power_of_two

_MOST_ROW_BYTES = 1280


# Not a tuple, which Triton would take apart.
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

    @property
    def tiles(self) -> tuple[int, ...]:
        return (self.places[0].in_tile, *[place.out_tile for place in self.places])


class ForwardPlan(NamedTuple):
    rows: int
    warps: int
    stages: int
    resident: bool
    programs_per_processor: int


class BackwardPlan(NamedTuple):
    rows: int
    warps: int
    stages: int
    resident: bool
    programs_per_processor: int
    turned: bool
    passes: tuple[tuple[int, int], ...]


def network_of(layers: Layers) -> Network:
    places, at = [], 0
    for (inputs, outputs), bias in zip(pairwise(layers.sizes), layers.biases, strict=True):
        bias_at = at + inputs * outputs
        places.append(Place(inputs, outputs, tile_of(inputs), tile_of(outputs), at, -1 if bias is None else bias_at))
        at = bias_at + (bias is not None) * outputs
    return Network(tuple(places), layers.activation, layers.output_activation)


def fits_forward(layers: Layers) -> bool:
    return max(layers.sizes) <= FUSED_WIDTH


def fits_backward(layers: Layers, x: torch.Tensor) -> bool:
    """Every layer's inputs stay in registers, and pass through shared memory."""
    row_bytes = x.element_size() * sum(map(tile_of, layers.sizes))
    return fits_forward(layers) and row_bytes <= min(_MOST_ROW_BYTES, target_of(x.device).shared_bytes // 128)


def tile_of(width: int) -> int:
    return max(next_power_of_two(width), 16)


@launch_rule("triton.mlp")
def forward_plan(tiles: tuple[int, ...], itemsize: int, target: Target) -> ForwardPlan:
    if _is_resident(tiles, itemsize, target):
        return ForwardPlan(128, 4, 3, True, 4 if max(tiles) <= 64 else 2)
    return ForwardPlan(128 if itemsize == 2 else 32, 4 if itemsize == 2 else 8, 1, False, 16)


@launch_rule("triton.mlp_backward")
def backward_plan(tiles: tuple[int, ...], itemsize: int, target: Target) -> BackwardPlan:
    resident = _is_resident(tiles, itemsize, target)
    warps = 4 if max(tiles) <= 64 and itemsize == 2 else 8
    rows = 64 if itemsize == 2 else 32
    return BackwardPlan(rows, warps, 2 if resident else 1, resident, 8 // warps, True, _passes(tiles, 96 * 32 * warps))


def _passes(tiles: tuple[int, ...], most_sums: int) -> tuple[tuple[int, int], ...]:
    starts, held = [0], 0
    for index, (inputs, outputs) in enumerate(pairwise(tiles)):
        held += inputs * outputs
        if held > most_sums and index > 0:
            starts.append(index)
            held = inputs * outputs
    return tuple(pairwise([*starts, len(tiles) - 1]))


def _is_resident(tiles: tuple[int, ...], itemsize: int, target: Target) -> bool:
    weight_bytes = itemsize * sum(inputs * outputs for inputs, outputs in pairwise(tiles))
    return target.is_hopper and itemsize == 2 and weight_bytes <= target.shared_bytes // 2
