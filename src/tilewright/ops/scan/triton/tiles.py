"""What the kernels share: a chunk's tiles, its decays, and a tile of the state.

Rows past a chunk's count are never read, so nothing passes from one sequence to the next.
"""

import triton
import triton.language as tl

from tilewright.ops.scan.contract import NORMALIZE_EPS
from tilewright.runtime.triton.numerics import dot, load_float, rounded

EPS = tl.constexpr(NORMALIZE_EPS)
# Its exp is 0 in float32. Lower logs are raised to it, so that their sums stay finite.
LEAST_LOG = tl.constexpr(-128.0)


@triton.jit
def key_head_of(head: tl.tensor, HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, TILED: tl.constexpr) -> tl.tensor:
    return head % HEADS if TILED else head // (VALUE_HEADS // HEADS)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return dot(a, b, total, "tf32") if P.TF32 else dot(a, b, total, "ieee")


@triton.jit
def _cells(
    rows: tl.tensor, count: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    return rows[:, None] * STRIDE + columns[None, :], (rows[:, None] < count) & (columns[None, :] < WIDTH)


@triton.jit
def load_tile(x: tl.tensor, span: tl.tuple, columns: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`span` is the first row, the count of rows, and the tile's row numbers from 0."""
    first, count, rows = span
    cells, mask = _cells(rows, count, columns, STRIDE, WIDTH)
    return tl.load(x + first * STRIDE + cells, mask=mask, other=0.0)


@triton.jit
def store_tile(
    x: tl.tensor, tile: tl.tensor, span: tl.tuple, columns: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    first, count, rows = span
    cells, mask = _cells(rows, count, columns, STRIDE, WIDTH)
    if tile.dtype != x.dtype.element_ty:
        tile = rounded(tile, x.dtype.element_ty)
    tl.store(x + first * STRIDE + cells, tile, mask=mask)


@triton.jit
def load_unit(x: tl.tensor, span: tl.tuple, channels: tl.tensor, STRIDE: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """A chunk of q or k, the factors that still must normalise its rows, and those that have been applied.

    Rows stay exact, and their factors go to the other operand of each matmul. Only float16 lacks the range for that.
    """
    tile = load_tile(x, span, channels, STRIDE, P.KEY_DIM)
    pending, applied = tl.full((P.CHUNK,), 1.0, tl.float32), tl.full((P.CHUNK,), 1.0, tl.float32)
    if P.NORMALIZE:
        wide = tile.to(tl.float32)
        factor = tl.rsqrt(tl.sum(wide * wide, axis=1) + EPS)
        if tile.dtype == tl.float16:
            tile, applied = (wide * factor[:, None]).to(tl.float16), factor
        else:
            pending = factor
    return tile, pending, applied


@triton.jit
def load_per_token(x: tl.tensor, span: tl.tuple, STRIDE: tl.constexpr) -> tl.tensor:
    first, count, rows = span
    return load_float(x + first * STRIDE + rows * STRIDE, rows < count)


@triton.jit
def decays(logs: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """From token j to token i, or 0 if j is later; from the chunk's start to each; from each to its end; and across it.

    Each is the exp of a difference of running sums. After a strong decay those are large, and their rounding would
    swamp a weak one. So each log is split into a multiple of 2⁻¹⁰, whose sums are exact, and the small rest.
    """
    logs = tl.where(logs < LEAST_LOG, LEAST_LOG, logs)
    coarse = tl.ceil(logs * 1024.0) / 1024.0
    high, low = tl.cumsum(coarse, 0), tl.cumsum(logs - coarse, 0)
    all_high, all_low = tl.sum(coarse), tl.sum(logs - coarse)
    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.exp(tl.where(rows[:, None] >= rows[None, :], between, -float("inf")))
    return between, tl.exp(high + low), tl.exp((all_high - high) + (all_low - low)), tl.exp(all_high + all_low)


@triton.jit
def state_span(
    slot: tl.tensor, head: tl.tensor, channels: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """The rows of a head's state, for `load_tile` and `store_tile`. Slot -1 has none."""
    return (slot * HEADS + head) * DIM, tl.where(slot >= 0, DIM, 0), channels
