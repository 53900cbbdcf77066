"""Binds the exchange's Triton kernels to torch. Neither op has a derivative."""

import torch

from tilewright.ops.exchange.triton.plan import empty_plan
from tilewright.ops.exchange.triton.plan import plan as _run_plan
from tilewright.ops.moe.triton.combine import sum_routes
from tilewright.runtime.triton.binding import bind


def _run_sums(rows: torch.Tensor, slots: torch.Tensor, scale: float) -> torch.Tensor:
    return sum_routes(rows, slots, None, scale=scale)


plan = bind("exchange_plan", _run_plan, fake=empty_plan)
sums = bind("exchange_sums", _run_sums, fake=lambda rows, slots, _: rows.new_empty((*slots.shape[:-1], rows.shape[1])))
