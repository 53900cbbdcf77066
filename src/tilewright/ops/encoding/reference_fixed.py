"""The parts with no parameters, in plain array code."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from tilewright.ops._common.array_api import arange, cast, namespace
from tilewright.ops.encoding.harmonics import fall, rise, sectoral
from tilewright.ops.encoding.parts import Harmonics, Identity, Waves
from tilewright.spec import Tensor, dtype_of


def quietly(x: Tensor) -> AbstractContextManager[object]:
    """A block in which NumPy does not warn of infinite points."""
    return np.errstate(all="ignore") if isinstance(x, np.ndarray) else nullcontext()


def features(x: Tensor, part: Waves | Harmonics | Identity) -> Tensor:
    xp = namespace(x)
    if isinstance(part, Identity):
        return x * part.scale + part.offset
    if isinstance(part, Waves):
        return xp.reshape(_waves(x, part)[0], (x.shape[0], part.width))
    values = {index: value for index, value, _ in _harmonics(x, part.degree)}
    return xp.stack([values[index] for index in range(part.width)], axis=1)


def input_gradient(x: Tensor, grad: Tensor, part: Waves | Harmonics | Identity) -> Tensor:
    xp = namespace(x)
    if isinstance(part, Identity):
        return grad * part.scale
    if isinstance(part, Waves):
        slopes = _waves(x, part)[1]
        return xp.sum(xp.reshape(grad, slopes.shape) * slopes, axis=2)
    return 2 * sum(grad[:, index, None] * xp.stack(slope, axis=1) for index, _, slope in _harmonics(x, part.degree))


def _waves(x: Tensor, part: Waves) -> tuple[Tensor, Tensor]:
    """The values and their derivatives, both (points, dims, features of a column)."""
    xp, x = namespace(x), x[:, :, None]
    if part.shape == "one_blob":
        edges = cast(arange(part.count + 1, x), dtype_of(x)) / part.count
        mass, density = _quartic((edges - x) * part.count, part.count)
        return mass[..., 1:] - mass[..., :-1], (density[..., :-1] - density[..., 1:]) * part.count
    octaves = arange(part.count, x)
    frequencies = cast(2**octaves, dtype_of(x))
    if part.shape == "triangle":
        turns = x * (frequencies / 2) + cast(octaves, dtype_of(x)) / 4
        centred = turns - xp.floor(turns) - 0.5
        signs = xp.where(centred < 0, -xp.ones_like(centred), 1.0)
        return 4 * signs * centred - 1, 2 * signs * frequencies
    # Whole turns leave exactly, before π brings its rounding.
    turns = x * (frequencies / 2)
    angles = (turns - xp.round(turns)) * (2 * math.pi)
    sines, cosines, rates = xp.sin(angles), xp.cos(angles), frequencies * math.pi
    shape = (*x.shape[:2], 2 * part.count)
    values, slopes = xp.stack([sines, cosines], axis=3), xp.stack([cosines * rates, -sines * rates], axis=3)
    return xp.reshape(values, shape), xp.reshape(slopes, shape)


def _quartic(distance: Tensor, period: int) -> tuple[Tensor, Tensor]:
    """The integral and the value of the kernel 15/16 (1 - u²)², with a copy one period to each side."""
    xp = namespace(distance)
    u = xp.clip(xp.stack([distance - period, distance, distance + period]), -1.0, 1.0)
    square = u * u
    mass = u * (15 / 16 + square * (-5 / 8 + square * (3 / 16)))
    return xp.sum(mass, axis=0), xp.sum(15 / 16 * (1 - square) * (1 - square), axis=0)


def _harmonics(points: Tensor, degree: int) -> Iterator[tuple[int, Tensor, list[Tensor]]]:
    """Each feature's index, its value, and its derivatives by the direction."""
    x, y, z = 2 * points[:, 0] - 1, 2 * points[:, 1] - 1, 2 * points[:, 2] - 1
    zero = namespace(x).zeros_like(x)
    real, imaginary, real_slope, imaginary_slope = zero + 1, zero, zero, zero
    for order in range(degree):
        before, legendre, slope_before, slope = zero, zero + sectoral(order), zero, zero
        for band in range(order, degree):
            if band > order:
                up, down = rise(band, order), fall(band, order)
                slope_before, slope = slope, up * (legendre + z * slope) - down * slope_before
                before, legendre = legendre, up * z * legendre - down * before
            centre, along, across = band * band + band, legendre * real_slope, legendre * imaginary_slope
            yield centre + order, legendre * real, [along, -across, slope * real]
            if order:
                yield centre - order, legendre * imaginary, [across, along, slope * imaginary]
        real_slope, imaginary_slope = (order + 1) * real, (order + 1) * imaginary
        real, imaginary = x * real - y * imaginary, x * imaginary + y * real
