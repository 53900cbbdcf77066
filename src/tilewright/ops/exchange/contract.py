"""What the exchange's plan and sums accept."""

from tilewright.ops._common.operands import require_axes, require_count, require_floats, require_indices, require_shape
from tilewright.spec import Tensor


def check_plan(experts: Tensor, weights: Tensor, ranks: int, share: int) -> None:
    op = "exchange_plan"
    require_indices(op, experts=experts)
    require_floats(op, weights=weights)
    require_axes(op, "tokens, top_k", experts=experts)
    require_shape(op, experts.shape, weights=weights)
    require_count(op, "ranks", ranks, least=1)
    require_count(op, "share", share, least=1)


def check_sums(rows: Tensor, slots: Tensor) -> None:
    op = "exchange_sums"
    require_floats(op, rows=rows)
    require_indices(op, slots=slots)
    require_axes(op, "rows, width", rows=rows)
    require_axes(op, "..., ranks", slots=slots)
