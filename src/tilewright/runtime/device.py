"""The small interface that every device implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tilewright.spec import Shape, Tensor

Outputs = TypeVar("Outputs")


@dataclass(frozen=True)
class DeviceInfo:
    """One entry of `tw.devices()`."""

    name: str
    backend: str
    description: str
    is_gpu: bool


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

    @abstractmethod
    def start_read(self, x: Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy of `x` to the host. The result waits for that copy alone, and raises any fault before it."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work, then raise any fault that a kernel flagged."""

    @abstractmethod
    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Run `step` once, and return a function that repeats its launches."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """How much more can be allocated, or None where the driver does not say."""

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
