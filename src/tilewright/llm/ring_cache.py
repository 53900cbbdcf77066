"""One sequence's keys and values. A layer's slots are adjacent, and those of a windowed layer stop growing at a ring.

Position p is in slot p % ring. Until a sequence wraps that is slot p, so the ops need no table, which is faster.
"""

import numpy as np

from tilewright.llm.layers import LayerCache
from tilewright.llm.slots import Slots
from tilewright.llm.stepping import Caches, Runner
from tilewright.spec import Tensor, ceil_div, next_power_of_two

_PAGE = 64
# A ring's room beyond its window. A chunk of the prefill must fit in it, and a sequence can go back as far.
_SPARE = 512
# A wrapped ring's table reaches this many tokens and then doubles, since a file may state any context.
_LEAST_REACH = 1 << 17


class RingCache:
    def __init__(self, runner: Runner, context: int) -> None:
        self._runner, self._context = runner, context
        self._windows = [window or context for window in runner.decoder.windows]
        self._rings = [min(ceil_div(window + _SPARE, _PAGE) * _PAGE, context) for window in self._windows]
        self._sizes = sorted(set(self._rings))
        self._slots = Slots(runner)
        # By the count of ring sizes that have wrapped, and how many tokens their tables reach.
        self._views: dict[tuple[int, int], Caches] = {}
        self._capacity = 0
        # The end of the furthest write since the sequence began, whether or not its token was wanted.
        self._written = 0

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    def has_room(self, length: int) -> bool:
        return min(length, self._sizes[-1]) <= self._capacity

    def longest_chunk(self, length: int) -> int:
        """How many tokens may be written at once, on the way to `length`."""
        return _SPARE if length > self._sizes[0] else length

    def can_resume(self, position: int) -> bool:
        """Whether every key that a token at `position` sees is still there."""
        pairs = zip(self._windows, self._rings, strict=True)
        return all(max(position - window + 1, 0) >= self._written - ring for window, ring in pairs)

    def restart(self) -> None:
        self._written = 0

    def grow(self, capacity: int, keep: int) -> None:
        """Make room for `capacity` tokens, carrying over the first `keep`."""
        self._views.clear()
        for index, ring in enumerate(self._rings):
            if self._capacity < ring:
                self._slots.grow(index, 1, min(capacity, ring), keep)
        self._capacity = capacity

    def writing(self, stop: int) -> Caches:
        """The layers' caches, for tokens that end at `stop`. It is the same list until it must grow or wrap."""
        self._written = max(self._written, stop)
        wrapped = sum(stop > ring for ring in self._sizes)
        reach = min(max(next_power_of_two(stop), _LEAST_REACH), self._context) if wrapped else 0
        if (wrapped, reach) not in self._views:
            pages = np.arange(ceil_div(reach, _PAGE))[None]
            tables = {ring: self._runner.integers(pages % (ring // _PAGE)) for ring in self._sizes[:wrapped]}
            pairs = zip(self._slots.layers, self._rings, strict=True)
            self._views[wrapped, reach] = [_layer(slots, tables.get(ring)) for slots, ring in pairs]
        return self._views[wrapped, reach]


def _layer(slots: tuple[Tensor, ...], table: Tensor | None) -> LayerCache:
    keys, values = slots
    shape = keys.shape if table is None else (-1, _PAGE, *keys.shape[2:])
    return LayerCache(keys.reshape(shape), values.reshape(shape), table)
