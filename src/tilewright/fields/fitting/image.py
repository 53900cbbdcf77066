"""An image as a field: from the centre of a pixel, as (x, y) in [0, 1] from the top left, to its channels."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.fields.field import Field
from tilewright.fields.fitting import image_io
from tilewright.fields.fitting.task import PROBE_POINTS, Progress, grid_points, hash_grid, values_at, values_on_grid
from tilewright.spec import clamp

# JSON has no infinity, so an exact picture scores this.
EXACT_PSNR = 100.0


class Compander(NamedTuple):
    """A high-range value is `offset + scale * sinh(field)`. Most pixels then fill [0, 1], and a sun is a logarithm."""

    offset: float
    scale: float

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Compander":
        colour = pixels[..., :-1] if image_io.has_alpha(pixels) else pixels
        offset = float(np.clip(0, *np.quantile(colour, [0.05, 0.95], method="nearest")))
        sizes = np.abs(colour - np.float64(offset))
        return cls(offset, float(np.quantile(sizes[sizes > 0], 0.9, method="lower")) if sizes.any() else 1.0)

    def compressed(self, pixels: np.ndarray) -> np.ndarray:
        return _with_alpha_of(pixels, np.arcsinh((pixels - np.float64(self.offset)) / self.scale))

    def expanded(self, values: np.ndarray) -> np.ndarray:
        return _with_alpha_of(values, self.offset + self.scale * np.sinh(values, dtype=np.float64))


class ImageTask:
    in_dims, loss = 2, "L2"

    def __init__(self, source: Path, out: Path | None, on_gpu: bool) -> None:
        picture = image_io.read(source)
        height, width, self.out_dims = picture.pixels.shape
        self._format = image_io.format_for(out, picture)
        self._compander = Compander.of(picture.pixels) if picture.is_high_range else None
        self._targets = self._compander.compressed(picture.pixels) if self._compander else picture.pixels
        self._bounds = picture.pixels.min(axis=(0, 1)), picture.pixels.max(axis=(0, 1))
        self._axes = [(np.arange(size) + 0.5) / size for size in (width, height)]
        self._rows = self._targets.reshape(-1, self.out_dims)
        self._probe = np.random.default_rng(0).integers(len(self._rows), size=min(PROBE_POINTS, len(self._rows)))
        log2_size = clamp(len(self._rows).bit_length(), 12, 22 if on_gpu else 18)
        self.encoding = hash_grid(min(max(height, width), 1 << 16), 16 if on_gpu else 8, log2_size)
        self.instant_ngp_resolution = max(height, width) / 2
        self.default_batch = 1 << (18 if on_gpu else 12)

    def samples(
        self, batch: int, steps: int, rng: np.random.Generator, progress: Progress
    ) -> tuple[np.ndarray, np.ndarray]:
        chosen = rng.choice(len(self._rows), min(len(self._rows), batch * steps), replace=False)
        return grid_points(self._axes, chosen), self._rows[chosen]

    def live_figure(self, field: Field) -> str:
        values = values_at(field, grid_points(self._axes, self._probe))
        values = values if self._compander else np.clip(values, 0, 1)
        return f"PSNR {psnr(values, self._rows[self._probe], with_alpha=True):5.2f} dB"

    def finish(self, field: Field, progress: Progress) -> tuple[dict[str, Any], bytes]:
        values, compander = values_on_grid(field, self._axes, partial(progress, "Drawing")), self._compander
        pixels = np.clip(compander.expanded(values), *self._bounds) if compander else values
        contents = image_io.encode(image_io.Picture(pixels, compander is not None), self._format)
        written = image_io.decode(contents, compander is not None)
        written = compander.compressed(written) if compander else written
        score = psnr(written, self._targets, with_alpha=image_io.FORMATS[self._format].keeps_alpha)
        return {"psnr": score, **(compander._asdict() if compander else {})}, contents


def psnr(picture: np.ndarray, original: np.ndarray, *, with_alpha: bool) -> float:
    """Of the two as they look over white and, `with_alpha`, over black too."""
    backgrounds = (1.0, 0.0) if with_alpha and image_io.has_alpha(original) else (1.0,)
    differences = (image_io.over(picture, shade) - image_io.over(original, shade) for shade in backgrounds)
    error = np.mean([np.mean(np.square(difference), dtype=np.float64) for difference in differences])
    return min(-10 * math.log10(error), EXACT_PSNR) if error else EXACT_PSNR


def _with_alpha_of(pixels: np.ndarray, changed: np.ndarray) -> np.ndarray:
    if image_io.has_alpha(pixels):
        changed[..., -1] = pixels[..., -1]
    return changed.astype(np.float32)
