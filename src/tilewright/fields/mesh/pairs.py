"""Array tools for queries that pair each point with a few of many triangles. Vectors have their axis first."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# Enough to hide NumPy's cost for a call, and few enough for the processor's cache.
_MOST_PAIRS = 1 << 15
_POINTS_A_JOB = 1 << 13


def expand(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For ranges of `counts` from `starts`: the range that each member is in, and the member."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts - (np.cumsum(counts) - counts))[owners]


def pairs_of(keys: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each key beside each member of its range, in parts of a bounded size."""
    ends = np.cumsum(counts)
    first = 0
    while first < len(keys):
        limit = ends[first] - counts[first] + _MOST_PAIRS
        part = slice(first, max(int(np.searchsorted(ends, limit, side="right")), first + 1))
        owners, members = expand(starts[part], counts[part])
        yield keys[part][owners], members
        first = part.stop


def in_parallel(
    query: Callable[..., np.ndarray], *arrays: np.ndarray, progress: Callable[[int, int], None] = lambda *_: None
) -> np.ndarray:
    """`query` on the rows of `arrays`, a part at a time. NumPy and scipy let other threads run."""
    count = len(arrays[0])
    starts = range(0, max(count, 1), _POINTS_A_JOB)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        jobs = [pool.submit(query, *(array[start : start + _POINTS_A_JOB] for array in arrays)) for start in starts]
        for start, job in zip(starts, jobs, strict=True):
            job.result()
            progress(min(start + _POINTS_A_JOB, count), count)
        return np.concatenate([job.result() for job in jobs])
    finally:
        pool.shutdown(cancel_futures=True)


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("i...,i...->...", a, b)


def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.stack([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def by_corner(triangles: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """As (3 corners, 3 axes, count), from which `take(..., axis=2)` gathers contiguous vectors."""
    return np.ascontiguousarray(triangles.transpose(1, 2, 0), dtype)


def area_vectors(triangles: np.ndarray) -> np.ndarray:
    """Each triangle's normal times its area, of shape (count, 3)."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2
