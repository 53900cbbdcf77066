"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def fla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    normalize_qk: bool = False,
    offsets: Tensor | None = None,
) -> Callable[[], Any]:
    """flash-linear-attention's chunked kernels, which take packed sequences as a batch of one."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    operands = [x if offsets is None else x[None] for x in (q, k, v, log_decay, beta)]

    def run() -> Tensor:
        out, _ = chunk_gated_delta_rule(*operands, use_qk_l2norm_in_kernel=normalize_qk, cu_seqlens=offsets)
        return out.view(v.shape)

    return run
