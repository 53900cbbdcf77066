"""Launches the one shader of `rope`, `write_kv` and `rope_and_cache`, which differ in the heads that they give it."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope.contract import SLOT_FAULTS, KVCache, Norms, query_heads
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand
from tilewright.spec import ceil_div

_SHADER = Path(__file__).with_name("rope.wgsl")
# One workgroup holds a whole head in its registers.
_MAX_DIM = 2048
_MAX_THREADS = 256


class Config(NamedTuple):
    block_h: int  # heads in a workgroup


@launch_rule("webgpu.rope")
def config(threads_per_head: int, all_heads: int) -> Config:
    """As few workgroups a token as will do, with its heads spread evenly over them."""
    groups = ceil_div(all_heads, _MAX_THREADS // threads_per_head)
    return Config(block_h=ceil_div(all_heads, groups))


class _Rotation(NamedTuple):
    inv_freq: Array | None = None
    interleaved: bool = False
    scale: float = 1.0


def rotate(x: Array, positions: Array, inv_freq: Array, norm: Norm | None, interleaved: bool, scale: float) -> Array:
    y = new_output(x, x.shape)
    if y.size:
        _launch("rope", {"x": x}, positions, _Rotation(inv_freq, interleaved, scale), y, None, Norms(norm))
    return y


def write(
    k: Array, v: Array, k_cache: Array, v_cache: Array, positions: Array, block_table: Array | None, slots: Array | None
) -> None:
    cache = KVCache(k_cache, v_cache, block_table, slots)
    cache.require_separate("write_kv", k=k, v=v, positions=positions)
    _launch("write_kv", {"k": k, "v": v}, positions, _Rotation(), None, cache, Norms())


def rotate_and_write(
    qkv: Array,
    positions: Array,
    inv_freq: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array | None,
    slots: Array | None,
    norms: Norms,
    k_eq_v: bool,
    interleaved: bool,
    scale: float,
) -> Array:
    op, cache = "rope_and_cache", KVCache(k_cache, v_cache, block_table, slots)
    cache.require_separate(op, qkv=qkv, positions=positions, inv_freq=inv_freq, **norms.weights())
    q = new_output(qkv, (*qkv.shape[:2], query_heads(qkv, k_cache, k_eq_v), k_cache.shape[3]))
    _launch(op, {"x": qkv}, positions, _Rotation(inv_freq, interleaved, scale), q, cache, norms, k_eq_v)
    return q


def _launch(
    op: str,
    sources: dict[str, Array],
    positions: Array,
    rotation: _Rotation,
    q_out: Array | None,
    cache: KVCache | None,
    norms: Norms,
    k_eq_v: bool = False,
) -> None:
    source = next(iter(sources.values()))
    batch, length = source.shape[:2]
    q_heads = 0 if q_out is None else q_out.shape[2]
    kv_heads, dim = cache.keys.shape[2:] if cache else (0, source.shape[3])
    if dim > _MAX_DIM:
        raise UnsupportedError(f"{op}: WebGPU's limit is {_MAX_DIM} channels in a head, got {dim}")
    inv_freq, interleaved, scale = rotation
    pairs = 0 if inv_freq is None else inv_freq.size
    # A thread rotates eight pairs, or passes sixteen channels through.
    threads_per_head = ceil_div(pairs, 8) + ceil_div(dim - 2 * pairs, 16)
    (block_h,) = config(threads_per_head, q_heads + 2 * kv_heads)
    groups_per_token = ceil_div(q_heads + 2 * kv_heads, block_h)
    # Chunks start at multiples of eight from each boundary in a head, so they are aligned if all the boundaries are.
    boundary = math.gcd(dim, 2 * pairs if interleaved else pairs)

    inputs: dict[str, Array | None] = {"x": None, **sources}
    outputs = {"q_out": q_out}
    params: dict[str, int | float] = {"length": length, "position_count": positions.size, "scale": scale}
    for name, norm in zip("qkv", norms, strict=True):
        inputs[f"{name}_weight"] = None if norm is None else norm.weight
        if norm is not None:
            params |= {f"{name}_eps": float(norm.eps), f"{name}_weight_offset": float(norm.weight_offset)}
    if cache:
        outputs |= {"k_cache": cache.keys, "v_cache": cache.values}
        params["capacity"] = min(cache.capacity, 2**31)
        if cache.block_table is not None:
            num_pages, page_size = cache.keys.shape[:2]
            params |= {"num_pages": num_pages, "page_size": page_size, "pages": cache.block_table.shape[1]}
    launch_within_limits(
        _SHADER,
        batch * length * groups_per_token,
        reads={name: Operand(array, 8, boundary) for name, array in inputs.items()}
        | {"positions": positions, "inv_freq": inv_freq}
        | {"block_table": cache.block_table if cache else None, "slots": cache.slots if cache else None},
        writes={name: Operand(array, 8, boundary) for name, array in outputs.items()},
        constants={
            "THREADS": block_h * threads_per_head,
            "THREADS_PER_HEAD": threads_per_head,
            "GROUPS_PER_TOKEN": groups_per_token,
            "Q_HEADS": q_heads,
            "KV_HEADS": kv_heads,
            "DIM": dim,
            "PAIRS": pairs,
            "INTERLEAVED": interleaved,
            "K_EQ_V": k_eq_v,
            "Q_NORM": norms.q_norm is not None,
            "K_NORM": norms.k_norm is not None,
            "V_NORM": norms.v_norm is not None,
        },
        params=params,
        fault=SLOT_FAULTS[op] if cache else None,
    )
