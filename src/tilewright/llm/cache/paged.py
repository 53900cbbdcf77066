"""The paged KV cache of many sequences. Layers with the same window share a numbering of their pages.

A sequence takes pages as it grows, and gives back those that have left its window, and all of them at its end.
"""

from typing import NamedTuple

import numpy as np

from tilewright.llm.cache.buffers import KVBuffers
from tilewright.llm.models.layers import Decoder, KVCache, KVCaches
from tilewright.ops.elementwise import copy
from tilewright.spec import Tensor, ceil_div, next_power_of_two

_PAGE_SIZE = 64
# A wider block table costs almost nothing, and a change of width means another recording.
_NARROWEST_TABLE = 16

_Tables = dict[int | None, Tensor]


class Span(NamedTuple):
    """Positions that a sequence is about to write."""

    owner: int
    start: int
    stop: int


class _PagePool:
    def __init__(self, window: int | None) -> None:
        self.window = window
        self.size = 0
        self.free: list[int] = []
        # By owner: the index in the sequence of the first page that it still has, and its pages from there on.
        self.held: dict[int, tuple[int, list[int]]] = {}

    def shortage(self, spans: list[Span]) -> int:
        """Free the pages behind the spans' windows. Returns how many more they need than are then free."""
        needed = sum(map(self._trim, spans))
        return needed - len(self.free)

    def _trim(self, span: Span) -> int:
        first, pages = self.held.get(span.owner, (0, []))
        behind = 0 if self.window is None else max((span.start - self.window + 1) // _PAGE_SIZE - first, 0)
        self.free += pages[:behind]
        self.held[span.owner] = first + behind, pages[behind:]
        return max(ceil_div(span.stop, _PAGE_SIZE) - first - len(pages), 0)

    def extend(self, span: Span) -> None:
        first, pages = self.held[span.owner]
        while (first + len(pages)) * _PAGE_SIZE < span.stop:
            pages.append(self.free.pop())

    def table(self, spans: list[Span], shape: tuple[int, int]) -> np.ndarray:
        table = np.full(shape, -1, np.int32)
        for row, span in zip(table, spans, strict=False):
            first, pages = self.held[span.owner]
            row[first : first + len(pages)] = pages[: len(row) - first]
        return table


class PagedCache:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._windows = decoder, decoder.windows
        self._pools = {window: _PagePool(window) for window in self._windows}
        self._buffers = KVBuffers(decoder)
        # By the count of rows.
        self._static: dict[int, tuple[_Tables, KVCaches]] = {}

    @property
    def nbytes(self) -> int:
        return self._buffers.nbytes

    def bytes_for(self, length: int, at_once: int) -> int:
        """The most that a sequence holds on its way to `length`, if it writes `at_once` tokens at a time."""
        spans = (length if window is None else min(length, window + at_once + _PAGE_SIZE) for window in self._windows)
        return sum(ceil_div(span, _PAGE_SIZE) for span in spans) * _PAGE_SIZE * self._decoder.slot_bytes

    def trim(self, spans: list[Span]) -> bool:
        """Free the pages that the spans no longer see. False if they need more than are then free."""
        return max(pool.shortage(spans) for pool in self._pools.values()) <= 0

    def cover(self, spans: list[Span], soon: int = 0) -> None:
        """Give the spans their pages. If `trim` says so the pools grow, with room for `soon` more tokens."""
        for pool in self._pools.values():
            if (lacking := pool.shortage(spans)) > 0:
                spare = soon if pool.window is None else min(soon, len(spans) * pool.window)
                self._grow(pool, pool.size + max(lacking + ceil_div(spare, _PAGE_SIZE), pool.size // 4))
            for span in spans:
                pool.extend(span)

    def release(self, owner: int) -> None:
        for pool in self._pools.values():
            pool.free += pool.held.pop(owner)[1]

    def caches(self, spans: list[Span]) -> KVCaches:
        """With a row for each span."""
        return self._layers(self._tables(spans, len(spans)))

    def static_caches(self, spans: list[Span], rows: int) -> KVCaches:
        """For a recorded step: the same list until the pools or the tables grow. Spare rows have no pages."""
        tables, known = self._tables(spans, rows), self._static.get(rows)
        if known and all(table.shape == known[0][window].shape for window, table in tables.items()):
            for window, table in tables.items():
                copy(table, known[0][window])
        else:
            self._static[rows] = tables, self._layers(tables)
        return self._static[rows][1]

    def _tables(self, spans: list[Span], rows: int) -> _Tables:
        width = max(next_power_of_two(ceil_div(max(span.stop for span in spans), _PAGE_SIZE)), _NARROWEST_TABLE)
        return {
            window: self._buffers.block_table(pool.table(spans, (rows, width))) for window, pool in self._pools.items()
        }

    def _layers(self, tables: _Tables) -> KVCaches:
        pairs = zip(self._buffers.layers, self._windows, strict=True)
        return [KVCache(keys, values, tables[window]) for (keys, values), window in pairs]

    def _grow(self, pool: _PagePool, size: int) -> None:
        """Pages keep their numbers."""
        self._static.clear()
        for index, window in enumerate(self._windows):
            if window == pool.window:
                self._buffers.grow(index, size, _PAGE_SIZE, keep=pool.size * _PAGE_SIZE)
        pool.free += reversed(range(pool.size, size))
        pool.size = size
