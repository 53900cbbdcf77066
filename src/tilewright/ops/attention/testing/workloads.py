"""What `tilewright bench attention` times."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import Data, Workload, given, normal
from tilewright.ops.attention.testing import baselines

_SDPA = {"SDPA flash": baselines.sdpa("FLASH_ATTENTION"), "cuDNN": baselines.sdpa("CUDNN_ATTENTION")}


def _arrays(queries: tuple[int, ...], keys: tuple[int, ...], heads: int, kv_heads: int, dim: int) -> dict[str, Any]:
    kv = normal((*keys, kv_heads, dim), "bfloat16")
    return {"q": normal((*queries, heads, dim), "bfloat16"), "k": kv, "v": kv}


def _decode(batch: int, kv: int, heads: int, kv_heads: int, dim: int, page: int | None = None) -> Workload:
    name = f"decode attention, {batch}×{kv} keys, {heads}/{kv_heads} heads of {dim}"
    arguments = _arrays((batch, 1), (batch, kv) if page is None else (batch * kv // page, page), heads, kv_heads, dim)
    if page is not None:
        table = Data((batch, kv // page), "int32", lambda rng: rng.permutation(batch * kv // page))
        name, arguments = f"{name}, pages of {page}", arguments | {"block_table": table, "kv_len": given([kv] * batch)}
    return Workload(
        "attention",
        name,
        arguments,
        moved_bytes=4 * batch * dim * (kv * kv_heads + heads),
        flops=4 * batch * kv * heads * dim,
        peers=_SDPA if page is None else {"contiguous": baselines.contiguous},
    )


def _prefill(
    batch: int, length: int, heads: int, kv_heads: int, dim: int, *, window: int | None = None, backward: bool = False
) -> Workload:
    name = f"causal prefill, {f'{batch}×' * (batch > 1)}{length} tokens, {heads}/{kv_heads} heads of {dim}"
    arguments = _arrays((batch, length), (batch, length), heads, kv_heads, dim) | {"causal": True}
    pairs = length * length // 2
    if window is not None:
        name, arguments = f"{name}, window {window}", arguments | {"window": window}
        pairs -= (length - window) ** 2 // 2
    return Workload(
        "attention",
        name + ", with backward" * backward,
        arguments,
        moved_bytes=(12 if backward else 4) * batch * length * dim * (kv_heads + heads),
        # Two matmuls forward, and the five that a backward pass cannot do without.
        flops=(14 if backward else 4) * batch * pairs * heads * dim,
        peers=_SDPA if window is None else {"FlexAttention": baselines.flex},
        backward=backward,
    )


def _packed(lengths: list[int], spare_offsets: int, heads: int, kv_heads: int, dim: int) -> Workload:
    total, offsets = sum(lengths), given(np.cumsum([0, *lengths, *[0] * spare_offsets]))
    packing = {"q_offsets": offsets, "kv_offsets": offsets, "max_q_len": total, "max_kv_len": total, "causal": True}
    return Workload(
        "attention_packed",
        f"{total} tokens in {len(lengths)} sequences and {spare_offsets} empty ones, "
        f"{heads}/{kv_heads} heads of {dim}, with backward",
        _arrays((total,), (total,), heads, kv_heads, dim) | packing,
        flops=7 * sum(length * length for length in lengths) * heads * dim,
        backward=True,
    )


WORKLOADS = [
    _decode(1, 32768, 32, 8, 128),
    _decode(1, 32768, 8, 4, 256),
    _decode(32, 4096, 32, 8, 128),
    _decode(1, 32768, 32, 8, 128, page=16),
    _decode(32, 4096, 32, 8, 128, page=16),
    _prefill(1, 8192, 32, 8, 128),
    _prefill(1, 8192, 16, 8, 256),
    _prefill(1, 8192, 32, 8, 128, window=1024),
    _prefill(1, 8192, 32, 8, 128, backward=True),
    _prefill(1, 8192, 16, 8, 256, backward=True),
    _prefill(4, 2048, 32, 8, 64, backward=True),
    # Ten times the length, for the peak memory.
    _prefill(1, 3200, 32, 8, 128, backward=True),
    _prefill(1, 32000, 32, 8, 128, backward=True),
    _packed([2048] * 4, 8188, 32, 8, 64),
]
