"""Latent attention's steps around the attention kernels: the cache write, RoPE, and the matmuls with `up`.

One kernel has all three matmuls, out[row, head] = x[row, head] @ w[head]. A program owns a tile of one head. After a
head's last tile may come a *tail*: one more program, for the rotated channels that lie beside the product.
In the expanded form a row is a slot of the block table, and a tile that lies wholly past `kv_len` is skipped.
Operands are contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.latent import contract
from tilewright.ops.rope.triton.kernel import find_slot, sin_cos
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.numerics import add_dot, dot_precision, load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_SLOT = tl.constexpr(contract.BAD_SLOT.code)
# Of the channels that the cache write passes through, a program copies this many.
_COPIED = tl.constexpr(512)
_ROTATED_ROWS = tl.constexpr(16)
_LANES = tl.constexpr(256)
_FEW_ROWS = 64


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


@launch_rule("triton.latent_matmul")
def config(has_few_rows: bool, inputs: int, outputs: int, itemsize: int) -> Config:
    """Few rows are bound by latency, so their tiles are narrow, and all of a tile's weights are in flight at once."""
    if itemsize == 4:
        return Config(16 if has_few_rows else 64, 32, 32, num_warps=4, num_stages=2)
    if has_few_rows:
        return Config(16, 32, 128 if inputs > 256 else 64, num_warps=4, num_stages=5)
    return Config(128, 64 if outputs % 128 else 128, 64, num_warps=8, num_stages=3)


@triton.jit
def _rotated(
    rows: tl.tensor, mask: tl.tensor, position: tl.tensor, rotation: tl.tuple, BLOCK_R: tl.constexpr
) -> tl.tuple:
    """The channels, which of them exist, and their values, for a column of `rows` and of their positions."""
    inv_freq, scale, ROPE, INTERLEAVED = rotation
    channels = tl.arange(0, BLOCK_R)[None, :]
    if INTERLEAVED:
        pair, is_second, partner = channels // 2, channels % 2 == 1, channels ^ 1
    else:
        pair, is_second, partner = channels % (ROPE // 2), channels >= ROPE // 2, (channels + ROPE // 2) % ROPE
    mask &= channels < ROPE
    own, other = load_float(rows + channels, mask), load_float(rows + partner, mask)
    sin, cos = sin_cos(position.to(tl.float32) * load_float(inv_freq + pair, channels < ROPE))
    return channels, mask, own * (cos * scale) + tl.where(is_second, other, -other) * (sin * scale)


@triton.jit(do_not_specialize=["length", "pages", "pool", "page_size", "capacity"])
def write_latent(
    x: tl.tensor, positions: tl.tensor, inv_freq: tl.tensor, scale: float,
    weight: tl.tensor, eps: float, weight_offset: float, rest: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    block_table: tl.tensor, slots: tl.tensor, length: tl.tensor, pages: tl.tensor, pool: tl.tensor,
    page_size: tl.tensor, capacity: tl.tensor, flag: tl.tensor,
    REST: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_L: tl.constexpr, BLOCK_R: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first program writes the cache, and its others copy the rest."""
    PARTS: tl.constexpr = 1 + (REST + _COPIED - 1) // _COPIED
    token, part = tl.program_id(0) // PARTS + tl.zeros((1, 1), tl.int64), tl.program_id(0) % PARTS
    x += (tl.program_id(0) // PARTS).to(tl.int64) * (REST + LATENT + ROPE)
    wait_for_inputs(USE_PDL)
    position = tl.load(positions + token)
    paging = block_table, slots, token % length, pages, 1, pool, page_size, capacity
    page, slot, has_slot, is_bad = find_slot(position, token // length, paging)
    if part == 0:
        lanes, at = tl.arange(0, BLOCK_L)[None, :], page * page_size + slot
        latent, gain = load_float(x + REST + lanes, lanes < LATENT), load_float(weight + lanes, lanes < LATENT)
        rotation = inv_freq, scale, ROPE, INTERLEAVED
        channels, mask, key = _rotated(x + REST + LATENT, token >= 0, position, rotation, BLOCK_R)
        latent *= tl.rsqrt(tl.sum(latent * latent, axis=1, keep_dims=True) / LATENT + eps) * (gain + weight_offset)
        store_float(v_cache + at * LATENT + lanes, latent, has_slot & (lanes < LATENT))
        store_float(k_cache + at * ROPE + channels, key, has_slot & mask)
        tl.store(flag + 0 * token, _BAD_SLOT, mask=is_bad)
    else:
        columns = (part - 1) * _COPIED + tl.arange(0, _COPIED)[None, :]
        values = tl.where(is_bad, float("nan"), load_float(x + columns, columns < REST))
        store_float(rest + token * REST + columns, values, columns < REST)


@triton.jit(do_not_specialize=["num_rows", "first"])
def rotate_queries(
    q: tl.tensor, positions: tl.tensor, inv_freq: tl.tensor, scale: float, out: tl.tensor,
    num_rows: tl.tensor, first: tl.tensor, HEADS: tl.constexpr, TAKEN: tl.constexpr, NOPE: tl.constexpr,
    ROPE: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one of a token's TAKEN heads, from the `first` on."""
    rows = tl.program_id(0).to(tl.int64) * _ROTATED_ROWS + tl.arange(0, _ROTATED_ROWS)[:, None]
    token, exists, lanes = rows // TAKEN, rows < num_rows, tl.arange(0, BLOCK_D)[None, :]
    q, out = q + (token * HEADS + first + rows % TAKEN) * (NOPE + ROPE), out + rows * (NOPE + ROPE)
    wait_for_inputs(USE_PDL)
    kept, position = tl.load(q + lanes, mask=exists & (lanes < NOPE)), tl.load(positions + token, mask=exists, other=0)
    channels, mask, rotated = _rotated(q + NOPE, exists, position, (inv_freq, scale, ROPE, INTERLEAVED), BLOCK_R)
    tl.store(out + lanes, kept, mask=exists & (lanes < NOPE))
    store_float(out + NOPE + channels, rotated, mask)


@triton.jit(do_not_specialize=["num_rows", "pages", "pool"])
def head_matmul(
    x: tl.tensor, up: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    positions: tl.tensor, inv_freq: tl.tensor, scale: float,
    k_cache: tl.tensor, block_table: tl.tensor, kv_len: tl.tensor, new_table: tl.tensor,
    pages: tl.tensor, pool: tl.tensor,
    HEADS: tl.constexpr, UP_ROWS: tl.constexpr, UP_FIRST: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    ROPE: tl.constexpr, INTERLEAVED: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_R: tl.constexpr,
    PRECISION: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With `positions` it absorbs: w is K rows of `up`, and the tail is x's last channels, rotated and put first.

    Otherwise w is N rows of `up`, transposed, and any tail is the rotated key, put last.
    """
    ABSORBS: tl.constexpr = positions is not None
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    PARTS: tl.constexpr = TILES + (ROPE > 0)
    part, head = tl.program_id(0) % PARTS, (tl.program_id(0) // PARTS % HEADS).to(tl.int64)
    rows = (tl.program_id(0) // (PARTS * HEADS)).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    is_live, out = rows < num_rows, out + (rows * HEADS + head) * (N + ROPE)
    wait_for_inputs(USE_PDL)
    if block_table is None:
        x += (rows * HEADS + head) * (K + ROPE)
        has_work = True
    else:
        entry = rows // PAGE
        page = tl.load(block_table + entry, mask=is_live, other=-1).to(tl.int64)
        is_in_pool = (page >= 0) & (page < pool)
        if new_table is not None:
            is_writer = is_live & (rows % PAGE + part + head == 0)
            tl.store(new_table + entry, tl.where(is_in_pool, entry, tl.where(page == -1, -1, -2)), mask=is_writer)
        is_live = is_in_pool & (rows % (pages * PAGE) < tl.load(kv_len + entry // pages, mask=is_live, other=0))
        slot, has_work = page * PAGE + rows % PAGE, tl.max(is_live.to(tl.int32)) > 0
        x += slot * K

    if has_work & (part < TILES):
        columns, steps = part * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
        if ABSORBS:
            w = up + (head * UP_ROWS + UP_FIRST + steps[:, None]) * N + columns
        else:
            w = up + (head * UP_ROWS + UP_FIRST + columns) * K + steps[:, None]
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            inputs = tl.load(x + first + steps[None, :], mask=is_live & (first + steps[None, :] < K), other=0.0)
            in_w = (columns < N) & (first + steps[:, None] < K)
            acc = add_dot(inputs, tl.load(w + first * (N if ABSORBS else 1), mask=in_w, other=0.0), acc, PRECISION)
        store_float(out + (ROPE if ABSORBS else 0) + columns, acc, is_live & (columns < N))
    elif ABSORBS:
        position = tl.load(positions + rows, mask=is_live, other=0)
        channels, mask, rotated = _rotated(x + K, is_live, position, (inv_freq, scale, ROPE, INTERLEAVED), BLOCK_R)
        store_float(out + channels, rotated, mask)
    elif ROPE > 0:
        lanes = tl.arange(0, BLOCK_R)[None, :]
        in_key = is_live & (lanes < ROPE)
        tl.store(out + N + lanes, tl.load(k_cache + slot * ROPE + lanes, mask=in_key), mask=in_key)


@triton.jit(do_not_specialize=["sequences", "pages", "capacity"])
def choose_sequence(
    q_offsets: tl.tensor, kv_offsets: tl.tensor, block_table: tl.tensor,
    others: tl.tensor, own_queries: tl.tensor, own_keys: tl.tensor, row: tl.tensor,
    sequences: tl.tensor, pages: tl.tensor, capacity: tl.tensor, break_even: float, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program does all of `set_apart`. If no sequence gains, it takes an empty one after the last."""
    lanes = tl.arange(0, _LANES)
    gains, owners = tl.zeros((_LANES,), tl.float32), 0 * lanes + sequences
    wait_for_inputs(USE_PDL)
    for first in range(0, sequences, _LANES):
        at = tl.minimum(first + lanes, sequences - 1)
        q_len = tl.load(q_offsets + at + 1) - tl.load(q_offsets + at)
        kv_len = tl.load(kv_offsets + at + 1) - tl.load(kv_offsets + at)
        gain = q_len * (kv_len - 0.5 * q_len) - break_even * kv_len
        is_better = (gain > gains) & (q_len > 0) & (kv_len >= q_len) & (kv_len <= capacity)
        gains, owners = tl.where(is_better, gain, gains), tl.where(is_better, at, owners)
    chosen = tl.min(tl.where(gains == tl.max(gains), owners, sequences))
    end, ends = tl.minimum(chosen + 1, sequences), tl.arange(0, 2)
    keys = tl.load(kv_offsets + end) - tl.load(kv_offsets + chosen)
    tl.store(own_queries + ends, tl.load(q_offsets + tl.where(ends == 0, chosen, end)))
    tl.store(own_keys + ends, ends * keys)
    for first in range(0, sequences + 1, _LANES):
        at = tl.minimum(first + lanes, sequences)
        tl.store(others + at, tl.load(kv_offsets + at) - tl.where(at > chosen, keys, 0))
    for first in range(0, pages, _LANES):
        at = tl.minimum(first + lanes, pages - 1)
        tl.store(
            row + at, tl.load(block_table + chosen.to(tl.int64) * pages + at, mask=0 * at + chosen < end, other=-1)
        )


def write(
    projected: torch.Tensor,
    positions: torch.Tensor,
    inv_freq: torch.Tensor,
    interleaved: bool,
    scale: float,
    weight: torch.Tensor,
    eps: float,
    weight_offset: float,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> torch.Tensor:
    refuse_float64("cache_latent", projected, inv_freq, weight, k_cache, v_cache)
    contract.require_own_memory(k_cache, v_cache, projected=projected, positions=positions)
    if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
        raise ValueError("cache_latent: the caches must be contiguous")
    (batch, length, _), (pool, page_size, _, latent_dim), rope_dim = projected.shape, v_cache.shape, k_cache.shape[3]
    rest = new_output(projected, (batch, length, contract.rest_dim(projected, k_cache, v_cache)))
    pages, capacity = (length, pool) if block_table is None else (block_table.shape[1], block_table.shape[1])
    launch(
        write_latent, batch * length * (1 + ceil_div(rest.shape[2], _COPIED.value)),
        projected.contiguous(), positions.contiguous(), inv_freq.contiguous(), scale,
        weight.contiguous(), eps, weight_offset, rest, k_cache, v_cache, *_contiguous(block_table, slots),
        length, pages, pool, page_size, capacity * page_size, fault_flag(k_cache),
        REST=rest.shape[2], LATENT=latent_dim, ROPE=rope_dim, INTERLEAVED=interleaved,
        BLOCK_L=next_power_of_two(latent_dim), BLOCK_R=next_power_of_two(rope_dim), num_warps=2,
        **with_pdl(projected.device),
    )  # fmt: skip
    return rest


def rotate_heads(
    q: torch.Tensor,
    positions: torch.Tensor,
    inv_freq: torch.Tensor,
    interleaved: bool,
    scale: float,
    first: int,
    stop: int,
) -> torch.Tensor:
    refuse_float64("latent_attention", q, inv_freq)
    out, rope_dim = new_output(q, (*q.shape[:2], stop - first, q.shape[3])), 2 * inv_freq.shape[0]
    num_rows, nope_dim = out.shape[:3].numel(), q.shape[3] - rope_dim
    launch(
        rotate_queries, ceil_div(num_rows, _ROTATED_ROWS.value), *_contiguous(q, positions, inv_freq), scale, out,
        num_rows, first, HEADS=q.shape[2], TAKEN=stop - first, NOPE=nope_dim, ROPE=rope_dim, INTERLEAVED=interleaved,
        BLOCK_D=next_power_of_two(nope_dim), BLOCK_R=next_power_of_two(rope_dim), **with_pdl(q.device),
    )  # fmt: skip
    return out


def absorb(
    q: torch.Tensor, positions: torch.Tensor, inv_freq: torch.Tensor, interleaved: bool, scale: float, up: torch.Tensor
) -> torch.Tensor:
    refuse_float64("latent_attention", q, inv_freq)
    rope_dim = 2 * inv_freq.shape[0]
    out = new_output(q, (*q.shape[:3], rope_dim + up.shape[2]))
    _multiply(q, up, 0, out, rope_dim, rotation=(*_contiguous(positions, inv_freq), scale, interleaved))
    return out


def to_values(mixed: torch.Tensor, up: torch.Tensor, nope_dim: int) -> torch.Tensor:
    out = new_output(mixed, (*mixed.shape[:3], up.shape[1] - nope_dim))
    _multiply(mixed, up, nope_dim, out, 0)
    return out


def expand_into(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    up: torch.Tensor,
    block_table: torch.Tensor,
    kv_len: torch.Tensor,
    nope_dim: int,
) -> torch.Tensor:
    """Fills only the slots of k and v that hold a token, and returns their block table."""
    table, paging = new_output(block_table, block_table.shape), _contiguous(block_table, kv_len)
    _multiply(v_cache, up, 0, k, k_cache.shape[3], paging=(k_cache.contiguous(), *paging, table))
    _multiply(v_cache, up, nope_dim, v, 0, paging=(None, *paging, None))
    return table


def set_apart(
    q_offsets: torch.Tensor, kv_offsets: torch.Tensor, block_table: torch.Tensor, capacity: int, break_even: float
) -> list[torch.Tensor]:
    given = q_offsets, kv_offsets, block_table
    results = [new_output(*each) for each in contract.apart_results(*given)]
    launch(
        choose_sequence, 1, *_contiguous(*given), *results, *block_table.shape, capacity, break_even,
        **with_pdl(q_offsets.device),
    )  # fmt: skip
    return results


def _contiguous(*tensors: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


def _multiply(
    x: torch.Tensor,
    up: torch.Tensor,
    up_first: int,
    out: torch.Tensor,
    rope_dim: int,
    rotation: tuple[object, ...] = (None, None, 1.0, False),
    paging: tuple[torch.Tensor | None, ...] = (None,) * 4,
) -> None:
    num_rows, heads, outputs, table = out.shape[:2].numel(), out.shape[2], out.shape[3] - rope_dim, paging[1]
    inputs = up.shape[2] if rotation[0] is None else x.shape[3] - rope_dim
    block_m, block_n, block_k, warps, stages = config(num_rows <= _FEW_ROWS, inputs, outputs, x.element_size())
    launch(
        head_matmul, ceil_div(num_rows, block_m) * heads * (ceil_div(outputs, block_n) + (rope_dim > 0)),
        x.contiguous(), up.contiguous(), out, num_rows, *rotation[:3], *paging,
        *((0, 0) if table is None else (table.shape[1], x.shape[0])),
        HEADS=heads, UP_ROWS=up.shape[1], UP_FIRST=up_first, K=inputs, N=outputs, ROPE=rope_dim,
        INTERLEAVED=rotation[3], PAGE=0 if table is None else x.shape[1], BLOCK_M=block_m, BLOCK_N=block_n,
        BLOCK_K=clamp(next_power_of_two(inputs), 16, block_k), BLOCK_R=next_power_of_two(max(rope_dim, 1)),
        PRECISION=dot_precision(x.dtype), num_warps=warps, num_stages=stages, **with_pdl(x.device),
    )  # fmt: skip
