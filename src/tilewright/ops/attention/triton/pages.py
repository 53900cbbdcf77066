"""How attention's kernels read a block table. A *gap* is a page that is not in the pool: -1, or a bad one."""

import triton
import triton.language as tl

from tilewright.ops.attention import contract

FAULT = tl.constexpr(contract.OUT_OF_RANGE.code)


@triton.jit
def page_of(table_row: tl.tensor, key: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """-1 from `stop` on."""
    return tl.load(table_row + key // PAGE, mask=key < stop, other=-1)


@triton.jit
def is_in_pool(page: tl.tensor, pool: tl.tensor) -> tl.tensor:
    return (page >= 0) & (page < pool)


@triton.jit
def is_bad(page: tl.tensor, pool: tl.tensor) -> tl.tensor:
    return (page < -1) | (page >= pool)


@triton.jit
def prefetch_row(table_row: tl.tensor, pages: tl.tensor) -> None:
    """Which page comes first depends on the length. This fetches the row meanwhile, on NVIDIA only."""
    entries = table_row + tl.minimum(8 * tl.arange(0, 128), pages - 1)
    if pages > 0:
        tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [entries], tl.int32, is_pure=False, pack=1)
