"""The copier of Hopper's prefill kernel: four warps that claim each block, and bring its tiles into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from tilewright.ops.attention.triton.hopper_results import row_layout
from tilewright.ops.attention.triton.hopper_work import (
    ROWS,
    TEAM_ROWS,
    TEAMS,
    Block,
    Inputs,
    Ring,
    keys_of,
    rows_of,
    when_free,
    write_note,
)
from tilewright.ops.attention.triton.schedule import FEW_SEGMENTS, locate, locate_packed, survey, valid_keys
from tilewright.ops.attention.triton.tiles import addresses

# These three have other names in Triton 3.6.
_meet = getattr(gl, "barrier", None) or gl.thread_barrier
_load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_load_rows = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def _send_tile(tiles: Ring, sent: gl.tensor, source: tma.tensor_descriptor, block: Block, first: gl.tensor) -> None:
    slot = when_free(tiles, sent)
    full = tiles.full.index(slot)
    mbarrier.expect(full, source.block_type.nbytes)
    _load_tile(source, [block.item, block.kv_first + first, block.kv_head, 0], full, tiles.slots.index(slot))


@gluon.jit
def _send_queries(blocks: Ring, slot: gl.tensor, q: gl.tuple, block: Block, C: gl.constexpr) -> None:
    """By address, since a block may start at any head of a group. The slot is not full until they have arrived."""
    LAYOUT: gl.constexpr = row_layout(C.DIM)
    channels = gl.arange(0, C.CHANNELS, gl.SliceLayout(0, LAYOUT))[None, :]
    for team in range(TEAMS):
        query, head, _in_rows, _ends = rows_of(block, team * TEAM_ROWS, TEAM_ROWS, C.GROUP, LAYOUT)
        rows = addresses(q, block.item, block.q_first + query, head)[:, None]
        _load_rows(blocks.slots.index(slot * TEAMS + team), rows + channels, mask=channels < C.DIM)
    async_copy.mbarrier_arrive(blocks.full.index(slot))


@gluon.jit
def _announce(memory: gl.tuple, slot: gl.tensor, number: gl.tensor, block: Block) -> None:
    notes, blocks, _tiles = memory
    write_note(notes, number, block)
    _meet()
    mbarrier.arrive(blocks.full.index(slot))


@gluon.jit
def supply(memory: gl.tuple, inputs: Inputs, sources: gl.tuple, listing: gl.tuple, C: gl.constexpr) -> None:
    """Tiles go in the order of their use, in which keys are one tile ahead of values."""
    _notes, blocks, tiles = memory
    k_tiles, v_tiles = sources
    schedule, offsets, claimed, sizes, kv_start, kv_len, q_start, flag = listing
    item_blocks = gl.cdiv(sizes[1] * C.GROUP, ROWS)
    count = sizes[0] * item_blocks
    if schedule is not None:
        lanes = gl.arange(0, FEW_SEGMENTS, gl.BlockedLayout([1], [32], [4], [0]))
        count, surveyed = survey(schedule, offsets, lanes, flag, (C.GROUP, 0, ROWS))
    programs = count * C.KV_HEADS * inputs.splits
    program, blocks_sent, sent = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while program < programs:
        kv_head, split = program % C.KV_HEADS, program // C.KV_HEADS % inputs.splits
        if schedule is None:
            place = locate(program // C.KV_HEADS // inputs.splits, None, sizes, item_blocks, C.COHORT)
        else:
            place = locate_packed(program // C.KV_HEADS // inputs.splits, schedule, offsets, surveyed)
        item, rank, q_first, q_len, kv_first, key_count, is_sequence = place
        start, length, position = valid_keys(item, q_len, key_count, kv_start, kv_len, q_start, flag)
        block = Block(rank, item, kv_head, split, q_first, q_len, kv_first, start, length, is_sequence, position)
        seen = keys_of(block, rows_of(block, 0, TEAM_ROWS, C.GROUP, row_layout(C.DIM)), inputs, C)

        first = gl.minimum(seen.span[0], seen.last_first)
        _send_tile(tiles, sent, k_tiles, block, first)
        slot = when_free(blocks, blocks_sent)
        _send_queries(blocks, slot, inputs.q, block, C)
        _announce(memory, slot, blocks_sent, block)
        for tile in range(1, seen.tiles):
            following = gl.minimum(seen.span[0] + tile * C.KEYS, seen.last_first)
            _send_tile(tiles, sent + 1, k_tiles, block, following)
            _send_tile(tiles, sent + 2, v_tiles, block, first)
            first, sent = following, sent + 2
        _send_tile(tiles, sent + 1, v_tiles, block, first)

        program, blocks_sent, sent = programs, blocks_sent + 1, sent + 2
        if programs > gl.num_programs(0):
            program = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
    _announce(memory, when_free(blocks, blocks_sent), blocks_sent, Block(-1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0))
