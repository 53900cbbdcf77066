"""How attention's kernels read a block table. A *gap* is a page that is not in the pool: -1, or a bad one."""

import triton
import triton.language as tl

from tilewright.ops.attention import contract

FAULT = tl.constexpr(contract.OUT_OF_RANGE.code)
# One warp's threads, so that a scan needs no barrier.
SCAN_LANES = tl.constexpr(32)


@triton.jit
def page_of(table_row: tl.tensor, key: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """-1 from `stop` on."""
    return tl.load(table_row + tl.cast(key, tl.uint32) // PAGE, mask=key < stop, other=-1)


@triton.jit
def slot_of(key: tl.tensor, PAGE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Where a run of keys starts in its page. It compiles to 0 where a page is one run."""
    return (tl.cast(key, tl.uint32) // RUN % (PAGE // RUN) * RUN).to(tl.int32)


@triton.jit
def is_in_pool(page: tl.tensor, pool: tl.tensor) -> tl.tensor:
    return (page >= 0) & (page < pool)


@triton.jit
def is_bad(page: tl.tensor, pool: tl.tensor) -> tl.tensor:
    return (page < -1) | (page >= pool)


@triton.jit
def find_gaps(
    table_row: tl.tensor, span: tl.tuple, pool: tl.tensor, lanes: tl.tensor, flag: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """1 if any key of `span` is in a gap, and else 0. Sets the flag for a bad page, and leaves the entries in L1."""
    end, worst = tl.where(span[0] < span[1], (span[1] + PAGE - 1) // PAGE, 0), 0 * lanes
    for first in range(span[0] // PAGE, end, 4 * SCAN_LANES):
        for step in tl.static_range(4):
            entries = first + step * SCAN_LANES + lanes
            pages = tl.load(table_row + tl.minimum(entries, end - 1))
            worst = tl.maximum(worst, (pages == -1).to(tl.int32) + 2 * is_bad(pages, pool).to(tl.int32))
    found = tl.max(worst, axis=0)
    tl.store(flag, FAULT, mask=found == 2)
    return tl.minimum(found, 1)


@triton.jit
def prefetch_row(table_row: tl.tensor, pages: tl.tensor) -> None:
    """Which page comes first depends on the length. This fetches the row meanwhile, on NVIDIA only."""
    entries = table_row + tl.minimum(8 * tl.arange(0, 128), pages - 1)
    if pages > 0:
        tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [entries], tl.int32, is_pure=False, pack=1)
