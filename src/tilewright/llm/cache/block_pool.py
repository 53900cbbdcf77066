"""Page numbers with reference counts, and the prefix cache over them.

A page is found by a hash of its tokens and of all before them. One that no sequence holds stays cached until its
number is needed, the least recently used first.
"""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

# Any number of pages may follow one prefix. A search for a partial match reads only the newest.
_MOST_COMPARED = 16


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A cryptographic hash, since a collision would give one prompt another's keys and values."""
    return hashlib.sha256(parent + struct.pack(f"{len(tokens)}i", *tokens)).digest()


def root_key(adapter: int) -> bytes:
    """That of the empty prefix. Adapters compute other keys and values, so each has its own, which no tokens spell."""
    return struct.pack("2i", -1, adapter)


class _Entry(NamedTuple):
    key: bytes
    start: tuple[bytes, int] | None


class BlockPool:
    def __init__(self) -> None:
        self._references: list[int] = []
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._entries: dict[int, _Entry] = {}
        self._by_key: dict[bytes, int] = {}
        # By the parent's key and the page's first token: each page's tokens.
        self._by_start: dict[tuple[bytes, int], dict[int, Sequence[int]]] = {}

    @property
    def size(self) -> int:
        return len(self._references)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def grow(self, size: int) -> None:
        self._free[:0] = reversed(range(self.size, size))
        self._references += [0] * (size - self.size)

    def take(self) -> int:
        page = self._free.pop() if self._free else self._evict(next(iter(self._evictable)))
        self._references[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._references[page] += 1

    def release(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page] == 0:
            if page in self._entries:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def is_held(self, page: int) -> bool:
        return self._references[page] > 0

    def publish(self, page: int, key: bytes, parent: bytes = b"", tokens: Sequence[int] = ()) -> None:
        """Let later prompts find `page`, whose slots for `tokens` will not be written again. With none, only whole."""
        if key not in self._by_key and page not in self._entries:
            self._entries[page] = entry = _Entry(key, (parent, tokens[0]) if tokens else None)
            self._by_key[key] = page
            if entry.start:
                self._by_start.setdefault(entry.start, {})[page] = tokens

    def forget(self, key: bytes) -> None:
        """Free the page of `key`, unless it is held or gone."""
        if (page := self._by_key.get(key, -1)) in self._evictable:
            self._free.append(self._evict(page))

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def find_partial(self, parent: bytes, tokens: Sequence[int]) -> tuple[int, int]:
        """The most of `tokens` that a page after `parent` starts with, and that page."""
        pages = self._by_start.get((parent, tokens[0]), {}) if tokens else {}
        newest = islice(reversed(pages.items()), _MOST_COMPARED)
        return max(((common_length(tokens, cached), page) for page, cached in newest), default=(0, -1))

    def _evict(self, page: int) -> int:
        key, start = self._entries.pop(page)
        del self._evictable[page], self._by_key[key]
        if start:
            del self._by_start[start][page]
            if not self._by_start[start]:
                del self._by_start[start]
        return page


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
