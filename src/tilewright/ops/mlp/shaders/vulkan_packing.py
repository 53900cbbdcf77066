"""Packs a network's parameters into tile order, for the fused Vulkan kernels."""

import functools
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.mlp.contract import Layers
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.vulkan.launch import Operand, Operands, launch
from tilewright.spec import ceil_div

_PACK = Path(__file__).with_name("pack.slang")


class Layer(NamedTuple):
    """A layer as the shaders see it, and where its parameters lie in the packed array."""

    inputs: int
    outputs: int
    in_tiles: int
    out_tiles: int
    activation: str | None
    first_tile: int
    first_transposed: int
    first_bias: int | None  # in float32 elements


def describe(layers: Layers, tile: int) -> tuple[Layer, ...]:
    biased = tuple(bias is not None for bias in layers.biases)
    return _described(layers.sizes, biased, tuple(map(layers.activation_of, range(len(biased)))), tile)


def pack(layers: Layers, network: tuple[Layer, ...], *, transposed: bool) -> Array:
    """The weights' tiles, then room for their transposes, then the biases."""
    first = layers.weights[0]
    traits = first.owner.traits()
    tiles = network[0].first_transposed
    packed = new_output(
        first, (tiles * traits.tile**2 + traits.tile * sum(each.out_tiles for each in network),), "float32"
    )
    reads: Operands = {
        **{f"weight{index}": Operand(weight, 8, weight.shape[1]) for index, weight in enumerate(layers.weights)},
        **{f"bias{index}": bias for index, bias in enumerate(layers.biases)},
    }
    constants = {"THREADS": traits.lanes, "STAGE_UNITS": traits.tile**2 // 8, "LAYERS": network}
    launch(_PACK, tiles, reads=reads, writes={"packed": packed}, constants=constants | {"TRANSPOSED": transposed})
    return packed


@functools.lru_cache(maxsize=1024)
def _described(
    sizes: tuple[int, ...], biased: tuple[bool, ...], activations: tuple[str | None, ...], tile: int
) -> tuple[Layer, ...]:
    counts = [ceil_div(size, tile) for size in sizes]
    total = sum(counts[index] * counts[index + 1] for index in range(len(biased)))
    network, first_tile, first_bias = [], 0, total * tile**2
    for index, activation in enumerate(activations):
        bias = first_bias if biased[index] else None
        in_tiles, out_tiles = counts[index : index + 2]
        network.append(
            Layer(sizes[index], sizes[index + 1], in_tiles, out_tiles, activation, first_tile, total + first_tile, bias)
        )
        first_tile += in_tiles * out_tiles
        first_bias += out_tiles * tile
    return tuple(network)
