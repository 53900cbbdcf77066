"""The exchange's plan and sums in plain array code."""

from tilewright.ops._common.array_api import arange, cast, namespace, working_dtype
from tilewright.ops.exchange import contract
from tilewright.ops.moe import reference as moe_reference
from tilewright.spec import Tensor, dtype_of

__all__ = ["exchange_plan", "exchange_sums"]


def exchange_plan(
    experts: Tensor, weights: Tensor, words: Tensor, ranks: int, share: int, digest: int, flag: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    contract.check_plan(experts, weights, ranks, share)
    return plan(experts, weights, words, ranks, share, digest, flag)


def exchange_sums(rows: Tensor, slots: Tensor, scale: float) -> Tensor:
    contract.check_sums(rows, slots)
    return sums(rows, slots, scale)


def plan(
    experts: Tensor, weights: Tensor, words: Tensor, ranks: int, share: int, digest: int, flag: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    xp, (count, top_k), owners = namespace(experts), experts.shape, arange(ranks, experts)
    hits = xp.sum((experts // share)[..., None] == owners, axis=1)
    slots, tokens, offsets = moe_reference.dispatch(xp.where(hits > 0, owners, -1), ranks)
    tokens, same = tokens[: count * min(top_k, ranks)], xp.zeros_like(owners)
    fields = same + digest, same + flag, xp.sum(hits > 0, axis=0), xp.sum(hits, axis=0), same + xp.sum(words)

    row_owners = xp.searchsorted(cast(offsets[1:], "int64"), arange(len(tokens), tokens), side="right")
    local = experts[tokens] - share * row_owners[:, None]
    local = cast(xp.where((local >= 0) & (local < share), local, -1), dtype_of(weights))
    choices = xp.where(tokens[:, None] >= 0, xp.concat([weights[tokens], local], axis=1), 0)
    return xp.stack(fields, axis=1), slots, tokens, choices


def sums(rows: Tensor, slots: Tensor, scale: float) -> Tensor:
    return moe_reference.combine(rows, slots, scale * cast(slots >= 0, working_dtype(rows)))
