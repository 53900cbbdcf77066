"""Winding numbers: 1 inside a surface and 0 outside, or -1 inside one that is inside out.

Triangles are (count, 3 corners, 3 axes). A query pairs each point with a few of them, and its vectors are axis first.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewright.spec import clamp

# Moves a ray off the edges that a round point, such as a cube's centre, would meet exactly.
_NUDGE = np.array([[math.pi * 1e-10], [math.e * 1e-10], [0.0]])
_MOST_ENTRIES = 6_000_000
_LEAF_TRIANGLES = 3
_DEPTH = 16
# Enough to hide NumPy's cost for a call, and few enough for the CPU's cache.
_MOST_PAIRS = 1 << 15
# A cluster counts as one patch from this many of its radii away.
_FAR = 2.0


class Crossings:
    """For a closed surface in [0, 1]³, exactly: the signed count of the triangles above a point, found in a grid."""

    def __init__(self, triangles: np.ndarray) -> None:
        shadows = np.abs(area_vectors(triangles)[:, 2])
        self._corners = by_corner(triangles[shadows > 0])
        count, extent = self._corners.shape[2], np.ptp(self._corners[:, :2], axis=0).sum()
        # Cells about as large as a triangle, unless long ones would then cross too many.
        finest = min(1.5 * math.sqrt(count / (shadows.sum() + 1e-12)), (_MOST_ENTRIES + 4 * count) / (extent + 1e-12))
        self._side = clamp(int(finest), 1, 2048)
        parts = [self._covered(np.arange(at, min(at + 4096, count))) for at in range(0, max(count, 1), 4096)]
        members, cells = np.concatenate(parts, axis=1)
        self._members = members[np.argsort(cells)]
        self._counts = np.bincount(cells, minlength=self._side**2)
        self._starts = np.cumsum(self._counts) - self._counts

    def __call__(self, points: np.ndarray) -> np.ndarray:
        origins = np.ascontiguousarray(points.T + _NUDGE)
        x, y = self._cells(origins[:2])
        cells = x * self._side + y
        total = np.zeros(len(points))
        for point, entry in _pairs_of(np.arange(len(points)), self._starts[cells], self._counts[cells]):
            a, b, c = self._corners.take(self._members[entry], axis=2) - origins.take(point, axis=1)
            u, v, w = (p[0] * q[1] - p[1] * q[0] for p, q in ((b, c), (c, a), (a, b)))
            height = u * a[2] + v * b[2] + w * c[2]
            leaves, enters = (u > 0) & (v > 0) & (w > 0) & (height > 0), (u < 0) & (v < 0) & (w < 0) & (height < 0)
            total += np.bincount(point[leaves], minlength=len(points))
            total -= np.bincount(point[enters], minlength=len(points))
        return total

    def _covered(self, triangles: np.ndarray) -> np.ndarray:
        """Each triangle beside each cell that it touches. Its box would hold far too many, if it is long and thin."""
        corners = self._corners[:, :2, triangles]
        first, last = self._cells(corners[:, 0].min(axis=0)), self._cells(corners[:, 0].max(axis=0))
        owners, columns = _expand(first, last - first + 1)
        corners = corners.take(owners, axis=2)
        left = np.where(columns > first[owners], columns / self._side, -np.inf)
        right = np.where(columns < last[owners], (columns + 1) / self._side, np.inf)
        low, high = np.full(len(owners), np.inf), np.full(len(owners), -np.inf)
        for (x0, y0), (x1, y1) in zip(corners, np.roll(corners, 1, axis=0), strict=True):
            is_met = (np.maximum(x0, x1) >= left) & (np.minimum(x0, x1) <= right)
            slope = (y1 - y0) / np.where(x1 == x0, 1, x1 - x0)
            for x, y in ((x0, y0), (x1, y1)):
                end = y + slope * (np.clip(x, left, right) - x)
                low, high = np.where(is_met, np.minimum(low, end), low), np.where(is_met, np.maximum(high, end), high)
        bottom = self._cells(low)
        strips, rows = _expand(bottom, np.maximum(self._cells(high) - bottom + 1, 0))
        return np.stack([triangles[owners[strips]], columns[strips] * self._side + rows], dtype=np.int32)

    def _cells(self, places: np.ndarray) -> np.ndarray:
        return np.clip(places * self._side, 0, self._side - 1).astype(np.int64)


class _Level(NamedTuple):
    """The clusters at one depth of an octree. `starts` and `counts` are of a leaf's triangles, or else of children."""

    centres: np.ndarray
    area_vectors: np.ndarray
    far_squared: np.ndarray
    is_leaf: np.ndarray
    starts: np.ndarray
    counts: np.ndarray


class SolidAngles:
    """For any surface in [0, 1]³, to a few hundredths: the share of all directions in which a point sees its back.

    This falls smoothly from 1 to 0 across a hole. Near triangles are summed exactly, and far clusters as flat patches.
    """

    def __init__(self, triangles: np.ndarray) -> None:
        cells = np.clip(triangles.mean(axis=1) * (1 << _DEPTH), 0, (1 << _DEPTH) - 1).astype(np.int64)
        codes = sum((cells >> bit & 1) @ [1, 2, 4] << 3 * bit for bit in range(_DEPTH))
        order = np.argsort(codes)
        triangles, codes = triangles[order], np.take(codes, order)
        self._corners = corners = by_corner(triangles, np.float32)
        vectors, centroids = area_vectors(triangles).T, triangles.mean(axis=1).T
        areas = np.sqrt(dot(vectors, vectors)) + 1e-30
        self._levels: list[_Level] = []
        starts = np.zeros(1, np.int64)
        for depth in range(_DEPTH + 1):
            counts = np.diff(starts, append=len(codes))
            centres = np.add.reduceat(centroids * areas, starts, axis=1) / np.add.reduceat(areas, starts)
            reach = np.square(corners - np.repeat(centres.astype(np.float32), counts, axis=1)).sum(axis=1).max(axis=0)
            is_leaf = (counts <= _LEAF_TRIANGLES) | (depth == _DEPTH)
            children = np.flatnonzero(np.diff(codes >> 3 * max(_DEPTH - depth - 1, 0), prepend=-1))
            first_child = np.searchsorted(children, starts)
            self._levels.append(_Level(
                centres.astype(np.float32), np.add.reduceat(vectors, starts, axis=1).astype(np.float32),
                _FAR**2 * np.maximum.reduceat(reach, starts), is_leaf, np.where(is_leaf, starts, first_child),
                np.where(is_leaf, counts, np.diff(first_child, append=len(children))),
            ))  # fmt: skip
            if is_leaf.all():
                break
            starts = children

    def __call__(self, points: np.ndarray) -> np.ndarray:
        angles = np.zeros(len(points))
        origins = np.ascontiguousarray(points.T, np.float32)
        self._add(angles, origins, 0, np.arange(len(points)), np.zeros(len(points), np.int64))
        return angles / (4 * math.pi)

    def _add(self, angles: np.ndarray, origins: np.ndarray, depth: int, point: np.ndarray, node: np.ndarray) -> None:
        level = self._levels[depth]
        offsets = level.centres.take(node, axis=1) - origins.take(point, axis=1)
        squared = dot(offsets, offsets) + np.float32(1e-20)
        is_far = squared > level.far_squared[node]
        patches = dot(offsets, level.area_vectors.take(node, axis=1)) * is_far / (squared * np.sqrt(squared))
        angles += np.bincount(point, patches, len(angles))
        near = np.flatnonzero(~is_far)
        point, node = point[near], node[near]
        is_leaf = level.is_leaf[node]
        leaves, branches = node[is_leaf], node[~is_leaf]
        for at, triangle in _pairs_of(point[is_leaf], level.starts[leaves], level.counts[leaves]):
            corners = self._corners.take(triangle, axis=2) - origins.take(at, axis=1)
            angles += np.bincount(at, solid_angles(*corners), len(angles))
        for at, child in _pairs_of(point[~is_leaf], level.starts[branches], level.counts[branches]):
            self._add(angles, origins, depth + 1, at, child)


def solid_angles(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Of triangles as seen from the origin, by Van Oosterom and Strackee's formula."""
    to_a, to_b, to_c = (np.sqrt(dot(corner, corner)) for corner in (a, b, c))
    below = to_a * to_b * to_c + dot(a, b) * to_c + dot(b, c) * to_a + dot(c, a) * to_b
    return 2 * np.arctan2(dot(a, cross(b, c)), below)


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


def _expand(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For ranges of `counts` from `starts`: the range that each member is in, and the member."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts - (np.cumsum(counts) - counts))[owners]


def _pairs_of(keys: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each key beside each member of its range, in parts of a bounded size."""
    ends = np.cumsum(counts)
    first = 0
    while first < len(keys):
        limit = ends[first] - counts[first] + _MOST_PAIRS
        part = slice(first, max(int(np.searchsorted(ends, limit, side="right")), first + 1))
        owners, members = _expand(starts[part], counts[part])
        yield keys[part][owners], members
        first = part.stop
