"""What the GEMMs that move their tiles by TMA share."""

import torch
import triton
import triton.language as tl

_LONGEST_TMA_AXIS = 2**30


def suit_tma(*tensors: torch.Tensor) -> bool:
    """Whether each has adjacent elements on its last axis, and rows that start and end at multiples of 16 bytes."""
    return all(
        x.stride(-1) == 1
        and x.data_ptr() % 16 == 0
        and all(0 < size <= _LONGEST_TMA_AXIS for size in x.shape)
        and all(step > 0 and step * x.element_size() % 16 == 0 for step in (*x.stride()[:-1], x.shape[-1]))
        for x in tensors
    )


@triton.jit
def subtiles(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and right halves. A store passes through shared memory, where the stages leave room for half a tile."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
