"""What `rope`, `write_kv`, `rope_and_cache` and `rope_and_attend` accept."""

from typing import NamedTuple

from tilewright.ops._common.operands import (
    require_axes,
    require_dtype,
    require_floats,
    require_indices,
    require_number,
    require_shape,
)
from tilewright.ops._common.overlap import require_separate
from tilewright.ops.attention import contract as attention
from tilewright.ops.norm.contract import Norm, check_fused, norm_weight
from tilewright.runtime.faults import Fault
from tilewright.spec import FP8, Tensor, dtype_of

SLOT_FAULTS = {
    op: Fault(f"{op}: a position, its page in block_table, or a slot is neither -1 nor inside the cache")
    for op in ("write_kv", "rope_and_cache")
}
OUT_OF_PLACE = Fault(
    "rope_and_attend: a kv_len or a page of the block table is out of range, or the positions do not lead up to kv_len"
)


class KVCache(NamedTuple):
    """Where keys and values go. With neither a table nor slots, sequence `b` has one page, which is page `b`."""

    keys: Tensor
    values: Tensor
    block_table: Tensor | None
    slots: Tensor | None

    @property
    def capacity(self) -> int:
        """How many positions a sequence has, or with `slots`, how many of those there are."""
        if self.slots is not None:
            return self.keys.shape[0] * self.keys.shape[1]
        return self.keys.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    def require_separate(self, op: str, **inputs: Tensor | None) -> None:
        inputs |= {"block_table": self.block_table, "slots": self.slots}
        require_separate(op, {"k_cache": self.keys, "v_cache": self.values}, inputs)


class Norms(NamedTuple):
    """Those of each head, under the names of their arguments."""

    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None

    def weights(self) -> dict[str, Tensor | None]:
        named = zip(("q_norm", "k_norm", "v_norm"), self, strict=True)
        return {f"{name}.weight": norm_weight("rope_and_cache", name, norm) for name, norm in named}


class Fusions(NamedTuple):
    """The options of `rope_and_cache` that `rope_and_attend` takes."""

    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    k_eq_v: bool = False
    scale: float = 1.0

    @property
    def norms(self) -> Norms:
        return Norms(self.q_norm, self.k_norm, self.v_norm)


class Scoring(NamedTuple):
    """And those of `attention`."""

    window: int | None = None
    softcap: float | None = None
    scale: float | None = None
    sinks: Tensor | None = None


def query_heads(qkv: Tensor, k_cache: Tensor, k_eq_v: bool) -> int:
    return qkv.shape[2] // k_cache.shape[3] - (1 if k_eq_v else 2) * k_cache.shape[2]


def check_rope(x: Tensor, positions: Tensor, inv_freq: Tensor, norm: Norm | None, scale: float) -> None:
    require_floats("rope", x=x)
    require_axes("rope", "batch, length, heads, dim", x=x)
    _check_positions("rope", positions, x)
    _check_rotation("rope", inv_freq, scale, x.shape[3])
    check_fused("rope", "norm", norm, x.shape[3])


def check_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor | None,
    block_table: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    """Returns the positions. Slots leave them unused, and stand in for them."""
    if positions is None and slots is None:
        raise TypeError("write_kv: needs positions or slots, to say where each token goes")
    require_floats("write_kv", k=k, v=v)
    require_axes("write_kv", "batch, length, kv_heads, dim", k=k)
    _check_caches("write_kv", KVCache(k_cache, v_cache, block_table, slots), k)
    require_shape("write_kv", (*k.shape[:2], *k_cache.shape[2:]), k=k, v=v)
    if positions is not None:
        _check_positions("write_kv", positions, k)
    return positions if slots is None else slots


def check_fusion(
    qkv: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    norms: Norms,
    k_eq_v: bool,
    scale: float,
    block_table: Tensor | None,
    slots: Tensor | None,
) -> None:
    op = "rope_and_cache"
    require_floats(op, qkv=qkv)
    require_axes(op, "batch, length, channels", qkv=qkv)
    _check_caches(op, KVCache(k_cache, v_cache, block_table, slots), qkv)
    kv_heads, dim = k_cache.shape[2:]
    if qkv.shape[2] % dim or query_heads(qkv, k_cache, k_eq_v) < 1:
        raise ValueError(
            f"{op}: for these caches qkv must have (heads + {'' if k_eq_v else '2 * '}{kv_heads}) * {dim} channels, "
            f"with at least one query head, got {qkv.shape[2]}"
        )
    _check_positions(op, positions, qkv)
    _check_rotation(op, inv_freq, scale, dim)
    check_fused(op, "q_norm", norms.q_norm, dim)
    check_fused(op, "k_norm", norms.k_norm, dim)
    check_fused(op, "v_norm", norms.v_norm, dim)


def check_attention(
    qkv: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_len: Tensor,
    fusions: Fusions,
    scoring: Scoring,
) -> Scoring:
    """Returns `scoring` in the plain types that back ends take."""
    op, (*_, k_eq_v, scale) = "rope_and_attend", fusions
    check_fusion(qkv, positions, inv_freq, k_cache, v_cache, fusions.norms, k_eq_v, scale, block_table, None)
    require_indices(op, kv_len=kv_len)
    require_shape(op, qkv.shape[:1], kv_len=kv_len)
    require_floats(op, sinks=scoring.sinks)
    require_shape(op, (query_heads(qkv, k_cache, k_eq_v),), sinks=scoring.sinks)
    return Scoring(*attention.check_options(op, k_cache, True, *scoring[:3])[1:], scoring.sinks)


def _check_positions(op: str, positions: Tensor, x: Tensor) -> None:
    require_indices(op, positions=positions)
    batch, length = x.shape[:2]
    if positions.shape != ((length,) if positions.ndim == 1 else (batch, length)):
        raise ValueError(f"{op}: positions must have shape {(batch, length)} or {(length,)}, got {(*positions.shape,)}")


def _check_rotation(op: str, inv_freq: Tensor, scale: float, dim: int) -> None:
    # A frequency that was cast to 16 bits along with its model is wrong by whole turns a few thousand tokens in.
    require_dtype(op, "float32", inv_freq=inv_freq)
    require_axes(op, "pairs", inv_freq=inv_freq)
    if 2 * inv_freq.shape[0] > dim:
        raise ValueError(f"{op}: inv_freq rotates {2 * inv_freq.shape[0]} channels, but a head has {dim}")
    require_number(op, "scale", scale)


def _check_caches(op: str, cache: KVCache, x: Tensor) -> None:
    (k_cache, v_cache, block_table, slots), (batch, length) = cache, x.shape[:2]
    if block_table is not None and slots is not None:
        raise ValueError(f"{op}: block_table and slots both say where the tokens go; pass only one")
    if not dtype_of(k_cache) == dtype_of(v_cache) == FP8:
        require_floats(op, k_cache=k_cache, v_cache=v_cache)
    axes = "batch, capacity" if block_table is None and slots is None else "pool, page_size"
    require_axes(op, f"{axes}, kv_heads, dim", k_cache=k_cache)
    if k_cache.shape[2] == 0 or k_cache.shape[3] == 0:
        raise ValueError(f"{op}: k_cache must have at least one head and one channel, got {tuple(k_cache.shape)}")
    if slots is not None:
        require_indices(op, slots=slots)
        require_shape(op, (batch, length), slots=slots)
    elif block_table is None:
        require_shape(op, (batch, *k_cache.shape[1:]), k_cache=k_cache)
    else:
        attention.check_table(op, block_table, "batch", batch)
    require_shape(op, k_cache.shape, v_cache=v_cache)
