"""The fused MLP on WebGPU's tensor cores: launch settings and launches."""

import math
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.mlp.contract import FUSED_WIDTH, GradBuffers, Layers
from tilewright.ops.mlp.shaders.network import Layer, describe, rows_of, subgroup_tiling
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, dtype_of

_PACK, _FORWARD, _BACKWARD, _REDUCE = (
    Path(__file__).with_name(f"tensor_{name}.wgsl") for name in ("pack", "forward", "backward", "reduce")
)
_TILE = 16
_MAX_THREADS = 256
# Of a thread, for what it keeps from block to block.
_FORWARD_REGISTERS, _BACKWARD_REGISTERS = 112, 208
# Each layer has code of its own, so these bound the time to compile.
_MAX_LAYERS, _MAX_BACKWARD_LAYERS = 32, 8
# The tiles of weight gradients that a workgroup's registers can hold.
_MAX_GRADIENT_TILES = 160
# A matrix call reaches one binding, and this much holds any partial gradients. WebGPU promises it.
_BINDING_BYTES = 128 << 20
_REDUCED_COLUMNS = 32
# The slopes of these follow from a sign, which takes one bit to keep.
_BY_SIGN = (None, "relu", "leaky_relu")

Network = tuple[Layer, ...]


class Config(NamedTuple):
    block_rows: int
    subgroups: int
    held: bool  # whether the weights stay in registers
    max_groups: int


class Piece(NamedTuple):
    """A weight's or a bias's gradient, and where it lies in a workgroup's partial gradients."""

    size: int
    width: int
    start: int
    stride: int


def applies(x: Array) -> bool:
    """float32 keeps its products."""
    traits = x.owner.traits()
    return traits.matrix is not None and dtype_of(x) != "float32" and traits.binding_bytes >= _BINDING_BYTES


def fits_forward(x: Array, layers: Layers) -> bool:
    if max(layers.sizes) > FUSED_WIDTH or len(layers.weights) > _MAX_LAYERS:
        return False
    network = describe(layers, _TILE)
    return _most_rows(network, _forward_stride(network), x.owner.traits()) > 0


def fits_backward(x: Array, layers: Layers) -> bool:
    if max(layers.sizes) > FUSED_WIDTH or len(layers.weights) > _MAX_BACKWARD_LAYERS:
        return False
    network = describe(layers, _TILE)
    return _tiles(network) <= _MAX_GRADIENT_TILES and _most_rows(network, _slots(network)[-1], x.owner.traits()) > 0


@launch_rule("webgpu.tensor_mlp")
def forward_config(network: Network, traits: Traits) -> Config:
    if not traits.is_gpu:
        return Config(_TILE, 8 if max(_widths(network)) > 1 else 2, False, 4)
    rows = min(_most_rows(network, _forward_stride(network), traits), 32)
    lanes = _lanes(traits)
    if _FORWARD_REGISTERS * lanes // 2 < _held_words(network, _TILE, False, 2) <= _FORWARD_REGISTERS * lanes:
        # Each subgroup loads all of a block's rows, so two that can hold the weights load the least.
        return Config(_TILE, 2, True, 792)
    few, many = (min(subgroups, _MAX_THREADS // lanes) for subgroups in (4, 8))
    holding = [count for count in (few, many) if _held_words(network, rows, False, count) <= _FORWARD_REGISTERS * lanes]
    return Config(rows, min(holding, default=few), bool(holding), 1584)


@launch_rule("webgpu.tensor_mlp_backward")
def backward_config(network: Network, traits: Traits) -> Config:
    if not traits.is_gpu:
        return Config(_TILE, 16 if max(_widths(network)) > 1 else 2, False, 4)
    rows = min(_most_rows(network, _slots(network)[-1], traits), 32)
    lanes = _lanes(traits)
    few, many = (min(subgroups, _MAX_THREADS // lanes) for subgroups in (4, 8))
    # Loading the weights for each block costs less than splitting them further.
    subgroups = few if _kept_words(network, rows, few) <= _BACKWARD_REGISTERS * lanes else many
    words = _kept_words(network, rows, subgroups) + _held_words(network, rows, True, subgroups)
    return Config(rows, subgroups, words <= _BACKWARD_REGISTERS * lanes, 264)


def _held_words(network: Network, rows: int, backward: bool, subgroups: int) -> int:
    shapes = [(each.out_tiles, each.in_tiles) for each in network]
    if backward:
        shapes = shapes[:-1] + [shape[::-1] for shape in shapes]
    return sum(subgroup_tiling(rows // _TILE, n, subgroups).wide * k for n, k in shapes) * _TILE**2 // 2


def _kept_words(network: Network, rows: int, subgroups: int) -> int:
    """For the gradients of the weights and biases, and for slopes that take more than a bit."""
    tilings = [subgroup_tiling(each.out_tiles, each.in_tiles, subgroups) for each in network]
    columns = sum(each.out_tiles for each in network if each.first_bias is not None)
    columns += sum(each.out_tiles for each in network[:-1] if each.activation not in _BY_SIGN)
    return _TILE**2 * sum(each.tall * each.wide for each in tilings) + rows * _TILE * columns // subgroups


def forward(x: Array, layers: Layers, y: Array) -> None:
    network, rows = describe(layers, _TILE), math.prod(x.shape[:-1])
    if rows == 0:
        return
    traits, scaled = x.owner.traits(), dtype_of(x) == "bfloat16"
    config = forward_config(network, traits)
    groups = min(ceil_div(rows, config.block_rows), config.max_groups)
    launch_within_limits(
        _FORWARD,
        groups,
        reads={"x": rows_of(x), "packed": _pack(layers, network, scaled, transposed=False)},
        writes={"y": rows_of(y)},
        constants=_constants(network, config, traits, scaled, _forward_stride(network)),
        params={"rows": rows, "step": groups * config.block_rows},
        group_flops=2 * _TILE**2 * _tiles(network) * ceil_div(rows, groups),
    )


def backward(
    x: Array, layers: Layers, grad_out: Array, grads: GradBuffers, dx: Array | None, loss_scale: Array | None
) -> None:
    """Accumulates into `grads`, and fills any dx."""
    network, rows = describe(layers, _TILE), math.prod(x.shape[:-1])
    if rows == 0:
        return
    # A float16 gradient is in range already, and so is one that comes with a loss scale.
    scaled = dtype_of(x) == "bfloat16" or (loss_scale is None and dtype_of(grad_out) != "float16")
    loss_scale, traits, slots = None if scaled else loss_scale, x.owner.traits(), _slots(network)
    config = backward_config(network, traits)
    groups = min(ceil_div(rows, config.block_rows), config.max_groups)
    pieces, size = _pieces(network)
    partials = new_output(x, (groups, size), "float32")
    packed = _pack(layers, network, scaled, transposed=True)
    launch_within_limits(
        _BACKWARD,
        groups,
        reads={"x": rows_of(x), "grad_out": rows_of(grad_out), "packed": packed, "loss_scale": loss_scale},
        writes={"dx": None if dx is None else rows_of(dx), "partials": Operand(partials, 4, 4)},
        constants=_constants(network, config, traits, scaled, slots[-1])
        | {"SLOTS": slots, "PIECES": pieces, "PARTIAL_SIZE": size, "BY_SIGN": layers.activation in _BY_SIGN}
        | {
            "WEIGHT_TILINGS": tuple(
                subgroup_tiling(each.out_tiles, each.in_tiles, config.subgroups) for each in network
            )
        },
        params={"rows": rows, "step": groups * config.block_rows},
        group_flops=6 * _TILE**2 * _tiles(network) * ceil_div(rows, groups),
    )
    totals = zip(pieces, (*grads[0], *grads[1]), strict=True)
    _reduce(partials, [(piece, total) for piece, total in totals if total is not None], loss_scale)


def _pack(layers: Layers, network: Network, scaled: bool, *, transposed: bool) -> Operand:
    """The weights' tiles, then room for their transposes, then the biases, then four floats for each layer's factor."""
    packed = new_output(layers.weights[0], (_first_factor(network) + 4 * len(network),), "float32")
    reads = {f"weight{index}": weight for index, weight in enumerate(layers.weights)}
    reads |= {f"bias{index}": bias for index, bias in enumerate(layers.biases)}
    shares = ceil_div(max(each.in_tiles * each.out_tiles for each in network) * _TILE**2 // 8, _MAX_THREADS)
    launch_within_limits(
        _PACK,
        shares * len(network),
        reads=reads,
        writes={"packed": Operand(packed, 4, 4)},
        constants={"THREADS": _MAX_THREADS, "LAYERS": network, "SHARES": shares, "SCALED": scaled}
        | {"TRANSPOSED": transposed, "FIRST_FACTOR": _first_factor(network)},
    )
    return Operand(packed, 4, 4)


def _reduce(partials: Array, totals: list[tuple[Piece, Array]], loss_scale: Array | None) -> None:
    # A view may straddle two bindings.
    most = (partials.owner.traits().binding_count - 2) // 2
    for first in range(0, len(totals), most):
        pieces, arrays = zip(*totals[first : first + most], strict=True)
        starts = tuple(accumulate((ceil_div(piece.size, _REDUCED_COLUMNS) for piece in pieces), initial=0))
        launch(
            _REDUCE,
            starts[-1],
            reads={"partials": partials, "loss_scale": loss_scale},
            writes={f"total{index}": array for index, array in enumerate(arrays)},
            constants={"THREADS": _MAX_THREADS, "COLUMNS": _REDUCED_COLUMNS, "PIECES": pieces, "FIRST_GROUPS": starts},
            params={"count": partials.shape[0], "size": partials.shape[1]},
        )


def _constants(network: Network, config: Config, traits: Traits, scaled: bool, stride: int) -> dict[str, object]:
    row_tiles = config.block_rows // _TILE
    return {
        "THREADS": config.subgroups * _lanes(traits),
        "MATRIX": traits.matrix,
        "LAYERS": network,
        "BLOCK_ROWS": config.block_rows,
        "STRIDE": stride,
        "SUMS_STRIDE": _sums_stride(network),
        "TILINGS": tuple(subgroup_tiling(row_tiles, width, config.subgroups) for width in _widths(network)),
        "FIRST_FACTOR": _first_factor(network),
        "SCALED": scaled,
        "HELD": config.held,
        "UNROLLED": traits.is_gpu,
    }


def _pieces(network: Network) -> tuple[tuple[Piece, ...], int]:
    """Those of the weights and then of the biases, and the size of them all."""
    shapes = [(each.outputs, each.inputs, each.out_tiles * _TILE, each.in_tiles * _TILE) for each in network]
    shapes += [(1, each.outputs, each.first_bias is not None, each.out_tiles * _TILE) for each in network]
    *starts, size = accumulate((tall * wide for _, _, tall, wide in shapes), initial=0)
    pieces = (Piece(rows * width, width, at, wide) for at, (rows, width, _, wide) in zip(starts, shapes, strict=True))
    return tuple(pieces), size


def _widths(network: Network) -> tuple[int, ...]:
    """In tiles."""
    return (network[0].in_tiles, *(each.out_tiles for each in network))


def _tiles(network: Network) -> int:
    return network[0].first_transposed


def _first_factor(network: Network) -> int:
    return _TILE**2 * _tiles(network) + _TILE * sum(_widths(network)[1:])


def _forward_stride(network: Network) -> int:
    """In units of 16 bytes, as are the next two."""
    return 2 * max(_widths(network)[:-1]) + 1


def _slots(network: Network) -> tuple[int, ...]:
    """Where in a staged row each layer's inputs start, then the last layer's outputs, and last the row's stride."""
    *starts, end = accumulate((2 * width for width in _widths(network)), initial=0)
    return (*starts, end + 1)


def _sums_stride(network: Network) -> int:
    return 4 * max(_widths(network)) + 1


def _most_rows(network: Network, stride: int, traits: Traits) -> int:
    """The largest block that workgroup memory holds, or 0."""
    fitting = (traits.shared_bytes - 32) // (16 * (stride + _sums_stride(network)))
    return max((rows for rows in (16, 32, 64) if rows <= fitting), default=0)


def _lanes(traits: Traits) -> int:
    assert traits.matrix is not None
    return traits.matrix.lanes
