"""How a grid's kernels split their work, on every back end."""

from typing import NamedTuple

from tilewright.ops.encoding.levels import levels_of
from tilewright.ops.encoding.parts import Grid
from tilewright.runtime.rules import launch_rule
from tilewright.spec import clamp, next_power_of_two

_CACHED_BYTES = 8 << 20
# Atomics on one cache line take turns. From this many points, the coarsest levels' gradients are summed in copies.
_CROWD = 1 << 15
_COPIED_VALUES = 12288


class Plan(NamedTuple):
    group: int  # levels to a workgroup
    steps: int = 4  # points to a thread
    threads: int = 128
    copied: int = 0  # levels whose gradient is summed in copies
    copies: int = 32


def gather_plan(backend: str, grid: Grid) -> Plan:
    return _GATHER_RULES[backend](grid)


def scatter_plan(backend: str, grid: Grid, count: int) -> Plan:
    return _SCATTER_RULES[backend](grid, count >= _CROWD)


def copied_entries(grid: Grid, plan: Plan) -> int:
    return sum(level.size for level in levels_of(grid)[: plan.copied])


def _gather(grid: Grid) -> Plan:
    return Plan(_levels_in_cache(grid))


def _scatter(grid: Grid, is_crowded: bool) -> Plan:
    small = sum((level.start + level.size) * grid.features <= _COPIED_VALUES for level in levels_of(grid))
    return Plan(_levels_in_cache(grid), copied=small if is_crowded else 0)


def _levels_in_cache(grid: Grid) -> int:
    """Few enough to stay in L2, but with four features at least, which shaders store at once."""
    level_bytes = 4 * grid.features * max(level.size for level in levels_of(grid))
    fitting = min(next_power_of_two(_CACHED_BYTES // level_bytes), next_power_of_two(grid.levels))
    return clamp(fitting, 4 // grid.features, 8)


_BACKENDS = ("triton", "webgpu", "vulkan")
_GATHER_RULES = {backend: launch_rule(f"{backend}.grid")(_gather) for backend in _BACKENDS}
_SCATTER_RULES = {backend: launch_rule(f"{backend}.grid_scatter")(_scatter) for backend in _BACKENDS}
