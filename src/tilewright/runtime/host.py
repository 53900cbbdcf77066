"""The "cpu" device: NumPy arrays, run by the reference."""

import platform
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from tilewright.runtime.device import Device, DeviceInfo, Outputs
from tilewright.spec import NUMPY_DTYPES, Shape


class HostDevice(Device):
    info = DeviceInfo("cpu", "reference", f"{platform.machine()} processor, NumPy {np.__version__}", is_gpu=False)

    def empty(self, shape: Shape, dtype: str) -> np.ndarray:
        return np.empty(shape, NUMPY_DTYPES[dtype])

    def zeros(self, shape: Shape, dtype: str) -> np.ndarray:
        return np.zeros(shape, NUMPY_DTYPES[dtype])

    def upload(self, host: np.ndarray) -> np.ndarray:
        return host.copy()

    def start_read(self, x: np.ndarray) -> Callable[[], np.ndarray]:
        snapshot = np.array(x)
        return lambda: snapshot

    def synchronize(self) -> None:
        """The reference has finished, or raised, by the time that it returns."""

    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        return replay_by_calling(step)

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)


def replay_by_calling(step: Callable[[], Outputs]) -> Callable[[], Outputs]:
    """A device with no launch queue replays by calling again, into the first call's outputs, as a graph would."""
    outputs = step()

    def replay() -> Outputs:
        _overwrite(outputs, step())
        return outputs

    return replay


def _overwrite(old: Any, new: Any) -> None:
    if isinstance(old, dict):
        old, new = list(old.values()), list(new.values())
    if isinstance(old, tuple | list):
        for old_item, new_item in zip(old, new, strict=True):
            _overwrite(old_item, new_item)
    elif old is not new and hasattr(old, "shape"):
        old[...] = new
