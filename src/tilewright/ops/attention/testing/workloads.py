"""What `tilewright bench attention` times."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import Data, Workload, given, normal
from tilewright.ops.attention.testing import baselines
from tilewright.spec import FP8

_SDPA = {"SDPA flash": baselines.sdpa("FLASH_ATTENTION"), "cuDNN": baselines.sdpa("CUDNN_ATTENTION")}


def _arrays(queries: tuple[int, ...], keys: tuple[int, ...], heads: int, kv_heads: int, dim: int) -> dict[str, Any]:
    kv = normal((*keys, kv_heads, dim), "bfloat16")
    return {"q": normal((*queries, heads, dim), "bfloat16"), "k": kv, "v": kv}


def _shuffled_pages(batch: int, kv: int, page: int) -> dict[str, Data]:
    table = Data((batch, kv // page), "int32", lambda rng: rng.permutation(batch * kv // page))
    return {"block_table": table, "kv_len": given([kv] * batch)}


def _decode(batch: int, kv: int, heads: int, kv_heads: int, dim: int, page: int | None = None) -> Workload:
    name = f"decode attention, {batch}×{kv} keys, {heads}/{kv_heads} heads of {dim}"
    arguments = _arrays((batch, 1), (batch, kv) if page is None else (batch * kv // page, page), heads, kv_heads, dim)
    if page is not None:
        name, arguments = f"{name}, pages of {page}", arguments | _shuffled_pages(batch, kv, page)
    return Workload(
        "attention",
        name,
        arguments,
        moved_bytes=4 * batch * dim * (kv * kv_heads + heads),
        flops=4 * batch * kv * heads * dim,
        baselines=_SDPA if page is None else {"contiguous": baselines.contiguous},
    )


def _fp8_decode(kv: int, heads: int, kv_heads: int, dim: int, page: int = 64) -> Workload:
    pool = normal((kv // page, page, kv_heads, dim), FP8)
    return Workload(
        "attention",
        f"decode attention, 1×{kv} keys, {heads}/{kv_heads} heads of {dim}, pages of {page}, fp8 cache",
        {"q": normal((1, 1, heads, dim), "bfloat16"), "k": pool, "v": pool} | _shuffled_pages(1, kv, page),
        moved_bytes=2 * dim * (kv * kv_heads + 2 * heads),
        flops=4 * kv * heads * dim,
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
        baselines=_SDPA if window is None else {"FlexAttention": baselines.flex},
        backward=backward,
    )


def _paged_prefill(length: int, kv: int, heads: int, kv_heads: int, dim: int, page: int = 64) -> Workload:
    arrays = _arrays((1, length), (kv // page, page), heads, kv_heads, dim)
    return Workload(
        "attention",
        f"causal prefill, the last {length} of {kv} tokens, {heads}/{kv_heads} heads of {dim}, pages of {page}",
        arrays | _shuffled_pages(1, kv, page) | {"causal": True},
        moved_bytes=4 * dim * (kv * kv_heads + length * heads),
        flops=2 * length * (2 * kv - length) * heads * dim,
        baselines={"contiguous": baselines.contiguous},
    )


def _mixed_step(decodes: int, kv: int, tokens: int, heads: int, kv_heads: int, dim: int, page: int = 64) -> Workload:
    """Decodes over `kv` keys each, and a new prompt's chunk for the rest of the `tokens`."""
    chunk = tokens - decodes
    lengths = np.array([kv] * decodes + [chunk])
    is_used = np.arange(0, lengths.max(), page) < lengths[:, None]
    table = np.full(is_used.shape, -1)
    table[is_used] = np.random.default_rng(0).permutation(is_used.sum())
    offsets = {"q_offsets": given([*range(decodes + 1), tokens]), "kv_offsets": given(np.cumsum([0, *lengths]))}
    options = {"max_q_len": tokens, "max_kv_len": len(table[0]) * page, "block_table": given(table), "causal": True}
    return Workload(
        "attention_packed",
        f"{decodes} decodes of {kv} keys and a chunk of {chunk}, {heads}/{kv_heads} heads of {dim}, pages of {page}",
        _arrays((tokens,), (int(is_used.sum()), page), heads, kv_heads, dim) | offsets | options,
        moved_bytes=4 * dim * (int(lengths.sum()) * kv_heads + tokens * heads),
        flops=(4 * decodes * kv + 2 * chunk * chunk) * heads * dim,
        baselines={"contiguous": baselines.contiguous_step},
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
    # WebGPU has no baselines, so these stand beside the paged ones.
    _decode(1, 512, 32, 8, 128),
    _decode(256, 256, 32, 8, 128),
    _decode(1, 32768, 32, 8, 128, page=16),
    _decode(32, 4096, 32, 8, 128, page=16),
    *(_decode(batch, kv, 32, 8, 128, page=64) for batch, kv in ((1, 512), (1, 32768), (32, 4096), (256, 256))),
    _fp8_decode(32768, 32, 8, 128),
    _prefill(1, 8192, 32, 8, 128),
    _paged_prefill(8192, 8192, 32, 8, 128),
    _paged_prefill(2048, 8192, 16, 8, 256),
    _paged_prefill(2048, 2048, 32, 8, 64),
    _mixed_step(255, 256, 2048, 32, 8, 128),
    _mixed_step(15, 8192, 2048, 32, 8, 128),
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
