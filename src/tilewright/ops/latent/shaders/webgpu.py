"""Launches latent attention's steps around the attention shaders."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.latent import contract
from tilewright.ops.latent.contract import Rotation
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div

_FOLDER = Path(__file__).parent
_THREADS = 256
_WRITE_THREADS = 128
_FEW_ROWS = 16


class Config(NamedTuple):
    rows: int  # 1, with 16 or 64 columns, or 64, with 64
    columns: int


@launch_rule("webgpu.latent_matmul")
def config(has_few_rows: bool, absorbs: bool) -> Config:
    """A GEMV's workgroup reads whole cache lines, along whichever axis of its weights is adjacent."""
    return Config(1, 64 if absorbs else 16) if has_few_rows else Config(64, 64)


def write(
    projected: Array,
    positions: Array,
    inv_freq: Array,
    interleaved: bool,
    scale: float,
    weight: Array,
    eps: float,
    weight_offset: float,
    k_cache: Array,
    v_cache: Array,
    block_table: Array | None,
    slots: Array | None,
) -> Array:
    contract.require_own_memory(k_cache, v_cache, projected=projected, positions=positions)
    (batch, length, _), (pool, page_size, _, latent_dim), rope_dim = projected.shape, v_cache.shape, k_cache.shape[3]
    rest_dim = contract.rest_dim(projected, k_cache, v_cache)
    rest, parts = new_output(projected, (batch, length, rest_dim)), 1 + ceil_div(rest_dim, 4 * _WRITE_THREADS)
    launch_within_limits(
        _FOLDER / "write.wgsl",
        batch * length * parts,
        reads={
            "x": Operand(projected, 4, math.gcd(rest_dim, latent_dim, rope_dim)),
            "weight": Operand(weight, 4, latent_dim),
            "positions": positions,
            "inv_freq": inv_freq,
            "block_table": block_table,
            "slots": slots,
        },
        writes={
            name: Operand(x, 4, x.shape[-1]) for name, x in (("rest", rest), ("k_cache", k_cache), ("v_cache", v_cache))
        },
        constants={"THREADS": _WRITE_THREADS, "PARTS": parts, "PAGE": page_size, "INTERLEAVED": bool(interleaved)}
        | {"REST": rest_dim, "LATENT": latent_dim, "ROPE": rope_dim},
        params={"scale": float(scale), "eps": float(eps), "weight_offset": float(weight_offset), "length": length}
        | {"pool": pool, "pages": 0 if block_table is None else block_table.shape[1]},
        fault=contract.BAD_SLOT,
    )
    return rest


def rotate_heads(
    q: Array, positions: Array, inv_freq: Array, interleaved: bool, scale: float, first: int, stop: int
) -> Array:
    out = new_output(q, (*q.shape[:2], stop - first, q.shape[3]))
    _move(q, first, out, 0, positions, Rotation(inv_freq, interleaved, scale))
    return out


def join_heads(parts: list[Array]) -> Array:
    batch, length, heads, dim = parts[0].shape
    out = new_output(parts[0], (batch, length, len(parts) * heads, dim))
    for index, part in enumerate(parts):
        _move(part, 0, out, index * heads, None, Rotation(None))
    return out


def absorb(q: Array, positions: Array, inv_freq: Array, interleaved: bool, scale: float, up: Array) -> Array:
    out = new_output(q, (*q.shape[:3], 2 * inv_freq.size + up.shape[2]))
    _multiply(q, up, 0, out, 2 * inv_freq.size, {"positions": positions}, Rotation(inv_freq, interleaved, scale))
    return out


def to_values(mixed: Array, up: Array, nope_dim: int) -> Array:
    out = new_output(mixed, (*mixed.shape[:3], up.shape[1] - nope_dim))
    _multiply(mixed, up, nope_dim, out, 0, {}, Rotation(None))
    return out


def expand(
    k_cache: Array, v_cache: Array, up: Array, block_table: Array, kv_len: Array, nope_dim: int
) -> tuple[Array, Array, Array]:
    k, v = (new_output(up, shape) for shape in contract.expanded_shapes(k_cache, up, block_table, nope_dim))
    table, paging = new_output(block_table, block_table.shape), {"block_table": block_table, "kv_len": kv_len}
    _multiply(v_cache, up, 0, k, k_cache.shape[3], paging | {"k_cache": k_cache, "new_table": table}, Rotation(None))
    _multiply(v_cache, up, nope_dim, v, 0, paging, Rotation(None))
    return k, v, table


def set_apart(q_offsets: Array, kv_offsets: Array, block_table: Array, capacity: int, break_even: float) -> list[Array]:
    results = [new_output(*each) for each in contract.apart_results(q_offsets, kv_offsets, block_table)]
    sequences, pages = block_table.shape
    launch(
        _FOLDER / "set_apart.wgsl",
        1,
        reads={"q_offsets": q_offsets, "kv_offsets": kv_offsets, "block_table": block_table},
        writes=dict(zip(("others", "own_queries", "own_keys", "row"), results, strict=True)),
        constants={"THREADS": _THREADS},
        params={"sequences": sequences, "pages": pages, "capacity": capacity, "break_even": float(break_even)},
    )
    return results


def _move(x: Array, x_first: int, out: Array, out_first: int, positions: Array | None, rotation: Rotation) -> None:
    tokens, moved, dim = x.shape[0] * x.shape[1], min(x.shape[2], out.shape[2]), x.shape[3]
    rope_dim = 0 if positions is None else 2 * rotation.inv_freq.size
    quads, boundary = ceil_div(dim - rope_dim, 4) + ceil_div(rope_dim, 4), math.gcd(dim, rope_dim)
    launch(
        _FOLDER / "move_heads.wgsl",
        ceil_div(tokens * moved * quads, _THREADS),
        reads={"x": Operand(x, 4, boundary), "positions": positions, "inv_freq": rotation.inv_freq},
        writes={"out": Operand(out, 4, boundary)},
        constants={"THREADS": _THREADS, "KEPT": dim - rope_dim, "ROPE": rope_dim, "MOVED": moved}
        | {"X_HEADS": x.shape[2], "OUT_HEADS": out.shape[2], "INTERLEAVED": bool(rotation.interleaved)},
        params={"tokens": tokens, "x_first": x_first, "out_first": out_first, "scale": float(rotation.scale)},
    )


def _multiply(
    x: Array, up: Array, up_first: int, out: Array, rope_dim: int, arrays: Mapping[str, Array], rotation: Rotation
) -> None:
    """`arrays` has those of the shader's optional operands that this matmul uses."""
    rows, heads, outputs, table = (
        out.shape[0] * out.shape[1],
        out.shape[2],
        out.shape[3] - rope_dim,
        arrays.get("block_table"),
    )
    absorbs = "positions" in arrays
    inputs = x.shape[3] - rope_dim if absorbs else up.shape[2]
    tile = config(rows <= _FEW_ROWS, absorbs)
    launch_within_limits(
        _FOLDER / "head_matmul.wgsl",
        ceil_div(rows, tile.rows) * heads * (ceil_div(outputs, tile.columns) + (rope_dim > 0)),
        reads={"x": Operand(x, 4, math.gcd(x.shape[3], inputs)), "up": Operand(up, 4, up.shape[2])}
        | {"k_cache": Operand(arrays.get("k_cache"), 4, rope_dim), "inv_freq": rotation.inv_freq}
        | {name: arrays.get(name) for name in ("positions", "block_table", "kv_len")},
        writes={"out": Operand(out, 4, math.gcd(outputs, rope_dim)), "new_table": arrays.get("new_table")},
        constants={"THREADS": _THREADS, "ROWS": tile.rows, "COLUMNS": tile.columns, "HEADS": heads}
        | {"K": inputs, "N": outputs, "UP_ROWS": up.shape[1], "UP_FIRST": up_first, "ROPE": rope_dim}
        | {"INTERLEAVED": bool(rotation.interleaved), "PAGE": 0 if table is None else x.shape[1]},
        params={"rows": rows, "scale": float(rotation.scale)}
        | ({} if table is None else {"pool": x.shape[0], "capacity": table.shape[1] * x.shape[1]}),
        group_flops=2 * tile.rows * tile.columns * inputs,
    )
