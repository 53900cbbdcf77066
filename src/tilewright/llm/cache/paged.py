"""The paged KV cache of all sequences. Layers with the same spec form a group, which shares one numbering of pages.

A sequence takes pages as it grows, and gives back those that leave its window. The memory grows on demand, a layer at
a time, so it needs little spare room. Everything runs in one queue, so a page may be handed on while steps that use it
are still queued.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.llm.cache.block_pool import BlockPool, page_key
from tilewright.llm.cache.specs import KVSpec
from tilewright.ops.elementwise import copy
from tilewright.runtime.device import Device
from tilewright.spec import Tensor, ceil_div, next_power_of_two

PAGE_SIZE = 64
# A shorter prefix saves little, and unrelated prompts share one: a reply's rounding should not depend on those.
_LEAST_REUSE = 32
_SMALLEST_POOL = 4
# For a device that does not say how much memory is free, the cache may take the weights' size, or this.
_LEAST_BUDGET = 1 << 30
# Up to a sixteenth of the weights, or this, the cache grows rather than evict a prefix.
_LEAST_PREFIX_BYTES = 32 << 20
# An outgrown array is too small for any that follows, so an allocator would keep it idle. They go back to the driver
# once there are this many bytes of them, and no sooner, because that waits for the device.
_MOST_OUTGROWN_BYTES = 64 << 20


@dataclass(eq=False)
class Pages:
    """One sequence's block table in each group, with -1 for a page that has left the window."""

    tables: list[list[int]]
    # The hashes of its full pages so far, after that of the empty prefix.
    keys: list[bytes] = field(default_factory=lambda: [b""])
    # The tokens that the tables have room for, and the count at which `advance` next has anything to do.
    capacity: int = 0
    next_event: int = 0


class Prefix(NamedTuple):
    """The first `length` tokens of a prompt, which are cached: full pages, then part of a page in each group."""

    length: int
    pages: Pages
    partial: list[int]


@dataclass(eq=False)
class _Group:
    spec: KVSpec
    layers: list[int]
    page_bytes: int
    pool: BlockPool = field(default_factory=BlockPool)

    def first_page(self, position: int) -> int:
        """The first that a token at `position` sees."""
        return 0 if self.spec.window is None else max(position - self.spec.window + 1, 0) // PAGE_SIZE

    def most_pages(self, length: int, chunk: int) -> int:
        """That a sequence holds on its way to `length`, if it writes `chunk` tokens at a time."""
        reach = length if self.spec.window is None else min(length, self.spec.window + chunk + PAGE_SIZE)
        return ceil_div(reach, PAGE_SIZE)


class PagedCache:
    def __init__(
        self, specs: Sequence[KVSpec], dtype: str, device: Device, weight_bytes: int, on_move: Callable[[], None]
    ) -> None:
        """`on_move` is called before the arrays are replaced, and must drop whatever holds them."""
        self._dtype, self._device, self._weight_bytes, self._on_move = dtype, device, weight_bytes, on_move
        self._groups = []
        for spec in dict.fromkeys(specs):
            layers = [index for index, each in enumerate(specs) if each == spec]
            self._groups.append(_Group(spec, layers, len(layers) * PAGE_SIZE * spec.token_bytes(dtype)))
        self._group_of = [list(dict.fromkeys(specs)).index(spec) for spec in specs]
        self._page_bytes = sum(group.page_bytes for group in self._groups)
        self._arrays: list[list[Tensor]] = [[] for _ in specs]
        self._stated_budget: int | None = None
        self._measured_budget: int | None = None

    @property
    def group_count(self) -> int:
        return len(self._groups)

    @property
    def nbytes(self) -> int:
        return sum(group.pool.size * group.page_bytes for group in self._groups)

    @property
    def held_bytes(self) -> int:
        """Of the pages that running sequences hold."""
        return sum((group.pool.size - group.pool.available) * group.page_bytes for group in self._groups)

    @property
    def is_past_its_limit(self) -> bool:
        return self._stated_budget is not None and self.nbytes > self._stated_budget

    def arrays(self) -> list[tuple[Tensor, Tensor, int]]:
        """Each layer's keys and values, and the index of its group."""
        return [(keys, values, group) for (keys, values), group in zip(self._arrays, self._group_of, strict=True)]

    def find_prefix(self, tokens: Sequence[int]) -> Prefix:
        """The longest start of `tokens` from which a sequence can go on."""
        keys, found = [b""], [list[int | None]() for _ in self._groups]
        count, last_missing = 0, [-1] * len(self._groups)
        for index in range(len(tokens) // PAGE_SIZE):
            keys.append(page_key(keys[-1], tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]))
            for at, group in enumerate(self._groups):
                found[at].append(group.pool.find(keys[-1]))
                if found[at][-1] is None:
                    last_missing[at] = index
            pairs = list(zip(self._groups, last_missing, strict=True))
            if all(missing < group.first_page((index + 1) * PAGE_SIZE) for group, missing in pairs):
                count = index + 1
            elif any(missing >= 0 and group.spec.window is None for group, missing in pairs):
                break
        rest = tokens[count * PAGE_SIZE : (count + 1) * PAGE_SIZE][: PAGE_SIZE - 1]
        lengths, partial = zip(*(group.pool.find_partial(keys[count], rest) for group in self._groups), strict=True)
        length = count * PAGE_SIZE + min(lengths)
        if length < _LEAST_REUSE:
            return self.no_prefix()
        tables = [
            [-1 if page is None or at < group.first_page(length) else page for at, page in enumerate(pages[:count])]
            for group, pages in zip(self._groups, found, strict=True)
        ]
        return Prefix(length, Pages(tables, keys[: count + 1]), list(partial) if min(lengths) else [])

    def no_prefix(self) -> Prefix:
        return Prefix(0, Pages([[] for _ in self._groups]), [])

    def to_admit(self, prefix: Prefix, length: int, chunk: int) -> list[int]:
        """By group, the available pages that a sequence would use up on its way from `prefix` to `length`."""
        needs = []
        for group, table in zip(self._groups, prefix.pages.tables, strict=True):
            new = min(ceil_div(length, PAGE_SIZE) - len(table), group.most_pages(length, chunk))
            needs.append(new + sum(page >= 0 and not group.pool.is_held(page) for page in table))
        return needs

    def to_extend(self, growing: Iterable[tuple[Pages, int]]) -> list[int]:
        """By group, the pages that would bring each sequence to its length. All of its tables are equally long."""
        need = sum(max(ceil_div(length, PAGE_SIZE) - len(pages.tables[0]), 0) for pages, length in growing)
        return [need] * len(self._groups)

    def make_room(self, needs: list[int], lengths: Callable[[], list[int]], chunk: int, *, must: bool) -> bool:
        """Whether `needs` pages are available, after growing within the budget, or past it if it `must`.

        Growing means recording the steps again, so it plans for sequences of `lengths()` that write `chunk` at a time.
        """
        for group, need in zip(self._groups, needs, strict=True):
            pool = group.pool
            keeps_prefixes = self.nbytes * 2 <= max(self._weight_bytes // 16, _LEAST_PREFIX_BYTES)
            if need <= (pool.free if keeps_prefixes else pool.available):
                continue
            least = pool.size + max(need - pool.available, 0)
            most = pool.size + max(self._budget() - self.nbytes, 0) // self._page_bytes
            if least > most and not must:
                return False
            expected = lengths()
            wanted = max(sum(group.most_pages(length, chunk) for length in expected), least)
            # Double, but leave no more than a sixteenth of the model's memory unused.
            roomy = min(next_power_of_two(wanted), wanted + (wanted + self._weight_bytes // self._page_bytes) // 16)
            geometric = 2 * pool.size if keeps_prefixes else pool.size * 5 // 4 if len(expected) > 1 else 0
            self._grow(group, max(min(max(roomy, geometric, _SMALLEST_POOL), most), least))
        return True

    def reserve(self, tokens: int | None, most_tokens: int) -> None:
        """Allocate now, for `tokens` and no more. With None, for twice the weights' size, which may still grow."""
        if tokens is not None:
            self._stated_budget = ceil_div(tokens, PAGE_SIZE) * self._page_bytes
        size = self._stated_budget or min(self._budget(), max(2 * self._weight_bytes, _LEAST_BUDGET))
        for group in self._groups:
            self._grow(group, min(size // self._page_bytes, ceil_div(most_tokens, PAGE_SIZE)))

    def open(self, prefix: Prefix) -> Pages:
        """The pages of a new sequence. It gets a copy of a page that it shares in part, since it will write there."""
        for at, (group, table) in enumerate(zip(self._groups, prefix.pages.tables, strict=True)):
            for page in table:
                if page >= 0:
                    group.pool.hold(page)
            if prefix.partial:
                table.append(group.pool.take())
                self._copy_page(group, prefix.partial[at], table[-1])
        return prefix.pages

    def extend(self, pages: Pages, length: int) -> None:
        while len(pages.tables[0]) * PAGE_SIZE < length:
            for group, table in zip(self._groups, pages.tables, strict=True):
                table.append(group.pool.take())
        pages.capacity = len(pages.tables[0]) * PAGE_SIZE

    def advance(self, pages: Pages, tokens: Sequence[int], written: int) -> None:
        """Publish the pages that the first `written` tokens fill, and give back those that the next will not see."""
        while len(pages.keys) * PAGE_SIZE <= written:
            pages.keys.append(self._publish(pages, tokens, len(pages.keys) * PAGE_SIZE))
        for group, table in zip(self._groups, pages.tables, strict=True):
            at = group.first_page(written) - 1
            while at >= 0 and table[at] >= 0:
                group.pool.release(table[at])
                table[at], at = -1, at - 1
        windows = [(group.first_page(written), group.spec.window) for group in self._groups]
        releases = [(first + 1) * PAGE_SIZE + window - 1 for first, window in windows if window]
        pages.next_event = min([len(pages.keys) * PAGE_SIZE, *releases])

    def close(self, pages: Pages, tokens: Sequence[int], written: int) -> None:
        self.advance(pages, tokens, written)
        if written % PAGE_SIZE:
            self._publish(pages, tokens, written)
        for group, table in zip(self._groups, pages.tables, strict=True):
            # The last pages are evicted first, since they are useless without those before them.
            for page in reversed(table):
                if page >= 0:
                    group.pool.release(page)

    def clear(self, *, keep_memory: bool) -> None:
        """Forget every page, held or cached."""
        for group in self._groups:
            size, group.pool = group.pool.size, BlockPool()
            group.pool.grow(size if keep_memory else 0)
        if not keep_memory:
            self._on_move()
            self._arrays, self._measured_budget = [[] for _ in self._arrays], None

    def _publish(self, pages: Pages, tokens: Sequence[int], stop: int) -> bytes:
        index, parent = len(pages.keys) - 1, pages.keys[-1]
        content = tokens[index * PAGE_SIZE : stop]
        key = page_key(parent, content)
        for group, table in zip(self._groups, pages.tables, strict=True):
            if table[index] >= 0:
                group.pool.publish(table[index], key, parent, content)
        return key

    def _budget(self) -> int:
        if self._measured_budget is None:
            free = self._device.free_bytes()
            # The rest is for the activations and the recordings.
            self._measured_budget = max(self._weight_bytes, _LEAST_BUDGET) if free is None else free * 2 // 3
        return self._stated_budget or self._measured_budget

    def _copy_page(self, group: _Group, source: int, target: int) -> None:
        # With no other page to spare, the source itself is evicted and taken.
        for layer in group.layers if source != target else ():
            for array in self._arrays[layer]:
                copy(array[source], array[target])

    def _grow(self, group: _Group, size: int) -> None:
        """Pages keep their numbers."""
        if size <= (kept := group.pool.size):
            return
        self._on_move()
        outgrown = 0
        for layer in group.layers:
            self._arrays[layer] = self._grown(self._arrays[layer], group.spec, size, kept)
            outgrown += kept * group.page_bytes // len(group.layers)
            if outgrown > _MOST_OUTGROWN_BYTES:
                self._device.release_idle()
                outgrown = 0
        group.pool.grow(size)

    def _grown(self, old: list[Tensor], spec: KVSpec, size: int, kept: int) -> list[Tensor]:
        grown = [self._device.zeros((size, PAGE_SIZE, spec.kv_heads, spec.head_dim), self._dtype) for _ in "kv"]
        for source, target in zip(old, grown, strict=True) if kept else ():
            copy(source[:kept], target[:kept])
        return grown
