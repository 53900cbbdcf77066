"""The recurrences on the CPU, a token at a time: S = decay * S + outer(k, update), and out = q @ S.

A task is one value head of one sequence. Its state's columns are independent, so each strip of them stays in the L1
cache for a tile of tokens. A token takes one pass over a strip, which also finds `k @ S` for the next token.
"""

import math

import numpy as np

from tilewright.ops._common.sequences import counts
from tilewright.ops._common.spans import find_spans
from tilewright.ops.scan.contract import NORMALIZE_EPS
from tilewright.runtime.cpu.arrays import operand
from tilewright.runtime.cpu.kernel import kernel, subroutine
from tilewright.runtime.cpu.maths import convert, dot, exp, fill, fma
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Number, Value, Variable, View, full, lanes, loop, reshaped, simd, vectors, when
from tilewright.runtime.cpu.targets import current_target
from tilewright.spec import Tensor, ceil_div, dtype_of

_TILE = 16  # tokens
_STRIP = 2  # vectors


def _sweep(strip: View, factors: list[View], change: tuple[Value, View, list[Value]] | None = None) -> list[Value]:
    """The vectors of `factor @ strip` for each of `factors`, after the `change` of decay, k and update."""
    # Even and odd rows are summed apart, which hides the latency of a sum.
    even, odd = ([Variable(full(0, "float32", lanes())) for _ in range(_STRIP * len(factors))] for _ in range(2))

    def visit(row: Value, sums: list[Variable]) -> None:
        cells, weights = [strip[row].load(at * lanes()) for at in range(_STRIP)], [each[row] for each in factors]
        if change:
            decay, key, update = change[0], change[1][row], change[2]
            # In this order, a tiny decay makes no subnormal, which would be slow.
            cells = [fma(decay, cell, key * part) for cell, part in zip(cells, update, strict=True)]
            for at, cell in enumerate(cells):
                strip[row].store(at * lanes(), cell)
        for at, total in enumerate(sums):
            total.value = fma(weights[at // _STRIP], cells[at % _STRIP], total.value)

    rows = strip.shape[0]
    for row in loop(0, rows - 1, 2):
        visit(row, even)
        visit(row + 1, odd)
    with when(rows & 1 == 1):
        visit(rows - 1, even)
    return [a.value + b.value for a, b in zip(even, odd, strict=True)]


@simd
def _advance(strips: View, q: View, k: View, values: View, gates: View, count: Number, rule: str) -> None:
    """Runs `count` tokens, whose outputs replace their `values`. `k` has a row to spare."""
    for index in loop(0, strips.shape[0]):
        strip, columns = strips[index], [(index * _STRIP + at) * lanes() for at in range(_STRIP)]
        recalled = [Variable(each) for each in _sweep(strip, [k[0]])] if rule == "delta" else []
        for token in loop(0, count):
            decay, beta, wanted = gates[token, 0], gates[token, 1], [values[token].load(at) for at in columns]
            if recalled:
                wanted = [fma(-decay, old.value, new) for old, new in zip(recalled, wanted, strict=True)]
            factors = [q[token], k[token + 1]] if recalled else [q[token]]
            sums = _sweep(strip, factors, (decay, k[token], [beta * each for each in wanted]))
            for at, total in zip(columns, sums, strict=False):
                values[token].store(at, total)
            for each, total in zip(recalled, sums[_STRIP:], strict=True):
                each.value = total


@simd
def _move_state(state: View, strips: View, direction: str) -> None:
    for row in loop(0, state.shape[0]):
        for at, count in vectors(state.shape[1]):
            cells, column = strips[at // (_STRIP * lanes()), row], at % (_STRIP * lanes())
            if direction == "in":
                cells.store(column, state[row].load(at, count))
            else:
                state[row].store(at, cells.load(column), count)


@subroutine
def _stage(src: View, dst: View, scale: Number, normalize: bool) -> None:
    convert(src, dst)
    factor = np.float32(scale / math.sqrt(dot(dst, dst) + NORMALIZE_EPS) if normalize else scale)
    for i in range(len(dst)):
        dst[i] *= factor


@kernel
def _scan(
    first: int, last: int, scratch: View, q: View, k: View, v: View, log_decay: View, beta: View, spans: View,
    initial: View | None, final: View | None, out: View, scale: float, normalize: bool, tiled: bool, rule: str,
) -> None:  # fmt: skip
    heads, key_dim, value_heads, value_dim, wide = k.shape[1], k.shape[2], v.shape[1], v.shape[2], _STRIP * lanes()
    padded = (value_dim + wide - 1) // wide * wide
    strips = reshaped(scratch, "float32", padded // wide, key_dim, wide)
    values = reshaped(scratch[key_dim * padded :], "float32", _TILE, padded)
    staged = reshaped(scratch[(key_dim + _TILE) * padded :], "float32", 2, _TILE + 1, key_dim)
    gates = reshaped(scratch[(key_dim + _TILE) * padded + 2 * (_TILE + 1) * key_dim :], "float32", _TILE, 2)
    for task in range(first, last):
        span, head = spans[task % len(spans)], task // len(spans)
        stop, reads, writes = span[1], span[2], span[3]
        key_head = head % heads if tiled else head * heads // value_heads
        if writes < 0:
            for token in range(span[0], stop):
                fill(out[token, head], 0)
            continue
        if initial is None or reads < 0 or padded > value_dim:
            fill(scratch[: (key_dim + _TILE) * padded], 0)
        if initial is not None and reads >= 0:
            _move_state(initial[reads, head], strips, "in")
        for start in range(span[0], stop, _TILE):
            count = _TILE if start + _TILE < stop else stop - start
            for at in range(count):
                _stage(q[start + at, key_head], staged[0, at], scale, normalize)
                _stage(k[start + at, key_head], staged[1, at], np.float32(1), normalize)
                convert(v[start + at, head], values[at])
                gates[at, 0], gates[at, 1] = exp(log_decay[start + at, head]), beta[start + at, head]
            fill(staged[1, count], 0)
            _advance(strips, staged[0], staged[1], values, gates, count, rule)
            for at in range(count):
                convert(values[at][:value_dim], out[start + at, head])
        if final is not None:
            _move_state(final[writes, head], strips, "out")


def launch_scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, spans: Tensor, initial: Tensor | None,
    final: Tensor | None, out: Tensor, *, corrects: bool, scale: float, normalize: bool, tiled: bool = False,
) -> None:  # fmt: skip
    """On operands with one axis of tokens. `final` may be `initial`. The delta rule `corrects`; Mamba-2 does not."""
    (tokens, value_heads, value_dim), key_dim, wide = v.shape, k.shape[2], _STRIP * current_target().lanes
    padded = wide * ceil_div(value_dim, wide)
    _scan(
        len(spans) * value_heads, q, k, v, log_decay, beta, spans, initial, final, out, scale, normalize, tiled,
        "delta" if corrects else "mamba", cost=key_dim * padded * (tokens // max(len(spans), 1) + 2),
        scratch=(key_dim + _TILE) * padded + 2 * (_TILE + 1) * (key_dim + 1),
    )  # fmt: skip


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    offsets: Tensor | None,
    scale: float,
    normalize_qk: bool,
    return_state: bool,
) -> list[Tensor]:
    (count, tokens), out = counts(v, offsets), empty(v.shape, dtype_of(v))
    final = empty((count, v.shape[-2], k.shape[-1], v.shape[-1]), "float32") if return_state else None
    q, k, v, log_decay, beta, rows = (
        operand(x, tokens, *x.shape[out.ndim - 2 :]) for x in (q, k, v, log_decay, beta, out)
    )
    launch_scan(
        q, k, v, log_decay, beta, find_spans(out, offsets), operand(initial_state), final, rows,
        corrects=True, scale=scale, normalize=normalize_qk,
    )  # fmt: skip
    return [out] if final is None else [out, final]
