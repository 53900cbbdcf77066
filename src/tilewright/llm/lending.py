"""Lends a model's caches to its calls. Calls that overlap each get their own, and the last to end is kept."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar
from weakref import WeakKeyDictionary

from tilewright.runtime.device import Device

Worker = TypeVar("Worker")

# A reply may be abandoned in a garbage cycle. Were it the only holder, the cache that it gives back would be freed.
_lent: set[object] = set()
_streams: WeakKeyDictionary[object, int] = WeakKeyDictionary()


@contextmanager
def borrowed(idle: deque[Worker], make: Callable[[], Worker], device: Device) -> Iterator[Worker]:
    """A call that fails may leave its worker half changed, so that one is dropped."""
    stream = device.current_stream()
    worker = _take(idle, stream) or make()
    _streams[worker] = stream
    _lent.add(worker)
    try:
        yield worker
    except GeneratorExit:
        idle.append(worker)
        raise
    finally:
        _lent.remove(worker)
    idle.append(worker)


def _take(idle: deque[Worker], stream: int) -> Worker | None:
    """One from another stream is dropped: the steps that it queued ahead may still be running there."""
    with suppress(IndexError):
        if _streams.get(worker := idle.pop()) == stream:
            return worker
    return None
