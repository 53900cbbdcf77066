"""What the launchers of WebGPU and Vulkan share: a network in tiles, and how subgroups split a matmul."""

import functools
from itertools import accumulate
from typing import NamedTuple

from tilewright.ops.mlp.contract import GradBuffers, Layers
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Operand
from tilewright.spec import ceil_div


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


class SubgroupTiling(NamedTuple):
    """A matmul's rows × columns tiles, split among `active` subgroups, `across` to a row, as tall × wide each."""

    rows: int
    columns: int
    tall: int
    wide: int
    across: int
    active: int


@functools.lru_cache(maxsize=1024)
def subgroup_tiling(rows: int, columns: int, subgroups: int) -> SubgroupTiling:
    """The fewest tiles to a subgroup, in the squarest shape, which loads the fewest operands."""
    shapes = [(ceil_div(rows, down), ceil_div(columns, subgroups // down)) for down in range(1, subgroups + 1)]
    tall, wide = min(shapes, key=lambda shape: (shape[0] * shape[1], sum(shape), shape[1]))
    across = ceil_div(columns, wide)
    return SubgroupTiling(rows, columns, tall, wide, across, across * ceil_div(rows, tall))


def rows_of(x: Array) -> Operand:
    return Operand(x, 8, x.shape[-1])


def zero_grads(x: Array, layers: Layers) -> GradBuffers:
    """Views of one array, so that one launch clears them all."""
    parameters = (*layers.weights, *layers.biases)
    *starts, size = accumulate((0 if each is None else each.size for each in parameters), initial=0)
    flat = new_output(x, (size,), "float32")
    x.owner.convert(None, flat)
    views = tuple(
        None if each is None else flat[start : start + each.size].reshape(each.shape)
        for start, each in zip(starts, parameters, strict=True)
    )
    return views[: len(layers.weights)], views[len(layers.weights) :]
