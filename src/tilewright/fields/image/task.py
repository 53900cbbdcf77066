"""An image as a field: from the centre of a pixel, as (x, y) in [0, 1] from the top left, to its channels."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.fields.field import Field
from tilewright.fields.fitting_task import PROBE_POINTS, Progress, grid_points, hash_grid, values_at, values_on_grid
from tilewright.fields.image import files
from tilewright.spec import clamp

# JSON has no infinity, so an exact picture scores this.
EXACT_PSNR = 100.0


class ImageTask:
    in_dims, loss = 2, "L2"

    def __init__(self, source: Path, out: Path | None, on_gpu: bool) -> None:
        self._pixels = files.read(source)
        height, width, self.out_dims = self._pixels.shape
        self._format = "PNG" if out is None else files.format_for(out, height, width)
        self._axes = [(np.arange(size) + 0.5) / size for size in (width, height)]
        self._rows = self._pixels.reshape(-1, self.out_dims)
        self._probe = np.random.default_rng(0).integers(len(self._rows), size=min(PROBE_POINTS, len(self._rows)))
        log2_size = clamp(len(self._rows).bit_length(), 12, 22 if on_gpu else 18)
        self.encoding = hash_grid(min(max(height, width), 1 << 16), 16 if on_gpu else 8, log2_size)
        self.default_batch = 1 << (18 if on_gpu else 12)

    def samples(
        self, batch: int, steps: int, rng: np.random.Generator, progress: Progress
    ) -> tuple[np.ndarray, np.ndarray]:
        chosen = rng.choice(len(self._rows), min(len(self._rows), batch * steps), replace=False)
        return grid_points(self._axes, chosen), self._rows[chosen]

    def live_figure(self, field: Field) -> str:
        values = np.clip(values_at(field, grid_points(self._axes, self._probe)), 0, 1)
        return f"PSNR {psnr(values, self._rows[self._probe], with_alpha=True):5.2f} dB"

    def finish(self, field: Field, progress: Progress) -> tuple[dict[str, Any], bytes]:
        contents = files.encode(values_on_grid(field, self._axes, partial(progress, "Drawing")), self._format)
        score = psnr(files.decode(contents), self._pixels, with_alpha=files.FORMATS[self._format].keeps_alpha)
        return {"psnr": score}, contents


def psnr(picture: np.ndarray, original: np.ndarray, *, with_alpha: bool) -> float:
    """Of the two as they look over white and, `with_alpha`, over black too."""
    backgrounds = (1.0, 0.0) if with_alpha and files.has_alpha(original) else (1.0,)
    differences = (files.over(picture, shade) - files.over(original, shade) for shade in backgrounds)
    error = np.mean([np.mean(np.square(difference), dtype=np.float64) for difference in differences])
    return min(-10 * math.log10(error), EXACT_PSNR) if error else EXACT_PSNR
