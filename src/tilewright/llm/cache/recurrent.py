"""The recurrent states of all sequences, and the snapshots that give a hybrid model its prefix cache.

A slot holds the state of every recurrent layer. A step reads one slot and writes another, or the same. So a snapshot
costs no copy: at the start of a page, a sequence moves on to a new slot and leaves the old one behind. It is found by
the key of the page before it, and stays until its slot is needed, the least recently used first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.llm.cache.block_pool import BlockPool
from tilewright.llm.cache.specs import RecurrentSpec
from tilewright.ops.elementwise import copy
from tilewright.runtime.device import Device
from tilewright.spec import Tensor, clamp, next_power_of_two

# What one turn of a chat leaves: where it parts from other prompts, its last chunk, its prompt, and its reply.
_SNAPSHOTS_OF_A_TURN = 4


@dataclass(eq=False)
class Slots:
    """One sequence's. Its next step reads `read`, where -1 is a state of zeros, and writes `write`."""

    read: int = -1
    write: int = -1
    # The counts of pages at which its prefill pauses, to leave a snapshot that no later one replaces.
    marks: Sequence[int] = ()
    # Snapshots that wait for their tokens to be read back, by their count of pages.
    unpublished: dict[int, int] = field(default_factory=dict)
    # The key of the snapshot that the next one replaces, so that a long reply does not evict all others.
    replaceable: bytes | None = None
    # For the state after each token of a draft.
    trial: list[int] = field(default_factory=list)

    def chain(self, tokens: int) -> list[int]:
        """The slot that a step's first token reads, and then the one that each token writes."""
        return [self.read, *[self.write] * (tokens - len(self.trial)), *self.trial]

    @property
    def is_steady(self) -> bool:
        return self.read == self.write and not self.unpublished


class StatePool:
    def __init__(
        self, specs: Mapping[int, RecurrentSpec], dtype: str, device: Device, on_move: Callable[[], None]
    ) -> None:
        self._specs, self._dtype, self._device, self._on_move = specs, dtype, device, on_move
        self._slot_bytes = max(sum(spec.slot_bytes(dtype) for spec in specs.values()), 1)
        self._pool = BlockPool()
        # The slots that it has grown by, for drafts.
        self._for_trials = 0
        # By layer: the convolution's states, and the scan's.
        self.arrays: dict[int, tuple[Tensor, Tensor | None]] = {}

    @property
    def nbytes(self) -> int:
        return self._pool.size * self._slot_bytes

    @property
    def held_bytes(self) -> int:
        return (self._pool.size - self._pool.available) * self._slot_bytes

    def find(self, key: bytes) -> int | None:
        return self._pool.find(key)

    def make_room(self, slots: Slots, sequences: int, snapshot_bytes: int, budget: int) -> bool:
        """Whether one more sequence fits. The pool grows for `sequences`, and for `snapshot_bytes` if it is full."""
        pool = self._pool
        need = 1 + (slots.read >= 0 and not pool.is_held(slots.read))
        if pool.available < need or pool.free <= _SNAPSHOTS_OF_A_TURN:
            least = next_power_of_two(sequences) + _SNAPSHOTS_OF_A_TURN + self._for_trials
            roomy = max(2 * pool.size, (1 + _SNAPSHOTS_OF_A_TURN) * sequences)
            self.reserve(clamp(roomy, least, least + snapshot_bytes // self._slot_bytes), budget)
        return pool.available >= need

    def reserve(self, size: int, budget: int) -> None:
        """Slots keep their numbers. Whatever the budget, one sequence has room."""
        kept, size = self._pool.size, min(size, max(budget // self._slot_bytes, 1 + _SNAPSHOTS_OF_A_TURN))
        if size <= kept:
            return
        self._on_move()
        for layer, (conv, scan) in self._specs.items():
            grown = (
                self._device.zeros((size, *conv), self._dtype),
                self._device.zeros((size, *scan), "float32") if scan else None,
            )
            for old, new in zip(self.arrays[layer], grown, strict=True) if kept else ():
                if old is not None:
                    copy(old[:kept], new[:kept])  # type: ignore[index]
            self.arrays[layer] = grown
        if kept:
            self._device.release_idle()
        self._pool.grow(size)

    def open(self, slots: Slots) -> None:
        if slots.read >= 0:
            self._pool.hold(slots.read)
        slots.write = self._pool.take()

    def snapshot(self, slots: Slots, pages: int) -> None:
        """Before a step that starts after so many full pages. With no slot to spare, there is none."""
        if slots.read == slots.write and self._pool.available:
            if slots.replaceable and not self._pool.free:
                self._pool.forget(slots.replaceable)
            self._pool.hold(slots.read)
            slots.unpublished[pages], slots.write = slots.read, self._pool.take()

    def make_room_for_trials(self, count: int, budget: int) -> bool:
        if count > self._for_trials:
            self.reserve(self._pool.size + next_power_of_two(count) - self._for_trials, budget)
            self._for_trials = next_power_of_two(count)
        return self._pool.available >= count

    def fork(self, slots: Slots, count: int) -> None:
        slots.trial = [self._pool.take() for _ in range(count)]

    def settle(self, slots: Slots, accepted: int) -> None:
        """After `commit`: it keeps the state after so many tokens on trial."""
        held, slots.trial = [slots.write, *slots.trial], []
        slots.read = slots.write = held.pop(accepted)
        for slot in held:
            self._pool.release(slot)

    def commit(self, slots: Slots) -> None:
        """A step has been queued. Until now, another sequence of that step could not be given the slot that it read."""
        if slots.read != slots.write:
            if slots.read >= 0:
                self._pool.release(slots.read)
            slots.read = slots.write

    def publish(self, slots: Slots, keys: Sequence[bytes]) -> None:
        """`keys[n]` is that of the sequence's first n pages."""
        for pages in [pages for pages in slots.unpublished if pages < len(keys)]:
            slot = slots.unpublished.pop(pages)
            is_new = self._pool.find(keys[pages]) is None
            self._pool.publish(slot, keys[pages])
            self._pool.release(slot)
            if slots.replaceable and pages not in slots.marks:
                self._pool.forget(slots.replaceable)
            slots.replaceable = keys[pages] if is_new and pages not in slots.marks else None

    def close(self, slots: Slots) -> None:
        """Its own state is of no use, since steps that were queued past its end may have run on it."""
        self.commit(slots)
        for slot in slots.write, *slots.trial, *slots.unpublished.values():
            self._pool.release(slot)

    def clear(self, *, keep_memory: bool) -> None:
        size, self._pool = self._pool.size, BlockPool()
        self._pool.grow(size if keep_memory else 0)
        if not keep_memory:
            self.arrays, self._for_trials = {}, 0
