"""The signed distance to the solid that a triangle soup bounds, in the unit cube."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from tilewright.fields.fitting.winding import Crossings, SolidAngles, area_vectors, by_corner, cross, dot

# The share of the cube that the longest side takes.
FILL = 0.9
_LONGEST_EDGE = 1 / 24
_MOST_EXTRA_PIECES = 200_000
_CANDIDATES = 4
# Just past a half, which is what a flat sheet gives on both of its sides.
_INSIDE = 0.53
_SKIN = 1e-5
# Corners are one vertex if they agree in this many bits.
_WELD_BITS = 20
_POINTS_A_JOB = 1 << 13


class Solid:
    """A point of the cube is `origin + size * point` in the mesh's own coordinates. Parts that overlap are united."""

    def __init__(self, triangles: np.ndarray) -> None:
        self.origin, self.size = _frame(triangles)
        triangles, lids = _repaired((triangles - self.origin) / self.size)
        self.open_edges = len(lids)
        pieces, parents = _cut_up(triangles)
        if not len(pieces):
            raise _no_volume()
        self._winding = _winding_of(triangles, pieces, lids)
        vectors, centroids = area_vectors(pieces), pieces.mean(axis=1)
        areas = np.linalg.norm(vectors, axis=1) + 1e-300
        skin = _SKIN * vectors / areas[:, None]
        # A piece that lies within another part, or in a sheet with no thickness, bounds nothing.
        bounds = self.contains(centroids + skin) != self.contains(centroids - skin)
        if not bounds.any():
            raise _no_volume()
        # Distances are to whole triangles, but a partly hidden one is replaced by the pieces that remain of it.
        is_cut = bounds & np.isin(parents, parents[~bounds])
        parents[is_cut] = len(triangles) + np.arange(is_cut.sum())
        triangles = np.concatenate([triangles, pieces[is_cut]])
        self._pieces, self._parents, self._shares = pieces[bounds], parents[bounds], areas[bounds] / areas[bounds].sum()
        self.low, self.high = self._pieces.min(axis=(0, 1)), self._pieces.max(axis=(0, 1))
        self._corners = by_corner(triangles)
        self._tree = KDTree(centroids[bounds], leafsize=32, balanced_tree=False, compact_nodes=False)

    def contains(self, points: np.ndarray) -> np.ndarray:
        return in_parallel(self._contains, points)

    def surface_points(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Spread evenly, with the triangle that each lies on. Neighbours in a mesh stay neighbours, for the cache."""
        piece = np.repeat(np.arange(len(self._pieces)), rng.multinomial(count, self._shares))
        weights = rng.dirichlet(np.ones(3), count)
        return np.einsum("nc,nca->na", weights, self._pieces[piece]), self._parents[piece]

    def signed_distances(
        self, points: np.ndarray, guesses: np.ndarray, progress: Callable[[int, int], None] = lambda *_: None
    ) -> np.ndarray:
        """Negative inside. Exact to the best of each point's guessed triangle and those of the few nearest pieces."""
        return in_parallel(self._signed_distances, points, guesses, progress=progress)

    def _contains(self, points: np.ndarray) -> np.ndarray:
        return np.abs(self._winding(points)) > _INSIDE

    def _signed_distances(self, points: np.ndarray, guesses: np.ndarray) -> np.ndarray:
        # Far from a curved surface, many pieces are about as near, and proving which is nearest takes long.
        _, nearest = self._tree.query(points, range(1, min(_CANDIDATES, self._tree.n) + 1), eps=0.25)
        origins = np.ascontiguousarray(points.T)
        candidates = (guesses, *self._parents[nearest.T])
        squared = np.min([_squared_distances(*self._corners.take(each, axis=2) - origins) for each in candidates], 0)
        return np.where(self._contains(points), -1, 1) * np.sqrt(squared)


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


def _winding_of(triangles: np.ndarray, pieces: np.ndarray, lids: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Solid angles are slow. So where the holes are the smaller part, this closes them, and takes their share away."""
    if not len(lids):
        return Crossings(triangles)
    if len(lids) >= len(pieces) or len(lid_pieces := _cut_up(lids)[0]) >= len(pieces):
        return SolidAngles(pieces)
    closed, holes = Crossings(np.concatenate([triangles, lids])), SolidAngles(lid_pieces)
    return lambda points: closed(points) - holes(points)


def _no_volume() -> ValueError:
    return ValueError("the mesh encloses no volume: it is flat, or too open to have an inside")


def _frame(triangles: np.ndarray) -> tuple[np.ndarray, float]:
    if (reach := np.abs(triangles).max()) > 1e100:
        raise ValueError(f"a coordinate of {reach:.3g} is past the limit of 1e100")
    real = triangles[area_vectors(triangles).any(axis=1)]
    if not len(real):
        raise ValueError("the mesh is empty: none of its faces has an area")
    low, high = real.min(axis=(0, 1)), real.max(axis=(0, 1))
    size = float((high - low).max() / FILL)
    return (low + high - size) / 2, size


def _cut_up(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pieces small enough for a centroid to stand for each, and the triangle that each is from."""
    pieces, parents = triangles, np.arange(len(triangles))
    lengths = _edge_lengths(pieces)
    while (room := len(triangles) + _MOST_EXTRA_PIECES - len(pieces)) and (lengths > _LONGEST_EDGE).any():
        longest = lengths.max(axis=1)
        cut = np.flatnonzero(longest > max(_LONGEST_EDGE, longest.max() / 2))[:room]
        a, b, c = (pieces[cut, (lengths[cut].argmax(axis=1) + turn) % 3] for turn in range(3))
        middle = (a + b) / 2
        halves = np.concatenate([np.stack([a, middle, c], axis=1), np.stack([middle, b, c], axis=1)])
        pieces = np.concatenate([np.delete(pieces, cut, axis=0), halves])
        lengths = np.concatenate([np.delete(lengths, cut, axis=0), _edge_lengths(halves)])
        parents = np.concatenate([np.delete(parents, cut), parents[cut], parents[cut]])
    return pieces, parents


def _edge_lengths(triangles: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.roll(triangles, -1, axis=1) - triangles, axis=2)


def _squared_distances(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """From the origin to each triangle: to its plane if the origin is over it, and otherwise to an edge."""
    normal = cross(b - a, c - a)
    to_edges, is_over = [], np.ones(a.shape[1], bool)
    for tail, head in ((a, b), (b, c), (c, a)):
        edge = head - tail
        closest = tail + edge * np.clip(-dot(tail, edge) / dot(edge, edge), 0, 1)
        to_edges.append(dot(closest, closest))
        is_over = is_over & (dot(cross(tail, edge), normal) > 0)
    return np.where(is_over, dot(a, normal) ** 2 / dot(normal, normal), np.min(to_edges, axis=0))


def _repaired(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Welds corners, drops repeats and turns flipped faces. Returns the triangles, and lids for their holes."""
    corners = triangles.reshape(-1, 3)
    cells = np.rint(np.clip(corners, 0, 1) * (1 << _WELD_BITS)).astype(np.int64)
    _, firsts, faces = np.unique(cells @ (2 << _WELD_BITS) ** np.arange(3), return_index=True, return_inverse=True)
    vertices, faces = corners[firsts], faces.reshape(-1, 3)
    faces = _without_repeats(faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)], len(vertices))
    # A face of three points in a line stays until now, since it may be what closes the surface.
    areas = np.linalg.norm(area_vectors(vertices[faces]), axis=1)
    faces = np.where(_flipped(faces, areas)[:, None], faces[:, ::-1], faces)
    return vertices[faces[areas > 0]], _lids(vertices, faces)


def _lids(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """For each edge of a hole, a triangle to the middle of that hole."""
    edges, directions = _edges(faces)
    _, sides = np.unique(edges, return_index=True)
    surplus = np.bincount(edges, directions).astype(np.int64) * directions[sides]
    ends = np.stack([np.roll(faces, -1, axis=1).ravel()[sides], faces.ravel()[sides]], axis=1)
    ends = np.repeat(np.where(surplus[:, None] < 0, ends[:, ::-1], ends), np.abs(surplus), axis=0)
    holes = _components(ends[:, 0], ends[:, 1], len(vertices))[ends[:, 0]]
    middles = np.stack([np.bincount(holes, axis)[holes] for axis in vertices[ends[:, 0]].T], axis=1)
    return np.concatenate([vertices[ends], (middles / np.bincount(holes)[holes, None])[:, None]], axis=1)


def _without_repeats(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """One of each face. Two that face each other are a wall between solids and go, unless all of the part is so."""
    ordered = np.sort(faces, axis=1)
    _, pairs = np.unique(ordered[:, 0] * vertex_count + ordered[:, 1], return_inverse=True)
    _, firsts, groups = np.unique(pairs * vertex_count + ordered[:, 2], return_index=True, return_inverse=True)
    facing = np.bincount(groups, np.sign(np.roll(faces, -1, axis=1) - faces).sum(axis=1))
    ordered = ordered[firsts]
    parts = _components(ordered[:, :2].ravel(), ordered[:, 1:].ravel(), vertex_count)[ordered[:, 0]]
    is_two_sided = ~np.isin(parts, parts[facing != 0])
    return np.where(facing[:, None] < 0, ordered[:, ::-1], ordered)[(facing != 0) | is_two_sided]


def _edges(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each side of each face: the number of its edge, and 1 or -1 for the way that it runs."""
    tails, heads = faces.ravel(), np.roll(faces, -1, axis=1).ravel()
    _, edges = np.unique(np.minimum(tails, heads) << 32 | np.maximum(tails, heads), return_inverse=True)
    return edges, np.sign(heads - tails)


def _flipped(faces: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Which faces disagree with most of their patch's area. So a cavity's wall goes on facing into the cavity.

    Each face has two nodes, for its two sides, and neighbours join the sides that continue each other.
    """
    edges, directions = _edges(faces)
    shared = np.flatnonzero(np.bincount(edges)[edges] == 2)
    first, second = shared[np.argsort(edges[shared], kind="stable")].reshape(-1, 2).T
    near, far = 2 * (first // 3), 2 * (second // 3) + (directions[first] == directions[second])
    sheets = _components(np.concatenate([near, near ^ 1]), np.concatenate([far, far ^ 1]), 2 * len(faces))
    front, back = sheets[0::2], sheets[1::2]
    support = np.bincount(front, areas, minlength=len(sheets))
    return (support[back] > support[front]) | ((support[back] == support[front]) & (back < front))


def _components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(links, directed=False)[1]
