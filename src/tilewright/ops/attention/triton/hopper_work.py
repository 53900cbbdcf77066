"""What the warps of Hopper's prefill kernel share: the note that describes a block, and the rings that carry tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.ops.attention.triton.tiles import query_rows, seen_keys, split_of

TEAMS, TEAM_ROWS, ROWS = gl.constexpr(2), gl.constexpr(64), gl.constexpr(128)
NOTE_SIZE = gl.constexpr(16)
# Every thread holds the whole note.
_NOTE_LAYOUT = gl.constexpr(gl.BlockedLayout([NOTE_SIZE.value], [32], [4], [0]))


class Constants(NamedTuple):
    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    DIM: gl.constexpr
    OUT_DIM: gl.constexpr
    CAUSAL: gl.constexpr
    NEGATED: gl.constexpr
    KEYS: gl.constexpr
    CHANNELS: gl.constexpr
    COHORT: gl.constexpr
    HAS_Q_START: gl.constexpr


class Inputs(NamedTuple):
    q: gl.tuple
    k: gl.tuple
    v: gl.tuple
    sinks: gl.tensor
    window: gl.tensor
    splits: gl.tensor
    scale: gl.tensor
    softcap: gl.tensor


class Block(NamedTuple):
    """What `locate` and `valid_keys` found. After the last block, the rank is -1."""

    rank: gl.tensor
    item: gl.tensor
    kv_head: gl.tensor
    split: gl.tensor
    q_first: gl.tensor
    q_len: gl.tensor
    kv_first: gl.tensor
    start: gl.tensor
    length: gl.tensor
    is_sequence: gl.tensor
    position: gl.tensor


class Keys(NamedTuple):
    """The three ranges of `seen_keys`, for one split of a block, and its tiles."""

    bounds: gl.tuple
    span: gl.tuple
    shared: gl.tuple
    tiles: gl.tensor  # at least 1
    last_first: gl.tensor  # a tile that would pass the last key moves back to here, since what lies beyond may be NaN


class Ring(NamedTuple):
    """Slots of shared memory. Each has a barrier that tells when it is full, and one that tells when it is free."""

    slots: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


_FIELDS = gl.constexpr(len(Block._fields))


@gluon.jit
def new_ring(slots: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> Ring:
    """One thread fills a slot, and one of each team frees it."""
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=TEAMS)
    return Ring(slots, full, free)


@gluon.jit
def _wait(barriers: gl.shared_memory_descriptor, number: gl.tensor, FIRST_PHASE: gl.constexpr) -> gl.tensor:
    """A barrier's phase flips with each lap of the ring. Waiting for phase 1 of a new barrier ends at once."""
    lap, slot = number.to(gl.uint32) // barriers.shape[0], (number.to(gl.uint32) % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(slot), ((lap + FIRST_PHASE) & 1).to(gl.int32))
    return slot


@gluon.jit
def when_free(ring: Ring, number: gl.tensor) -> gl.tensor:
    """The slot for what is to pass through the ring after `number` others."""
    return _wait(ring.free, number, 1)


@gluon.jit
def when_full(ring: Ring, number: gl.tensor) -> gl.tensor:
    return _wait(ring.full, number, 0)


@gluon.jit
def write_note(notes: gl.shared_memory_descriptor, number: gl.tensor, block: Block) -> None:
    lanes = gl.arange(0, NOTE_SIZE, _NOTE_LAYOUT)
    note = lanes
    for field in gl.static_range(_FIELDS):
        note = gl.where(lanes == field, block[field], note)
    notes.index(number % notes.shape[0]).store(note)


@gluon.jit
def read_note(notes: gl.shared_memory_descriptor, number: gl.tensor) -> Block:
    """Each sum picks one register, and compiles to nothing."""
    lanes, note = gl.arange(0, NOTE_SIZE, _NOTE_LAYOUT), notes.index(number % notes.shape[0]).load(_NOTE_LAYOUT)
    fields: gl.tuple = ()
    for field in gl.static_range(_FIELDS):
        fields += (gl.sum(gl.where(lanes == field, note, 0), axis=0),)
    return Block(*fields)


@gluon.jit
def rows_of(block: Block, first: gl.tensor, COUNT: gl.constexpr, GROUP: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """As `query_rows`, for COUNT rows of a block, in a tile of this LAYOUT."""
    lanes = first + gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))
    return query_rows(block.rank, block.q_len, block.kv_head, lanes, GROUP, ROWS)


@gluon.jit
def keys_of(block: Block, rows: gl.tuple, inputs: Inputs, C: gl.constexpr) -> Keys:
    query, _head, _in_rows, ends = rows
    bounds, span, shared = seen_keys(
        query, ends, block.position, block.start, block.length, inputs.window, C.CAUSAL, C.HAS_Q_START
    )
    start, stop = split_of(span, block.split, inputs.splits, C.KEYS)
    tiles = gl.maximum(gl.cdiv(stop - start, C.KEYS), 1)
    return Keys(bounds, (start, stop), shared, tiles, gl.maximum(block.length - C.KEYS, span[0]))
