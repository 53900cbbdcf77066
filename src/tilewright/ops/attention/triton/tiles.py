"""The device functions that attention's kernels share: scores, masks and tile loads.

An *operand* is a tensor's pointer with its batch, token and head strides. *Rows* are a vector of pointers, each to
adjacent channels, with a mask of those that may be read. q and k have DIM channels, padding included, in tiles of
BLOCK_D, and v has V_DIM, in tiles of BLOCK_V. The output has OUT_DIM. Under GQA, the GROUP query heads of one KV head
are packed into a tile's rows: row r is query r // GROUP.
"""

import triton
import triton.language as tl

from tilewright.runtime.triton.layout import aligned
from tilewright.runtime.triton.numerics import add_dot, dot, invariant_operand, tanh

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
# The row max starts finite, so that a masked score minus it is -inf and never NaN.
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def apply_softcap(scores: tl.tensor, scale: float, softcap: tl.tensor) -> tl.tuple:
    """Scores, and the factor that takes them to base 2."""
    factor = scale * LOG2_E
    if softcap is not None:
        scores, factor = tanh(scores * (scale / softcap)), softcap * LOG2_E
    return scores, factor


@triton.jit
def query_rows(
    rank: tl.tensor, q_len: tl.tensor, kv_head: tl.tensor, lanes: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """For these `lanes` of a block: each row's query and head, whether it exists, and the block's first and last query.

    The last rows see the most keys, so they have rank 0. Padding rows repeat the last query.
    """
    first_row = (tl.cdiv(q_len * GROUP, BLOCK_M) - 1 - rank) * BLOCK_M
    rows = first_row + lanes
    ends = first_row // GROUP, tl.minimum((first_row + BLOCK_M - 1) // GROUP, q_len - 1)
    return tl.minimum(rows // GROUP, q_len - 1), kv_head * GROUP + rows % GROUP, rows < q_len * GROUP, ends


@triton.jit
def visible_keys(
    query: tl.tensor,
    ends: tl.tuple,
    position: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    CAUSAL: tl.constexpr,
    HAS_Q_START: tl.constexpr,
) -> tl.tuple:
    """Three half-open ranges of keys: each row's own, those that any row sees, and those that need no mask.

    `position` is that of query 0. Only with a `q_start` can a query stand past the last key, as in right padding.
    """
    stop = length
    lows, highs = 0 * query + start, 0 * query + stop
    unmasked_start, unmasked_stop = start, stop
    if CAUSAL:
        highs = position + query + 1
        unmasked_stop, stop = position + ends[0] + 1, position + ends[1] + 1
        if window is not None:
            lows = tl.maximum(lows, highs - window)
            start, unmasked_start = tl.maximum(start, unmasked_stop - window), tl.maximum(start, stop - window)
        if HAS_Q_START:
            highs, stop = tl.minimum(highs, length), tl.minimum(stop, length)
            unmasked_stop = tl.minimum(unmasked_stop, length)
    return (lows, highs), (start, stop), (unmasked_start, unmasked_stop)


@triton.jit
def split_of(span: tl.tuple, split: tl.tensor, splits: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """One of `splits` even parts of a range, in whole steps. The last ones may end before they start."""
    size = tl.cdiv(tl.cdiv(tl.maximum(span[1] - span[0], 0), STEP), splits) * STEP
    return span[0] + split * size, tl.minimum(span[1], span[0] + (split + 1) * size)


@triton.jit
def in_bounds(indices: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    """Whether each row's range holds each index."""
    return (indices[None, :] >= bounds[0][:, None]) & (indices[None, :] < bounds[1][:, None])


@triton.jit
def count_full_tiles(start: tl.tensor, stop: tl.tensor, limit: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The count of tiles from `start` that reach `stop`, less a last one that would pass `limit`."""
    return tl.maximum(tl.minimum(tl.cdiv(stop - start, STEP), (limit - start) // STEP), 0)


@triton.jit
def operand(
    x: tl.tensor, batch_stride: tl.tensor, stride: tl.tensor, head_stride: tl.tensor, ALIGN: tl.constexpr
) -> tl.tuple:
    return x, aligned(batch_stride, ALIGN), aligned(stride, ALIGN), aligned(head_stride, ALIGN)


@triton.jit
def addresses(source: tl.tuple, batch_idx: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    x, batch_stride, stride, head_stride = source
    return x + batch_idx.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride + token.to(tl.int64) * stride


@triton.jit
def load_rows(rows: tl.tuple, first_channel: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    channels = first_channel + tl.arange(0, BLOCK_D)[None, :]
    return tl.load(rows[0][:, None] + channels, mask=rows[1][:, None] & (channels < DIM), other=0.0)


@triton.jit
def in_registers(tile: tl.tensor, IN_REGISTERS: tl.constexpr) -> tl.tensor:
    """On Hopper, Triton keeps a left operand in registers only if it came from a dot, so this adds a dot of zeros.

    Triton 3.6's ptxas has overwritten such a tile in a loop that was its last user. Run the GPU tests after
    any change to the loops that use one.
    """
    if IN_REGISTERS:
        left, right = tl.zeros((tile.shape[0], 16), tile.dtype), tl.zeros((16, tile.shape[1]), tile.dtype)
        tile = invariant_operand(dot(left, right, tile.to(tl.float32), "ieee"), tile.dtype)
    return tile


@triton.jit
def load_tile(
    source: tl.tuple,
    descriptor: tl.tensor_descriptor,
    place: tl.tuple,
    STEP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """STEP tokens that all exist, from `place`: a batch index, a token and a head."""
    batch_idx, token, head = place
    if descriptor is not None:
        tile = descriptor.load([batch_idx, token, head, 0]).reshape(STEP, BLOCK_D)
    else:
        channels = tl.arange(0, BLOCK_D)[None, :]
        lanes = tl.arange(0, STEP).to(tl.int64)[:, None] * source[2] + channels
        tile = tl.load(addresses(source, batch_idx, token, head) + lanes, mask=channels < DIM, other=0.0)
    return tile


@triton.jit
def _even_and_odd(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], tile.shape[1] // 2, 2))


@triton.jit
def dot_rows(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b.T`, where `total` may be None. The widest float32 heads take four sums of every fourth channel."""
    if a.dtype == tl.float32 and PRECISION == "ieee" and a.shape[1] > 256:
        acc = tl.zeros((a.shape[0], b.shape[0]), tl.float32) if total is None else total
        a_halves, b_halves = _even_and_odd(a), _even_and_odd(b)
        for half in tl.static_range(2):
            a_parts, b_parts = _even_and_odd(a_halves[half]), _even_and_odd(b_halves[half])
            for part in tl.static_range(2):
                acc = add_dot(a_parts[part], b_parts[part].T, acc, PRECISION)
    else:
        acc = dot(a, b.T, total, PRECISION)
    return acc


@triton.jit
def dot_sliced(
    tiles: tl.tuple,
    rows: tl.tuple,
    first_channel: tl.tensor,
    DIM: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """a·b for all pairs of two sets of `rows`. The `tiles` hold a slice of their channels, and the rest is loaded."""
    BLOCK_D: tl.constexpr = tiles[0].shape[1]
    acc = dot_rows(tiles[0], tiles[1], None, PRECISION)
    if SLICES > 1:
        for step in tl.range(1, SLICES, num_stages=1):
            other = (first_channel // BLOCK_D + step) % SLICES * BLOCK_D
            a, b = load_rows(rows[0], other, DIM, BLOCK_D), load_rows(rows[1], other, DIM, BLOCK_D)
            acc = add_dot(a, b.T, acc, PRECISION)
    return acc


@triton.jit
def softmax_backward(
    probs: tl.tensor, dprobs: tl.tensor, deltas: tl.tensor, scores: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    """dS = P (dP - delta), then back through the soft cap. `scores` is from `apply_softcap`."""
    dscores = probs * (dprobs - deltas)
    if softcap is not None:
        dscores *= 1 - scores * scores
    return dscores


@triton.jit
def finite_part(tile: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(tile.to(tl.float32)) < float("inf"), tile, tl.zeros_like(tile))


@triton.jit
def has_nan(tile: tl.tensor) -> tl.tensor:
    return tl.max((tile != tile).to(tl.int32)) > 0
