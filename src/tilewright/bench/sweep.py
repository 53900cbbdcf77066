"""Looks for cliffs: times each op beside eager torch over a grid of widths, row counts and dtypes.

A point has two figures. One is the GPU's time, with a cold cache and the host hidden. The other is the wall clock's,
for calls made back to back, which is the host's time wherever the work is small. A job shows its worst point by the
first, and lists the points that fall short by either.
"""

import itertools
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.bench.results import OURS, Limits, Result, Timing
from tilewright.bench.timing import COLD_BYTES, Call, event_seconds
from tilewright.ops._common.case import KERNEL_FLOATS
from tilewright.runtime.device import Device
from tilewright.spec import INTEGERS, Tensor, clamp

__all__ = ["JOBS", "NAME", "measure"]

NAME = "sweep"
_GOAL = 0.9
_SECONDS_PER_FIGURE = 0.003


class Point(NamedTuple):
    width: int
    dtype: str
    rows: int

    def __str__(self) -> str:
        return f"{self.rows}×{self.width} {self.dtype}"


class Job(NamedTuple):
    pair: str  # the name of a function in sweep_pairs.py, which says what a row and a width are
    widths: tuple[int, ...]
    backward: bool = False
    rows: tuple[int, ...] = (1, 7, 301, 20011)
    dtypes: tuple[str, ...] = KERNEL_FLOATS

    @property
    def name(self) -> str:
        return f"sweep, {self.pair}{', with backward' * self.backward}"

    def points(self) -> list[Point]:
        return [Point(*each) for each in itertools.product(self.widths, self.dtypes, self.rows)]


class Figures(NamedTuple):
    """Seconds for one call."""

    device: float
    wall: float


def _both_ways(pair: str, widths: tuple[int, ...]) -> list[Job]:
    return [Job(pair, widths), Job(pair, widths, backward=True)]


# A round width, then a small and a large odd one.
_HIDDEN, _MATMUL, _HEAD, _EXPERTS = (2048, 67, 4099), (1024, 67, 1031), (128, 37, 101), (64, 7, 257)
_VOCABULARY, _SEQUENCES = (32768, 67, 50257), (1, 7, 301, 2003)

JOBS = [
    *_both_ways("rms_norm", _HIDDEN),
    *_both_ways("linear", _MATMUL),
    Job("fused_linear", _MATMUL),
    *_both_ways("gated", _HIDDEN),
    *_both_ways("rope", _HEAD),
    Job("write_kv", _HEAD),
    Job("rope_and_cache", _HEAD),
    Job("attention_long_decode", _HEAD),
    Job("attention_batch_decode", _HEAD),
    *_both_ways("attention_prefill", _HEAD),
    Job("attention_packed", _HEAD),
    *_both_ways("merge_attention", _HEAD),
    Job("merge_partials", _HEAD),
    *_both_ways("moe_route", _EXPERTS),
    Job("moe_dispatch", _EXPERTS, dtypes=INTEGERS),
    *_both_ways("moe_combine", _MATMUL),
    *_both_ways("grouped_linear", _MATMUL),
    *_both_ways("moe", (512, 67, 521)),
    Job("gather_rows", _HIDDEN),
    Job("scatter_add_rows", _HIDDEN),
    Job("scatter_add_atomic", _HIDDEN),
    Job("scatter_copy_rows", _HIDDEN),
    Job("scatter_copy_unique", _HIDDEN),
    Job("sample_greedy", _VOCABULARY, rows=_SEQUENCES),
    Job("sample_filtered", _VOCABULARY, rows=_SEQUENCES),
    *_both_ways("linear_cross_entropy", (8192, 67, 8191)),
    *_both_ways("mlp", (64, 37, 131)),
    Job("mlp_backward", (64, 37, 131)),
    *(Job(pair, _HIDDEN) for pair in ("add", "copy", "scaled")),
]


def measure(job: Job, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    if device.info.backend != "triton" or baseline_device is None:
        return Result(NAME, job.name, None, timings={OURS: Timing(problem="the sweep needs CUDA, and its baseline")})
    return summary(job, time_points(job, job.points(), device))


def time_points(job: Job, points: Sequence[Point], device: Device) -> dict[Point, list[Figures]]:
    """Ours and then eager torch's, at each point."""
    import torch

    from tilewright.bench.sweep_pairs import calls_at

    flushed, found = device.empty((COLD_BYTES // 4,), "int32"), {}

    def calls_of(point: Point) -> list[Call]:
        return calls_at(job.pair, *point, flushed.device, backward=job.backward)

    def rehearse() -> None:
        for point in points:
            calls_of(point)[0]()

    with torch.cuda.device(flushed.device):
        # One by one, the kernels would take far longer to compile than to time.
        with device.compiling(rehearse):
            pass
        for point in points:
            calls = calls_of(point)
            walls = _wall_seconds(calls)
            found[point] = [
                Figures(_device_seconds(call, wall, flushed, device), wall)
                for call, wall in zip(calls, walls, strict=True)
            ]
    return found


def _wall_seconds(calls: Sequence[Call]) -> list[float]:
    """The contenders take turns, because the host's speed drifts."""
    import torch

    def timed(call: Call, count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    for call in calls:
        timed(call, 2)
    counts = [clamp(int(_SECONDS_PER_FIGURE / 3 / timed(call, 1)), 2, 25) for call in calls]
    rounds = [[timed(call, count) for call, count in zip(calls, counts, strict=True)] for _ in range(3)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _device_seconds(call: Call, wall: float, flushed: Tensor, device: Device) -> float:
    """As `timing.device_seconds`, from a few calls. A slow host can only add to a time, so the least counts."""
    count = clamp(int(_SECONDS_PER_FIGURE / wall), 3, 6)
    return min(event_seconds(call, count, min(3 * wall + 2e-4, 0.012), flushed, device))


def summary(job: Job, found: dict[Point, list[Figures]]) -> Result:
    on_device = {point: eager.device / ours.device for point, (ours, eager) in found.items()}
    by_wall = {point: eager.wall / ours.wall for point, (ours, eager) in found.items()}
    worst = min(on_device, key=on_device.__getitem__)
    timings = {name: Timing(each.device) for name, each in zip((OURS, "eager"), found[worst], strict=True)}
    notes = {"worst point": str(worst), "GPU time": _verdict(on_device), "wall clock": _verdict(by_wall)}
    return Result(NAME, job.name, None, timings=timings, notes=notes)


def _verdict(ratios: dict[Point, float]) -> str:
    short = sorted((point for point in ratios if ratios[point] < _GOAL), key=ratios.__getitem__)
    least, median = min(ratios.values()), statistics.median(ratios.values())
    text = (
        f"{len(ratios) - len(short)} of {len(ratios)} points reach {_GOAL}× (least {least:.2f}×, median {median:.2f}×)"
    )
    return text + "".join(f"; {point} {ratios[point]:.2f}×" for point in short)
