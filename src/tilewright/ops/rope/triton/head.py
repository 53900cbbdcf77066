"""The steps that one head goes through: load, norm, rotation and store.

A head is held in three pieces, `(a, b, rest)`: the two members of each of its PAIRS rotated pairs, and the channels
that pass through. A piece is (tokens, channels). One with no channels is a placeholder of zeros.
"""

import triton
import triton.language as tl

from tilewright.runtime.triton.numerics import load_float, store_float


@triton.constexpr_function
def _block(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def _lanes(COUNT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, _block(COUNT))[None, :]


@triton.jit
def _load_head(
    head: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    a = tl.zeros((1, 1), tl.float32)
    b, rest = a, a
    if PAIRS > 0:
        if INTERLEAVED:
            lanes = _lanes(2 * PAIRS)
            both = load_float(head + lanes, mask & (lanes < 2 * PAIRS))
            a, b = tl.split(tl.reshape(both, (both.shape[0], _block(PAIRS), 2)))
        else:
            lanes = _lanes(PAIRS)
            a = load_float(head + lanes, mask & (lanes < PAIRS))
            b = load_float(head + PAIRS + lanes, mask & (lanes < PAIRS))
    if DIM > 2 * PAIRS:
        channels = 2 * PAIRS + _lanes(DIM - 2 * PAIRS)
        rest = load_float(head + channels, mask & (channels < DIM))
    return a, b, rest


@triton.jit
def load_heads(
    first: tl.tensor,
    head_stride: tl.tensor,
    mask: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """A tuple, not a third axis, so that one thread holds the same channels of every head."""
    heads: tl.tuple = ()
    for _ in tl.static_range(HEADS):
        heads += (_load_head(first[:, None], mask[:, None], DIM, PAIRS, INTERLEAVED),)
        first += head_stride
    return heads


@triton.jit
def store_heads(
    first: tl.tensor,
    head_stride: tl.tensor,
    step: tl.tensor,
    heads: tl.tuple,
    mask: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    for index in tl.static_range(len(heads)):
        _store_head(first[:, None], step, heads[index], mask[:, None], DIM, PAIRS, INTERLEAVED)
        first += head_stride


@triton.jit
def _store_head(
    head: tl.tensor,
    step: tl.tensor,
    pieces: tl.tuple,
    mask: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    a, b, rest = pieces
    if PAIRS > 0:
        if INTERLEAVED:
            lanes = _lanes(2 * PAIRS).to(tl.int64)
            store_float(head + lanes * step, tl.interleave(a, b), mask & (lanes < 2 * PAIRS))
        else:
            lanes = _lanes(PAIRS).to(tl.int64)
            store_float(head + lanes * step, a, mask & (lanes < PAIRS))
            store_float(head + (PAIRS + lanes) * step, b, mask & (lanes < PAIRS))
    if DIM > 2 * PAIRS:
        channels = 2 * PAIRS + _lanes(DIM - 2 * PAIRS).to(tl.int64)
        store_float(head + channels * step, rest, mask & (channels < DIM))


@triton.jit
def transformed(
    heads: tl.tuple,
    position: tl.tensor,
    rotation: tl.tuple,
    norm: tl.tuple,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Each of `heads`, normalised if `norm` has an eps, then rotated."""
    inv_freq, cos_scale, sin_scale = rotation
    weight, eps, weight_offset = norm
    if weight is not None:
        gain_a, gain_b, gain_rest = _load_head(weight, tl.full((1, 1), True, tl.int1), DIM, PAIRS, INTERLEAVED)
    if PAIRS > 0:
        lanes = _lanes(PAIRS)
        sin, cos = _sin_cos(position.to(tl.float32)[:, None] * load_float(inv_freq + lanes, lanes < PAIRS))
        sin, cos = sin * sin_scale, cos * cos_scale
    results: tl.tuple = ()
    for index in tl.static_range(len(heads)):
        a, b, rest = heads[index]
        if eps is not None:
            squares = tl.zeros((a.shape[0], 1), tl.float32)
            if PAIRS > 0:
                squares += tl.sum(a * a + b * b, axis=1, keep_dims=True)
            if DIM > 2 * PAIRS:
                squares += tl.sum(rest * rest, axis=1, keep_dims=True)
            inverse_rms = tl.rsqrt(squares / DIM + eps)
            a, b, rest = a * inverse_rms, b * inverse_rms, rest * inverse_rms
        if weight is not None:
            a, b, rest = a * (gain_a + weight_offset), b * (gain_b + weight_offset), rest * (gain_rest + weight_offset)
        if PAIRS > 0:
            a, b = a * cos - b * sin, b * cos + a * sin
        results += ((a, b, rest),)
    return results


@triton.jit
def with_nan(heads: tl.tuple, is_bad: tl.tensor) -> tl.tuple:
    """`heads`, with NaN for each token that `is_bad`."""
    factor = tl.where(is_bad, float("nan"), 1.0)[:, None]
    results: tl.tuple = ()
    for index in tl.static_range(len(heads)):
        a, b, rest = heads[index]
        results += ((a * factor, b * factor, rest * factor),)
    return results


@triton.jit
def _sin_cos(x: tl.tensor) -> tl.tuple:
    """Within about 1e-7 up to |x| = 2^30. `tl.sin` and `tl.cos` each reduce x, with a loop in memory past 105,615."""
    # x / 2π modulo 1, in units of 2^-32. The top two bits are the quadrant.
    turns = (x.to(tl.float64) * tl.full((1, 1), 683565275.5764316, tl.float64)).to(tl.int64).to(tl.int32)
    quadrant = ((turns >> 29) + 1) >> 1
    r = tl.where(tl.abs(x) >= 0.75, (turns << 2).to(tl.float32) * (1.5707963267948966 / 4294967296.0), x)
    s = r * r
    sine = r + r * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0))))
    cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s * (1.0 / 3628800.0)))))
    is_odd = (quadrant & 1) != 0
    sign = tl.where((quadrant & 2) != 0, -1.0, 1.0)
    return sign * tl.where(is_odd, cosine, sine), sign * tl.where(is_odd, -sine, cosine)
