"""The "cpu" device: NumPy arrays. An op has finished, or raised, by the time that it returns."""

import contextlib
import ctypes
import platform
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from tilewright.runtime.cpu.recording import allocate, record_launches
from tilewright.runtime.device import Device, DeviceInfo, Outputs
from tilewright.runtime.recording import arrays_in
from tilewright.spec import NUMPY_DTYPES, Shape

_CGROUP = Path("/sys/fs/cgroup")


class CPUDevice(Device):
    info = DeviceInfo("cpu", "cpu", f"{platform.machine()} processor", is_gpu=False)

    def empty(self, shape: Shape, dtype: str) -> np.ndarray:
        return allocate(shape, dtype)

    def zeros(self, shape: Shape, dtype: str) -> np.ndarray:
        return np.zeros(shape, NUMPY_DTYPES[dtype])

    def upload(self, host: np.ndarray) -> np.ndarray:
        return host.copy()

    def start_read(self, x: np.ndarray) -> Callable[[], np.ndarray]:
        snapshot = np.array(x)
        return lambda: snapshot

    def synchronize(self) -> None:
        """There is nothing to wait for."""

    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """A user's function may mix NumPy's work with ops, so it is called again."""
        return replay_by_calling(step)

    def record_ops(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        return record_launches(step)

    def free_bytes(self) -> int:
        # glibc may keep all of a deleted model's memory, which would count against the next.
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)
        free = int(psutil.virtual_memory().available)
        # A container may have a limit of its own, against which the files that it has read count until they must go.
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit, used = (int((_CGROUP / f"memory.{name}").read_text()) for name in ("max", "current"))
            counts = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
            free = min(free, max(limit - used + int(counts["active_file"]) + int(counts["inactive_file"]), 0))
        return free


def replay_by_calling(step: Callable[[], Outputs]) -> Callable[[], Outputs]:
    """A device with no launch queue replays by calling again, into the first call's outputs, as a graph would."""
    outputs = step()

    def replay() -> Outputs:
        for old, new in zip(arrays_in(outputs), arrays_in(step()), strict=True):
            if old is not new:
                old[...] = new
        return outputs

    return replay
