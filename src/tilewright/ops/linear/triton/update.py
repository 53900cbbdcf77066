"""A low-rank update that a GEMV adds to its sums, before the norm's divisor. `ops/lora` makes it.

A kernel takes `update_arguments`, and hands them on as one tuple. With no update they are None, and compile to nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.spec import next_power_of_two

# Up to this rank, a program holds its part of the update in registers.
MOST_RANK = 256


def update_arguments(update: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """From float32 `low` (rows, rank), `b` (adapters, rank, n) and each row's adapter, all contiguous, or nothing."""
    return (*update, len(update[1])) if update else (None,) * 4


def update_constants(update: Sequence[torch.Tensor]) -> dict[str, Any]:
    rank, width = update[1].shape[1:] if update else (0, 0)
    return {"RANK": rank, "BLOCK_R": next_power_of_two(rank), "B_WIDTH": width}


@triton.jit
def load_update(
    update: tl.tuple, row: tl.tensor, n: tl.tensor, in_n: tl.tensor, first_rank: tl.tensor, BLOCK_R: tl.constexpr,
    RANK: tl.constexpr, B_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Tiles whose product, summed over axis 0, is the update of the weight's rows `n`. A row with none has zeros."""
    low, b, adapters, count = update
    ranks = first_rank + tl.arange(0, BLOCK_R)[:, None]
    adapter = tl.minimum(tl.maximum(tl.load(adapters + row, mask=count > 1, other=0), 0), count - 1).to(tl.int64)
    in_ranks = ranks < RANK
    weights = tl.load(b + (adapter * RANK + ranks) * B_WIDTH + n, mask=in_ranks & in_n, other=0.0)
    return tl.load(low + row * RANK + ranks, mask=in_ranks, other=0.0), weights
