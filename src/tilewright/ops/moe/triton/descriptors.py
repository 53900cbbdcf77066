"""Loads and stores by Hopper's tensor memory accelerator, which copies whole tiles while the program multiplies.

A descriptor of rows is ragged: each copy names its own end row, past which loads give 0 and stores are dropped. So a
tile never touches the next expert's rows.
"""

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.runtime.triton.numerics import rounded

_LONGEST_AXIS = 2**30


def can_describe(*tensors: torch.Tensor) -> bool:
    """Whether each has adjacent elements on its last axis, and rows that start and end at multiples of 16 bytes."""
    return all(
        x.stride(-1) == 1
        and x.data_ptr() % 16 == 0
        and all(0 < size <= _LONGEST_AXIS for size in x.shape)
        and all(step > 0 and step * x.element_size() % 16 == 0 for step in (*x.stride()[:-1], x.shape[-1]))
        for x in tensors
    )


def describe_rows(x: torch.Tensor, height: int, width: int) -> TensorDescriptor:
    return create_ragged_descriptor(x, [height, width])


def describe_stack(stack: torch.Tensor, height: int, width: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(stack, [1, height, width])


@triton.jit
def load_rows(rows: tl.tensor_descriptor, first: tl.tensor, end: tl.tensor, column: tl.tensor) -> tl.tensor:
    outer, inner, row = to_ragged_indices(first, end - first, 0)
    tile = rows.load([outer, inner, row, column])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def store_rows(
    rows: tl.tensor_descriptor, first: tl.tensor, end: tl.tensor, column: tl.tensor, tile: tl.tensor
) -> None:
    outer, inner, row = to_ragged_indices(first, end - first, 0)
    rows.store([outer, inner, row, column], rounded(tile, rows.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def left_and_right(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A store passes through shared memory, where the stages leave room for half a tile."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
