"""The paged KV cache of all sequences. Layers with the same spec form a group, which shares one numbering of pages.

A sequence takes pages as it grows, and gives back those that leave its window. The memory grows on demand, a layer at
a time, so it needs little spare room. Everything runs in one queue, so a page may be handed on while steps that use it
are still queued. A hybrid model's sequences also have a recurrent state, and resume only where it has a snapshot.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.llm.cache.block_pool import BlockPool, page_key, root_key
from tilewright.llm.cache.recurrent import Slots, StatePool
from tilewright.llm.cache.specs import KVSpec, RecurrentSpec, SharedKV, StateSpec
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
    keys: list[bytes]
    # The tokens that the tables have room for, and the count at which `advance` next has anything to do.
    capacity: int = 0
    next_event: int = 0
    slots: Slots | None = None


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
        self,
        specs: Sequence[StateSpec],
        dtype: str,
        state_dtype: str,
        device: Device,
        weight_bytes: int,
        on_move: Callable[[], None],
        share: float = 2 / 3,
    ) -> None:
        """`on_move` is called before the arrays are replaced, and must drop whatever holds them.

        It grows to a `share` of the free memory. The rest is for the activations and the recordings.
        """
        self._share = share
        self._dtype, self._device, self._weight_bytes, self._on_move = dtype, device, weight_bytes, on_move
        paged = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, KVSpec)}
        self._groups = []
        # With no attention at all, a group of no layers still counts and hashes the pages.
        for spec in dict.fromkeys(paged.values()) or [KVSpec(1, 1)]:
            layers = [layer for layer, each in paged.items() if each == spec]
            self._groups.append(_Group(spec, layers, max(len(layers), 1) * PAGE_SIZE * spec.token_bytes(dtype)))
        self._shared = {layer: spec.layer for layer, spec in enumerate(specs) if isinstance(spec, SharedKV)}
        self._page_bytes = sum(group.page_bytes for group in self._groups)
        self._arrays: dict[int, list[Tensor]] = {}
        recurrent = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, RecurrentSpec)}
        self.states = StatePool(recurrent, state_dtype, device, on_move) if recurrent else None
        self._stated_budget: int | None = None
        self._measured_budget: int | None = None

    @property
    def group_count(self) -> int:
        return len(self._groups)

    @property
    def nbytes(self) -> int:
        return self._paged_bytes + (self.states.nbytes if self.states else 0)

    @property
    def held_bytes(self) -> int:
        """Of the pages and the states that running sequences hold."""
        pages = sum((group.pool.size - group.pool.available) * group.page_bytes for group in self._groups)
        return pages + (self.states.held_bytes if self.states else 0)

    @property
    def is_past_its_limit(self) -> bool:
        return self._stated_budget is not None and self._paged_bytes > self._stated_budget

    @property
    def _paged_bytes(self) -> int:
        return sum(group.pool.size * group.page_bytes for group in self._groups)

    @property
    def _prefix_bytes(self) -> int:
        return max(self._weight_bytes // 16, _LEAST_PREFIX_BYTES)

    def arrays(self) -> dict[int, tuple[Tensor, Tensor, int]]:
        """By layer, the keys and values that it attends to, and the index of their group."""
        own = {
            layer: (self._arrays[layer][0], self._arrays[layer][1], at)
            for at, group in enumerate(self._groups)
            for layer in group.layers
        }
        return own | {layer: own[source] for layer, source in self._shared.items()}

    def find_prefix(self, tokens: Sequence[int], adapter: int) -> Prefix:
        """The longest start of `tokens` from which a sequence can go on."""
        keys, found = [root_key(adapter)], [list[int | None]() for _ in self._groups]
        count, in_pages, last_missing = 0, 0, [-1] * len(self._groups)
        for index in range(len(tokens) // PAGE_SIZE):
            keys.append(page_key(keys[-1], tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]))
            for at, group in enumerate(self._groups):
                found[at].append(group.pool.find(keys[-1]))
                if found[at][-1] is None:
                    last_missing[at] = index
            pairs = list(zip(self._groups, last_missing, strict=True))
            if all(missing < group.first_page((index + 1) * PAGE_SIZE) for group, missing in pairs):
                in_pages = index + 1
                if not self.states or self.states.find(keys[-1]) is not None:
                    count = in_pages
            elif any(missing >= 0 and group.spec.window is None for group, missing in pairs):
                break
        rest = () if self.states else tokens[count * PAGE_SIZE : (count + 1) * PAGE_SIZE][: PAGE_SIZE - 1]
        lengths, partial = zip(*(group.pool.find_partial(keys[count], rest) for group in self._groups), strict=True)
        length = count * PAGE_SIZE + min(lengths)
        if length < _LEAST_REUSE:
            count, length, lengths = 0, 0, (0,)
        tables = [
            [-1 if page is None or at < group.first_page(length) else page for at, page in enumerate(pages[:count])]
            for group, pages in zip(self._groups, found, strict=True)
        ]
        pages = Pages(tables, keys[: count + 1])
        if self.states:
            snapshot = self.states.find(keys[count])
            pages.slots = Slots(-1 if snapshot is None else snapshot, marks=_marks(count, in_pages, len(tokens)))
        return Prefix(length, pages, list(partial) if min(lengths) else [])

    def no_prefix(self, adapter: int) -> Prefix:
        tables = [list[int]() for _ in self._groups]
        return Prefix(0, Pages(tables, [root_key(adapter)], slots=Slots() if self.states else None), [])

    def chunk_end(self, pages: Pages, start: int, stop: int, length: int) -> int:
        """Where a chunk of a prompt of `length` ends, at `stop` or before, so that the next can leave a snapshot."""
        if not pages.slots:
            return stop
        ends = [mark * PAGE_SIZE for mark in pages.slots.marks]
        if stop < length:
            ends.append(stop - stop % PAGE_SIZE)
        return min([stop, *(end for end in ends if end > start)])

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

    def make_room(self, needs: list[int], lengths: Callable[[], list[int]], chunk: int, *, must: bool = False) -> bool:
        """Whether `needs` pages are available, after growing within the budget, or past it if it `must`.

        Growing means recording the steps again, so it plans for sequences of `lengths()` that write `chunk` at a time.
        """
        for group, need in zip(self._groups, needs, strict=True):
            pool = group.pool
            keeps_prefixes = self._paged_bytes * 2 <= self._prefix_bytes
            if need <= (pool.free if keeps_prefixes else pool.available):
                continue
            least = pool.size + max(need - pool.available, 0)
            most = pool.size + max(self._budget() - self._paged_bytes, 0) // self._page_bytes
            if least > most and not must:
                return False
            expected = lengths()
            wanted = max(sum(group.most_pages(length, chunk) for length in expected), least)
            # Double, but leave no more than a sixteenth of the model's memory unused.
            roomy = min(next_power_of_two(wanted), wanted + (wanted + self._weight_bytes // self._page_bytes) // 16)
            geometric = 2 * pool.size if keeps_prefixes else pool.size * 5 // 4 if len(expected) > 1 else 0
            self._grow(group, max(min(max(roomy, geometric, _SMALLEST_POOL), most), least))
        return True

    def make_room_for_state(self, prefix: Prefix, sequences: int) -> bool:
        """Whether one that starts from `prefix` can have its recurrent state. It plans for so many `sequences`."""
        if not (self.states and prefix.pages.slots):
            return True
        return self.states.make_room(prefix.pages.slots, sequences, self._prefix_bytes, self._budget())

    def reserve(self, tokens: int | None, sequences: int, context: int) -> None:
        """Allocate now, for `tokens` and no more. With None, for twice the weights' size, which may still grow.

        Recurrent states may take as much again.
        """
        if tokens is not None:
            self._stated_budget = ceil_div(tokens, PAGE_SIZE) * self._page_bytes
        size = self._stated_budget or min(self._budget(), max(2 * self._weight_bytes, _LEAST_BUDGET))
        for group in self._groups:
            self._grow(group, min(size // self._page_bytes, ceil_div(sequences * context, PAGE_SIZE)))
        if self.states:
            self.states.reserve(2 * sequences, size)

    def allocate_least(self) -> None:
        for group in self._groups:
            self._grow(group, _SMALLEST_POOL)
        if self.states:
            self.states.reserve(_SMALLEST_POOL, budget=0)

    def open(self, prefix: Prefix) -> Pages:
        """The pages of a new sequence. It gets a copy of a page that it shares in part, since it will write there."""
        for at, (group, table) in enumerate(zip(self._groups, prefix.pages.tables, strict=True)):
            for page in table:
                if page >= 0:
                    group.pool.hold(page)
            if prefix.partial:
                table.append(group.pool.take())
                self._copy_page(group, prefix.partial[at], table[-1])
        if self.states and prefix.pages.slots:
            self.states.open(prefix.pages.slots)
        return prefix.pages

    def extend(self, pages: Pages, start: int, stop: int) -> None:
        """For the next step, which computes these positions."""
        if self.states and pages.slots and start % PAGE_SIZE == 0:
            self.states.snapshot(pages.slots, start // PAGE_SIZE)
        self.take_pages(pages, stop)

    def take_pages(self, pages: Pages, stop: int) -> None:
        while len(pages.tables[0]) * PAGE_SIZE < stop:
            for group, table in zip(self._groups, pages.tables, strict=True):
                table.append(group.pool.take())
        pages.capacity = len(pages.tables[0]) * PAGE_SIZE

    def draft_end(self, start: int, stop: int) -> int:
        """A hybrid model's draft ends with its page, so that the next step can leave a snapshot."""
        return min(stop, start - start % PAGE_SIZE + PAGE_SIZE) if self.states else stop

    def make_room_for_trials(self, count: int) -> bool:
        return not self.states or self.states.make_room_for_trials(count, self._budget())

    def fork(self, pages: Pages, count: int) -> None:
        """Takes so many recurrent states on trial. A wrong guess's keys and values are simply written again."""
        if self.states and pages.slots:
            self.states.fork(pages.slots, count)

    def settle(self, pages: Pages, accepted: int) -> None:
        """After `commit`: the sequence goes on from so many tokens of its draft."""
        if self.states and pages.slots:
            self.states.settle(pages.slots, accepted)

    def commit(self, pages: Pages, tokens: Sequence[int], written: int, has_run: bool) -> None:
        """A step has been queued. The first `written` tokens are computed, and known to the host."""
        if written >= pages.next_event:
            self._advance(pages, tokens, written)
        if self.states and pages.slots and has_run:
            self.states.commit(pages.slots)
            self.states.publish(pages.slots, pages.keys)

    def _advance(self, pages: Pages, tokens: Sequence[int], written: int) -> None:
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
        self._advance(pages, tokens, written)
        if self.states and pages.slots:
            self.states.publish(pages.slots, pages.keys)
            self.states.close(pages.slots)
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
        if self.states:
            self.states.clear(keep_memory=keep_memory)
        if not keep_memory:
            self._on_move()
            self._arrays, self._measured_budget = {}, None

    def _publish(self, pages: Pages, tokens: Sequence[int], stop: int) -> bytes:
        index, parent = len(pages.keys) - 1, pages.keys[-1]
        content = tokens[index * PAGE_SIZE : stop]
        key = page_key(parent, content)
        for group, table in zip(self._groups, pages.tables, strict=True):
            if table[index] >= 0:
                if self.states:
                    # Past its snapshot, a prompt computes cached pages again. An older copy would be evicted first.
                    group.pool.forget(key)
                group.pool.publish(table[index], key, parent, content)
        return key

    def _budget(self) -> int:
        if self._measured_budget is None:
            free = self._device.free_bytes()
            whole = max(self._weight_bytes, _LEAST_BUDGET) if free is None else int(free * self._share)
            self._measured_budget = whole // 2 if self.states else whole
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
            self._arrays[layer] = self._grown(self._arrays.get(layer, []), group.spec, size, kept)
            outgrown += kept * group.page_bytes // len(group.layers)
            if outgrown > _MOST_OUTGROWN_BYTES:
                self._device.release_idle()
                outgrown = 0
        group.pool.grow(size)

    def _grown(self, old: list[Tensor], spec: KVSpec, size: int, kept: int) -> list[Tensor]:
        grown = [self._device.zeros((size, PAGE_SIZE, spec.kv_heads, dim), self._dtype) for dim in spec.dims]
        for source, target in zip(old, grown, strict=True) if kept else ():
            copy(source[:kept], target[:kept])
        return grown


def _marks(restored: int, in_pages: int, length: int) -> list[int]:
    """The counts of pages after which a prompt of `length` leaves a snapshot.

    One is a little short of its end, since a chat's next turn often rewrites the last few tokens. Another is where it
    parts from an earlier prompt, of which it found `in_pages` pages, but a snapshot after only `restored`.
    """
    last = (length - PAGE_SIZE // 4) // PAGE_SIZE
    return [in_pages, last] if restored + 1 < in_pages < last else [last]
