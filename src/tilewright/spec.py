"""Dtypes and shapes, named the same way on every back end."""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

# A numpy.ndarray, a torch.Tensor or a tw.Array. No protocol covers all three, and torch may not be installed.
Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int32", "int64")
# Only a KV cache is held in this. It has NaN, and no infinity.
FP8, FP8_MAX = "float8_e4m3fn", 448.0
NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in (*FLOATS, *INTEGERS, FP8)
}


def dtype_of(x: Tensor) -> str:
    """The name of an array's dtype."""
    return str(x.dtype).removeprefix("torch.")


def dtype_name(dtype: object, *, or_fp8: bool = False) -> str:
    """The name of a dtype that a user gave as a string, or as NumPy's or torch's."""
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).removeprefix("torch.")
    if name not in FLOATS + INTEGERS and not (or_fp8 and name == FP8):
        raise TypeError(f"unknown dtype {name!r}; use one of {', '.join(FLOATS + INTEGERS)}")
    return name


def itemsize(dtype: str) -> int:
    return NUMPY_DTYPES[dtype].itemsize


def as_shape(shape: int | Iterable[int]) -> Shape:
    sizes = tuple(operator.index(size) for size in (shape if isinstance(shape, Iterable) else (shape,)))
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape cannot have a negative size, got {sizes}")
    return sizes


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"
