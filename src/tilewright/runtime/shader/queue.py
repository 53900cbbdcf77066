"""What WebGPU and Vulkan devices share: pooled `tw.Array`s, and launches that wait to be submitted together."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.errors import OutOfMemoryError, UnsupportedError
from tilewright.runtime.cpu.device import CPUDevice
from tilewright.runtime.device import Device, Outputs
from tilewright.runtime.recording import refuse_while_recording
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Operand
from tilewright.runtime.shader.memory import Allocation, DevicePool, RecordingPool
from tilewright.spec import NUMPY_DTYPES, Shape, ceil_div, format_bytes

# Shaders index with 32 bits, and step a little past an array's end before they stop.
MAX_ELEMENTS = 2**32 - 2**24


@dataclass
class _Recording:
    pool: RecordingPool
    dispatches: list[Any] = field(default_factory=list)
    inputs: set[Allocation] = field(default_factory=set)
    fault_flag: Any = None


class _ThreadState(threading.local):
    recording: _Recording | None = None
    fault_flag: Any = None


class QueuedDevice(Device):
    api: str
    shader_suffix: str
    convert_shader: Path
    launch: Callable[..., None]
    launches_per_submit: int

    def __init__(self) -> None:
        self.pool = DevicePool(self._create_buffer, self._before_freeing)
        self._waiting: list[Any] = []
        self._lock = threading.RLock()
        self._thread = _ThreadState()

    @abstractmethod
    def submit(self) -> int:
        """Hand the waiting launches to the driver."""

    @abstractmethod
    def _segment_bytes(self, size: int) -> int:
        """The size of the buffers over which an array of `size` bytes is spread."""

    @abstractmethod
    def _create_buffer(self, size: int) -> Any:
        """Raises MemoryError if there is no room."""

    @abstractmethod
    def _before_freeing(self) -> None:
        """The pool is about to drop buffers, which queued work may still use."""

    def holds(self, dtype: str) -> str:
        if dtype == "float64":
            raise UnsupportedError(f"{self.api} has no float64; use float32, or the 'cpu' device")
        return "int32" if dtype == "int64" else dtype

    def empty(self, shape: Shape, dtype: str) -> Array:
        count, element = math.prod(shape), NUMPY_DTYPES[dtype]
        if count > MAX_ELEMENTS:
            raise UnsupportedError(f"an array of shape {shape} is past {self.api}'s limit of {MAX_ELEMENTS:,} elements")
        size = count * element.itemsize
        pool = self.pool if self._thread.recording is None else self._thread.recording.pool
        with self._lock:
            try:
                allocation = Allocation(pool, size, self._segment_bytes(size))
            except MemoryError:
                # The driver needs room too, for its own work: the segments that did fit go back to it.
                self.pool.release_idle()
                raise OutOfMemoryError(
                    f"{self.info.name} is out of memory: {format_bytes(self.pool.held_bytes)} is in use, "
                    f"and an array of shape {shape} needs {format_bytes(size)}"
                ) from None
        return Array(self, allocation, 0, shape, element)

    def zeros(self, shape: Shape, dtype: str) -> Array:
        array = self.empty(shape, dtype)
        self.clear(array)
        return array

    def clear(self, x: Array) -> None:
        self.convert(None, x)

    def convert(self, source: Array | None, target: Array) -> None:
        """Copy `source` into `target`, in target's dtype. With no source, fill it with zeros."""
        count, raw = target.size, source is None or source.dtype == target.dtype
        self.launch(
            self.convert_shader,
            ceil_div(count, 4 * 256),
            reads={"source": Operand(source, 4, count, raw)},
            writes={"dst": Operand(target, 4, count, raw)},
            constants={"THREADS": 256},
            params={"count": count},
        )

    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        recording = self._thread.recording = _Recording(RecordingPool(self.pool))
        try:
            outputs = step()
        finally:
            self._thread.recording = None

        def replay() -> Outputs:
            refuse_while_recording("replay")
            self._queue(recording.dispatches, recording.fault_flag)
            return outputs

        return replay

    def free_bytes(self) -> int | None:
        # Neither library reports a memory budget, but a software adapter's memory is the host's.
        if self.info.is_gpu:
            return None
        with self._lock:
            return CPUDevice().free_bytes() + self.pool.held_bytes - self.pool.used_bytes()

    def release_idle(self) -> None:
        with self._lock:
            self.pool.release_idle()

    def flush(self) -> None:
        if self._waiting:
            self.submit()

    def _add_dispatch(self, dispatch: Any, allocations: Iterable[Allocation], fault_flag: Any = None) -> None:
        if recording := self._thread.recording:
            recording.dispatches.append(dispatch)
            recording.inputs.update(each for each in allocations if each.pool is not recording.pool)
        self._queue([dispatch], fault_flag)

    def _queue(self, dispatches: list[Any], fault_flag: Any) -> None:
        with self._lock:
            if fault_flag is not None:
                fault_flag.mark_used()
            self._waiting += dispatches
            if len(self._waiting) >= self.launches_per_submit:
                self.flush()
