"""The inside of a mesh and the distance to it, against a box's own formula."""

import numpy as np
import pytest
import trimesh

from tilewright.fields.fitting import sdf
from tilewright.fields.fitting.sdf import Solid
from tilewright.fields.fitting.winding import Crossings, SolidAngles, by_corner, solid_angles

POINTS = np.random.default_rng(0).random((1500, 3))


@pytest.fixture(autouse=True)
def _fewer_pieces(monkeypatch):
    monkeypatch.setattr(sdf, "_LONGEST_EDGE", 1 / 8)


def box(low=(0, 0, 0), high=(4, 4, 4)):
    return np.array(trimesh.creation.box(bounds=[low, high]).triangles)


def to_box(points, low=(0, 0, 0), high=(4, 4, 4)):
    excess = np.maximum(np.subtract(low, points), np.subtract(points, high))
    return np.linalg.norm(np.maximum(excess, 0), axis=1) + np.minimum(excess.max(axis=1), 0)


def distances(solid):
    """POINTS, and their distances, in the mesh's own coordinates."""
    return solid.origin + solid.size * POINTS, solid.size * solid.signed_distances(POINTS, np.zeros(len(POINTS), int))


def some_flipped(triangles):
    return np.concatenate([triangles[::2], triangles[1::2, ::-1]])


CUBES = {
    "plain": box(),
    "inside out": box()[:, ::-1],
    "some faces flipped": some_flipped(box()),
    "some faces repeated": np.concatenate([box(), box()[:5]]),
    "two-sided": np.concatenate([box(), box()[:, ::-1]]),
    "faces with no area": np.concatenate([box(), [[[9, 9, 9]] * 3, [[0, 0, 0], [0, 0, 4], [0, 0, 4]]]]),
    "corners that differ by rounding": box() + 1e-12 * np.random.default_rng(0).random((12, 3, 3)),
}


@pytest.mark.parametrize("name", CUBES)
def test_distances_to_a_cube(name):
    solid = Solid(CUBES[name])
    points, found = distances(solid)
    assert solid.open_edges == 0 and solid.contains(np.full((1, 3), 0.5)).all()
    np.testing.assert_allclose(found, to_box(points), atol=0.03)
    assert np.median(np.abs(found - to_box(points))) < 1e-9


@pytest.mark.parametrize("first_ends", [2, 3], ids=["touching", "overlapping"])
def test_parts_are_united_and_their_inner_walls_are_no_surface(first_ends):
    solid = Solid(np.concatenate([box(high=(first_ends, 4, 4)), box(low=(2, 0, 0))]))
    on_surface, _ = solid.surface_points(500, np.random.default_rng(0))
    assert np.abs(to_box(solid.origin + solid.size * on_surface)).max() < 1e-9
    points, found = distances(solid)
    np.testing.assert_array_equal(found < 0, to_box(points) < 0)


def test_the_hidden_part_of_a_triangle_is_no_surface():
    solid = Solid(np.concatenate([box(), box((1.5, 1.5, 1), (2.5, 2.5, 8))]))
    _, guesses = solid.surface_points(400, np.random.default_rng(0))
    on_hidden_wall = np.tile((np.array([1.5, 2, 2]) - solid.origin) / solid.size, (400, 1))
    np.testing.assert_allclose(solid.size * solid.signed_distances(on_hidden_wall, guesses), -1.5, atol=0.03)


def test_a_cavity_is_outside():
    points, found = distances(Solid(np.concatenate([box(), box((1, 1, 1), (3, 3, 3))[:, ::-1]])))
    np.testing.assert_allclose(found, np.maximum(to_box(points), -to_box(points, (1, 1, 1), (3, 3, 3))), atol=0.1)


@pytest.mark.parametrize("missing", range(0, 12, 3))
def test_a_cube_with_a_triangle_missing_keeps_its_inside(missing):
    solid = Solid(some_flipped(np.delete(box(), missing, axis=0)))
    expected = to_box(solid.origin + solid.size * POINTS)
    clear = np.abs(expected) > 0.4
    assert solid.open_edges == 3 and solid.contains(np.full((1, 3), 0.5)).all()
    np.testing.assert_array_equal(solid.contains(POINTS[clear]), expected[clear] < 0)


def test_a_large_hole_follows_the_winding_number():
    ball = trimesh.creation.icosphere(2).triangles
    bowl = ball[ball[..., 2].mean(axis=1) + 0.6 * ball[..., 0].mean(axis=1) ** 2 < 0.6]
    solid = Solid(bowl)
    corners = by_corner(bowl)[..., None] - (solid.origin + solid.size * POINTS).T[:, None]
    exact = solid_angles(*corners).sum(axis=0) / (4 * np.pi)
    clear = np.abs(exact - 0.5) > 0.07
    np.testing.assert_array_equal(solid.contains(POINTS[clear]), exact[clear] > 0.5)


def test_a_cube_whose_triangles_do_not_meet():
    solid = Solid(0.99 * box() + 0.01 * box().mean(axis=1, keepdims=True))
    assert solid.open_edges == 36
    assert np.mean(solid.contains(POINTS) == (to_box(solid.origin + solid.size * POINTS) < 0)) > 0.995


def test_long_thin_triangles_are_all_found():
    cylinder = trimesh.creation.cylinder(0.4, 0.5, sections=2000)
    x, y, z = (POINTS - 0.5).T
    expected = (np.hypot(x, y) < 0.4) & (np.abs(z) < 0.25)
    np.testing.assert_array_equal(Crossings(cylinder.triangles + 0.5)(POINTS), expected)


def test_both_winding_numbers_agree_with_the_sum_over_every_triangle():
    torus = 0.5 + trimesh.creation.torus(0.3, 0.15, major_sections=24, minor_sections=12).triangles
    for method, triangles, tolerance in ((Crossings, torus, 1e-9), (SolidAngles, torus[:400], 0.06)):
        corners = by_corner(triangles)[..., None] - POINTS[:300].T[:, None]
        np.testing.assert_allclose(
            method(triangles)(POINTS[:300]), solid_angles(*corners).sum(0) / 4 / np.pi, atol=tolerance
        )


@pytest.mark.parametrize(
    ("triangles", "cause"),
    [
        (np.ones((2, 3, 3)), "none of its faces has an area"),
        (box()[:1], "encloses no volume"),
        (box()[box()[..., 2].max(axis=1) == 0], "encloses no volume"),
        (np.array([[[0, 0, 0], [1, 0, 0], [1, 1e-9, 0]]]), "encloses no volume"),
        (box() * 1e200, "past the limit"),
    ],
)
def test_what_is_no_solid_is_refused(triangles, cause):
    with pytest.raises(ValueError, match=cause):
        Solid(triangles)
