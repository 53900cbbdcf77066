"""Which networks the fused Vulkan kernels take, and how they divide the work."""

import functools
from itertools import accumulate
from typing import NamedTuple

from tilewright.ops.mlp.contract import FUSED_WIDTH
from tilewright.ops.mlp.shaders.vulkan_packing import Layer
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.vulkan.traits import Traits
from tilewright.spec import ceil_div

# Each layer has code of its own, so this bounds the time to compile.
_MOST_LAYERS = 32
# The float32 gradients that a workgroup can keep in registers, and those that a thread does in comfort.
_MOST_SUMS, _SUMS_PER_THREAD = 40 * 1024, 96


class ForwardPlan(NamedTuple):
    subgroups: int
    row_tiles: int  # of one subgroup


class BackwardPlan(NamedTuple):
    subgroups: int
    row_tiles: int  # of one block
    groups_per_sm: int


class Share(NamedTuple):
    """A product of rows × columns tiles, of which `takers` subgroups, `across` in a line, take tall × wide each."""

    rows: int
    columns: int
    tall: int
    wide: int
    across: int
    takers: int


def fits_forward(network: tuple[Layer, ...]) -> bool:
    return len(network) <= _MOST_LAYERS and all(max(each.inputs, each.outputs) <= FUSED_WIDTH for each in network)


def fits_backward(network: tuple[Layer, ...], traits: Traits) -> bool:
    has_room = _row_tiles_that_fit(backward_slots(network, traits)[-1], traits) > 0
    return fits_forward(network) and has_room and _gradient_tiles(network) * traits.tile**2 <= _MOST_SUMS


def forward_stride(network: tuple[Layer, ...], traits: Traits) -> int:
    """In units of 8 values. It is odd, so that rows fall in different banks."""
    return max(each.in_tiles for each in network) * traits.tile // 8 | 1


def backward_slots(network: tuple[Layer, ...], traits: Traits) -> tuple[int, ...]:
    """Where in a staged row each layer's inputs start, then the last layer's outputs, and last the row's stride."""
    widths = (*(each.in_tiles for each in network), network[-1].out_tiles)
    *starts, end = accumulate((width * traits.tile // 8 for width in widths), initial=0)
    return (*starts, end | 1)


@launch_rule("vulkan.mlp")
def forward_plan(network: tuple[Layer, ...], traits: Traits) -> ForwardPlan:
    room = _row_tiles_that_fit(forward_stride(network, traits), traits)
    row_tiles = min(2, room)
    return ForwardPlan(min(4, room // row_tiles), row_tiles)


@launch_rule("vulkan.mlp_backward")
def backward_plan(network: tuple[Layer, ...], traits: Traits) -> BackwardPlan:
    sums_per_lane = _gradient_tiles(network) * traits.tile**2 // traits.lanes
    row_tiles = min(_row_tiles_that_fit(backward_slots(network, traits)[-1], traits), 4)
    # Eight subgroups to a processor: more would spill their sums, or spend longer adding them to memory.
    subgroups = 4 if sums_per_lane <= 4 * _SUMS_PER_THREAD else 8
    return BackwardPlan(subgroups, row_tiles, 8 // subgroups)


@functools.lru_cache(maxsize=1024)
def share(rows: int, columns: int, subgroups: int) -> Share:
    """The fewest tiles to a subgroup, in the squarest shape, which loads the fewest operands."""
    shapes = [(ceil_div(rows, down), ceil_div(columns, subgroups // down)) for down in range(1, subgroups + 1)]
    tall, wide = min(shapes, key=lambda shape: (shape[0] * shape[1], sum(shape), shape[1]))
    across = ceil_div(columns, wide)
    return Share(rows, columns, tall, wide, across, across * ceil_div(rows, tall))


def _gradient_tiles(network: tuple[Layer, ...]) -> int:
    return sum(each.out_tiles * (each.in_tiles + (each.first_bias is not None)) for each in network)


def _row_tiles_that_fit(stride: int, traits: Traits) -> int:
    return traits.stage_units // (stride * traits.tile)
