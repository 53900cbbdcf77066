"""Chooses the codes and scales that stand for a matrix of floats, on the host.

Arrays here are `(32, groups)`, a group down each column, so that NumPy sums and broadcasts along its fast axis.
"""

import numpy as np

from tilewright.quant.formats import FORMATS, GROUP, Format
from tilewright.quant.packing import Fields, pack

# Each format that can be asked for, then what llama.cpp puts in its place where its block does not divide a row.
CHOICES = {"q8_0": ("q8_0",), "q4_0": ("q4_0",), "q4_k": ("q4_k", "q5_0")}

# Callers encode on several threads. With less, those spend their time contending for the GIL.
_WEIGHTS_AT_ONCE = 1 << 20
_MAX_SUB_SCALE = 63
# The grids that a Q4_K group tries: the codes, before rounding, on which its least and greatest values fall.
_GRIDS = ((0.0, 15.0), (-0.4, 15.0), (0.0, 15.4), (-0.45, 15.45), (0.25, 14.75))


def require_format(name: object) -> None:
    if not isinstance(name, str) or name not in CHOICES:
        raise ValueError(f"quantize: unknown format {name!r}; choose from {', '.join(CHOICES)}")


def fitting_format(name: str, width: int) -> Format | None:
    """The nearest format to `name` whose block divides `width`."""
    require_format(name)
    return next((FORMATS[each] for each in CHOICES[name] if width and width % FORMATS[each].block == 0), None)


def encode(rows: np.ndarray, format: Format) -> np.ndarray:
    """The int32 words of `rows`, which may have any float dtype. `format` is one that `fitting_format` gave."""
    count, width = rows.shape
    words = np.empty((count, format.planes(width).row_words), np.int32)
    chunk = max(_WEIGHTS_AT_ONCE // width, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, count, chunk):
            words[start : start + chunk] = pack(_fields(rows[start : start + chunk], format), format)
    return words


def _fields(rows: np.ndarray, format: Format) -> Fields:
    values = np.ascontiguousarray(rows.astype(np.float32, copy=False).reshape(-1, GROUP).T)
    least, greatest = values.min(axis=0), values.max(axis=0)
    if not (np.isfinite(least).all() and np.isfinite(greatest).all()):
        raise ValueError("quantize: the weight holds NaN or an infinity")
    fit = _fit_asymmetric if format.has_min else _fit_symmetric
    codes, sub_scales, scales, *_ = fit(values, least, greatest, format)
    assert scales is not None
    if not np.isfinite(scales).all():
        raise ValueError(
            f"quantize: a value of size {max(-least.min(), greatest.max()):.3g} is too large for "
            f"{format.name}, whose scales are float16"
        )
    codes = codes.astype(np.uint8).T.reshape(rows.shape)
    return Fields(
        codes, None if sub_scales is None else sub_scales.reshape(len(rows), -1), scales.reshape(len(rows), -1)
    )


def _fit_symmetric(values: np.ndarray, least: np.ndarray, greatest: np.ndarray, format: Format) -> Fields:
    """The value that is farthest from zero takes the farthest code. Q8_0 leaves -128 unused, as GGUF's writers do."""
    farthest = np.where(greatest > -least, greatest, least)
    scales = _as_scale(np.abs(farthest) / 127 if format.bits == 8 else farthest / -format.zero_point)
    return Fields(_codes(values, _inverse(scales), format.zero_point, format), None, scales)


def _fit_asymmetric(values: np.ndarray, least: np.ndarray, greatest: np.ndarray, format: Format) -> Fields:
    """Finds each group's best line in floats, then rounds its slope and min to multiples of the block's scales."""
    slopes, mean_codes, means = _best_lines(values, np.minimum(least, 0), greatest, format)
    scale, sub_scales = _as_sub_scales(slopes, format)
    slopes = (scale * sub_scales).ravel()
    # Turning the line about its middle makes up for most of the slope's rounding.
    block_min, sub_mins = _as_sub_scales(np.maximum(slopes * mean_codes - means, 0), format)
    inverse = _inverse(slopes)
    codes = _codes(values, inverse, (block_min * sub_mins).ravel() * inverse, format)
    return Fields(codes, np.stack([sub_scales, sub_mins], axis=-1).astype(np.uint8), np.hstack([scale, block_min]))


def _best_lines(values: np.ndarray, low: np.ndarray, high: np.ndarray, format: Format) -> tuple[np.ndarray, ...]:
    """Rounds to each grid, fits a line by least squares, and keeps the best: its slope, mean code and mean value."""
    top, means = 2**format.bits - 1, values.mean(axis=0)
    centred, inverse_span = values - means, _inverse(high - low)
    slopes, mean_codes = (high - low) / top, (means - low) * inverse_span * top
    best = np.zeros_like(means)
    codes = np.empty_like(values)
    for first, last in _GRIDS:
        inverse = (last - first) * inverse_span
        _codes(values, inverse, first - low * inverse, format, out=codes)
        mean_code = codes.mean(axis=0)
        covariance = np.einsum("ij,ij->j", codes, centred)
        slope = covariance * _inverse(np.einsum("ij,ij->j", codes, codes) - GROUP * mean_code**2)
        # A min is never negative, so no line may start above zero.
        explained = np.where(slope * mean_code >= means, slope * covariance, 0)
        is_better = explained > best
        slopes, mean_codes = np.where(is_better, slope, slopes), np.where(is_better, mean_code, mean_codes)
        best = np.maximum(best, explained)
    return slopes, mean_codes, means


def _as_sub_scales(sizes: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """A float16 scale for each block, and each group's size as a multiple of it."""
    sizes = sizes.reshape(-1, format.block // GROUP)
    scale = _as_scale(sizes.max(axis=1, keepdims=True) / _MAX_SUB_SCALE)
    return scale, np.minimum(np.rint(sizes * _inverse(scale)), _MAX_SUB_SCALE)


def _as_scale(sizes: np.ndarray) -> np.ndarray:
    """In float16. Its subnormals are coarse, so they round away from zero, lest the largest values be clipped."""
    spacing = np.float32(np.finfo(np.float16).smallest_subnormal)
    outwards = np.copysign(np.ceil(np.abs(sizes) / spacing) * spacing, sizes)
    return np.where(np.abs(sizes) < np.finfo(np.float16).tiny, outwards, sizes).astype(np.float16)


def _codes(
    values: np.ndarray, factor: np.ndarray, offset: np.ndarray | int, format: Format, out: np.ndarray | None = None
) -> np.ndarray:
    codes = np.multiply(values, factor, out=out)
    codes += offset
    return np.rint(codes, out=codes).clip(0, 2**format.bits - 1, out=codes)


def _inverse(sizes: np.ndarray) -> np.ndarray:
    """In float32, and 0 for a size too small to have one."""
    sizes = sizes.astype(np.float32, copy=False)
    return np.divide(1, sizes, out=np.zeros_like(sizes), where=np.abs(sizes) > 1e-30)
