"""The parts of an encoding. Each reads `dims` columns of a point, from column `first`, and gives `width` features.

An encoding is a tuple of parts, whose features stand side by side. The formulas are tiny-cuda-nn's.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Grid:
    """Learnt features at the corners of `levels` ever finer grids over [0, 1], interpolated at the point."""

    dims: int
    levels: int = 16
    features: int = 2
    log2_size: int = 19
    base_resolution: int = 16
    scale: float = 2.0
    interpolation: Literal["linear", "smoothstep", "nearest"] = "linear"
    storage: Literal["hash", "dense", "tiled"] = "hash"
    hash: Literal["coherent_prime", "prime", "reversed_prime"] = "coherent_prime"
    first: int = 0

    @property
    def width(self) -> int:
        return self.levels * self.features


@dataclass(frozen=True)
class Waves:
    """`count` fixed functions of each column: sines and cosines in pairs, triangle waves, or one-blob bins."""

    dims: int
    count: int
    shape: Literal["frequency", "triangle", "one_blob"] = "frequency"
    first: int = 0

    @property
    def width(self) -> int:
        return self.dims * self.count * (2 if self.shape == "frequency" else 1)


@dataclass(frozen=True)
class Harmonics:
    """The real spherical harmonics of the direction `2 x - 1`, in their first `degree` bands."""

    degree: int = 4
    first: int = 0

    @property
    def dims(self) -> int:
        return 3

    @property
    def width(self) -> int:
        return self.degree**2


@dataclass(frozen=True)
class Identity:
    """`x * scale + offset`."""

    dims: int
    scale: float = 1.0
    offset: float = 0.0
    first: int = 0

    @property
    def width(self) -> int:
        return self.dims


@dataclass(frozen=True)
class Padding:
    """A constant."""

    width: int
    value: float = 1.0


Part: TypeAlias = Grid | Waves | Harmonics | Identity | Padding
Encoding: TypeAlias = tuple[Part, ...]


def width_of(encoding: Encoding) -> int:
    return sum(part.width for part in encoding)
