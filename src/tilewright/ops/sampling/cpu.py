"""Sampling on the CPU, with no sort. A task is a row. Its first pass notes each block's largest logit, by which the
later ones skip blocks.

The Gumbel-max winner is found from a cheap upper bound on each token's score, so few scores are worked out. top_k is a
bisection on the threshold. top_p is by rejection: a winner outside the nucleus rules out every logit up to its own.
"""

import math
from collections.abc import Iterator

import numpy as np

from tilewright.ops.sampling.contract import (
    FIRST_MULTIPLIER,
    INCREMENT,
    LEAST_NORMAL,
    LOWEST_GAP,
    MOST_TEMPERATURE,
    SECOND_MULTIPLIER,
)
from tilewright.runtime.cpu.arrays import as_rows, operand, written
from tilewright.runtime.cpu.kernel import kernel, subroutine
from tilewright.runtime.cpu.maths import exp, fma, larger, reduced
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import (
    Number,
    Value,
    Variable,
    View,
    constant,
    first_lanes,
    full,
    lanes,
    loop,
    simd,
    vectors,
    where,
)
from tilewright.spec import Tensor, ceil_div

BLOCK = 256
# Just above the noise of the least uniform, 2^-33.
_MOST_NOISE = 22.9
_INFINITY_BITS = 0x7F800000


@simd
def block_of(row: View, block: Number) -> View:
    rest = row[block * BLOCK :]
    return rest[: where(rest.shape[0] < BLOCK, rest.shape[0], BLOCK)]


def logit_vectors(logits: View) -> Iterator[tuple[Value, Value]]:
    """Each vector's start and values, with -inf past the end."""
    for at, count in vectors(logits.shape[0]):
        yield at, logits.load(at) if count is None else where(first_lanes(count), logits.load(at, count), -math.inf)


@simd
def block_maxima(row: View, scratch: View) -> tuple[View, Value]:
    """Each block's largest logit, at the start of `scratch`, and the row's. NaN counts as -inf."""
    maxima, row_max = scratch[: (row.shape[0] + BLOCK - 1) // BLOCK], Variable(full(-math.inf))
    for block in loop(0, maxima.shape[0]):
        most = Variable(full(-math.inf, lanes=lanes()))
        for _, x in logit_vectors(block_of(row, block)):
            most.value = larger(x, most.value)
        maxima[block] = reduced(most.value, larger)
        row_max.value = larger(maxima[block], row_max.value)
    return maxima, row_max.value


@subroutine
def _first_largest(row: View, maxima: View, row_max: float) -> int:
    """-1 if all are NaN."""
    block = 0
    while maxima[block] < row_max:
        block += 1
    column = block * BLOCK
    while column < len(row) and row[column] != row_max:
        column += 1
    return column if column < len(row) else -1


@simd
def _float_at(rank: Value) -> Value:
    """Counting the float32s from 0, either way."""
    return where(rank < 0, -rank | -(2**31), rank).to("int32").bitcast("float32")


@simd
def _count_above(logits: View, cut: Value) -> Value:
    count = Variable(full(0, "int32", lanes()))
    for _, x in logit_vectors(logits):
        count.value += (x > cut).to("int32")
    return reduced(count.value)


@subroutine
def _top_k_cut(row: View, maxima: View, top_k: int) -> float:
    """The logits above this are those that `top_k` keeps."""
    low, high = -_INFINITY_BITS, _INFINITY_BITS
    while high - low > 1:
        middle = (low + high) >> 1
        count = block = 0
        while block < len(maxima) and count <= top_k:
            if maxima[block] > _float_at(middle):
                count += _count_above(block_of(row, block), _float_at(middle))
            block += 1
        low, high = middle if count >= top_k else low, middle if count <= top_k else high
    return _float_at(low)


@simd
def _mass(logits: View, cut: Value, row_max: Value, scale: Value) -> Value:
    mass = Variable(full(0, lanes=lanes()))
    for _, x in logit_vectors(logits):
        mass.value += where(x > cut, exp((x - row_max) * scale), 0.0)
    return reduced(mass.value)


@subroutine
def _mass_above(row: View, maxima: View, cut: float, row_max: float, scale: float) -> float:
    total = 0.0
    for block in range(len(maxima)):
        if maxima[block] > cut:
            total += _mass(block_of(row, block), cut, row_max, scale)
    return total


def _mix(x: Value) -> Value:
    x = (x ^ x >> 16) * full(FIRST_MULTIPLIER, "int32")
    x = (x ^ x >> 15) * full(SECOND_MULTIPLIER, "int32")
    return x ^ x >> 15


@simd
def _seed(state: View, row: Number) -> tuple[Value, Value]:
    a, b = state[0], state[1]
    for word in (0, state[2], state[3], row):
        a = _mix(a + full(word, "int32") + INCREMENT)
        b = _mix(b ^ a)
        a = a + b
    return a, b


@simd
def _uniform(columns: Value, seed: tuple[Value, Value]) -> Value:
    """In units of 2^-32: a float64 for one column, and float32s for a vector."""
    bits = _mix(_mix(full(columns, "int32") + seed[0]) ^ seed[1])
    return bits.to("float32" if bits.lanes else "float64", signed=False) + 0.5


@subroutine
def _noise(column: int, seed: tuple[int, int]) -> float:
    return -math.log(-math.log1p(_uniform(column, seed) * -(2.0**-32)))


@simd
def _gap(x: Value, row_max: Value, scale: Value, cut: Value, min_gap: Value) -> Value:
    """-inf for a token that is dropped. The largest never is, even if it is infinite."""
    gap = (x - row_max) * scale
    return where(x == row_max, 0.0, where((x > cut) & (gap >= min_gap), gap, -math.inf))


@simd
def _bound_scores(logits: View, start: Value, seed: tuple[Value, Value], bounds: View, *filters: Value) -> Value:
    """Returns the largest. The noise is below -log(u), and a float's bits, as a number, are below its logarithm."""
    most = Variable(full(-math.inf, lanes=lanes()))
    for at, x in logit_vectors(logits):
        bits = _uniform(constant(range(lanes())) + (start + at), seed).bitcast("int32").to("float32")
        bound = fma(bits, -math.log(2) / 2**23, _gap(x, *filters) + (math.log(2) * (127 + 32) + 1e-3))
        bounds.store(at, bound)
        most.value = larger(bound, most.value)
    return reduced(most.value, larger)


@subroutine
def _winner(
    row: View, maxima: View, bounds: View, seed: tuple[int, int], token: int,
    row_max: float, scale: float, cut: float, min_gap: float,
) -> int:  # fmt: skip
    """`token` has the largest logit."""
    best = _noise(token, seed)
    for block in range(len(maxima)):
        logits, start = block_of(row, block), block * BLOCK
        if _gap(maxima[block], row_max, scale, cut, min_gap) + _MOST_NOISE < best:
            continue
        if _bound_scores(logits, start, seed, bounds, row_max, scale, cut, min_gap) < best:
            continue
        for i in range(len(logits)):
            if bounds[i] > best:
                score = _gap(logits[i], row_max, scale, cut, min_gap) + _noise(start + i, seed)
                if score > best:
                    best, token = score, start + i
    return token


@subroutine
def _drawn(
    row: View, scratch: View, seed: tuple[int, int], temperature: float, top_k: int, top_p: float, min_p: float
) -> int:
    maxima, row_max = block_maxima(row, scratch[BLOCK:])
    largest = _first_largest(row, maxima, row_max)
    if not temperature > 0:
        return larger(largest, 0)
    if largest < 0:
        token = 0
        for column in range(len(row)):
            token = column if _uniform(column, seed) < _uniform(token, seed) else token
        return token
    scale = np.float32(1 / larger(LEAST_NORMAL, temperature if temperature < MOST_TEMPERATURE else MOST_TEMPERATURE))
    min_gap = np.float32(math.log(np.float64(min_p)) if min_p > 0 else LOWEST_GAP)
    cut = _top_k_cut(row, maxima, top_k) if 0 < top_k < len(row) else np.float32(-math.inf)
    total = 0.0
    while True:
        token = _winner(row, maxima, scratch, seed, largest, row_max, scale, cut, min_gap)
        if row[token] == row_max or not top_p < 1:
            return token
        ahead = _mass_above(row, maxima, row[token], row_max, scale)
        # The blocks' maxima hold most of the mass, which usually settles it.
        if not total and ahead < top_p * _mass(maxima, cut, row_max, scale):
            return token
        total = total or _mass_above(row, maxima, cut, row_max, scale)
        if ahead < top_p * total:
            return token
        cut = row[token]


@simd
def _advance(state: View) -> None:
    state[2] += 1
    state[3] += (state[2] == 0).to("int32")


@kernel
def _greedy(first: int, last: int, scratch: View, logits: View, tokens: View) -> None:
    for row in range(first, last):
        maxima, row_max = block_maxima(logits[row], scratch)
        tokens[row] = larger(_first_largest(logits[row], maxima, row_max), 0)


@kernel
def _draw(
    first: int, last: int, scratch: View, logits: View, states: View, tokens: View,
    temperature: float, top_k: int, top_p: float, min_p: float,
) -> None:  # fmt: skip
    for row in range(first, last):
        own = row if len(states) > 1 else 0
        tokens[row] = _drawn(logits[row], scratch, _seed(states[own], row - own), temperature, top_k, top_p, min_p)


@kernel
def _advance_all(first: int, last: int, scratch: View, states: View) -> None:
    for row in range(first, last):
        _advance(states[row])


@kernel
def _draw_rows(first: int, last: int, scratch: View, logits: View, states: View, tokens: View, settings: View) -> None:
    for row in range(first, last):
        own = settings[row]
        top_k = int(own[1]) if 0 < own[1] < logits.shape[1] else 0
        tokens[row] = _drawn(logits[row], scratch, _seed(states[row], 0), own[0], top_k, own[2], own[3])
        if own[0] > 0:
            _advance(states[row])


def _sizes(logits: Tensor) -> dict[str, int]:
    return {"cost": logits.shape[-1], "scratch": BLOCK + ceil_div(logits.shape[-1], BLOCK)}


def greedy(logits: Tensor) -> Tensor:
    tokens = empty(logits.shape[:-1], "int32")
    _greedy(tokens.size, as_rows(logits), tokens.reshape(-1), **_sizes(logits))
    return tokens


def draw(logits: Tensor, state: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    tokens, options = empty(logits.shape[:-1], "int32"), (temperature, top_k, top_p, min_p)
    with written(state, state.size // 4, 4) as states:
        _draw(tokens.size, as_rows(logits), states, tokens.reshape(-1), *options, **_sizes(logits))
        _advance_all(len(states), states, cost=1)
    return tokens


def draw_rows(logits: Tensor, state: Tensor, settings: Tensor) -> Tensor:
    tokens = empty(logits.shape[:1], "int32")
    with written(state) as states:
        _draw_rows(len(tokens), operand(logits), states, tokens, operand(settings), **_sizes(logits))
    return tokens
