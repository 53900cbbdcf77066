"""Turns loose triangles into a surface that faces one way: joins corners, drops repeats, and turns flipped faces."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tilewright.fields.mesh.pairs import area_vectors

# Corners are one vertex if they agree in this many bits.
_WELD_BITS = 20


def repaired(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The triangles that have an area, and lids that would close their holes. Coordinates are in [0, 1]."""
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
