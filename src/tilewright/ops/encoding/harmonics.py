"""The constants of the real spherical harmonics, as polynomials in (x, y, z), with the sign (-1)^m.

Features l² + l + m and l² + l - m are P(l, m) times the real and the imaginary part of (x + iy)^m, where
P(m, m) = sectoral(m)  and  P(l, m) = rise(l, m) * z * P(l - 1, m) - fall(l, m) * P(l - 2, m).
"""

import functools
import math


def sectoral(order: int) -> float:
    ratio = math.comb(2 * order, order) / 4**order
    return (-1) ** order * math.sqrt((2 if order else 1) * (2 * order + 1) * ratio / (4 * math.pi))


def rise(band: int, order: int) -> float:
    return math.sqrt((4 * band**2 - 1) / (band**2 - order**2))


def fall(band: int, order: int) -> float:
    return rise(band, order) / rise(band - 1, order) if band > order + 1 else 0.0


@functools.cache
def recurrences(degree: int) -> dict[str, tuple[float, ...]]:
    """The constants for a kernel. Those of band l start at l (l - 1) / 2 in RISES and FALLS."""
    steps = [(band, order) for band in range(max(degree, 2)) for order in range(band)]
    return {
        "SECTORALS": tuple(map(sectoral, range(degree))),
        "RISES": tuple(rise(*step) for step in steps),
        "FALLS": tuple(fall(*step) for step in steps),
    }
