"""Launches attention's shaders: decode, prefill, and the merge of split-KV partials."""

from pathlib import Path
from typing import NamedTuple

from tilewright.ops.attention import contract
from tilewright.ops.attention.split_kv import count_splits
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_FOLDER = Path(__file__).parent
# With no more rows than this, and a short cache, each row gets workgroups of its own.
_TINY_BATCH_ROWS = 128


class Config(NamedTuple):
    shader: str
    rows: int
    threads: int
    batch: int  # keys that a decoding thread loads at once
    full_wave: int  # workgroups that fill the device; WebGPU does not say, so this suits a large GPU


class MergeConfig(NamedTuple):
    quads: int  # of channels, in a workgroup
    lanes: int  # thread groups that split the parts; a power of two


@launch_rule("webgpu.attention")
def attention_config(has_few_rows: bool, is_tiny_batch: bool, keys: int, dim: int, traits: Traits) -> Config:
    """`keys` is the most that a row sees, rounded up to a power of two."""
    has_32_kib = traits.shared_bytes >= 32 * 1024
    if has_32_kib and not has_few_rows:
        return Config("prefill.wgsl", rows=32, threads=128, batch=1, full_wave=256 if traits.is_gpu else 4)
    if not (has_32_kib and traits.is_gpu):
        return Config("decode.wgsl", rows=4, threads=64, batch=2, full_wave=1024 if traits.is_gpu else 4)
    if is_tiny_batch and keys * dim <= 1024 * 128:
        # Bound by latency, not bandwidth. For the shortest, splitting saves less than its merge costs.
        return Config("decode.wgsl", rows=1, threads=256, batch=4, full_wave=1 if keys * dim <= 256 * 128 else 256)
    threads = 64 if dim <= 128 else 128
    return Config("decode.wgsl", rows=4, threads=threads, batch=8, full_wave=32768 // threads)


@launch_rule("webgpu.merge")
def merge_config(has_few_parts: bool, dim: int) -> MergeConfig:
    quads = next_power_of_two(ceil_div(dim, 4))
    return MergeConfig(clamp(quads, 1, 64), lanes=1) if has_few_parts else MergeConfig(clamp(quads, 1, 8), lanes=32)


def attend(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    kv_start: Array | None,
    kv_len: Array | None,
    q_start: Array | None,
    block_table: Array | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    splits: int | None,
    packing: contract.Packing | None = None,
) -> tuple[Array, Array]:
    (batch, q_len, heads, dim), kv_heads = q.shape, k.shape[2]
    group, (max_q_len, max_kv_len) = heads // kv_heads, contract.longest(q, k, block_table, packing)
    reach = contract.reach(max_q_len, max_kv_len, window)
    is_tiny_batch = batch * q_len * heads <= _TINY_BATCH_ROWS
    config = attention_config(max_q_len * group <= 16, is_tiny_batch, next_power_of_two(reach), dim, q.owner.traits())
    chunks = next_power_of_two(ceil_div(dim, 8))
    keys, lanes = (config.threads // chunks * config.batch, 8) if config.shader == "decode.wgsl" else (64, 4)
    row_blocks = ceil_div(q_len * group, config.rows)
    fault = None if kv_start is None and kv_len is None and q_start is None else contract.OUT_OF_RANGE
    offsets, bounds = {"q_offsets": None, "kv_offsets": None}, {}
    if packing is not None:
        offsets = {"q_offsets": packing.q_offsets, "kv_offsets": packing.kv_offsets}
        bounds = {"sequences": packing.q_offsets.shape[0] - 1, "max_q_len": max_q_len, "max_kv_len": max_kv_len}
        row_blocks = q_len * group // config.rows + bounds["sequences"] + 2
    groups = batch * kv_heads * row_blocks
    splits = count_splits(splits, groups, ceil_div(reach, keys), config.full_wave)

    parts = () if splits == 1 else (splits,)
    out = new_output(q, (*parts, *q.shape), "float32" if parts else None)
    lse = new_output(q, (*parts, *q.shape[:3]), "float32")
    launch(
        _FOLDER / config.shader,
        groups * splits,
        reads={name: Operand(x, lanes, dim) for name, x in (("q", q), ("k", k), ("v", v))}
        | {"sinks": sinks, "kv_start": kv_start, "kv_len": kv_len, "q_start": q_start, "table": block_table}
        | offsets,
        writes={"out": Operand(out, 4, dim), "lse": Operand(lse, raw=True)},
        constants={
            "THREADS": config.threads,
            "ROWS": config.rows,
            "KEYS": keys,
            "CHUNKS": chunks,
            "BATCH": config.batch,
            "DIM": dim,
            "KV_HEADS": kv_heads,
            "GROUP": group,
            "PAGE": 0 if block_table is None else k.shape[1],
            "ONE_QUERY": max_q_len == 1 and config.shader == "decode.wgsl",
            "SPLIT": splits > 1,
            "CAUSAL": causal,
            "SOFTCAP": softcap is not None,
        },
        params={
            "q_len": q_len,
            "vectors": batch * q_len * heads,
            "capacity": contract.capacity(k, block_table),
            "pool": k.shape[0],
            "row_blocks": row_blocks,
            "splits": splits,
            "window": window or contract.MAX_LENGTH,
            "scale": scale,
            "softcap": softcap or 0.0,
            **bounds,
        },
        fault=fault,
    )
    return (out, lse) if splits == 1 else merge(out, lse, None, q.dtype)


def attend_packed(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    q_offsets: Array,
    kv_offsets: Array,
    max_q_len: int,
    max_kv_len: int,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[Array, Array]:
    packing = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len)
    batched = [x.reshape(1, *x.shape) for x in (q, k, v)]
    out, lse = attend(
        batched[0], batched[1], batched[2], sinks, None, None, None, None, causal, window, softcap, scale, None, packing
    )
    launch(
        _FOLDER / "check_offsets.wgsl",
        1,
        reads={"q_offsets": q_offsets, "kv_offsets": kv_offsets},
        writes={"out": out, "lse": Operand(lse, raw=True)},
        constants={"THREADS": 256},
        params={"sequences": q_offsets.shape[0] - 1, "max_q_len": max_q_len, "max_kv_len": max_kv_len}
        | {"q_len": q.shape[0], "capacity": k.shape[0], "rows": lse.size, "dim": q.shape[2]},
        fault=contract.BAD_OFFSETS,
    )
    return out.reshape(q.shape), lse.reshape(q.shape[:2])


def merge(accs: Array, maxes: Array, sums: Array | None, dtype: object = None) -> tuple[Array, Array]:
    out, lse = new_output(accs, accs.shape[1:], dtype), new_output(accs, maxes.shape[1:], "float32")
    parts, dim = accs.shape[0], accs.shape[-1]
    quads, lanes = merge_config(parts <= 2, dim)
    blocks = max(ceil_div(dim, 4 * quads), 1)
    launch(
        _FOLDER / "merge.wgsl",
        lse.size * blocks,
        reads={"accs": Operand(accs, 4, dim), "maxes": maxes, "sums": sums},
        writes={"out": Operand(out, 4, dim), "lse": Operand(lse, raw=True)},
        constants={"THREADS": quads * lanes, "QUADS": quads, "BLOCKS": blocks, "DIM": dim},
        params={"parts": parts, "rows": lse.size},
    )
    return out, lse
