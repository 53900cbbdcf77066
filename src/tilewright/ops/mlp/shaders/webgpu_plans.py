"""Where each layer lies in the packed weights and in workgroup memory, and the shaders' tile sizes."""

from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from tilewright.ops.mlp.contract import FUSED_WIDTH, Layers
from tilewright.runtime.rules import launch_rule
from tilewright.spec import ceil_div, next_power_of_two

if TYPE_CHECKING:
    from tilewright.runtime.webgpu.device import Traits

_MOST_THREADS = 256
_MOST_REGISTERS = 224
# Each layer's two sums take a binding and an immediate each. The other operands may span several bindings.
_MOST_LAYERS = 8
_OTHER_BINDINGS = 8


class Place(NamedTuple):
    inputs: int
    outputs: int
    in_tile: int
    out_tile: int
    has_bias: bool
    at: int
    line: int  # of its inputs, when the backward pass keeps every layer's

    @property
    def bias_at(self) -> int:
        return self.at + self.in_tile * self.out_tile

    @property
    def end(self) -> int:
        return self.bias_at + (self.in_tile + 1) * self.out_tile


class Plan(NamedTuple):
    quads: int  # of samples, in a tile
    threads: int
    unroll: int
    most_groups: int = 0


def places_of(layers: Layers) -> tuple[Place, ...]:
    places, at, line = [], 0, 0
    for (inputs, outputs), bias in zip(pairwise(layers.sizes), layers.biases, strict=True):
        places.append(Place(inputs, outputs, _tile(inputs), _tile(outputs), bias is not None, at, line))
        at, line = places[-1].end, line + places[-1].in_tile
    return tuple(places)


def tiles_of(layers: Layers) -> tuple[int, ...]:
    return tuple(map(_tile, layers.sizes))


def fits_forward(layers: Layers) -> bool:
    return max(layers.sizes) <= FUSED_WIDTH


def fits_backward(layers: Layers, traits: "Traits") -> bool:
    count, tiles = len(layers.weights), tiles_of(layers)
    return (
        fits_forward(layers)
        and count <= min(_MOST_LAYERS, (traits.binding_count - _OTHER_BINDINGS) // 2)
        and _quads(sum(tiles), traits) >= 2
        and _registers(tiles, _MOST_THREADS) <= _MOST_REGISTERS
    )


@launch_rule("webgpu.mlp")
def forward_plan(tiles: tuple[int, ...], traits: "Traits") -> Plan:
    quads = min(_quads(max(tiles), traits), 8)
    return Plan(quads, max(quads * max(tiles[1:]) // 16, quads), 4 if traits.is_gpu else 1)


@launch_rule("webgpu.mlp_backward")
def backward_plan(tiles: tuple[int, ...], traits: "Traits") -> Plan:
    quads = min(_quads(sum(tiles), traits), 4 * _MOST_THREADS // next_power_of_two(max(tiles)), 16)
    threads = next_power_of_two(max(quads, 4) * max(tiles) // 4)
    while threads < _MOST_THREADS and _registers(tiles, threads) > _MOST_REGISTERS // 2:
        threads *= 2
    return Plan(quads, threads, 4 if traits.is_gpu else 1, 528 if traits.is_gpu else 4)


def _tile(width: int) -> int:
    return 8 * ceil_div(width, 8)


def _quads(lines: int, traits: "Traits") -> int:
    """The largest power of two that workgroup memory holds, or 0."""
    return 1 << max(traits.shared_bytes // (16 * lines) - 1, 0).bit_length() >> 1


def _registers(tiles: tuple[int, ...], threads: int) -> int:
    """Those of the sums and the slopes."""
    return 16 * (sum(ceil_div(a * b // 16, threads) for a, b in pairwise(tiles)) + len(tiles) - 2)
