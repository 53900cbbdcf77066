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

from tilewright.ops.attention.triton.tiles import addresses, load_rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import with_adjacent_channels
from tilewright.runtime.triton.pdl import release_and_wait, with_pdl
from tilewright.spec import ceil_div, next_power_of_two

_WIDEST_LOAD = 16  # bytes


class Operands(NamedTuple):
    tensors: list[torch.Tensor]
    strides: list[int]  # of each tensor's batch, token and head
    dims: tuple[int, int]  # of k and of v, with any padding
    alignment: int  # in elements; divides every stride


def stride_names(*tensors: str) -> list[str]:
    """A kernel's parameters for `Operands.strides`."""
    return [f"{name}_{stride}" for name in tensors for stride in ("batch_stride", "stride", "head_stride")]


@triton.jit(do_not_specialize=[*stride_names(*"xy"), "tokens", "num_rows"])
def pad_heads(
    x: tl.tensor,
    y: tl.tensor,  # of x's shape, or None
    padded_x: tl.tensor,
    padded_y: tl.tensor,
    x_batch_stride: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    y_batch_stride: tl.tensor,
    y_stride: tl.tensor,
    y_head_stride: tl.tensor,
    tokens: tl.tensor,
    num_rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    rows, channels = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    batch_idx, token, head, in_rows = rows // HEADS // tokens, rows // HEADS % tokens, rows % HEADS, rows < num_rows
    at, mask = rows[:, None] * PADDED + channels, in_rows[:, None] & (channels < PADDED)
    release_and_wait(USE_PDL)
    x_rows = addresses((x, x_batch_stride, x_stride, x_head_stride), batch_idx, token, head)
    tile = load_rows((x_rows, in_rows), 0, DIM, BLOCK_D)
    if y is not None:
        y_rows = addresses((y, y_batch_stride, y_stride, y_head_stride), batch_idx, token, head)
        tl.store(padded_y + at, load_rows((y_rows, in_rows), 0, DIM, BLOCK_D), mask=mask)
    tl.store(padded_x + at, tile, mask=mask)


def operands(*given: torch.Tensor, are_reread: bool) -> Operands:
    """Of q, k, v and perhaps dout. Where rows are read many times, it pays to align them and pad them with 0."""
    tensors = [with_adjacent_channels(x) for x in given]
    widest = _WIDEST_LOAD // tensors[1].element_size()
    if are_reread and tensors[1].shape == tensors[2].shape:
        tensors[::3], tensors[1:3] = _padded(tensors[::3], widest), _padded(tensors[1:3], widest)
    elif are_reread:
        tensors = [_padded([x], widest)[0] for x in tensors]
    strides = [stride for x in tensors for stride in x.stride()[:3]]
    return Operands(tensors, strides, (tensors[1].shape[3], tensors[2].shape[3]), math.gcd(widest, *strides))


def _is_aligned(x: torch.Tensor) -> bool:
    return math.gcd(x.data_ptr(), math.gcd(*x.stride()[:3]) * x.element_size()) % _WIDEST_LOAD == 0


def _padded(pair: list[torch.Tensor], multiple: int) -> list[torch.Tensor]:
    """One launch copies those of one or two tensors, of the same shape, that need it."""
    batch, tokens, heads, given_dim = pair[0].shape
    dim = ceil_div(given_dim, multiple) * multiple
    copies = [x if given_dim == dim and _is_aligned(x) else new_output(x, (batch, tokens, heads, dim)) for x in pair]
    if moves := [(x, copy) for x, copy in zip(pair, copies, strict=True) if copy is not x]:
        (x, padded_x), (y, padded_y) = [*moves, (None, None)][:2]
        num_rows, channels = batch * tokens * heads, next_power_of_two(dim)
        rows = max(1024 // channels, 1)
        launch(
            pad_heads, ceil_div(num_rows, rows), x, y, padded_x, padded_y,
            *moves[0][0].stride()[:3], *moves[-1][0].stride()[:3], tokens, num_rows,
            HEADS=heads, DIM=given_dim, PADDED=dim, BLOCK_M=rows, BLOCK_D=channels, **with_pdl(pair[0].device),
        )  # fmt: skip
    return copies


def tile_widths(k: torch.Tensor, v: torch.Tensor) -> tuple[int, int]:
    """BLOCK_D and BLOCK_V. A matmul takes no fewer channels."""
    return max(next_power_of_two(k.shape[-1]), 16), max(next_power_of_two(v.shape[-1]), 16)


def can_use_tma(*tensors: torch.Tensor) -> bool:
    """Whether TMA can read them all."""
    return all(_is_aligned(x) and min(x.stride()) > 0 and x.stride(3) == 1 and x.numel() > 0 for x in tensors)


def tma_descriptors(
    wanted: bool, step: int, widths: tuple[int, int], *tensors: torch.Tensor
) -> list[TensorDescriptor | None]:
    """For `load_tile`: one for each tensor, whose tiles have these `widths`, or None for each."""
    if wanted and can_use_tma(*tensors):
        return [TensorDescriptor.from_tensor(x, [1, step, 1, n]) for x, n in zip(tensors, widths, strict=True)]
    return [None] * len(tensors)
