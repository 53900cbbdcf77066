"""Gives kernels the layouts that they take. Any copy is itself a kernel, so that a recording repeats it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import convert
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import View
from tilewright.spec import ceil_div

_RUN = 4096


@kernel
def _copy(first: int, last: int, scratch: View, src: View, dst: View) -> None:
    """A task is a run of a row."""
    runs = (src.shape[3] + _RUN - 1) // _RUN
    for task in range(first, last):
        row, start = task // runs, task % runs * _RUN
        i, j, k = row // src.shape[2] // src.shape[1], row // src.shape[2] % src.shape[1], row % src.shape[2]
        convert(src[i, j, k][start : start + _RUN], dst[i, j, k][start:])


def copy_into(src: np.ndarray, dst: np.ndarray) -> None:
    """`dst[...] = src`, for arrays of one shape and any strides, which do not overlap."""
    src, dst = np.asarray(src), np.asarray(dst)
    if src.flags.c_contiguous and dst.flags.c_contiguous:
        src, dst = src.reshape(-1), dst.reshape(-1)
    elif has_gaps(src) or has_gaps(dst):
        src, dst = src[..., None], dst[..., None]
    if src.ndim > 4:
        for pair in zip(src, dst, strict=True):
            copy_into(*pair)
        return
    padding, width = (None,) * (4 - src.ndim), src.shape[-1]
    _copy(math.prod(src.shape[:-1]) * ceil_div(width, _RUN), src[padding], dst[padding], cost=min(width, _RUN))


def has_gaps(x: np.ndarray) -> bool:
    return x.ndim > 0 and x.shape[-1] > 1 and x.strides[-1] != x.itemsize


def copied(x: np.ndarray, dtype: str | None = None) -> np.ndarray:
    """A contiguous copy."""
    copy = empty(x.shape, dtype or x.dtype.name)
    copy_into(x, copy)
    return copy


def operand(x: Any, *shape: int) -> Any:
    """`x` as a kernel can read it, in `shape` if one is given. None stays None.

    Use this for an input in place of `reshape`, whose copy a recording would not repeat.
    """
    if x is None:
        return None
    # A subclass may reshape in its own way, as np.matrix does.
    x = np.asarray(x)
    try:
        view = x.reshape(shape, copy=False) if shape else x
    except ValueError:
        return copied(x).reshape(shape)
    return copied(view) if has_gaps(view) else view


def as_rows(x: Any) -> Any:
    """The same, as a matrix with its last axis."""
    return None if x is None else operand(x, math.prod(x.shape[:-1]), x.shape[-1])


@contextmanager
def written(x: np.ndarray, *shape: int) -> Iterator[np.ndarray]:
    """The same, for an array that kernels write. If that takes a copy, it is copied back."""
    if not x.flags.writeable:
        raise ValueError("the array to be written is read-only")
    view = operand(x, *shape)
    try:
        yield view
    finally:
        if view.size and not np.may_share_memory(view, x):
            copy_into(view.reshape(x.shape), x)
