"""The launch settings of a grid's kernels, on every back end."""

from typing import NamedTuple

from tilewright.ops.encoding.levels import levels_of
from tilewright.ops.encoding.parts import Grid
from tilewright.runtime.rules import launch_rule
from tilewright.spec import clamp, next_power_of_two

_L2_BYTES = 8 << 20
# Atomics on one cache line serialise. From this many points, the coarsest levels' gradients go to several replicas.
_MANY_POINTS = 1 << 15
_REPLICATED_VALUES = 12288


class Config(NamedTuple):
    group: int  # levels per workgroup
    steps: int = 4  # points per thread
    threads: int = 128
    replicated: int = 0  # levels whose gradient is accumulated in replicas
    replicas: int = 32


def gather_config(backend: str, grid: Grid) -> Config:
    return _GATHER_RULES[backend](grid)


def scatter_config(backend: str, grid: Grid, count: int) -> Config:
    return _SCATTER_RULES[backend](grid, count >= _MANY_POINTS)


def replicated_entries(grid: Grid, config: Config) -> int:
    return sum(level.size for level in levels_of(grid)[: config.replicated])


def _gather(grid: Grid) -> Config:
    return Config(_levels_in_cache(grid))


def _scatter(grid: Grid, has_many_points: bool) -> Config:
    small = sum((level.start + level.size) * grid.features <= _REPLICATED_VALUES for level in levels_of(grid))
    return Config(_levels_in_cache(grid), replicated=small if has_many_points else 0)


def _levels_in_cache(grid: Grid) -> int:
    """Few enough to stay in L2, but with four features at least, which shaders store at once."""
    level_bytes = 4 * grid.features * max(level.size for level in levels_of(grid))
    fitting = min(next_power_of_two(_L2_BYTES // level_bytes), next_power_of_two(grid.levels))
    return clamp(fitting, 4 // grid.features, 8)


_BACKENDS = ("triton", "webgpu", "vulkan")
_GATHER_RULES = {backend: launch_rule(f"{backend}.grid")(_gather) for backend in _BACKENDS}
_SCATTER_RULES = {backend: launch_rule(f"{backend}.grid_scatter")(_scatter) for backend in _BACKENDS}
