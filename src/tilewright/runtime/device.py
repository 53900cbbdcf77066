"""The small interface that every device implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tilewright.spec import NUMPY_DTYPES, Shape, Tensor, dtype_of

Outputs = TypeVar("Outputs")
# How much is done, and of how much.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class DeviceInfo:
    """One entry of `tw.devices()`."""

    name: str
    backend: str
    description: str
    is_gpu: bool


class Staging:
    """Host memory that the device copies from at the speed of its bus, while the host goes on."""

    # It may be uncached, or across the bus, where each read takes a microsecond.
    is_write_only = False

    def __init__(self, device: "Device", size: int) -> None:
        self._device, self._host = device, np.empty(size, np.uint8)

    def open(self) -> np.ndarray:
        """Its bytes, once the last `send` has read them. Any thread may fill them, until the next."""
        return self._host

    def send(self, dst: Tensor) -> None:
        """Queue a copy of its first bytes into `dst`, which is flat, and starts an array of whole 32-bit words."""
        dst[...] = self._device.upload(self._host[: dst.nbytes].view(NUMPY_DTYPES[dtype_of(dst)]))


class Device(ABC):
    """Allocates, uploads, reads, records and waits. Kernels are launched by each back end's own means."""

    info: DeviceInfo

    @abstractmethod
    def empty(self, shape: Shape, dtype: str) -> Tensor: ...

    @abstractmethod
    def zeros(self, shape: Shape, dtype: str) -> Tensor: ...

    def clear(self, x: Tensor) -> None:
        """Fill `x` with zeros. This allocates nothing."""
        x[...] = 0

    @abstractmethod
    def upload(self, host: np.ndarray) -> Tensor:
        """A new array with a copy of `host`."""

    def write(self, host: np.ndarray, dst: Tensor) -> None:
        """Queue a copy of `host`, of 32-bit values, into `dst`. Unlike `upload`, this does not wait for the device."""
        dst[...] = self.upload(host)

    def staging(self, size: int) -> Staging:
        return Staging(self, size)

    def compiling(self, work: Callable[[], object], progress: Progress | None = None) -> AbstractContextManager[object]:
        """A block during which the kernels of `work` are compiled, where that is slow. Its end waits for them.

        `work` may be rehearsed, which launches no kernel, but runs torch's ops on the garbage that they leave.
        """
        return nullcontext()

    @abstractmethod
    def start_read(self, x: Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy of `x` to the host. The result waits for that copy alone, and raises any fault before it."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work, then raise any fault that a kernel flagged."""

    @abstractmethod
    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Run `step` once, and return a function that repeats its launches."""

    def record_ops(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """The same, for a step that is made of nothing but ops which have kernels."""
        return self.record(step)

    @abstractmethod
    def free_bytes(self) -> int | None:
        """How much more can be allocated, or None where the driver does not say."""

    def has_tensor_cores(self) -> bool:
        """Whether a model's matmuls run on them, so that launching a prefill can take longer than running it."""
        return False

    def release_idle(self) -> None:  # noqa: B027 - the host keeps nothing
        """Give the driver back the memory that is kept for later arrays."""

    def this_stream(self) -> Callable[[], AbstractContextManager[object]]:
        """Makes blocks in which any thread launches into the queue that this thread does now, and so in order."""
        return nullcontext

    def without_autocast(self) -> AbstractContextManager[object]:
        """A block in which ops keep their operands' dtypes, whatever the caller has told torch."""
        return nullcontext()

    def holds(self, dtype: str) -> str:
        """The dtype in which this device stores data of `dtype`, when the user names none."""
        return dtype
