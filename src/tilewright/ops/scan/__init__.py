"""Linear recurrences on a matrix of state: the gated delta rule, and Mamba-2's scan, which lacks its correction."""

from tilewright.errors import UnsupportedError
from tilewright.ops._common.array_api import namespace
from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import autocast, common_backend
from tilewright.ops.scan import contract
from tilewright.spec import Tensor

__all__ = ["gated_delta_rule"]


@fast_path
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
    """For each token: `S = exp(log_decay) * S`, then `S += outer(k, beta * (v - k @ S))`, and `out = scale * q @ S`.

    q and k are (batch, length, heads, key_dim), v is (batch, length, value_heads, value_dim), and `log_decay` and
    `beta` are (batch, length, value_heads). Value head h reads head `h // (value_heads // heads)`. `scale` defaults to
    `key_dim ** -0.5`, and `normalize_qk` first divides q and k by `sqrt(Σ x² + 1e-6)`. The state is float32,
    (batch, value_heads, key_dim, value_dim), and starts at zero. With `offsets` there is no batch axis, sequence i
    is tokens `offsets[i]:offsets[i + 1]` with a state of its own, and tokens of no sequence give 0.
    Returns the output in v's dtype, or with `return_state` also the final state.
    """
    backend = common_backend("gated_delta_rule", q, k, v, log_decay, beta, optional=(initial_state, offsets))
    q, k, v = autocast(q, k, v)
    factor = contract.check("gated_delta_rule", q, k, v, log_decay, beta, scale, initial_state, offsets)
    outputs = kernels("scan", backend).delta_rule(
        q, k, v, log_decay, beta, initial_state, offsets, factor, bool(normalize_qk), bool(return_state)
    )
    return (outputs[0], outputs[1]) if return_state else outputs[0]


@fast_path
def mamba_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    *,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    offsets: Tensor | None = None,
) -> Tensor:
    """For each token: `S = exp(log_decay) * S + outer(k, v)`, and `out = q @ S`. Not public.

    The shapes are `gated_delta_rule`'s. In Mamba-2, q is C, k is B, and v is x times the step. This is for training:
    a model's inference goes through `mamba_mixer`.
    """
    backend = common_backend("mamba_scan", q, k, v, log_decay, optional=(initial_state, offsets))
    if backend not in ("triton", "reference"):
        raise UnsupportedError(f"mamba_scan has no {backend} kernel; it takes torch tensors")
    q, k, v = autocast(q, k, v)
    beta = namespace(log_decay).ones_like(log_decay)
    contract.check("mamba_scan", q, k, v, log_decay, beta, 1.0, initial_state, offsets)
    outputs = kernels("scan", backend).delta_rule(
        q, k, v, log_decay, beta, initial_state, offsets, 1.0, False, bool(return_state), corrects=False
    )
    return (outputs[0], outputs[1]) if return_state else outputs[0]
