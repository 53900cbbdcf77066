"""Brings q, k, v and dout into the forms that attention's kernels load quickly.

Triton compiles a kernel again when a stride stops being a multiple of 16, which a new length can cause, and loads
element by element when it is none. So strides are hidden from it, and the kernels are told what divides them all.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.ops.attention.triton_tiles import addresses, load_rows, operand
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.chaining import chained, wait_for_inputs
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import with_adjacent_channels
from tilewright.spec import ceil_div, next_power_of_two

_WIDEST_LOAD = 16  # bytes


class Operands(NamedTuple):
    tensors: list[torch.Tensor]
    strides: list[int]  # of each tensor's item, token and head
    dim: int  # with any padding
    alignment: int  # in elements; divides every stride


def stride_names(*tensors: str) -> list[str]:
    """A kernel's parameters for `Operands.strides`."""
    return [f"{name}_{stride}" for name in tensors for stride in ("item_stride", "stride", "head_stride")]


@triton.jit(do_not_specialize=[*stride_names("x"), "tokens", "row_count"])
def pad_heads(
    x: tl.tensor,
    padded: tl.tensor,
    x_item_stride: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    tokens: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    source = operand(x, x_item_stride, x_stride, x_head_stride, 1)
    starts, in_rows = addresses(source, rows // HEADS // tokens, rows // HEADS % tokens, rows % HEADS), rows < row_count
    channels = tl.arange(0, CHANNELS)[None, :]
    wait_for_inputs(CHAINED)
    tile = load_rows((starts, in_rows), 0, DIM, CHANNELS)
    tl.store(padded + rows[:, None] * PADDED + channels, tile, mask=in_rows[:, None] & (channels < PADDED))


def operands(*given: torch.Tensor, are_reread: bool) -> Operands:
    """Where each row is read many times, it pays to copy rows that are not aligned, and to pad them with zeros."""
    tensors = [with_adjacent_channels(x) for x in given]
    dim, widest = tensors[0].shape[3], _WIDEST_LOAD // tensors[0].element_size()
    if are_reread:
        dim = ceil_div(dim, widest) * widest
        tensors = [x if x.shape[3] == dim and _is_aligned(x) else _padded(x, dim) for x in tensors]
    strides = [stride for x in tensors for stride in x.stride()[:3]]
    return Operands(tensors, strides, dim, math.gcd(widest, *strides))


def _is_aligned(x: torch.Tensor) -> bool:
    return math.gcd(x.data_ptr(), math.gcd(*x.stride()[:3]) * x.element_size()) % _WIDEST_LOAD == 0


def _padded(x: torch.Tensor, dim: int) -> torch.Tensor:
    batch, tokens, heads, given_dim = x.shape
    padded, row_count, channels = (
        new_output(x, (batch, tokens, heads, dim)),
        batch * tokens * heads,
        next_power_of_two(dim),
    )
    rows = max(1024 // channels, 1)
    launch(
        pad_heads, ceil_div(row_count, rows), x, padded, *x.stride()[:3], tokens, row_count,
        HEADS=heads, DIM=given_dim, PADDED=dim, ROWS=rows, CHANNELS=channels, **chained(x.device),
    )  # fmt: skip
    return padded


def descriptors_of(wanted: bool, step: int, channels: int, *tensors: torch.Tensor) -> list[TensorDescriptor | None]:
    """For `load_whole`: one for each tensor, or None for each unless the tensor memory accelerator can read all."""
    if wanted and all(_is_aligned(x) and min(x.stride()) > 0 and x.stride(3) == 1 and x.numel() > 0 for x in tensors):
        return [TensorDescriptor.from_tensor(x, [1, step, 1, channels]) for x in tensors]
    return [None] * len(tensors)
