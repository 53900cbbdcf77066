"""Where kernels' arrays come from, and where their launches go: to the pool, and into this thread's recording."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tilewright.runtime.device import Outputs
from tilewright.runtime.outputs import redirections
from tilewright.spec import NUMPY_DTYPES, Shape

CACHE_LINE = 64


class Launch(NamedTuple):
    address: int
    tasks: int
    grain: int  # the fewest tasks that a thread takes at once
    words: list[int]
    scratch: int


class Program(NamedTuple):
    """Launches end to end, each as its address, tasks, grain, count of words, and words."""

    words: np.ndarray
    scratch: int
    is_parallel: bool

    @classmethod
    def of(cls, launches: list[Launch]) -> "Program":
        words = [word for each in launches for word in (*each[:3], len(each.words), *each.words)]
        scratch = max((each.scratch for each in launches), default=0)
        return cls(np.array(words, np.int64), scratch, any(each.tasks > each.grain for each in launches))

    def run(self) -> None:
        from tilewright.runtime.cpu.pool import pool

        pool().run(self)


class _Recording:
    """It owns the memory of the arrays made while it runs, and reuses that of each which dies."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._kept: dict[int, np.ndarray] = {}
        self._own: set[int] = set()
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def allocate(self, size: int) -> np.ndarray:
        block = self._free[size].pop() if self._free[size] else aligned_bytes(size)
        # Through a memoryview, so that views of this array keep it alive, and not the block.
        array = np.frombuffer(block.data, np.uint8)
        self._own.add(id(array))
        weakref.finalize(array, _release, self._own, id(array), self._free[size], block)
        return array

    def keep(self, arrays: Iterable[np.ndarray]) -> None:
        self._kept |= {id(array): array for array in arrays if id(array.base) not in self._own}


def _release(own: set[int], key: int, free: list[np.ndarray], block: np.ndarray) -> None:
    own.discard(key)
    free.append(block)


_recordings: dict[int, _Recording] = {}


def is_recording() -> bool:
    return threading.get_ident() in _recordings


def empty(shape: Shape, dtype: str) -> np.ndarray:
    """An uninitialised array for a kernel's output or scratch."""
    return redirections[-1](tuple(shape), dtype) if redirections else allocate(shape, dtype)


def allocate(shape: Shape, dtype: str) -> np.ndarray:
    size, recording = math.prod(shape) * NUMPY_DTYPES[dtype].itemsize, _recordings.get(threading.get_ident())
    return (recording.allocate(size) if recording else aligned_bytes(size)).view(NUMPY_DTYPES[dtype]).reshape(shape)


def aligned_bytes(size: int, alignment: int = CACHE_LINE) -> np.ndarray:
    block = np.empty(size + alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


def submit(launch: Launch, arrays: list[np.ndarray]) -> None:
    if recording := _recordings.get(threading.get_ident()):
        recording.launches.append(launch)
        recording.keep(arrays)
    Program.of([launch]).run()


def record_launches(step: Callable[[], Outputs]) -> Callable[[], Outputs]:
    """Runs `step`. The result repeats its kernels in one call, and nothing that NumPy did between them."""
    recording = _recordings[threading.get_ident()] = _Recording()
    try:
        outputs = step()
    finally:
        del _recordings[threading.get_ident()]
    program = Program.of(recording.launches)
    recording.launches.clear()

    def replay(memory: _Recording = recording) -> Outputs:
        program.run()
        return outputs

    return replay
