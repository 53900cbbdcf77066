"""What `gated_delta_rule` and `mamba_scan` accept."""

from tilewright.ops._common.operands import (
    require_dtype,
    require_floats,
    require_number,
    require_same_dtype,
    require_shape,
)
from tilewright.ops._common.sequences import count_sequences
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

# A kernel holds a column of the state in registers.
MAX_KEY_DIM = 256
NORMALIZE_EPS = 1e-6
BAD_SLOT = Fault("a slot of a recurrent state is neither -1 nor inside the pool")


def check(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    offsets: Tensor | None,
) -> float:
    """Returns the scale."""
    require_floats(op, q=q, k=k, v=v, log_decay=log_decay, beta=beta)
    require_same_dtype(op, q=q, k=k, v=v)
    sequences = count_sequences(op, "heads, dim", offsets, q=q, k=k, v=v)
    (*tokens, heads, key_dim), (value_heads, value_dim) = q.shape, v.shape[-2:]
    require_shape(op, q.shape, k=k)
    require_shape(op, (*tokens, value_heads, value_dim), v=v)
    require_shape(op, (*tokens, value_heads), log_decay=log_decay, beta=beta)
    check_heads(op, heads, value_heads, key_dim)
    require_dtype(op, "float32", initial_state=initial_state)
    require_shape(op, (sequences, value_heads, key_dim, value_dim), initial_state=initial_state)
    if scale is None:
        return key_dim**-0.5
    require_number(op, "scale", scale)
    return float(scale)


def check_heads(op: str, heads: int, value_heads: int, key_dim: int) -> None:
    if heads == 0 or value_heads % heads:
        raise ValueError(f"{op}: the {value_heads} value heads must be a multiple of the {heads} heads of q and k")
    if not 1 <= key_dim <= MAX_KEY_DIM:
        raise ValueError(f"{op}: a head of q and k must have from 1 to {MAX_KEY_DIM} channels, got {key_dim}")
