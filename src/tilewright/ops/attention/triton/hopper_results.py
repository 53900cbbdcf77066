"""The steps of the online softmax for Hopper's prefill kernel, the storing of its results, and a loop that mends them.

A *state* is that of triton_softmax.py: acc, top and total.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops.attention.triton.hopper_work import TEAM_ROWS, Block, Inputs, keys_of, rows_of
from tilewright.ops.attention.triton.tiles import LN_2, LOG2_E, LOWEST, addresses, capped

_MENDED_ROWS = gl.constexpr(16)


@gluon.jit
def before_any_key(sinks: gl.tensor, block: Block, head: gl.tensor) -> gl.tuple:
    """Each row's top and total."""
    top, total = gl.full_like(head, LOWEST, dtype=gl.float32), gl.full_like(head, 0, dtype=gl.float32)
    if sinks is not None:
        sink = gl.load(sinks + head).to(gl.float32) * LOG2_E
        sink = gl.where((block.split == 0) & (block.is_sequence != 0), sink, -float("inf"))
        top = gl.maximum(top, sink)
        total = gl.exp2(sink - top)
    return top, total


@gluon.jit
def scaled(scores: gl.tensor, inputs: Inputs, NEGATED: gl.constexpr) -> gl.tuple:
    """As `capped`. The factor is never 0, which would turn a masked score to NaN."""
    scores, factor = capped(-scores if NEGATED else scores, inputs.scale, inputs.softcap)
    return scores, gl.maximum(factor, 1e-37)


@gluon.jit
def weigh(scores: gl.tensor, factor: gl.tensor, top: gl.tensor, total: gl.tensor) -> gl.tuple:
    """The powers of the scores, what they shrink acc by, and the new top and total."""
    new_top = gl.maximum(top, gl.max(scores, axis=1) * factor)
    powers, shrink = gl.exp2(scores * factor - new_top[:, None]), gl.exp2(top - new_top)
    return powers, shrink, new_top, total * shrink + gl.sum(powers, axis=1)


@gluon.constexpr_function
def row_layout(dim: int) -> gl.BlockedLayout:
    """For rows in memory: a warp's accesses are side by side, and wide if the rows are aligned."""
    if dim % 8 == 0:
        return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    return gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])


@gluon.jit
def _places(tile: gl.tensor, block: Block, first_row: gl.tensor, sizes: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """The number of each row of `tile` among the results, and whether it exists."""
    LAYOUT: gl.constexpr = tile.type.layout
    batch, tokens = sizes
    query, head, in_rows, _ends = rows_of(block, first_row, tile.shape[0], C.GROUP, LAYOUT)
    token = (block.split.to(gl.int64) * batch + block.item) * tokens + block.q_first + query
    return token * (C.KV_HEADS * C.GROUP) + head, in_rows


@gluon.jit
def _store(results: gl.tensor, tile: gl.tensor, places: gl.tuple, OUT_DIM: gl.constexpr) -> None:
    at, in_rows = places
    channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    gl.store(results + at[:, None] * OUT_DIM + channels, tile, mask=in_rows[:, None] & (channels < OUT_DIM))


@gluon.jit
def finish(state: gl.tuple, block: Block, first_row: gl.tensor, outputs: gl.tuple, C: gl.constexpr) -> None:
    acc, top, total = state
    out, parts, lse, sizes, splits = outputs
    divisor = gl.where(total == 0, 1.0, total)
    acc *= (1 / divisor)[:, None]
    at, in_rows = _places(acc, block, first_row, sizes, C)
    gl.store(lse + at, gl.where(total == 0, -float("inf"), (top + gl.log2(divisor)) * LN_2), mask=in_rows)
    if splits == 1:
        tile = gl.convert_layout(acc.to(out.dtype.element_ty), row_layout(C.OUT_DIM))
        _store(out, tile, _places(tile, block, first_row, sizes, C), C.OUT_DIM)
    else:
        _store(parts, acc, (at, in_rows), C.OUT_DIM)


@gluon.jit
def _load(rows: gl.tensor, channels: gl.tensor, DIM: gl.constexpr) -> gl.tensor:
    return gl.load(rows + channels, mask=channels < DIM, other=0.0).to(gl.float32)


@gluon.jit
def mend(block: Block, team_row: gl.tensor, inputs: Inputs, outputs: gl.tuple, C: gl.constexpr) -> None:
    """A team's rows again, key by key, so that no value is weighted for a row that masks it. It is very slow."""
    LAYOUT: gl.constexpr = row_layout(C.DIM)
    channels = gl.arange(0, C.CHANNELS, gl.SliceLayout(0, LAYOUT))[None, :]
    for first_row in range(team_row, team_row + TEAM_ROWS, _MENDED_ROWS):
        rows = rows_of(block, first_row, _MENDED_ROWS, C.GROUP, LAYOUT)
        seen = keys_of(block, rows, inputs, C)
        queries = _load(addresses(inputs.q, block.item, block.q_first + rows[0], rows[1])[:, None], channels, C.DIM)
        acc = gl.full_like(queries, 0)
        top, total = before_any_key(inputs.sinks, block, rows[1])
        for index in range(seen.span[0], seen.span[1]):
            key = _load(addresses(inputs.k, block.item, block.kv_first + index, block.kv_head), channels, C.DIM)
            value = _load(addresses(inputs.v, block.item, block.kv_first + index, block.kv_head), channels, C.DIM)
            scores, factor = scaled(gl.sum(queries * key, axis=1)[:, None], inputs, C.NEGATED)
            keep = ((index >= seen.bounds[0]) & (index < seen.bounds[1]))[:, None]
            powers, shrink, top, total = weigh(gl.where(keep, scores, -float("inf")), factor, top, total)
            # As in the reference, a value that is not finite turns the whole of a row that keeps it to NaN.
            value += gl.sum(0.0 * value, axis=1)[:, None]
            acc = gl.where(keep, acc * shrink[:, None] + powers * value, acc)
        finish((acc, top, total), block, first_row, outputs, C)
