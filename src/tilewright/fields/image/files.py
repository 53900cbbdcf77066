"""Reads an image as a viewer shows it, and writes one in the format of an extension.

Pixels are float32 sRGB in [0, 1], of shape (height, width, channels): grey or RGB, and then alpha if any pixel is not
opaque. Colour is multiplied by alpha, so what lies under a transparent pixel is gone.
"""

import io
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tilewright.errors import FileFormatError, is_out_of_memory
from tilewright.fields.files import read_start
from tilewright.fields.mesh import SUFFIXES as MESH_SUFFIXES

MAX_PIXELS = 1 << 26


class Format(NamedTuple):
    keeps_alpha: bool
    options: dict[str, Any]


# Not all of pillow's: its EPS reader runs Ghostscript, and its icon readers decode before the size can be checked.
FORMATS = {
    "PNG": Format(True, {}),
    "JPEG": Format(False, {"quality": 98, "subsampling": 0}),
    "WEBP": Format(True, {"lossless": True}),
    "AVIF": Format(True, {"quality": 95, "subsampling": "4:4:4"}),
    "TIFF": Format(True, {"compression": "tiff_adobe_deflate"}),
    "BMP": Format(False, {}),
    "GIF": Format(False, {}),
    "TGA": Format(True, {}),
    "PPM": Format(False, {}),
    "JPEG2000": Format(True, {}),
}
_SUFFIXES = {
    ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".avif": "AVIF", ".tif": "TIFF", ".tiff": "TIFF",
    ".bmp": "BMP", ".gif": "GIF", ".tga": "TGA", ".ppm": "PPM", ".jp2": "JPEG2000",
}  # fmt: skip


def read(path: Path) -> np.ndarray:
    read_start(path, 64)
    Image.init()
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
        with image:
            if image.width * image.height > MAX_PIXELS:
                size = f"{image.width:,} × {image.height:,} pixels"
                raise FileFormatError(path, f"{size} is past the limit of {MAX_PIXELS:,}")
            # A camera's MPO is a JPEG with a preview.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                warnings.warn(f"{path} has several frames; only the first is fitted", stacklevel=1)
            return _shown(image, path)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise FileFormatError(path, f"the image is past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        kinds = f"an image ({', '.join(FORMATS)}) nor a mesh ({', '.join(MESH_SUFFIXES)})"
        raise FileFormatError(path, f"this is damaged, or is neither {kinds}") from None
    # Pillow's decoders raise errors of many types.
    except Exception as error:
        if isinstance(error, FileFormatError) or is_out_of_memory(error):
            raise
        raise FileFormatError(path, f"the image is damaged: {error or type(error).__name__}") from None


def format_for(path: Path, height: int, width: int) -> str:
    """The format that the extension names, if it can hold a picture of this size."""
    if (name := _SUFFIXES.get(path.suffix.lower())) is None:
        raise ValueError(f"--out for an image must end in one of {', '.join(_SUFFIXES)}, got {path}")
    longest = {"JPEG": 65500, "WEBP": 16383, "AVIF": 32768, "GIF": 65535, "TGA": 65535}.get(name, MAX_PIXELS)
    if max(height, width) > longest:
        raise ValueError(f"--out: {name} cannot hold {width:,} × {height:,} pixels; use .png")
    Image.init()
    if name not in Image.SAVE:
        raise ValueError(f"--out: this build of pillow cannot write {name}; use .png")
    return name


def encode(pixels: np.ndarray, name: str) -> bytes:
    """With 8 bits a channel. A format that has no alpha gets the picture over white."""
    pixels = np.clip(pixels, 0, 1)
    if has_alpha(pixels) and FORMATS[name].keeps_alpha:
        alpha = pixels[..., -1:] = np.rint(255 * pixels[..., -1:]) / 255
        pixels[..., :-1] = np.where(alpha > 0, pixels[..., :-1] / np.maximum(alpha, 1 / 255), 0)
    else:
        pixels = over(pixels, 1.0)
    levels = np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels).save(file, name, **FORMATS[name].options)
    return file.getvalue()


def decode(contents: bytes) -> np.ndarray:
    """Reads back what `encode` made."""
    with Image.open(io.BytesIO(contents)) as image:
        return _shown(image, Path("--out"))


def has_alpha(pixels: np.ndarray) -> bool:
    return pixels.shape[-1] in (2, 4)


def over(pixels: np.ndarray, background: float) -> np.ndarray:
    return pixels[..., :-1] + background * (1 - pixels[..., -1:]) if has_alpha(pixels) else pixels


def _shown(image: Image.Image, path: Path) -> np.ndarray:
    profile = image.info.get("icc_profile")
    ImageOps.exif_transpose(image, in_place=True)
    alpha = None
    if image.mode[0] in "IF":
        values = np.asarray(image)
        colour = _deep_grey(values, path)
        if "transparency" in image.info:
            alpha = (values != image.info["transparency"]).astype(np.float32)
    else:
        is_grey = image.mode in ("1", "L", "LA")
        if image.has_transparency_data:
            image = image.convert("LA" if is_grey else "RGBA")
            alpha = np.asarray(image.getchannel("A"), np.float32) / 255
        if not is_grey:
            image = _in_srgb(image if image.mode == "CMYK" else image.convert("RGB"), profile, path)
        colour = np.asarray(image.convert("L") if is_grey else image, np.float32) / 255
    if colour.ndim == 2:
        colour = (_grey_in_srgb(colour, profile, path) if profile else colour)[..., None]
    if alpha is None or alpha.min() == 1:
        return colour
    return np.concatenate([colour * alpha[..., None], alpha[..., None]], axis=-1)


def _deep_grey(values: np.ndarray, path: Path) -> np.ndarray:
    """Pillow's own conversion would cut every 16-bit value off at 255."""
    white = 1 if values.dtype.kind == "f" else 65535
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise FileFormatError(path, "some of its pixels are NaN or infinite")
    if low < 0 or high > white:
        warnings.warn(f"{path} has values from {low:g} to {high:g}; they are cut to 0 to {white}", stacklevel=1)
    return np.clip(values.astype(np.float32) / white, 0, 1)


def _in_srgb(image: Image.Image, profile: bytes | None, path: Path) -> Image.Image:
    plain = image.convert("RGB")
    if not profile:
        return plain
    try:
        shown = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    except ImageCms.PyCMSError as error:
        warnings.warn(f"{path}: its colour profile is ignored: {error}", stacklevel=1)
        return plain
    # Another maker's sRGB profile would only add rounding.
    return plain if np.abs(np.asarray(shown, np.int16) - np.asarray(plain)).max() <= 1 else shown


def _grey_in_srgb(grey: np.ndarray, profile: bytes, path: Path) -> np.ndarray:
    """Through the profile's curve, which serves 16-bit values too."""
    ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None])
    is_for_rgb = profile[16:20] == b"RGB "
    curve = np.asarray(_in_srgb(ramp.convert("RGB") if is_for_rgb else ramp, profile, path))[0, :, 1]
    return np.interp(grey, np.arange(256) / 255, curve / 255).astype(np.float32)
