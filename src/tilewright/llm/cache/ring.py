"""One sequence's KV cache. A layer's slots are adjacent, and with a sliding window they stop growing at a ring buffer.

Position p is in slot p % ring. Until a sequence wraps that is slot p, so the ops need no block table, which is faster.
"""

import numpy as np

from tilewright.llm.cache.buffers import KVBuffers
from tilewright.llm.models.layers import Decoder, KVCache, KVCaches
from tilewright.spec import Tensor, ceil_div, next_power_of_two

_PAGE_SIZE = 64
# A ring's room beyond its window. A chunk of the prefill must fit in it, and a sequence can go back as far.
_SPARE = 512
# A wrapped ring's table reaches this many tokens and then doubles, since a file may state any context.
_LEAST_REACH = 1 << 17


class RingCache:
    def __init__(self, decoder: Decoder, context: int) -> None:
        self._context = context
        self._windows = [window or context for window in decoder.windows]
        self._rings = [min(ceil_div(window + _SPARE, _PAGE_SIZE) * _PAGE_SIZE, context) for window in self._windows]
        self._sizes = sorted(set(self._rings))
        self._buffers = KVBuffers(decoder)
        # By the count of ring sizes that have wrapped, and how many tokens their tables reach.
        self._views: dict[tuple[int, int], KVCaches] = {}
        self._capacity = 0
        # The end of the furthest write since the sequence began, whether or not its token was wanted.
        self._written = 0

    @property
    def nbytes(self) -> int:
        return self._buffers.nbytes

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
                self._buffers.grow(index, 1, min(capacity, ring), keep)
        self._capacity = capacity

    def writing(self, stop: int) -> KVCaches:
        """The layers' caches, for tokens that end at `stop`. It is the same list until it must grow or wrap."""
        self._written = max(self._written, stop)
        wrapped = sum(stop > ring for ring in self._sizes)
        reach = min(max(next_power_of_two(stop), _LEAST_REACH), self._context) if wrapped else 0
        if (wrapped, reach) not in self._views:
            pages = np.arange(ceil_div(reach, _PAGE_SIZE))[None]
            tables = {ring: self._buffers.block_table(pages % (ring // _PAGE_SIZE)) for ring in self._sizes[:wrapped]}
            pairs = zip(self._buffers.layers, self._rings, strict=True)
            self._views[wrapped, reach] = [_layer(slots, tables.get(ring)) for slots, ring in pairs]
        return self._views[wrapped, reach]


def _layer(slots: tuple[Tensor, ...], table: Tensor | None) -> KVCache:
    keys, values = slots
    shape = keys.shape if table is None else (-1, _PAGE_SIZE, *keys.shape[2:])
    return KVCache(keys.reshape(shape), values.reshape(shape), table)
