"""Tile sizes for attention's kernels."""

from typing import NamedTuple

import torch
import triton

from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target
from tilewright.runtime.triton.numerics import dot_precision
from tilewright.spec import ceil_div, clamp

DECODE_ROWS = 16
# Gluon's interface changes from one release to the next, so other releases must not import gluon_*.py.
HAS_KNOWN_GLUON = triton.__version__.startswith(("3.6.", "3.9."))


class Plan(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    has_inner: bool  # a pipelined loop, for whole tiles
    descriptors: bool
    programs_per_sm: int
    held: bool = False  # the queries stay in registers
    registers: int | None = None  # a limit, which lets one more program fit on a processor

    @property
    def least_tiles(self) -> int:
        """Of a split that was not asked for. Fewer of the quickest tiles take less time than merging their rows."""
        return 4 if self.has_inner else 1


@launch_rule("triton.attention")
def plan(packed_rows: int, channels: int, itemsize: int, target: Target) -> Plan:
    """`packed_rows` is queries × heads per KV head. Two sizes of tile serve them all, so lengths compile nothing."""
    row_bytes = channels * itemsize
    if packed_rows <= DECODE_ROWS and _splits_float32(channels, itemsize, target):
        # The three parts of a larger tile would spill.
        best = Plan(DECODE_ROWS, 16 if channels == 128 else 32, 4, 3, False, False, programs_per_sm=2)
    elif packed_rows <= DECODE_ROWS:
        # Wide heads leave shared memory for one program only.
        resident = 2 if row_bytes <= 256 else 1
        best = Plan(DECODE_ROWS, 64, 4, 3, has_inner=False, descriptors=False, programs_per_sm=resident)
    elif _splits_float32(channels, itemsize, target):
        best = Plan(64, 32, 4, 2, has_inner=False, descriptors=False, programs_per_sm=2)
    elif itemsize == 4 or channels > 256:
        best = Plan(32, 32, 4 if channels <= 64 else 8, 2, has_inner=False, descriptors=False, programs_per_sm=1)
    elif target.is_hopper and channels <= 128:
        # Two such programs fit on a processor, and one's softmax hides behind the other's products.
        best = Plan(64, 64, 4, 3, has_inner=True, descriptors=True, programs_per_sm=2, held=channels >= 64)
        if channels == 64:
            best = best._replace(registers=128)
    else:
        best = Plan(128, 64, 8, 3, has_inner=True, descriptors=target.is_hopper, programs_per_sm=1)

    # The queries, each stage's keys and values, and room to pass the weights between the two products.
    while (best.rows + 2 * best.stages * best.keys) * row_bytes + 2048 > target.shared_bytes:
        if best.stages > 2:
            best = best._replace(stages=best.stages - 1)
        elif best.rows > 2 * best.keys or (best.keys == 16 and best.rows > 16):
            best = best._replace(rows=best.rows // 2, warps=4)
        elif best.keys > 16:
            best = best._replace(keys=best.keys // 2)
        else:
            return best._replace(stages=1)
    return best


class TeamPlan(NamedTuple):
    enabled: bool
    keys: int
    slots: int  # each for a tile of keys or of values
    blocks: int  # whose queries are in shared memory at once
    registers: int  # for a thread of a team; the copying warps get what is left
    rows: int = 128
    programs_per_sm: int = 1
    least_tiles: int = 4
    cohort_heads: int = 32


@launch_rule("triton.attention_teams")
def team_plan(channels: int, itemsize: int, target: Target) -> TeamPlan:
    """For gluon_prefill.py. Narrower heads are bound by their softmax, which the plain kernel's many programs hide."""
    enabled = HAS_KNOWN_GLUON and target.is_hopper and itemsize == 2 and channels in (128, 256)
    if channels == 256:
        return TeamPlan(enabled, keys=64, slots=4, blocks=1, registers=240)
    return TeamPlan(enabled, keys=128, slots=5, blocks=1, registers=232)


class GradientPlan(NamedTuple):
    owned: int  # rows or keys whose gradients a program sums
    step: int  # keys or queries that it takes at a time
    channels: int
    warps: int
    stages: int
    has_inner: bool = True  # a pipelined loop, for whole tiles
    descriptors: bool = True
    cohort_heads: int = 32  # KV heads, over several items, whose longest blocks start together
    held: int = 0  # how many of the two owned tiles stay in registers
    registers: int | None = None
    apart: bool = False  # dk and dv take a launch each


class GridPlan(NamedTuple):
    programs: int  # for each head


class SharePlan(NamedTuple):
    shares: int


@launch_rule("triton.attention_dq")
def query_plan(channels: int, itemsize: int, target: Target) -> GradientPlan:
    if not target.is_hopper or itemsize == 4 or channels > 256:
        return _portable_plan(channels, itemsize, target)
    if channels == 256:
        return GradientPlan(128, 32, channels, warps=8, stages=3, held=1)
    if channels == 128:
        return GradientPlan(64, 64, channels, warps=4, stages=3, held=2)
    return GradientPlan(64, 64, channels, warps=4, stages=3, registers=168)


@launch_rule("triton.attention_dk")
def key_plan(channels: int, itemsize: int, target: Target, is_capped: bool) -> GradientPlan:
    if not target.is_hopper or itemsize == 4 or channels > 256:
        return _portable_plan(channels, itemsize, target)
    if channels == 256:
        return GradientPlan(128, 32, channels, warps=8, stages=3, held=0 if is_capped else 1, apart=True)
    # As many stages as leave room for two programs on a processor.
    return GradientPlan(64, 64, channels, warps=4, stages=2 if channels == 128 else 3)


@launch_rule("triton.attention_dv")
def value_plan(channels: int, itemsize: int, target: Target) -> GradientPlan:
    """For dv alone, which holds no values, and so has room for another stage."""
    best = key_plan(channels, itemsize, target, False)
    return best._replace(stages=best.stages + 1)


@launch_rule("triton.attention_shares")
def share_plan(programs: int, group: int, length: int, tiles: GradientPlan, target: Target) -> SharePlan:
    """With too few blocks to fill the device, each head of a group gets programs of its own, and then its `length`."""
    if programs >= 2 * target.num_sms:
        return SharePlan(1)
    # Fewer of the quickest steps take less time than adding up their shares.
    most = ceil_div(length, tiles.step) // (8 if tiles.has_inner else 1)
    return SharePlan(group * clamp(target.num_sms // max(programs * group, 1), 1, max(most, 1)))


@launch_rule("triton.attention_schedule")
def grid_plan(whole_blocks: int, most_partial_blocks: int) -> GridPlan:
    """For a packed batch. Of a great many sequences, most are likely to be empty, and so get no program."""
    return GridPlan(whole_blocks + min(most_partial_blocks, max(whole_blocks // 2, 32)))


def _portable_plan(channels: int, itemsize: int, target: Target) -> GradientPlan:
    if _splits_float32(channels, itemsize, target):
        return GradientPlan(128, 32, channels, warps=8, stages=1, has_inner=False, descriptors=False)
    if itemsize == 2 and channels <= 256:
        step, warps = 64 if channels <= 32 else 32, 4 if channels <= 128 else 8
        best = GradientPlan(64, step, channels, warps, stages=2, descriptors=False)
    else:
        best = GradientPlan(32, 32, channels, 4 if channels <= 64 else 8, stages=1, has_inner=False, descriptors=False)

    # Two owned tiles, two stages or copies of the other two, and room to pass the weights between products.
    while (2 * best.owned + 4 * best.step) * best.channels * itemsize + 8192 > target.shared_bytes:
        if best.step > 16:
            best = best._replace(step=best.step // 2)
        elif best.owned > 16:
            best = best._replace(owned=best.owned // 2)
        else:
            best = best._replace(channels=best.channels // 2, has_inner=False, stages=1)
    return best


def _splits_float32(channels: int, itemsize: int, target: Target) -> bool:
    """Three bfloat16 parts hold all its 24 bits, and go through the matrix units. They need room in shared memory."""
    return itemsize == 4 and target.is_hopper and channels <= 128


def precision(dtype: torch.dtype, channels: int, target: Target) -> str:
    chosen = dot_precision(dtype)
    return "bf16x6" if chosen == "ieee" and _splits_float32(channels, dtype.itemsize, target) else chosen


def compiler_options(tiles: Plan | GradientPlan, softcap: float | None) -> dict[str, int]:
    """A soft cap needs more registers than a limit would leave."""
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    return options if tiles.registers is None or softcap is not None else options | {"maxnreg": tiles.registers}
