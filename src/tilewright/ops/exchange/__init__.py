"""What one rank works out around the all-to-alls of expert parallelism. `tw.nn.MoE` is the public face."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.operands import common_backend
from tilewright.ops.exchange import contract
from tilewright.spec import Tensor

__all__ = ["exchange_plan", "exchange_sums"]


def exchange_plan(
    experts: Tensor, weights: Tensor, words: Tensor, ranks: int, share: int, digest: int, flag: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Lists each token once for each rank that holds any of its `experts`, by rank and then in order.

    `experts` and `weights` are `(tokens, top_k)`, and rank r holds the r-th `share` of the experts. The results:

    - `header`, int64: for each rank, `digest`, `flag`, its rows, its routes, and the sum of the integers `words`.
    - `slots`, `(tokens, ranks)`: the row of each token for each rank, or -1.
    - `tokens`: each row's token. There are rows for the worst case, and the spare ones have -1.
    - `choices`: each row's weights, and then its experts' numbers on its rank, or -1. Spare rows have zeros.
    """
    backend = common_backend("exchange_plan", experts, weights, words)
    contract.check_plan(experts, weights, ranks, share)
    return kernels("exchange", backend).plan(experts, weights, words, ranks, share, digest, flag)


def exchange_sums(rows: Tensor, slots: Tensor, scale: float) -> Tensor:
    """`out[t] = scale * Σ_k rows[slots[t, k]]`, for slots of `exchange_plan`, with no derivative."""
    backend = common_backend("exchange_sums", rows, slots)
    contract.check_sums(rows, slots)
    return kernels("exchange", backend).sums(rows, slots, scale)
