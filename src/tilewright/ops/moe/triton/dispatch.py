"""A stable counting sort of the routes by expert: slots[route] = offsets[e] + the number of earlier routes to expert e.

A program owns one expert and reads all the routes twice, from cache: to count those of lower experts, which gives
its offset, and to place its own. Few are its own, so it packs them as bits, 32 routes to a word, and scans and stores
by the word. No program waits for another, so it is one launch. Dropped and bad routes sort last, as one more
expert. There are fewer than 2^31 routes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.contract import BAD_EXPERT, SLOT_OF_BAD_EXPERT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch

_BAD_EXPERT, _SLOT_OF_BAD_EXPERT = tl.constexpr(BAD_EXPERT.code), tl.constexpr(SLOT_OF_BAD_EXPERT)


class Config(NamedTuple):
    block: int
    warps: int


@launch_rule("triton.moe_dispatch")
def config(many_routes: bool) -> Config:
    return Config(block=8192, warps=16) if many_routes else Config(block=1024, warps=4)


@triton.jit
def _load_experts(experts: tl.tensor, start: tl.tensor, routes: tl.tensor, route_count: tl.tensor) -> tl.tensor:
    """-1 past the end. The count is not specialised, so only a load with no mask can be vectorised."""
    if start + routes.numel <= route_count:
        chosen = tl.load(experts + start + routes)
    else:
        chosen = tl.load(experts + start + routes, mask=routes < route_count - start, other=-1)
    return chosen


@triton.jit
def _lowest_bit(word: tl.tensor) -> tl.tensor:
    """Its position, which is the exponent of that bit alone as a float."""
    return ((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127


@triton.jit(do_not_specialize=["route_count"])
def moe_sort_routes(
    experts: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    offsets: tl.tensor,
    fault: tl.tensor,
    route_count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    words, bits = tl.arange(0, BLOCK // 32), tl.arange(0, 32)[None, :]
    block = 32 * words[:, None] + bits
    lower = tl.zeros(block.shape, tl.int32)
    for start in range(0, route_count, BLOCK):
        chosen = _load_experts(experts, start, block, route_count)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    next_row = tl.sum(lower)
    tl.store(offsets + expert, next_row)

    is_real = expert < EXPERTS
    for start in range(0, route_count, BLOCK):
        chosen = _load_experts(experts, start, block, route_count)
        if is_real:
            is_mine, bad = chosen == expert, tl.zeros_like(words)
        else:
            is_mine = ((chosen < 0) | (chosen >= EXPERTS)) & (block < route_count - start)
            bad = tl.sum((is_mine & (chosen != -1)).to(tl.int32) << bits, axis=1)
            tl.store(fault, _BAD_EXPERT, mask=tl.max((bad != 0).to(tl.int32)) > 0)
        pending = tl.sum(is_mine.to(tl.int32) << bits, axis=1)
        counts = tl.sum(is_mine.to(tl.int32), axis=1)
        rows = next_row + tl.cumsum(counts) - counts
        next_row += tl.sum(counts)
        for step in range(tl.max(counts)):
            routes = start + 32 * words + _lowest_bit(pending)
            slot = tl.where((bad & pending & -pending) != 0, _SLOT_OF_BAD_EXPERT, -1)
            tl.store(slots + routes, tl.where(is_real, rows + step, slot), mask=step < counts)
            tl.store(tokens + rows + step, tl.where(is_real, routes // TOP_K, -1), mask=step < counts)
            pending &= pending - 1


def sort_tokens(experts: torch.Tensor, num_experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns slots, tokens and offsets."""
    count, top_k = experts.numel(), max(experts.shape[-1], 1)
    slots, tokens, offsets = (
        new_output(experts, shape, torch.int32) for shape in (experts.shape, (count,), (num_experts + 1,))
    )
    block, warps = config(count > 2048)
    launch(
        moe_sort_routes, num_experts + 1,
        experts.contiguous(), slots, tokens, offsets, fault_flag(experts), count,
        EXPERTS=num_experts, TOP_K=top_k, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return slots, tokens, offsets
