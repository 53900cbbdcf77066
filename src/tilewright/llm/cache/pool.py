"""Keeps a KV cache, with its recorded steps, for the next call. Calls that overlap each get their own."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from tilewright.runtime.device import Device

Cached = TypeVar("Cached")

# A reply may be abandoned in a garbage cycle. Were it the only holder, the cache that it gives back would be freed.
_in_use: set[object] = set()
_streams: WeakKeyDictionary[object, int] = WeakKeyDictionary()


class CachePool(Generic[Cached]):
    """`idle` holds the last one that was given back."""

    def __init__(self, make: Callable[[], Cached], device: Device) -> None:
        self._make, self._device = make, device
        self.idle: deque[Cached] = deque(maxlen=1)

    @contextmanager
    def acquire(self) -> Iterator[Cached]:
        """A call that fails may leave its cache half changed, so that one is dropped."""
        stream = self._device.current_stream()
        cached = self._take(stream) or self._make()
        _streams[cached] = stream
        _in_use.add(cached)
        try:
            yield cached
        except GeneratorExit:
            self.idle.append(cached)
            raise
        finally:
            _in_use.remove(cached)
        self.idle.append(cached)

    def _take(self, stream: int) -> Cached | None:
        """One from another stream is dropped: the steps that it queued ahead may still be running there."""
        with suppress(IndexError):
            if _streams.get(cached := self.idle.pop()) == stream:
                return cached
        return None
