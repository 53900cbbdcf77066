"""Launches the encodings' shaders, on WebGPU and on Vulkan. An encoding is compiled into them."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.encoding import contract
from tilewright.ops.encoding.config import Config, gather_config, replicated_entries, scatter_config
from tilewright.ops.encoding.harmonics import recurrences
from tilewright.ops.encoding.levels import FARTHEST, PRIMES, Level, levels_of, placed
from tilewright.ops.encoding.parts import Encoding, Grid, Harmonics, Part, Waves, width_of
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Operand, Operands, launch_on
from tilewright.spec import ceil_div, next_power_of_two

_FOLDER = Path(__file__).parent
_THREADS = 128
_MANY_POINTS, _REPLICATED_VALUES = 1 << 15, 150_000


class Piece(NamedTuple):
    """A part, as a shader's template sees it."""

    kind: str
    part: Part
    column: int
    start: int
    levels: tuple[Level, ...] = ()
    primes: tuple[int, ...] = ()
    farthest: float = FARTHEST
    recurrences: tuple[tuple[str, tuple[float, ...]], ...] = ()


@functools.lru_cache(maxsize=256)
def _pieces(encoding: Encoding) -> tuple[Piece, ...]:
    pieces = []
    for part, column, start, _ in placed(encoding):
        piece = Piece(part.shape if isinstance(part, Waves) else type(part).__name__.lower(), part, column, start)
        if isinstance(part, Grid):
            piece = piece._replace(levels=levels_of(part), primes=PRIMES[part.hash])
        elif isinstance(part, Harmonics):
            piece = piece._replace(recurrences=tuple(recurrences(part.degree).items()))
        pieces.append(piece)
    return tuple(piece for piece in pieces if piece.part.width)


def forward(x: Array, table: Array | None, encoding: Encoding, out_dtype: str) -> Array:
    width, count = width_of(encoding), math.prod(x.shape[:-1])
    out = new_output(x, (*x.shape[:-1], width), out_dtype)
    for piece in _pieces(encoding):
        part = piece.part
        constants = {"PIECE": piece, "IN_DIMS": x.shape[-1], "WIDTH": width}
        row = math.gcd(width, piece.column, part.width)
        if isinstance(part, Grid):
            groups, tiling = _tiling(part, gather_config(x.owner.info.backend, part), count, 1)
            shader, reads = "grid", {"x": x, "table": _table_operand(table, encoding)}
        else:
            groups, tiling = ceil_div(count * ceil_div(part.width, 4), _THREADS), {"THREADS": _THREADS}
            shader, reads = "fixed", {"x": None if piece.kind == "padding" else x}
        launch_on(
            x,
            _FOLDER / shader,
            groups,
            reads=reads,
            writes={"features": Operand(out, 4, row)},
            constants=constants | tiling,
            params={"count": count},
        )
    return out


def backward(
    x: Array, table: Array | None, grad_out: Array, encoding: Encoding, dst: Array | None, input_gradient: bool
) -> Array | None:
    count, pieces = math.prod(x.shape[:-1]), _pieces(encoding)
    if dst is not None:
        contract.require_own_memory(dst, x, table, grad_out)
        for piece in pieces:
            if isinstance(piece.part, Grid) and count:
                _add_table_gradient(x, grad_out, dst, piece.part, piece)
    if not input_gradient:
        return None
    dx, readers = new_output(x, x.shape), tuple(piece for piece in pieces if piece.kind != "padding")
    launch_on(
        x,
        _FOLDER / "input_gradient",
        ceil_div(x.size, _THREADS),
        reads={"x": x, "table": _table_operand(table, encoding), "grad": grad_out},
        writes={"dx": dx},
        constants={"THREADS": _THREADS, "PIECES": readers, "IN_DIMS": x.shape[-1], "WIDTH": grad_out.shape[-1]},
        params={"count": count},
    )
    return dx


def side_by_side(gradients: list[Array]) -> Array:
    """Stacks float32 gradients of the points, each (count, in), into (count, len(gradients), in)."""
    count, dims = gradients[0].shape
    stacked = new_output(gradients[0], (count, len(gradients), dims))
    for index, gradient in enumerate(gradients):
        launch_on(
            gradient,
            _FOLDER / "copy_columns",
            ceil_div(gradient.size, _THREADS),
            reads={"narrow": gradient},
            writes={"wide": stacked},
            constants={"THREADS": _THREADS},
            params={"size": gradient.size, "dims": dims, "width": len(gradients) * dims, "column": index * dims},
        )
    return stacked


@launch_rule("webgpu.grid_scatter")
def _merging_config(grid: Grid, config: Config, has_many_points: bool) -> Config:
    """Without float atomics, contention costs more. More levels at once dilute it, and more of them have replicas."""
    small = sum((level.start + level.size) * grid.features <= _REPLICATED_VALUES for level in levels_of(grid))
    group = min(4 * config.group, 16, next_power_of_two(grid.levels), _THREADS // (2 * grid.features))
    return config._replace(group=max(group, config.group), replicated=small if has_many_points else 0, replicas=16)


def _add_table_gradient(x: Array, grad_out: Array, dst: Array, grid: Grid, piece: Piece) -> None:
    count, backend = math.prod(x.shape[:-1]), x.owner.info.backend
    config = scatter_config(backend, grid, count)
    if backend == "webgpu" and not x.owner.traits().float_atomics:
        config = _merging_config(grid, config, count >= _MANY_POINTS)
    groups, tiling = _tiling(grid, config, count, grid.features)
    size = replicated_entries(grid, config) * grid.features
    replicas = new_output(dst, (config.replicas, size)) if size else None

    def launch_replicas(reads: Operands, writes: Operands) -> None:
        constants, params = {"THREADS": _THREADS, "REPLICAS": config.replicas}, {"size": size, "start": piece.start}
        blocks = ceil_div(size, _THREADS)
        launch_on(x, _FOLDER / "replicas", blocks, reads=reads, writes=writes, constants=constants, params=params)

    launch_replicas({}, {"replicas": replicas, "dst": None})
    launch_on(
        x,
        _FOLDER / "table_gradient",
        groups,
        reads={"x": x, "grad": grad_out},
        writes={"dst": Operand(dst, atomic=True), "replicas": Operand(replicas, atomic=True)},
        constants={"PIECE": piece, "IN_DIMS": x.shape[-1], "WIDTH": grad_out.shape[-1], "REPLICAS": config.replicas}
        | tiling,
        params={"count": count, "replicated": size},
    )
    launch_replicas({"replicas": replicas}, {"dst": dst})


def _table_operand(table: Array | None, encoding: Encoding) -> Operand:
    bounds = [bound for _, _, start, stop in placed(encoding) for bound in (start, stop)]
    return Operand(table if any(bounds) else None, 4, math.gcd(*bounds))


def _tiling(grid: Grid, config: Config, count: int, lanes: int) -> tuple[int, dict[str, object]]:
    """The workgroups and their constants, where `lanes` threads share one side of one level's cell."""
    sides = 1 if grid.interpolation == "nearest" else 2
    threads = max(config.threads, config.group * sides * lanes)
    points = threads // (config.group * sides * lanes)
    constants = {"THREADS": threads, "GROUP": config.group, "SIDES": sides, "POINTS": points, "STEPS": config.steps}
    return ceil_div(count, points * config.steps) * ceil_div(grid.levels, config.group), dict(constants)
