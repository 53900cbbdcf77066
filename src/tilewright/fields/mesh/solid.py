"""The solid that a mesh bounds, in the unit cube: what is inside it, and how far a point is from its surface."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from tilewright.fields.mesh.pairs import area_vectors, by_corner, cross, dot, in_parallel
from tilewright.fields.mesh.repair import repaired
from tilewright.fields.mesh.winding import Crossings, SolidAngles

# The share of the cube that the longest side takes.
FILL = 0.9
_LONGEST_EDGE = 1 / 24
_MOST_EXTRA_PIECES = 200_000
_CANDIDATES = 4
# Just past a half, which is what a flat sheet gives on both of its sides.
_INSIDE = 0.53
_SKIN = 1e-5


class Solid:
    """A point of the cube is `origin + size * point` in the mesh's own coordinates. Parts that overlap are united."""

    def __init__(self, triangles: np.ndarray) -> None:
        self.origin, self.size = _frame(triangles)
        triangles, lids = repaired((triangles - self.origin) / self.size)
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
