"""What fitting needs of an image or a mesh, and what the two share."""

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from tilewright.fields.field import Field
from tilewright.runtime.arrays import to_numpy

# What is being done, how much of it is done, and of how much, if that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]

MESH_SUFFIXES = (".obj", ".ply", ".stl", ".glb", ".off")
PROBE_POINTS = 4096
_BASE_RESOLUTION = 16


class Task(Protocol):
    in_dims: int
    out_dims: int
    encoding: dict[str, Any]
    # Where instant-ngp would end a grid that has no per_level_scale.
    instant_ngp_resolution: float
    loss: str
    default_batch: int

    def samples(
        self, batch: int, steps: int, rng: np.random.Generator, progress: Progress
    ) -> tuple[np.ndarray, np.ndarray]:
        """A shuffled pool of float32 points and their targets."""

    def live_figure(self, field: Field) -> str:
        """A quick estimate of the quality, in words."""

    def finish(self, field: Field, progress: Progress) -> tuple[dict[str, Any], bytes]:
        """The final figures, and the contents of the output file, if one was asked for."""


def hash_grid(finest: int, levels: int, log2_size: int) -> dict[str, Any]:
    """Levels whose resolutions grow evenly, up to `finest`."""
    base = max(min(_BASE_RESOLUTION, finest // 4), 2)
    return {
        "otype": "HashGrid",
        "n_levels": levels,
        "n_features_per_level": 2,
        "log2_hashmap_size": log2_size,
        "base_resolution": base,
        "per_level_scale": math.pow(max(finest / base, 1), 1 / (levels - 1)),
    }


def values_at(field: Field, points: np.ndarray) -> np.ndarray:
    values = to_numpy(field(points))
    if not np.isfinite(values).all():
        raise not_finite(f"the field is NaN or infinite after step {field.steps}")
    return values


def values_on_grid(field: Field, axes: list[np.ndarray], progress: Callable[[int, int], None]) -> np.ndarray:
    """The field at each combination of `axes`, which are in the order of a point's columns. The first runs fastest."""
    shape = tuple(len(axis) for axis in reversed(axes))
    values = np.empty((math.prod(shape), field.out_dims), np.float32)
    chunk = 1 << (14 if field.device == "cpu" else 18)
    for start in range(0, len(values), chunk):
        indices = np.arange(start, min(start + chunk, len(values)))
        values[start : start + chunk] = values_at(field, grid_points(axes, indices))
        progress(start + len(indices), len(values))
    return values.reshape(*shape, field.out_dims)


def grid_points(axes: list[np.ndarray], indices: np.ndarray) -> np.ndarray:
    points = np.empty((len(indices), len(axes)), np.float32)
    for column, axis in enumerate(axes):
        indices, at = np.divmod(indices, len(axis))
        points[:, column] = axis[at]
    return points


def not_finite(finding: str) -> FloatingPointError:
    return FloatingPointError(f"{finding}, so nothing was written; try a lower learning_rate in --config")
