"""What the kernels share: a chunk's tiles, its decays, and a tile of the state.

Rows past a chunk's count are never read, so nothing passes from one sequence to the next.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from tilewright.ops.scan.contract import NORMALIZE_EPS
from tilewright.runtime.triton.numerics import dot, load_float, rounded

EPS = tl.constexpr(NORMALIZE_EPS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Its exp is 0 in float32. Lower logs are raised to it, so that their sums stay finite.
LEAST_LOG = tl.constexpr(-128.0)


@triton.jit
def key_head_of(head: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return head % P.HEADS if P.TILED else head // (P.VALUE_HEADS // P.HEADS)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return dot(a, b, total, "tf32") if P.TF32 else dot(a, b, total, "ieee")


@triton.jit
def _cells(
    x: tl.tensor, span: tl.tuple, place: tl.tuple, N: tl.constexpr, STRIDE: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    first, count, rows = span
    columns = place[1] + tl.arange(0, N)[None, :]
    mask = (rows[:, None] < count) & (columns < DIM)
    return x + (first * STRIDE + place[0] * DIM) + (rows[:, None] * STRIDE + columns), mask


@triton.jit
def load_tile(
    x: tl.tensor, span: tl.tuple, place: tl.tuple, N: tl.constexpr, STRIDE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """N columns of an array of (rows, heads, DIM), from `place`: a head and a first column.

    `span` is the first row, the count of rows that exist, and the tile's row numbers from 0.
    """
    if isinstance(x, tl.tensor):
        pointers, mask = _cells(x, span, place, N, STRIDE, DIM)
        tile = tl.load(pointers, mask=mask, other=0.0)
    else:
        tile = x.load(_coordinates(span, place)).reshape(span[2].shape[0], N)
    return tile


@triton.jit
def _coordinates(span: tl.tuple, place: tl.tuple) -> tl.tuple:
    """For a ragged descriptor, with which TMA's own check of bounds leaves out the rows past the count."""
    outer, end, row = to_ragged_indices(span[0].to(tl.int32), tl.cast(span[1], tl.int32), 0)
    return outer, end, row, tl.cast(place[0], tl.int32), tl.cast(place[1], tl.int32)


@triton.jit
def store_tile(
    x: tl.tensor, tile: tl.tensor, span: tl.tuple, place: tl.tuple, STRIDE: tl.constexpr, DIM: tl.constexpr
) -> None:
    if isinstance(x, tl.tensor):
        pointers, mask = _cells(x, span, place, tile.shape[1], STRIDE, DIM)
        tl.store(pointers, tile if tile.dtype == x.dtype.element_ty else rounded(tile, x.dtype.element_ty), mask=mask)
    else:
        tile = tile if tile.dtype == x.dtype else rounded(tile, x.dtype)
        x.store(_coordinates(span, place), tile.reshape(1, 1, tile.shape[0], 1, tile.shape[1]))


@triton.jit
def fill(
    x: tl.tensor, value: tl.tensor, span: tl.tuple, head: tl.tensor, N: tl.constexpr, DIM: tl.constexpr, P: tl.constexpr
) -> None:
    """A value head of a contiguous result."""
    for start in range(0, DIM, N):
        store_tile(x, tl.full((P.CHUNK, N), value, tl.float32), span, (head, start), P.VALUE_HEADS * DIM, DIM)


@triton.jit
def load_unit(
    x: tl.tensor, span: tl.tuple, value_head: tl.tensor, N: tl.constexpr, STRIDE: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """A chunk of q or k, the factors that still must normalise its rows, and those that have been applied.

    Rows stay exact, and their factors go to the other operand of each matmul. Only float16 lacks the range for that.
    """
    tile = load_tile(x, span, (key_head_of(value_head, P), 0), N, STRIDE, P.KEY_DIM)
    pending, applied = tl.full((P.CHUNK,), 1.0, tl.float32), tl.full((P.CHUNK,), 1.0, tl.float32)
    if P.NORMALIZE:
        if tile.dtype == tl.bfloat16:
            # Tensor cores make every product of two rows sooner than threads would make these.
            squares = tl.where(span[2][:, None] == span[2][None, :], matmul(tile, tl.trans(tile), None, P), 0.0)
        else:
            squares = tile.to(tl.float32) * tile.to(tl.float32)
        factor = tl.rsqrt(tl.sum(squares, axis=1) + EPS)
        if tile.dtype == tl.float16:
            tile, applied = (tile.to(tl.float32) * factor[:, None]).to(tl.float16), factor
        else:
            pending = factor
    return tile, pending, applied


@triton.jit
def load_per_token(x: tl.tensor, span: tl.tuple, STRIDE: tl.constexpr) -> tl.tensor:
    first, count, rows = span
    return load_float(x + first * STRIDE + rows * STRIDE, rows < count)


@triton.jit
def _exp(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Of their sum. `tl.exp` rounds a product with log₂ e, which costs a large argument digits. This one is exact."""
    return tl.exp2(high * 1.4375) * tl.exp2(high * (_LOG2_E - 1.4375) + low * _LOG2_E)


@triton.jit
def decays(logs: tl.tensor, rows: tl.tensor, like: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """From token j to token i, or 0 if j is later; from the chunk's start to each; from each to its end; and across it.

    Each is the exp of a difference of running sums. After a strong decay those are large, and their rounding would
    swamp a weak one. So each log is split into a multiple of 2⁻¹⁰, whose sums are exact, and the small rest.
    """
    logs = tl.where(logs < LEAST_LOG, LEAST_LOG, logs)
    coarse = tl.ceil(logs * 1024.0) * (1 / 1024)
    high, low = tl.cumsum(coarse, 0), tl.cumsum(logs - coarse, 0)
    all_high, all_low = tl.sum(coarse), tl.sum(logs - coarse)
    is_causal = rows[:, None] >= rows[None, :]
    if dtype == tl.float32:
        between = _exp(tl.where(is_causal, high[:, None] - high[None, :], LEAST_LOG), low[:, None] - low[None, :])
        result = between, _exp(high, low), _exp(all_high - high, all_low - low), _exp(all_high, all_low)
    else:
        # `like` is a matmul's result. Starting from it gives the square its layout, and saves a trip through memory.
        between = 0.0 * like + high[:, None] - high[None, :] + low[:, None] - low[None, :]
        between = tl.exp(tl.where(is_causal, between, -float("inf")))
        result = between, tl.exp(high + low), tl.exp((all_high - high) + (all_low - low)), tl.exp(all_high + all_low)
    return result


@triton.jit
def state_span(slot: tl.tensor, head: tl.tensor, BLOCK_K: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """The rows of a head's state. Slot -1 has none."""
    return (slot * P.VALUE_HEADS + head) * P.KEY_DIM, tl.where(slot >= 0, P.KEY_DIM, 0), tl.arange(0, BLOCK_K)
