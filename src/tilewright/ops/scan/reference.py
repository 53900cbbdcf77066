"""The recurrences a token at a time, in plain array code."""

from tilewright.ops._common.array_api import arange, cast, full_precision, namespace, widened
from tilewright.ops._common.operands import autocast
from tilewright.ops._common.sequences import counts, over_sequences
from tilewright.ops.scan import contract
from tilewright.spec import Tensor, dtype_of

__all__ = ["gated_delta_rule"]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    offsets: Tensor | None = None,
) -> Tensor:
    q, k, v = autocast(q, k, v)
    factor = contract.check("gated_delta_rule", q, k, v, log_decay, beta, scale, initial_state, offsets)
    outputs = delta_rule(
        q, k, v, log_decay, beta, initial_state, offsets, factor, bool(normalize_qk), bool(return_state)
    )
    return tuple(outputs) if return_state else outputs[0]


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    offsets: Tensor | None,
    scale: float,
    normalize_qk: bool,
    return_state: bool,
    *,
    corrects: bool = True,
) -> list[Tensor]:
    xp, dtype = namespace(v), dtype_of(v)
    q, k, v, log_decay, beta, state = widened(q, k, v, log_decay, beta, initial_state)
    if state is None:
        sequences, _ = counts(v, offsets)
        state = xp.zeros((sequences, v.shape[-2], k.shape[-1], v.shape[-1]), dtype=v.dtype, device=v.device)
    if offsets is not None:
        # Otherwise a NaN in a token of no sequence would reach that token's gradients.
        token = arange(v.shape[0], v)[:, None]
        is_used = (offsets[0] <= token) & (token < offsets[-1])
        q, k = (xp.where(is_used[..., None], x, xp.zeros_like(x)) for x in (q, k))
        log_decay = xp.where(is_used, log_decay, xp.zeros_like(log_decay))
    q, k = (for_value_heads(unit(x) if normalize_qk else x, v.shape[-2]) for x in (q, k))
    out, state = scan(scale * q, k, v, log_decay, beta, state, offsets, corrects=corrects)
    return [cast(out, dtype), state][: 1 + return_state]


def unit(x: Tensor) -> Tensor:
    xp = namespace(x)
    return x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + contract.NORMALIZE_EPS)


def for_value_heads(x: Tensor, value_heads: int, tiled: bool = False) -> Tensor:
    """Value head h gets head `h // (value_heads // heads)`, or if `tiled`, head `h % heads`."""
    heads = x.shape[-2]
    return x[..., [h % heads if tiled else h * heads // value_heads for h in range(value_heads)], :]


def scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, offsets: Tensor | None,
    *, corrects: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """On widened operands, with a head of q and k for each of v. The delta rule `corrects`, and Mamba-2 does not."""
    xp = namespace(v)

    def batched(v: Tensor, q: Tensor, k: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [v[:, :0]]
        for t in range(v.shape[1]):
            state, value = decay[:, t, :, None, None] * state, v[:, t, :, None]
            update = value - k[:, t, :, None] @ state if corrects else value
            state = state + k[:, t, :, :, None] * (beta[:, t, :, None, None] * update)
            outputs.append((q[:, t, :, None] @ state)[:, None, :, 0])
        return xp.concat(outputs, axis=1), state

    with full_precision(v):
        return over_sequences(batched, [v, q, k, xp.exp(log_decay), beta], state, offsets)
