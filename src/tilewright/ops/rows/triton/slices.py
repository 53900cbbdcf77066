"""Sums one long run of source rows in several programs, each of which takes a narrow slice of the columns.

A slice is narrow so that hundreds of its rows load at once. The programs share no sum, so none waits for another.
"""

import triton
import triton.language as tl

from tilewright.runtime.triton.numerics import load_float, store_float


@triton.jit
def add_slices(
    src: tl.tensor,
    order: tl.tensor,
    length: tl.tensor,
    target: tl.tensor,
    first_column: tl.tensor,
    end_column: tl.tensor,
    sharers: tl.tensor,
    SRC_STRIDE: tl.constexpr,
    DST_STEP: tl.constexpr,
    SLICE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Adds the rows that `order[:length]` names to the row at `target`: one in every `sharers` slices of it."""
    lanes = tl.arange(0, DEPTH)[:, None]
    for part in range(tl.cdiv(end_column - first_column, sharers * SLICE)):
        columns = first_column + part * sharers * SLICE + tl.arange(0, SLICE)[None, :]
        place, inside = target + columns.to(tl.int64) * DST_STEP, columns < end_column
        before, sums = load_float(place, inside), tl.zeros((DEPTH, SLICE), tl.float32)
        rows = tl.load(order + lanes, mask=lanes < length, other=0)
        for done in range(0, length, DEPTH):
            values = tl.load(src + rows * SRC_STRIDE + columns, mask=(done + lanes < length) & inside, other=0.0)
            rows = tl.load(order + done + DEPTH + lanes, mask=done + DEPTH + lanes < length, other=0)
            sums += values.to(tl.float32)
        store_float(place, before + tl.sum(sums, axis=0, keep_dims=True), inside)
