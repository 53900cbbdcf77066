"""Pooled buffers. An allocation larger than one binding is a run of equal segments, each a buffer of its own."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

_SMALLEST = 256
_LARGEST_STEP = 1 << 20
_IDLE_ALLOWANCE = 64 << 20


def size_class(size: int) -> int:
    """Round up by an eighth or 1 MiB at most, so that arrays of nearly one size share buffers."""
    step = min(max(_SMALLEST, 1 << max(size.bit_length() - 4, 0)), _LARGEST_STEP)
    return max(-(-size // step) * step, _SMALLEST)


class Pool:
    """Keeps freed buffers for the next array of their size."""

    def __init__(self, create: Callable[[int], Any]) -> None:
        self._create = create
        self._idle: defaultdict[int, deque[Any]] = defaultdict(deque)
        # Appended to by finalisers, which can run on any thread and in the middle of any method.
        self.returned: deque[Any] = deque()

    def take(self, size: int) -> Any:
        self._collect()
        return self._idle[size].pop() if self._idle[size] else self._create(size)

    def _collect(self) -> None:
        while self.returned:
            buffer = self.returned.popleft()
            self._idle[buffer.size].append(buffer)


class DevicePool(Pool):
    """The pool of a device. It holds little more than the most that was ever in use at once."""

    def __init__(self, create: Callable[[int], Any], on_release: Callable[[], None]) -> None:
        super().__init__(self._grow)
        self._create_buffer, self._on_release = create, on_release
        # Were an array in a garbage cycle the only holder, its buffers would be finalised and then come back here.
        self._held: dict[int, Any] = {}
        self.held_bytes = 0
        self.most_held_bytes = 0
        self._most_used_bytes = 0

    def forget_peak(self) -> None:
        self.release_idle()
        self.most_held_bytes = self._most_used_bytes = self.held_bytes

    def used_bytes(self) -> int:
        self._collect()
        return self.held_bytes - sum(size * len(buffers) for size, buffers in self._idle.items())

    def release_idle(self, keep_bytes: int = 0) -> None:
        """Give idle buffers back to the driver, largest first, until no more than `keep_bytes` are held."""
        self._collect()
        released = []
        for size in sorted(self._idle, reverse=True):
            while self._idle[size] and self.held_bytes > keep_bytes:
                released.append(self._held.pop(id(self._idle[size].popleft())))
                self.held_bytes -= size
        if released:
            # They live until this returns: nothing else keeps a Vulkan buffer for the work that uses it.
            self._on_release()

    def _grow(self, size: int) -> Any:
        peak = max(self._most_used_bytes, self.used_bytes() + size)
        self.release_idle(keep_bytes=peak + peak // 16 + _IDLE_ALLOWANCE - size)
        try:
            buffer = self._create_buffer(size)
        except MemoryError:
            self.release_idle()
            buffer = self._create_buffer(size)
        self._held[id(buffer)] = buffer
        self.held_bytes += size
        self.most_held_bytes = max(self.most_held_bytes, self.held_bytes)
        self._most_used_bytes = peak
        return buffer


class RecordingPool(Pool):
    """The buffers of one recording. A replay writes them again, so no other array may have them while it lives."""

    def __init__(self, parent: Pool) -> None:
        super().__init__(parent.take)
        self._parent = parent

    def __del__(self) -> None:
        self._collect()
        for buffers in self._idle.values():
            self._parent.returned.extend(buffers)
        # In a garbage cycle, its arrays may be finalised after it.
        self.returned = self._parent.returned


class Allocation:
    """The memory behind an array and all its views."""

    def __init__(self, pool: Pool, size: int, segment_bytes: int) -> None:
        self.pool = pool
        self.segment_bytes = segment_bytes
        self.buffers: list[Any] = []
        try:
            for start in range(0, max(size, 1), segment_bytes):
                self.buffers.append(pool.take(size_class(min(size - start, segment_bytes))))
        except MemoryError:
            # Now, since the traceback holds this object.
            pool.returned.extend(self.buffers)
            self.buffers = []
            raise

    def __del__(self) -> None:
        self.pool.returned.extend(self.buffers)

    def pieces(self, start: int, stop: int, largest: int) -> list[tuple[Any, int, int]]:
        """The bytes `start:stop` as (buffer, offset, size), none larger than `largest`."""
        found = []
        while start < stop:
            segment, offset = divmod(start, self.segment_bytes)
            size = min(stop - start, self.segment_bytes - offset, largest)
            found.append((self.buffers[segment], offset, size))
            start += size
        return found
