"""Where each level of a grid lies in the table, and how it finds a cell. The layout is tiny-cuda-nn's.

position = clamp(x * scale, ±FARTHEST) + 1/2;  cell = floor(position);  terms = cell * multipliers, modulo 2^32
entry = start + (the terms' XOR if the level is hashed, else their sum) % size

The clamp also keeps a compiler from fusing the product with the sum, so every device finds the same cell.
tiny-cuda-nn fuses them, which moves a position below FINEST by one unit in its last place at most.
"""

import math
from typing import NamedTuple

from tilewright.ops.encoding.parts import Encoding, Grid, Padding, Part
from tilewright.ops.encoding.tracing import traceable_cache

MAX_PARAMETERS = 1 << 30
# From here on a float32 position has no fraction.
FINEST = 1 << 23
FARTHEST = float(1 << 30)
PRIMES = {
    "coherent_prime": (1, 2654435761, 805459861, 3674653429),
    "prime": (1958374283, 2654435761, 805459861, 3674653429),
    "reversed_prime": (2165219737, 1434869437, 2097192037, 3674653429),
}


class Level(NamedTuple):
    scale: float
    resolution: int
    # In entries of `features` values, from the start of this grid's table.
    start: int
    size: int
    hashed: bool
    multipliers: tuple[int, ...]

    @property
    def stride(self) -> int:
        """For kernels: the multipliers are the powers of this, or all 0 if it is 0, or the primes if it is -1."""
        return -1 if self.hashed else self.resolution * self.multipliers[0]


class Placed(NamedTuple):
    """A part, its first column among the features, and the range of the table that is its own."""

    part: Part
    column: int
    start: int
    stop: int


@traceable_cache
def levels_of(grid: Grid) -> tuple[Level, ...]:
    levels: list[Level] = []
    start = 0
    for index in range(grid.levels):
        scale = _scale(grid, index)
        resolution = math.ceil(scale) + 1
        corners = resolution**grid.dims
        whole = (corners + 7) // 8 * 8
        most = {"dense": whole, "tiled": grid.base_resolution**grid.dims, "hash": 1 << grid.log2_size}[grid.storage]
        size = min(whole, most)
        hashed = grid.storage == "hash" and size < corners
        # Where strides would overflow, tiny-cuda-nn gives a tiled level's first entry to every point.
        strides = [resolution**axis if corners < 1 << 32 else 0 for axis in range(grid.dims)]
        multipliers = PRIMES[grid.hash][: grid.dims] if hashed else tuple(strides)
        levels.append(Level(scale, resolution, start, size, hashed, multipliers))
        start += size
    return tuple(levels)


@traceable_cache
def placed(encoding: Encoding) -> tuple[Placed, ...]:
    places: list[Placed] = []
    column = start = 0
    for part in encoding:
        size = part.features * sum([level.size for level in levels_of(part)]) if isinstance(part, Grid) else 0
        places.append(Placed(part, column, start, start + size))
        column, start = column + part.width, start + size
    if start > MAX_PARAMETERS:
        raise ValueError(
            f"this grid needs {start:,} parameters, and the limit is {MAX_PARAMETERS:,}; "
            "use a hash grid with a smaller table, or fewer levels"
        )
    return tuple(places)


def table_size(encoding: Encoding) -> int:
    """How many parameters the grids have. Raises ValueError past MAX_PARAMETERS, or for a level finer than FINEST."""
    return placed(encoding)[-1].stop if encoding else 0


@traceable_cache
def reads_each_column_once(encoding: Encoding, in_dims: int) -> bool:
    """If so, each part can write its columns of the points' gradient, and need not add it."""
    spans = [range(part.first, part.first + part.dims) for part in encoding if not isinstance(part, Padding)]
    return sorted(column for span in spans for column in span) == list(range(in_dims))


def scale_to(finest: float, base_resolution: int, levels: int) -> float:
    """The scale that ends a grid at `finest`, or one past it where tiny-cuda-nn's rounding does."""
    return _float32(math.exp(_float32(_float32(math.log(_float32(finest / base_resolution))) / (levels - 1))))


def _scale(grid: Grid, index: int) -> float:
    """Each step rounds as in tiny-cuda-nn, since the last bit can decide a resolution and so the whole layout."""
    octaves = _float32(index * _float32(math.log2(_float32(grid.scale))))
    vertices = _float32(_float32(2.0 ** min(octaves, 64.0)) * grid.base_resolution)
    if vertices > FINEST:
        raise ValueError(
            f"level {index} of this grid has a resolution of {vertices:.3g}, and the limit of float32 positions is "
            f"{FINEST:,}; use fewer levels or a smaller scale"
        )
    return _float32(vertices - 1.0)


def _float32(value: float) -> float:
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 2**24), exponent - 24)
