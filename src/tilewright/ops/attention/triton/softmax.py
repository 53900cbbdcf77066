"""The forward pass's two loops over tiles of keys: the online softmax, with scores in base 2.

A *state* is, for each row, acc = Σ 2^(s - top) v, the largest score `top`, and total = Σ 2^(s - top). A tile that
raises `top` shrinks the other two. `inner_tiles` takes tiles that all exist, and `masked_tiles` any, in pages too.
"""

import triton
import triton.language as tl

from tilewright.ops.attention import contract
from tilewright.ops.attention.triton.tiles import capped, load_whole, within
from tilewright.runtime.triton.numerics import dot, rounded

_FAULT = tl.constexpr(contract.OUT_OF_RANGE.code)


@triton.jit
def _accumulate(
    state: tl.tuple, powers: tl.tensor, new_top: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    acc, top, total = state
    shrink = tl.exp2(top - new_top)
    acc = dot(rounded(powers, values.dtype), values, acc * shrink[:, None], PRECISION)
    return acc, new_top, total * shrink + tl.sum(powers, axis=1)


@triton.jit
def inner_tiles(
    state: tl.tuple,
    queries: tl.tensor,
    sources: tl.tuple,
    place: tl.tuple,
    ranges: tl.tuple,
    scale: float,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    k, v, k_tiles, v_tiles = sources
    item, kv_first, kv_head = place
    bounds, span, shared = ranges
    CHANNELS: tl.constexpr = queries.shape[1]
    acc, top, total = state
    for first in range(span[0], span[1], KEYS):
        keys = load_whole(k, k_tiles, (item, kv_first + first, kv_head), KEYS, DIM, CHANNELS)
        scores, factor = capped(dot(queries, keys.T, None, PRECISION), scale, softcap)
        if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
            if (first < shared[0]) | (first + KEYS > shared[1]):
                scores = tl.where(within(first + tl.arange(0, KEYS), bounds), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1) * factor)
        powers = tl.exp2(scores * factor - new_top[:, None])
        values = load_whole(v, v_tiles, (item, kv_first + first, kv_head), KEYS, DIM, CHANNELS)
        acc, top, total = _accumulate((acc, top, total), powers, new_top, values, PRECISION)
    return acc, top, total


@triton.jit
def _spread(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Each value, TIMES in a row."""
    return tl.broadcast_to(values[:, None], (values.shape[0], TIMES)).reshape(values.shape[0] * TIMES)


@triton.jit
def masked_tiles(
    state: tl.tuple,
    queries: tl.tensor,
    source: tl.tuple,
    paging: tl.tuple,
    bounds: tl.tuple,
    span: tl.tuple,
    scale: float,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Tiles from `start` to `stop`, which read no key before `lowest`. Each row keeps those within its `bounds`."""
    k, v, k_stride, v_stride = source
    table, table_row, pool, k_page_stride, v_page_stride, flag = paging
    start, stop, lowest = span
    channels = tl.arange(0, queries.shape[1])[None, :]
    acc, top, total = state
    # A run of keys lies in one page, so its page is looked up, checked and turned into an address once.
    RUN: tl.constexpr = KEYS if table is None else min(PAGE & -PAGE, KEYS)
    lanes = tl.arange(0, KEYS)
    k += (lanes % RUN).to(tl.int64)[:, None] * k_stride + channels
    v += (lanes % RUN).to(tl.int64)[:, None] * v_stride + channels
    bad_pages = tl.zeros((KEYS // RUN,), tl.int1)
    for first in tl.range(start, stop, KEYS, num_stages=STAGES):
        indices = first + lanes
        present = indices < stop
        if table is None:
            k_rows, v_rows = tl.cast(first, tl.int64) * k_stride, tl.cast(first, tl.int64) * v_stride
        else:
            runs = first // RUN + tl.arange(0, KEYS // RUN)
            pages = tl.load(table + table_row + runs // (PAGE // RUN), mask=runs * RUN < stop, other=-1)
            bad_pages |= (pages < -1) | (pages >= pool)
            pages = _spread(tl.where(pages < pool, pages, -1), RUN)
            present &= (indices >= lowest) & (pages >= 0)
            pages = pages.to(tl.int64)[:, None]
            k_rows, v_rows = pages * k_page_stride, pages * v_page_stride
            if PAGE > RUN:
                slots = _spread(runs % (PAGE // RUN) * RUN, RUN).to(tl.int64)[:, None]
                k_rows, v_rows = k_rows + slots * k_stride, v_rows + slots * v_stride
        mask = present[:, None] & (channels < DIM)
        keys, values = tl.load(k + k_rows, mask=mask, other=0.0), tl.load(v + v_rows, mask=mask, other=0.0)
        scores, factor = capped(dot(queries, keys.T, None, PRECISION), scale, softcap)
        keep = present[None, :] & within(indices, bounds)
        scores = tl.where(keep, scores * factor, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        if CAREFUL:
            finite = tl.abs(values.to(tl.float32)) < float("inf")
            spoils = tl.min(finite.to(tl.int32), axis=1) == 0
            acc += tl.where(tl.max((keep & spoils[None, :]).to(tl.int32), axis=1) > 0, float("nan"), 0.0)[:, None]
            values = tl.where(finite, values, tl.zeros_like(values))
        acc, top, total = _accumulate((acc, top, total), tl.exp2(scores - new_top[:, None]), new_top, values, PRECISION)
    if table is not None:
        tl.store(flag, _FAULT, mask=tl.max(bad_pages.to(tl.int32)) > 0)
    return acc, top, total
