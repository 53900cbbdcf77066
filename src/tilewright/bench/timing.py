"""Clocks for each kind of device, and the limits that they measure."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.bench.results import Limits
from tilewright.ops.elementwise import copy
from tilewright.runtime.arrays import asarray, zeros
from tilewright.runtime.device import Device
from tilewright.runtime.registry import devices, get_device
from tilewright.spec import Tensor, clamp

Call = Callable[[], object]

# More than any GPU's last-level cache.
COLD_BYTES = 256 << 20
_SECONDS_PER_FIGURE = 0.15
_ROUNDS = 5
_CYCLES_PER_SECOND = 2e9


def device_seconds(calls: Sequence[Call], device: Device) -> float:
    """The median time of a call with a cold cache. The calls do the same work, each on arrays of its own."""
    if device.info.backend == "triton":
        return _by_events(calls[0], device)

    def each_once() -> None:
        for call in calls:
            call()

    return wall_seconds(device.record(each_once), device) / len(calls)


def wall_seconds(call: Call, device: Device) -> float:
    """The median, over a few rounds, of the time per call when calls are made back to back."""

    def timed(count: int) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        device.synchronize()
        return (time.perf_counter() - start) / count

    if (first := timed(1)) > 5:
        return timed(1)
    estimate = timed(clamp(int(0.01 / first), 1, 20))
    count = clamp(int(_SECONDS_PER_FIGURE / _ROUNDS / estimate), 1, 5000)
    return statistics.median(timed(count) for _ in range(_ROUNDS))


def host_seconds(call: Call, device: Device) -> float:
    """The median time that a call keeps the host, with the device's queue far from full."""
    device.synchronize()
    times = []
    for _ in range(15):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    device.synchronize()
    return statistics.median(times)


def _by_events(call: Call, device: Device) -> float:
    import torch

    flushed = device.empty((COLD_BYTES // 4,), "int32")
    head_start = min(2 * host_seconds(call, device), 0.005)

    def timed(count: int) -> float:
        return statistics.median(event_seconds(call, count, head_start, flushed, device))

    with torch.cuda.device(flushed.device):
        return timed(clamp(int(_SECONDS_PER_FIGURE / (timed(5) + head_start)), 10, 300))


def event_seconds(call: Call, count: int, head_start: float, flushed: Tensor, device: Device) -> list[float]:
    """The GPU's time for each of `count` calls, after writing `flushed` has emptied its cache.

    The GPU spins for `head_start` seconds while the host queues a call, so a slow host counts against no contender.
    """
    import torch

    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in pairs:
        torch.cuda._sleep(int(head_start * _CYCLES_PER_SECOND))
        flushed.zero_()
        start.record()
        call()
        end.record()
    device.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairs]


def cuda_twin(device: Device) -> Device | None:
    """The same GPU as torch sees it, where baselines run."""
    if device.info.backend == "triton":
        return device
    twins = (info for info in devices() if info.backend == "triton" and info.description in device.info.description)
    return next((get_device(info.name) for info in twins), None) if device.info.is_gpu else None


def measure_limits(device: Device) -> Limits:
    """Through torch where it has the same GPU, so that WebGPU is held to the hardware and not to our own copy."""
    twin = cuda_twin(device)
    device = twin or device
    place, rng = device.info.name, np.random.default_rng(0)
    block = asarray(rng.standard_normal(4 << 20, np.float32), device=place)
    source, target = (zeros((64 if device.info.is_gpu else 8, len(block)), device=place) for _ in range(2))
    for row in range(len(source)):
        copy(block, source[row])
    copy_rate = 2 * source.nbytes / device_seconds([lambda: copy(source, target)], device)
    if twin is None:
        return Limits(copy_rate, None)
    side = 8192
    matrix = source.reshape(-1, side)[:side].bfloat16()
    return Limits(copy_rate, 2 * side**3 / device_seconds([lambda: matrix @ matrix.T], device))
