"""Floats as int32 keys of the same order, in which NaN is lowest and both zeros are equal.

A candidate is an int64 that holds a key above a reversed column, so one maximum finds the best, ties to the left.
"""

import triton
import triton.language as tl

from tilewright.ops.sampling import contract

NAN_KEY = tl.constexpr(-(2**31))
NO_CANDIDATE = tl.constexpr(-(2**63))
_INFINITY_KEY = tl.constexpr(0x7F800000)
_LOWEST_GAP = tl.constexpr(contract.LOWEST_GAP)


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
def _is_finite(key: tl.tensor) -> tl.tensor:
    return (key > -_INFINITY_KEY) & (key < _INFINITY_KEY)


@triton.jit
def _finite_value(key: tl.tensor) -> tl.tensor:
    """0 for an infinity or NaN."""
    key = tl.where(_is_finite(key), key, 0)
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def gaps_of(keys: tl.tensor, top: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """`(logit - largest logit) / temperature`, from their keys. Always finite."""
    tops = top + tl.zeros_like(keys)
    gaps = tl.maximum((_finite_value(keys) - _finite_value(top)) * inverse_temperature, _LOWEST_GAP)
    return tl.where(keys == tops, 0.0, tl.where(_is_finite(keys) & _is_finite(tops), gaps, _LOWEST_GAP))


@triton.jit
def mass_from(floor: tl.tensor, keys: tl.tensor, top: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """Of the keys at or above `floor`, where the top has 1."""
    return tl.sum(tl.where(keys >= floor, tl.exp(gaps_of(keys, top, inverse_temperature)), 0.0))


@triton.jit
def least_live_key(top: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """A token under this key has the lowest gap, so it has no mass and is never drawn."""
    return tl.where(_is_finite(top), key_of(_finite_value(top) + 2 * _LOWEST_GAP / inverse_temperature), top)


@triton.jit
def candidates_of(keys: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (keys.to(tl.int64) << 32) + (0x7FFFFFFF - columns).to(tl.int64)


@triton.jit
def best_candidate(candidates: tl.tensor, row: tl.tensor, parts: tl.tensor, PART_SLOTS: tl.constexpr) -> tl.tensor:
    slots = tl.arange(0, PART_SLOTS)
    return tl.max(tl.load(candidates + row * parts + slots, mask=slots < parts, other=NO_CANDIDATE))


@triton.jit
def candidate_key(candidate: tl.tensor) -> tl.tensor:
    return (candidate >> 32).to(tl.int32)


@triton.jit
def candidate_column(candidate: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (candidate & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def key_above(candidate: tl.tensor, row_start: tl.tensor) -> tl.tensor:
    """The least key that outranks the logit of the candidate's token."""
    return key_of(tl.load(row_start + candidate_column(candidate))) + 1
