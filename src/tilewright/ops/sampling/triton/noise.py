"""Gumbel noise from a hash of the state, the row and the token, as the reference defines it."""

import triton
import triton.language as tl

from tilewright.ops.sampling import contract
from tilewright.ops.sampling.triton.keys import NO_CANDIDATE, candidates_of, gaps_of, key_of

_FIRST_MULTIPLIER = tl.constexpr(contract.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(contract.SECOND_MULTIPLIER)
_INCREMENT = tl.constexpr(contract.INCREMENT)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 15)) * _SECOND_MULTIPLIER
    return x ^ (x >> 15)


@triton.jit
def _absorb(a: tl.tensor, b: tl.tensor, word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    a = _mix(a + word + _INCREMENT)
    b = _mix(b ^ a)
    return a + b, b


@triton.jit
def _word(state: tl.tensor, state_step: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.load(state + tl.full([], INDEX, tl.int64) * state_step).to(tl.uint32, bitcast=True)


@triton.jit
def stream_of(state: tl.tensor, state_stride: tl.tensor, state_step: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The two words that key this call's noise in one row. A row with a state of its own is that state's first."""
    state += row * state_stride
    a, b = _absorb(_word(state, state_step, 0), _word(state, state_step, 1), tl.full([], 0, tl.uint32))
    a, b = _absorb(a, b, _word(state, state_step, 2))
    a, b = _absorb(a, b, _word(state, state_step, 3))
    return _absorb(a, b, tl.where(state_stride == 0, row, 0).to(tl.uint32))


@triton.jit
def advance(state: tl.tensor, state_step: tl.tensor) -> None:
    """Add 1 to the counter. One program may call this for a state, in a launch where no other reads the state."""
    low = _word(state, state_step, 2) + 1
    high = _word(state, state_step, 3) + (low == 0).to(tl.uint32)
    tl.store(state + tl.full([], 2, tl.int64) * state_step, low.to(tl.int32, bitcast=True))
    tl.store(state + tl.full([], 3, tl.int64) * state_step, high.to(tl.int32, bitcast=True))


@triton.jit
def _gumbel(a: tl.tensor, b: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`-log(-log(1 - u))`. Winners have a tiny u, whose digits the series keeps."""
    bits = _mix(_mix(columns.to(tl.uint32) + a) ^ b)
    u = (bits.to(tl.float32) + 0.5) * (1.0 / 4294967296.0)
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * (1.0 / 4294967296.0)
    series = u * (1.0 + u * (1.0 / 2.0 + u * (1.0 / 3.0 + u * (1.0 / 4.0 + u * (1.0 / 5.0 + u * (1.0 / 6.0))))))
    return -tl.log(tl.where(u < 0.0625, series, -tl.log(rest)))


@triton.jit
def best_entrant(
    keys: tl.tensor, columns: tl.tensor, floor: tl.tensor, race: tl.tuple, VOCAB: tl.constexpr
) -> tl.tensor:
    """Of the tokens at or above `floor` that min-p keeps, the candidate with the highest gap plus noise."""
    top, inverse_temperature, least_gap, stream = race
    gaps = gaps_of(keys, top, inverse_temperature)
    is_kept = (columns < VOCAB) & (keys >= floor) & (gaps >= least_gap)
    scores = key_of(gaps + _gumbel(stream[0], stream[1], columns))
    return tl.max(tl.where(is_kept, candidates_of(scores, columns), NO_CANDIDATE))
