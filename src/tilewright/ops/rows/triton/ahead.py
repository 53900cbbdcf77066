"""Asks for a scatter's rows while its indices are sorted, so that the sums find them in the L2 cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import target_of
from tilewright.spec import ceil_div, next_power_of_two


class Ahead(NamedTuple):
    """What to fetch. By default, nothing."""

    src: torch.Tensor | None = None
    dst: torch.Tensor | None = None
    rows: int = 0  # of src, from its first
    layout: tuple[int, ...] | None = None


class Plan(NamedTuple):
    most_bytes: int
    step_bytes: int


@launch_rule("triton.scatter_ahead")
def plan() -> Plan:
    return Plan(most_bytes=12 << 20, step_bytes=64)


def ahead_of(src: torch.Tensor, stride: int, dst: torch.Tensor) -> Ahead:
    """`src` is rows of adjacent elements, `stride` apart."""
    (rows, width), (most_bytes, step_bytes) = dst.shape, plan()
    if not (rows and step_bytes and dst.stride(1) == 1 and target_of(dst.device).capability):
        return Ahead()
    step = step_bytes // max(src.element_size(), dst.element_size())
    layout = width, stride, dst.stride(0), step, next_power_of_two(ceil_div(width - 1, step) + 1)
    return Ahead(src, dst, most_bytes // (width * (src.element_size() + dst.element_size())), layout)


@triton.jit
def fetch_ahead(src: tl.tensor, positions: tl.tensor, dst: tl.tensor, rows: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """All of `positions` and `rows` must exist."""
    width, src_stride, dst_stride, step = LAYOUT[0], LAYOUT[1], LAYOUT[2], LAYOUT[3]
    columns = tl.minimum(tl.arange(0, LAYOUT[4]) * step, width - 1)[None, :]
    _prefetch(src + positions.to(tl.int64)[:, None] * src_stride + columns)
    _prefetch(dst + rows.to(tl.int64)[:, None] * dst_stride + columns)


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
