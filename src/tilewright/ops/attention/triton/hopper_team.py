"""A team of Hopper's prefill kernel: four warps that run the online softmax for 64 rows of each block.

A turn of the loop starts two products, the scores of one tile and the weighted values of the tile before, and does the
softmax of the first while the second runs. Meanwhile the other team's products fill the matrix units.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.ops.attention.triton.hopper_results import before_any_key, finish, mend, scaled, weigh
from tilewright.ops.attention.triton.hopper_work import (
    ROWS,
    TEAM_ROWS,
    TEAMS,
    Inputs,
    Keys,
    Ring,
    keys_of,
    read_note,
    rows_of,
    when_full,
)


@gluon.constexpr_function
def _product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How a team's threads hold a product. Each warp has 16 rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _tile(tiles: Ring, slot: gl.tensor) -> gl.shared_memory_descriptor:
    """Keys by channels, without the descriptor's axes for the item and the head."""
    return tiles.slots.index(slot).reshape([tiles.slots.shape[2], tiles.slots.shape[4]])


@gluon.jit
def _masked(scores: gl.tensor, tile: gl.tensor, seen: Keys) -> gl.tensor:
    """Only a tile on an edge is masked, or one that has moved back over keys that are done."""
    KEYS: gl.constexpr = scores.shape[1]
    first_new = seen.span[0] + tile * KEYS
    first = gl.minimum(first_new, seen.last_first)
    if (first < gl.maximum(seen.shared[0], first_new)) | (first + KEYS > seen.shared[1]):
        # Two bits of a column are its thread's. Without them it is a constant, and needs no register.
        columns = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        origin, columns = first + (columns & 6), columns & ~6
        lows, highs = gl.maximum(seen.bounds[0], first_new)[:, None] - origin, seen.bounds[1][:, None] - origin
        scores = gl.where((columns >= lows) & (columns < highs), scores, -float("inf"))
    return scores


@gluon.jit
def _online_softmax(
    queries: gl.shared_memory_descriptor,
    queries_free: gl.shared_memory_descriptor,
    tiles: Ring,
    taken: gl.tensor,
    seen: Keys,
    start: gl.tuple,
    inputs: Inputs,
    C: gl.constexpr,
) -> gl.tuple:
    """The state after a block's tiles, which follow `taken` others through the ring. `start` is its top and total."""
    top, total = start
    DTYPE: gl.constexpr = queries.dtype
    SUMS: gl.constexpr = _product_layout(C.CHANNELS)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    PER_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    unused = gl.zeros([TEAM_ROWS, C.KEYS], gl.float32, _product_layout(C.KEYS))
    acc = gl.zeros([TEAM_ROWS, C.CHANNELS], gl.float32, SUMS)

    slot = when_full(tiles, taken)
    scores = warpgroup_mma(queries, _tile(tiles, slot).permute((1, 0)), unused, use_acc=False)
    mbarrier.arrive(tiles.free.index(slot))
    mbarrier.arrive(queries_free, pred=seen.tiles == 1)
    scores, factor = scaled(scores, inputs, C.NEGATED)
    powers, shrink, top, total = weigh(_masked(scores, 0, seen), factor, top, total)
    weights = gl.convert_layout(powers.to(DTYPE), WEIGHTS)
    slot = when_full(tiles, taken + 1)
    for tile in range(1, seen.tiles):
        scoring = warpgroup_mma(queries, _tile(tiles, slot).permute((1, 0)), unused, use_acc=False, is_async=True)
        v_slot = when_full(tiles, taken + 2)
        summing = warpgroup_mma(weights, _tile(tiles, v_slot), acc, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[scoring])
        mbarrier.arrive(tiles.free.index(slot))
        mbarrier.arrive(queries_free, pred=tile == seen.tiles - 1)
        scores, factor = scaled(scores, inputs, C.NEGATED)
        powers, shrink, top, total = weigh(_masked(scores, tile, seen), factor, top, total)
        # Here, the branch in this wait keeps the assembler from moving the next one ahead of the softmax.
        slot = when_full(tiles, taken + 3)
        acc, weights, powers = warpgroup_mma_wait(0, deps=[summing, weights, powers])
        mbarrier.arrive(tiles.free.index(v_slot))
        acc *= gl.convert_layout(shrink, PER_ROW)[:, None]
        weights = gl.convert_layout(powers.to(DTYPE), WEIGHTS)
        taken += 2
    acc = warpgroup_mma(weights, _tile(tiles, slot), acc)
    mbarrier.arrive(tiles.free.index(slot))
    return acc, gl.convert_layout(top, PER_ROW), gl.convert_layout(total, PER_ROW)


@gluon.jit
def attend(TEAM: gl.constexpr, memory: gl.tuple, inputs: Inputs, outputs: gl.tuple, C: gl.constexpr) -> None:
    notes, blocks, tiles = memory
    blocks_done, taken = gl.to_tensor(0), gl.to_tensor(0)
    slot = when_full(blocks, blocks_done)
    block = read_note(notes, blocks_done)
    while block.rank >= 0:
        rows = rows_of(block, TEAM * TEAM_ROWS, TEAM_ROWS, C.GROUP, _product_layout(C.KEYS))
        seen = keys_of(block, rows, inputs, C)
        if TEAM > 0 and block.rank == 0 and (block.q_len * C.GROUP - 1) % ROWS < TEAM * TEAM_ROWS:
            # The sequence ends before this team's rows.
            mbarrier.arrive(blocks.free.index(slot))
            for number in range(taken, taken + 2 * seen.tiles):
                mbarrier.arrive(tiles.free.index(when_full(tiles, number)))
        else:
            # Threads copied the queries, and the matrix units read shared memory by another path.
            fence_async_shared()
            acc, top, total = _online_softmax(
                blocks.slots.index(slot * TEAMS + TEAM), blocks.free.index(slot), tiles, taken, seen,
                before_any_key(inputs.sinks, block, rows[1]), inputs, C,
            )  # fmt: skip
            # Read again, so that the loop holds none of it in registers.
            again = read_note(notes, blocks_done)
            # A value that is not finite reaches rows that mask it, as 0 × NaN. A row with a NaN score is lost anyway.
            check = gl.sum(acc, axis=1)
            if gl.max(((check != check) & (total == total)).to(gl.int32), axis=0) > 0:
                mend(again, TEAM * TEAM_ROWS, inputs, outputs, C)
            else:
                finish((acc, top, total), again, TEAM * TEAM_ROWS, outputs, C)
        blocks_done, taken = blocks_done + 1, taken + 2 * seen.tiles
        slot = when_full(blocks, blocks_done)
        block = read_note(notes, blocks_done)
