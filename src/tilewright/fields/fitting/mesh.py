"""A mesh as a field: from a point of the unit cube to its distance from the surface, which is negative inside."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from skimage.measure import marching_cubes

from tilewright.errors import FileFormatError
from tilewright.fields.field import Field
from tilewright.fields.fitting import mesh_io
from tilewright.fields.fitting.sdf import Solid, in_parallel
from tilewright.fields.fitting.task import PROBE_POINTS, Progress, hash_grid, values_at, values_on_grid
from tilewright.fields.fitting.winding import Crossings
from tilewright.spec import ceil_div

# The surface is extracted, and scored, in the solid's box with this much to spare.
_MARGIN = 0.03
_NEAREST, _FARTHEST = 1 / 1024, 1 / 16


class MeshTask:
    in_dims, out_dims, loss = 3, 1, "MAPE"
    instant_ngp_resolution = 2048.0

    def __init__(self, source: Path, out: Path | None, resolution: int | None, on_gpu: bool) -> None:
        triangles = mesh_io.read(source)
        try:
            self._solid = solid = Solid(triangles)
        except ValueError as error:
            raise FileFormatError(source, str(error)) from None
        self._out, self._resolution = out, resolution or (256 if on_gpu else 96)
        if out is not None:
            mesh_io.require_format(out, np.abs(solid.origin).max() + solid.size, solid.size / self._resolution)
        if solid.open_edges:
            cause = f"{solid.open_edges:,} edges border a hole"
            warnings.warn(f"{source} is open: {cause}, so its inside is judged by winding numbers", stacklevel=1)
        self._low, self._high = solid.low - _MARGIN, solid.high + _MARGIN
        self._pool = 1 << (20 if on_gpu else 18)
        self._tests = np.random.default_rng(0).uniform(self._low, self._high, (self._pool // 8, 3))
        self._probe_inside = solid.contains(self._tests[:PROBE_POINTS])
        self.encoding = hash_grid(max(self._resolution, 256), 16, 19) if on_gpu else hash_grid(128, 6, 16)
        self.default_batch = 1 << (17 if on_gpu else 12)

    def samples(
        self, batch: int, steps: int, rng: np.random.Generator, progress: Progress
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of each eight, six are near the surface, one is in its box, and one anywhere in the cube.

        None is on the surface: under MAPE, targets of 0 hold the whole field near 0 for hundreds of steps.
        """
        eighth = ceil_div(max(min(self._pool, batch * steps), batch), 8)
        near, guesses = self._solid.surface_points(6 * eighth, rng)
        spread = _NEAREST * (_FARTHEST / _NEAREST) ** rng.random((len(near), 1))
        near = np.clip(near + spread * rng.standard_normal(near.shape), 0, 1)
        points = np.concatenate([near, rng.uniform(self._low, self._high, (eighth, 3)), rng.random((eighth, 3))])
        measured = partial(progress, "Measuring distances")
        distances = self._solid.signed_distances(points, np.resize(guesses, len(points)), measured)
        order = rng.permutation(len(points))
        return points.astype(np.float32)[order], distances.astype(np.float32)[order, None]

    def live_figure(self, field: Field) -> str:
        return f"IoU {iou(values_at(field, self._tests[:PROBE_POINTS])[:, 0] < 0, self._probe_inside):.3f}"

    def finish(self, field: Field, progress: Progress) -> tuple[dict[str, Any], bytes]:
        solid = self._solid
        vertices, faces = self._extract(field, progress)
        progress("Scoring", 0, None)
        score = iou(in_parallel(Crossings(vertices[faces]), self._tests) > 0, solid.contains(self._tests))
        figures = {"iou": score, "triangles": len(faces), "origin": solid.origin.tolist(), "size": solid.size}
        if self._out is None:
            return figures, b""
        if not len(faces):
            raise ValueError(f"the field has no inside after {field.steps} steps, so nothing was written; train longer")
        return figures, mesh_io.encode(solid.origin + solid.size * vertices, faces, self._out.suffix)

    def _extract(self, field: Field, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        """The closed surface where the field is 0, facing outwards, by marching cubes."""
        counts = np.ceil((self._high - self._low) * self._resolution).astype(int) + 1
        cell = (self._high - self._low) / (counts - 1)
        axes = [np.linspace(*bounds) for bounds in zip(self._low, self._high, counts, strict=True)]
        volume = values_on_grid(field, axes, partial(progress, "Extracting"))[..., 0].T
        # A value of 0 would put several vertices at one place, and a reader that joins those would find pinches.
        least = 1e-3 * cell.min()
        volume = np.pad(np.where(np.abs(volume) < least, np.float32(least), volume), 1, constant_values=cell.max())
        if volume.min() > 0:
            return np.empty((0, 3)), np.empty((0, 3), int)
        vertices, faces, _, _ = marching_cubes(volume, 0.0)
        return self._low + (vertices - 1) * cell, faces


def iou(first: np.ndarray, second: np.ndarray) -> float:
    return int((first & second).sum()) / max(int((first | second).sum()), 1)
