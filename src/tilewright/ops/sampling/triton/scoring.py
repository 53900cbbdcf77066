"""Device functions that rank and score tokens, for all the sampling kernels.

A key is a float as an int32 of the same order, in which NaN is lowest and both zeros are equal. A packed token is an
int64 with a key above its reversed column, so one maximum is an argmax with ties to the left. A draw is the
Gumbel-max trick, with noise from a hash of the state, the row and the token, as the reference defines it.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling import contract

NAN_KEY = tl.constexpr(-(2**31))
NO_TOKEN = tl.constexpr(-(2**63))
_INFINITY_KEY = tl.constexpr(0x7F800000)
_LOWEST_GAP = tl.constexpr(contract.LOWEST_GAP)
_FIRST_MULTIPLIER = tl.constexpr(contract.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(contract.SECOND_MULTIPLIER)
_INCREMENT = tl.constexpr(contract.INCREMENT)


@triton.jit
def key_of(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.float32).to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > _INFINITY_KEY, NAN_KEY, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def load_values(row_start: tl.tensor, columns: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Columns past the end read as NaN."""
    return tl.load(row_start + columns, mask=columns < end, other=float("nan"))


@triton.jit
def load_keys(row_start: tl.tensor, columns: tl.tensor, end: tl.tensor) -> tl.tensor:
    return key_of(load_values(row_start, columns, end))


@triton.jit
def is_finite(key: tl.tensor) -> tl.tensor:
    return (key > -_INFINITY_KEY) & (key < _INFINITY_KEY)


@triton.jit
def finite_value(key: tl.tensor) -> tl.tensor:
    """0 for an infinity or NaN."""
    key = tl.where(is_finite(key), key, 0)
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def gaps_of(keys: tl.tensor, max_key: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """`(logit - largest logit) / temperature`, from their keys. Always finite."""
    max_keys = max_key + tl.zeros_like(keys)
    gaps = tl.maximum((finite_value(keys) - finite_value(max_key)) * inverse_temperature, _LOWEST_GAP)
    return tl.where(keys == max_keys, 0.0, tl.where(is_finite(keys) & is_finite(max_keys), gaps, _LOWEST_GAP))


@triton.jit
def masses_of(threshold: tl.tensor, keys: tl.tensor, max_key: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """The maximum has 1, and a key under `threshold` has 0."""
    return tl.where(keys >= threshold, tl.exp(gaps_of(keys, max_key, inverse_temperature)), 0.0)


@triton.jit
def fixed_point(mass: tl.tensor) -> tl.tensor:
    """Sums of these do not depend on their order."""
    return (mass * 4294967296.0).to(tl.int64)


@triton.jit
def nucleus_mass(total: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """Both are in fixed point. It is over 0, so the maximum is kept."""
    return tl.maximum((total.to(tl.float32) * top_p).to(tl.int64), 1)


@triton.jit
def min_live_key(max_key: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """A token under this key has the lowest gap, so it has no mass and is never drawn."""
    return tl.where(is_finite(max_key), key_of(finite_value(max_key) + 2 * _LOWEST_GAP / inverse_temperature), max_key)


@triton.jit
def pack(keys: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (keys.to(tl.int64) << 32) + (0x7FFFFFFF - columns).to(tl.int64)


@triton.jit
def best_of_splits(packed: tl.tensor, row: tl.tensor, num_splits: tl.tensor, BLOCK_SPLITS: tl.constexpr) -> tl.tensor:
    slots = tl.arange(0, BLOCK_SPLITS)
    return tl.max(tl.load(packed + row * num_splits + slots, mask=slots < num_splits, other=NO_TOKEN))


@triton.jit
def packed_key(packed: tl.tensor) -> tl.tensor:
    return (packed >> 32).to(tl.int32)


@triton.jit
def packed_column(packed: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (packed & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def key_above(packed: tl.tensor, row_start: tl.tensor) -> tl.tensor:
    """The least key that outranks the packed token's logit."""
    return key_of(tl.load(row_start + packed_column(packed))) + 1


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
def row_seed(state: tl.tensor, state_stride: tl.tensor, state_step: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The two words that key this call's noise in one row. A row with a state of its own is that state's first."""
    state += row * state_stride
    a, b = _absorb(_word(state, state_step, 0), _word(state, state_step, 1), tl.full([], 0, tl.uint32))
    a, b = _absorb(a, b, _word(state, state_step, 2))
    a, b = _absorb(a, b, _word(state, state_step, 3))
    return _absorb(a, b, tl.where(state_stride == 0, row, 0).to(tl.uint32))


@triton.jit
def advance_counter(state: tl.tensor, state_step: tl.tensor) -> None:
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
def gumbel_argmax(
    keys: tl.tensor, columns: tl.tensor, threshold: tl.tensor, scoring: tl.tuple, VOCAB: tl.constexpr
) -> tl.tensor:
    """Of the tokens at or above `threshold` that min-p keeps, the one with the highest gap plus noise, packed."""
    max_key, inverse_temperature, min_gap, seed = scoring
    gaps = gaps_of(keys, max_key, inverse_temperature)
    is_kept = (columns < VOCAB) & (keys >= threshold) & (gaps >= min_gap)
    scores = key_of(gaps + _gumbel(seed[0], seed[1], columns))
    return tl.max(tl.where(is_kept, pack(scores, columns), NO_TOKEN))
