"""Launches the shader that `rope`, `write_kv` and `rope_and_cache` share, and that of `rope_and_attend`."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.attention.contract import MAX_LENGTH, capacity, reach
from tilewright.ops.attention.shaders.webgpu import merge
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope.contract import OUT_OF_PLACE, SLOT_FAULTS, Fusions, KVCache, Norms, Scoring, query_heads
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, launch, segments
from tilewright.spec import ceil_div, clamp, next_power_of_two

_ROPE, _ROPE_ATTENTION = (Path(__file__).with_name(f"{name}.wgsl") for name in ("rope", "rope_attention"))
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


class AttentionConfig(NamedTuple):
    keys: int  # in a workgroup's tile
    batch: int  # keys that a thread loads, a multiple of 4. `keys / batch` is one of 8
    most_groups: int  # past this many workgroups, reading each key once for each head costs more than a launch


@launch_rule("webgpu.rope_and_attend")
def attention_config(seen: int, dim: int, traits: Traits) -> AttentionConfig:
    """`seen` is the most keys that a query sees, rounded up to a power of two."""
    if dim % 8 or dim > 256 or traits.shared_bytes < 32 * 1024:
        return AttentionConfig(1, 1, most_groups=0)
    slices = min(traits.thread_limit, 512) // next_power_of_two(dim // 8)
    # On a software driver, whole tiles cost more than the launch that they save, unless they are few.
    most_groups = 128 if traits.is_gpu else 24
    return AttentionConfig(clamp(seen, 64, 8 * min(slices, 64)), 8, most_groups if slices >= 8 else 0)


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


def attend_in_one_launch(arrays: tuple[Array, ...], fusions: Fusions, scoring: Scoring) -> Array | None:
    """Launches nothing, and returns None, for sizes that the shader does not take. Several tiles need a merge too."""
    qkv, positions, inv_freq, k_cache, v_cache, block_table, kv_len = arrays
    (batch, tokens, _), (pool, page_size, kv_heads, dim) = qkv.shape, k_cache.shape
    heads, traits = query_heads(qkv, k_cache, fusions.k_eq_v), qkv.owner.traits()
    slots, weights = capacity(k_cache, block_table), fusions.norms.weights()
    if tokens != 1 or heads % kv_heads or not (inv_freq.size and pool and 0 < slots <= MAX_LENGTH):
        return None
    seen = reach(1, slots, scoring.window)
    keys, per_thread, most_groups = attention_config(next_power_of_two(seen), dim, traits)
    splits = ceil_div(seen, keys)
    # And out, lse and the fault flag.
    bindings = 3 + sum(len(segments(x)[0]) for x in (*arrays, scoring.sinks, *weights.values()) if x is not None)
    if batch * heads * splits > most_groups or bindings > traits.binding_count:
        return None
    cache = KVCache(k_cache, v_cache, block_table, None)
    cache.require_separate("rope_and_attend", qkv=qkv, positions=positions, inv_freq=inv_freq, kv_len=kv_len, **weights)

    shape = (batch, 1, heads) if splits == 1 else (splits, batch, 1, heads)
    out = new_output(qkv, (*shape, dim), None if splits == 1 else "float32")
    lse = None if splits == 1 else new_output(qkv, shape, "float32")
    gains, has_norms, norm_params = _norm_arguments(fusions.norms)
    launch(
        _ROPE_ATTENTION,
        batch * heads * splits,
        reads={"x": qkv, "positions": positions, "inv_freq": inv_freq, "table": block_table, "kv_len": kv_len}
        | {"sinks": scoring.sinks, **gains, **dict.fromkeys(("kv_start", "q_start", "q_offsets"))},
        writes={"k": Operand(k_cache, 8, dim), "v": Operand(v_cache, 8, dim)}
        | {"out": Operand(out, 4, dim), "lse": Operand(lse, raw=True)},
        constants={
            "THREADS": keys // per_thread * dim // 8,
            "ROWS": 1,
            "KEYS": keys,
            "BATCH": per_thread,
            "V_DIM": dim,
            "PAIRS": inv_freq.size,
            "KV_HEADS": kv_heads,
            "GROUP": heads // kv_heads,
            "PAGE": page_size,
            "RUN": 1,
            "K_EQ_V": bool(fusions.k_eq_v),
            "DECODES": False,
            "SPLIT": splits > 1,
            "CAUSAL": True,
            "SOFTCAP": scoring.softcap is not None,
            **has_norms,
        },
        params={
            "q_len": 1,
            "position_count": positions.size,
            "vectors": batch * heads,
            "capacity": slots,
            "pool": pool,
            "row_blocks": heads // kv_heads,
            "splits": splits,
            "window": scoring.window or MAX_LENGTH,
            "rope_scale": float(fusions.scale),
            "scale": scoring.scale or 0.0,
            "softcap": scoring.softcap or 0.0,
            **norm_params,
        },
        fault=OUT_OF_PLACE,
    )
    return out if lse is None else merge(out, lse, None, qkv.dtype)[0]


def _norm_arguments(norms: Norms) -> tuple[dict[str, Array | None], dict[str, bool], dict[str, float]]:
    """The operands, constants and params of each head's norm."""
    gains, has_norms, params = {}, {}, dict[str, float]()
    for name, norm in zip("qkv", norms, strict=True):
        gains[f"{name}_weight"], has_norms[f"{name.upper()}_NORM"] = norm.weight if norm else None, norm is not None
        if norm is not None:
            params |= {f"{name}_eps": float(norm.eps), f"{name}_weight_offset": float(norm.weight_offset)}
    return gains, has_norms, params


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

    gains, has_norms, norm_params = _norm_arguments(norms)
    inputs: dict[str, Array | None] = {"x": None, **sources, **gains}
    outputs = {"q_out": q_out}
    params: dict[str, int | float] = {"length": length, "position_count": positions.size, "scale": scale, **norm_params}
    if cache:
        outputs |= {"k_cache": cache.keys, "v_cache": cache.values}
        params["capacity"] = min(cache.capacity, 2**31)
        if cache.block_table is not None:
            num_pages, page_size = cache.keys.shape[:2]
            params |= {"num_pages": num_pages, "page_size": page_size, "pages": cache.block_table.shape[1]}
    launch_within_limits(
        _ROPE,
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
            **has_norms,
        },
        params=params,
        fault=SLOT_FAULTS[op] if cache else None,
    )
