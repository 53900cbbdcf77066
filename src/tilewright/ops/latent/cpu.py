"""Latent attention's steps on the CPU. The matmuls with `up` use the inner loops of attention's decode."""

import numpy as np

from tilewright.ops.attention.cpu import carve, dot_rows, mix_rows, rounded_up
from tilewright.ops.latent import contract
from tilewright.ops.norm.cpu import normalize_in_place
from tilewright.ops.rope.cpu import OUT_OF_RANGE, SKIPPED, find_slot, find_turns, rotate_in_place
from tilewright.runtime.cpu.arrays import copy_into, operand, written
from tilewright.runtime.cpu.kernel import Static, kernel, subroutine
from tilewright.runtime.cpu.maths import convert, fill, smaller
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import View
from tilewright.spec import Tensor, ceil_div, dtype_of

_BAD_SLOT = contract.BAD_SLOT.code
_ROWS = 4
# In rows of `up`: how many are added up at once, and how far ahead they are prefetched.
_RUN = 16


@subroutine
def _rotate_head(src: View, dst: View, z: View, turns: View, interleaved: bool) -> None:
    convert(src, z)
    rotate_in_place(z, turns, len(src) // 2, interleaved)
    convert(z[: len(src)], dst)


@kernel
def _write(
    first: int, last: int, scratch: View, x: View, rest: View, k_cache: View, v_cache: View, table: View | None,
    slots: View | None, positions: View, inv_freq: View, interleaved: bool, scale: float, weight: View | None,
    eps: float, weight_offset: float,
) -> int:  # fmt: skip
    turns, z, key, code = scratch, scratch[4 * len(inv_freq) :], x.shape[2] - k_cache.shape[3], 0
    for task in range(first, last):
        b, i = task // x.shape[1], task % x.shape[1]
        convert(x[b, i][: rest.shape[2]], rest[b, i])
        page, slot = find_slot(k_cache, table, slots, b, i, positions[b, i])
        if page >= 0:
            latent = z[: v_cache.shape[3]]
            convert(x[b, i][rest.shape[2] : key], latent)
            normalize_in_place(latent, weight, eps, weight_offset)
            convert(latent, v_cache[page, slot, 0])
            find_turns(turns, positions[b, i], inv_freq, interleaved, scale)
            _rotate_head(x[b, i][key:], k_cache[page, slot, 0], z, turns, interleaved)
        elif page == OUT_OF_RANGE:
            code = _BAD_SLOT
    return code


@kernel
def _rotate(
    first: int, last: int, scratch: View, x: View, out: View, positions: View, inv_freq: View, interleaved: bool,
    scale: float,
) -> None:  # fmt: skip
    turns, z, kept = scratch, scratch[4 * len(inv_freq) :], x.shape[3] - 2 * len(inv_freq)
    for task in range(first, last):
        b, i = task // x.shape[1], task % x.shape[1]
        find_turns(turns, positions[b, i], inv_freq, interleaved, scale)
        for head in range(x.shape[2]):
            convert(x[b, i, head][:kept], out[b, i, head])
            _rotate_head(x[b, i, head][kept:], out[b, i, head][kept:], z, turns, interleaved)


@subroutine
def _widened_rows(x: View, scratch: View, step: int, outputs: int) -> tuple[View, View, View]:
    """`step` rows of x in float32, of which the last may repeat; zeros for their results; the rest of the scratch."""
    rows, rest = carve(scratch, step, rounded_up(x.shape[1], 16))
    results, rest = carve(rest, step, rounded_up(outputs, 16))
    for r in range(step):
        convert(x[smaller(r, len(x) - 1)], rows[r])
        fill(results[r], 0)
    return rows, results, rest


@kernel
def _multiply(
    first: int, last: int, scratch: View, x: View, up: View, out: View, rows: int, step: int, absorbs: bool | None
) -> None:
    """`x[h] @ up[h]` if it absorbs, and `x[h] @ up[h].T` if that is None. `rows` is `step` as a constant."""
    blocks = (x.shape[1] + step - 1) // step
    for task in range(first, last):
        head, token = task // blocks, task % blocks * step
        inputs, results, rest = _widened_rows(x[head][token:], scratch, step, out.shape[2])
        if absorbs is None:
            dot_rows(inputs, up[head], None, results, 1.0, rows, up[head][_RUN:])
        else:
            weights, ones = carve(rest, step, _RUN)
            fill(ones[:step], 1)
            for at in range(0, up.shape[1], _RUN):
                for r in range(step):
                    convert(inputs[r][at : at + _RUN], weights[r])
                mix_rows(weights, up[head][at : at + _RUN], results, ones, rows, up[head][at + _RUN :])
        for r in range(smaller(step, x.shape[1] - token)):
            convert(results[r][: out.shape[2]], out[head, token + r])


@kernel
def _expand(
    first: int, last: int, scratch: View, k_cache: View, latents: View, up: View, table: View, kv_len: View, k: View,
    v: View, new_table: View, rows: int,
) -> None:  # fmt: skip
    """A task is a head of a page. Slots past a sequence's length are left unwritten."""
    nope_dim, page_size = up.shape[1] - v.shape[3], k.shape[1]
    for task in range(first, last):
        head, entry = task // len(k), task % len(k)
        b, i = entry // table.shape[1], entry % table.shape[1]
        page = table[b, i]
        slots = smaller(kv_len[b] - i * page_size, page_size) if 0 <= page < len(latents) and kv_len[b] > 0 else 0
        if head == 0:
            new_table[b, i] = entry if slots > 0 else SKIPPED if page == SKIPPED else OUT_OF_RANGE
        for slot in range(0, slots, _ROWS):
            inputs, results, _ = _widened_rows(latents[page][slot:slots], scratch, _ROWS, up.shape[1])
            dot_rows(inputs, up[head], None, results, 1.0, rows, up[head][_RUN:])
            for r in range(smaller(_ROWS, slots - slot)):
                convert(results[r][:nope_dim], k[entry, slot + r, head])
                convert(k_cache[page, slot + r, 0], k[entry, slot + r, head][nope_dim:])
                convert(results[r][nope_dim : up.shape[1]], v[entry, slot + r, head])


@kernel
def _set_apart(
    first: int, last: int, scratch: View, q_offsets: View, kv_offsets: View, table: View, capacity: int,
    break_even: float, others: View, own_queries: View, own_keys: View, row: View,
) -> None:  # fmt: skip
    chosen, most = -1, 0.0
    own_queries[0] = own_queries[1] = own_keys[0] = own_keys[1] = 0
    for i in range(len(table)):
        queries, keys = q_offsets[i + 1] - q_offsets[i], kv_offsets[i + 1] - kv_offsets[i]
        gain = queries * (keys - queries / 2) - break_even * keys
        if 0 < queries <= keys <= capacity and gain > most:
            chosen, most = i, gain
            own_queries[0], own_queries[1], own_keys[1] = q_offsets[i], q_offsets[i + 1], keys
    for i in range(len(others)):
        others[i] = kv_offsets[i] - (own_keys[1] if i > chosen else 0)
    for i in range(table.shape[1]):
        row[0, i] = table[chosen, i] if chosen >= 0 else SKIPPED


def write(
    projected: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    interleaved: bool,
    scale: float,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    contract.require_own_memory(k_cache, v_cache, projected=projected, positions=positions)
    batch, length, width = projected.shape
    rest = empty((batch, length, contract.rest_dim(projected, k_cache, v_cache)), dtype_of(projected))
    with written(k_cache) as keys, written(v_cache) as latents:
        _write(
            batch * length, operand(projected), rest, keys, latents,
            *map(operand, (block_table, slots, positions, inv_freq)), Static(bool(interleaved)), float(scale),
            operand(weight), float(eps), float(weight_offset), cost=2 * width, scratch=3 * width,
        )  # fmt: skip
    return rest


def rotate_heads(
    q: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool, scale: float, first: int, stop: int
) -> Tensor:
    out = empty((*q.shape[:2], stop - first, q.shape[3]), dtype_of(q))
    _rotate_into(out, q[:, :, first:stop], positions, inv_freq, interleaved, scale)
    return out


def join_heads(parts: list[Tensor]) -> Tensor:
    batch, length, heads, dim = parts[0].shape
    out = empty((batch, length, len(parts) * heads, dim), dtype_of(parts[0]))
    for index, part in enumerate(parts):
        copy_into(part, out[:, :, index * heads : (index + 1) * heads])
    return out


def absorb(q: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool, scale: float, up: Tensor) -> Tensor:
    rope_dim = 2 * len(inv_freq)
    out = empty((*q.shape[:3], rope_dim + up.shape[2]), dtype_of(q))
    _rotate_into(out, q[..., -rope_dim:], positions, inv_freq, interleaved, scale)
    _multiply_into(_by_head(out)[..., rope_dim:], _by_head(q)[..., :-rope_dim], up[:, : q.shape[3] - rope_dim], True)
    return out


def to_values(mixed: Tensor, up: Tensor, nope_dim: int) -> Tensor:
    out = empty((*mixed.shape[:3], up.shape[1] - nope_dim), dtype_of(mixed))
    _multiply_into(_by_head(out), _by_head(mixed), up[:, nope_dim:], None)
    return out


def expand(
    k_cache: Tensor, v_cache: Tensor, up: Tensor, block_table: Tensor, kv_len: Tensor, nope_dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    k, v = (empty(shape, dtype_of(up)) for shape in contract.expanded_shapes(k_cache, up, block_table, nope_dim))
    table = empty(block_table.shape, dtype_of(block_table))
    _expand(
        len(up) * len(k), *map(operand, (k_cache, v_cache[:, :, 0], up, block_table, kv_len)), k, v, table,
        Static(_ROWS), cost=k.shape[1] * up[0].size, scratch=_scratch(up),
    )  # fmt: skip
    return k, v, table


def set_apart(
    q_offsets: Tensor, kv_offsets: Tensor, block_table: Tensor, capacity: int, break_even: float
) -> list[Tensor]:
    inputs = q_offsets, kv_offsets, block_table
    results = [empty(shape, dtype_of(like)) for like, shape in contract.apart_results(*inputs)]
    _set_apart(1, *map(operand, inputs), capacity, float(break_even), *results, cost=1)
    return results


def _rotate_into(out: Tensor, x: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool, scale: float) -> None:
    _rotate(
        positions.size, operand(x), out, operand(positions), operand(inv_freq), Static(bool(interleaved)), float(scale),
        cost=(x.shape[2] + 16) * x.shape[3], scratch=6 * len(inv_freq),
    )  # fmt: skip


def _by_head(x: Tensor) -> np.ndarray:
    """As (heads, tokens, channels)."""
    return operand(x, x.shape[0] * x.shape[1], *x.shape[2:]).swapaxes(0, 1)


def _multiply_into(out: Tensor, x: Tensor, up: Tensor, absorbs: bool | None) -> None:
    step = 1 if x.shape[1] == 1 else _ROWS
    tasks = len(x) * ceil_div(x.shape[1], step)
    _multiply(tasks, x, operand(up), out, Static(step), step, absorbs, cost=step * up[0].size, scratch=_scratch(up))


def _scratch(up: Tensor) -> int:
    return _ROWS * (up.shape[1] + up.shape[2] + 64 + _RUN)
