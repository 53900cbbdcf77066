"""Times one op's workload."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.bench.results import Limits, Result, Timing
from tilewright.bench.timing import COLD_BYTES, Call, device_seconds, host_seconds, wall_seconds
from tilewright.errors import UnsupportedError
from tilewright.ops._common.case import Data, Workload, map_data
from tilewright.ops._common.catalog import find_op
from tilewright.runtime.arrays import asarray
from tilewright.runtime.device import Device
from tilewright.spec import FLOATS, Tensor, ceil_div, clamp


def measure(workload: Workload, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    floor = limits.floor_seconds(workload.moved_bytes, workload.flops)
    result = Result(workload.op, workload.name, floor, workload.flops)
    op = workload.call or find_op(workload.op)
    result.time_ours(partial(_time, workload, device, lambda **arguments: partial(op, **arguments)))
    if baseline_device is not None and (baseline_device is device or not workload.backward):
        for name, prepare in workload.baselines.items():
            result.time_baseline(name, partial(_time, workload, baseline_device, prepare))
    return result


def _time(workload: Workload, device: Device, prepare: Callable[..., Call]) -> Timing:
    is_torch = device.info.backend == "triton"
    if workload.backward and not is_torch:
        raise UnsupportedError("backward needs CUDA")
    # CUDA's cache is flushed between calls. Elsewhere, calls take turns on enough copies to push each other out.
    copies = 1 if is_torch else clamp(ceil_div(COLD_BYTES, workload.moved_bytes or COLD_BYTES), 1, 8)
    calls = [prepared(workload, device, prepare) for _ in range(copies)]
    calls[0]()
    if workload.wall_clock:
        return Timing(wall_seconds(calls[0], device))
    if not is_torch:
        return Timing(device_seconds(calls, device))
    return Timing(device_seconds(calls, device), host_seconds(calls[0], device), _peak_bytes(calls[0], device))


def prepared(workload: Workload, device: Device, prepare: Callable[..., Call]) -> Call:
    """The call to time, on fresh arrays that are the same for every contender."""
    rng, leaves = np.random.default_rng(0), []

    def place(data: Data) -> Tensor:
        x = asarray(data.values(rng), device=device.info.name)
        if workload.backward and data.dtype in FLOATS and data.differentiable:
            leaves.append(x.requires_grad_())
        return x

    forward = prepare(**map_data(place, workload.arguments))
    return _with_backward(forward, leaves) if workload.backward else forward


def _with_backward(forward: Callable[[], Any], leaves: list[Tensor]) -> Call:
    import torch

    def outputs() -> tuple[Tensor, ...]:
        result = forward()
        return result if isinstance(result, tuple) else (result,)

    incoming = [torch.randn_like(output) for output in outputs()]
    return lambda: torch.autograd.grad(outputs(), leaves, incoming)


def _peak_bytes(call: Call, device: Device) -> int:
    """The most that one call holds beyond its inputs."""
    import torch

    place = device.info.name
    # Garbage that was freed during the call would hide as much of its peak.
    gc.collect()
    torch.cuda.reset_peak_memory_stats(place)
    before = torch.cuda.memory_allocated(place)
    call()
    return torch.cuda.max_memory_allocated(place) - before
