"""Reads an image as its header declares it, and writes one in the format of an extension.

Libraries decode the samples. This module applies what they leave to the caller: range, photometric interpretation,
alpha, colour space and orientation. A convention that it cannot apply is refused by name.
"""

import contextlib
import io
import re
import struct
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import OpenEXR
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError

from tilewright.errors import FileFormatError, is_out_of_memory
from tilewright.fields.fitting.task import MESH_SUFFIXES
from tilewright.reading import require_content

MAX_PIXELS = 1 << 26


class Picture(NamedTuple):
    """`pixels` is float32 (height, width, channels): grey or RGB, then premultiplied alpha if any pixel is not opaque.

    They are sRGB in [0, 1]. In high range they are unbounded: linear light in sRGB's primaries, or plain data.
    """

    pixels: np.ndarray
    is_high_range: bool = False


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    keeps_alpha: bool
    options: dict[str, Any]
    longest_side: int = MAX_PIXELS


# Not all of Pillow's: its EPS reader runs Ghostscript, and its icon readers decode before the size can be checked.
FORMATS = {
    "PNG": Format((".png",), True, {}),
    "JPEG": Format((".jpg", ".jpeg"), False, {"quality": 98, "subsampling": 0}, 65500),
    "WEBP": Format((".webp",), True, {"lossless": True}, 16383),
    "AVIF": Format((".avif",), True, {"quality": 95, "subsampling": "4:4:4"}, 32768),
    "TIFF": Format((".tif", ".tiff"), True, {"compression": "tiff_adobe_deflate"}),
    "BMP": Format((".bmp",), False, {}),
    "GIF": Format((".gif",), False, {}, 65535),
    "TGA": Format((".tga",), True, {}, 65535),
    "PPM": Format((".ppm",), False, {}),
    "JPEG2000": Format((".jp2",), True, {}),
    "EXR": Format((".exr",), True, {}),
    "HDR": Format((".hdr",), False, {}),
}
_HIGH_RANGE_FORMATS = ("TIFF", "EXR", "HDR")

# The chromaticities (x, y) of red, green, blue and white.
_SRGB_PRIMARIES = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, 0.3127, 0.3290)
_ADOBE_PRIMARIES = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06, 0.3127, 0.3290)
_CICP_PRIMARIES = {
    1: _SRGB_PRIMARIES,
    2: _SRGB_PRIMARIES,
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, 0.3127, 0.3290),
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, 0.3127, 0.3290),
}
# None is sRGB's curve, through which viewers also show BT.709's and an unspecified one.
_CICP_GAMMAS = {1: None, 2: None, 4: 2.2, 5: 2.8, 6: None, 8: 1.0, 13: None, 14: None, 15: None}
_XYZ_TO_RGB = np.array([[3.2410, -1.5374, -0.4986], [-0.9692, 1.8760, 0.0416], [0.0556, -0.2040, 1.0570]], "f")
# The axes that each EXIF orientation reverses, after 5 to 8 have swapped them.
_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


class _Space(NamedTuple):
    primaries: Sequence[float] = _SRGB_PRIMARIES
    gamma: float | None = None  # None is sRGB's curve


class _Raster(NamedTuple):
    """Samples as stored, on a scale where 1 is white, with what the header says of them."""

    colour: np.ndarray  # grey, RGB or CMYK
    alpha: np.ndarray | None = None
    space: bytes | _Space | None = None  # an ICC profile, or its parts
    orientation: int = 1  # EXIF's
    is_premultiplied: bool = False
    is_high_range: bool = False
    has_more_frames: bool = False
    white: int = 1  # the stored integer that stands for 1


class _Refused(Exception):
    """The file is sound, and uses something that is not implemented."""


def read(path: Path) -> Picture:
    require_content(path)
    try:
        with path.open("rb") as file:
            raster = _raster(file)
        picture = _shown(raster)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise FileFormatError(path, f"the image is past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        kinds = f"an image ({', '.join(FORMATS)}) nor a mesh ({', '.join(MESH_SUFFIXES)})"
        raise FileFormatError(path, f"this is damaged, or is neither {kinds}") from None
    except _Refused as error:
        raise FileFormatError(path, str(error)) from None
    # Decoders raise errors of many types.
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise FileFormatError(path, f"the image is damaged: {str(error) or type(error).__name__}") from None
    if raster.has_more_frames:
        warnings.warn(f"{path} has several frames; only the first is fitted", stacklevel=1)
    return picture


def format_for(path: Path | None, picture: Picture) -> str:
    """The format that the extension names, if it can hold this picture."""
    if path is None:
        return "TIFF" if picture.is_high_range else "PNG"
    names = {suffix: name for name, each in FORMATS.items() for suffix in each.suffixes}
    if (name := names.get(path.suffix.lower())) is None:
        raise ValueError(f"--out for an image must end in one of {', '.join(names)}, got {path}")
    height, width, _ = picture.pixels.shape
    if max(height, width) > FORMATS[name].longest_side:
        raise ValueError(f"--out: {name} cannot hold {width:,} × {height:,} pixels; use .tif")
    if picture.is_high_range and name not in _HIGH_RANGE_FORMATS:
        raise ValueError(f"--out: {name} has 8 bits, and the input is in high range; use .exr, .hdr or .tif")
    if name == "HDR" and (has_alpha(picture.pixels) or picture.pixels.min() < 0):
        raise ValueError("--out: HDR holds no alpha and no negative values; use .exr or .tif")
    Image.init()
    if name not in (*Image.SAVE, *_HIGH_RANGE_FORMATS):
        raise ValueError(f"--out: this build of Pillow cannot write {name}; use .png")
    return name


def encode(picture: Picture, name: str) -> bytes:
    """With 8 bits a channel, but for EXR, HDR and a TIFF in high range. A format with no alpha gets it over white."""
    file, pixels = io.BytesIO(), picture.pixels.astype(np.float32)
    if not picture.is_high_range:
        pixels = np.clip(pixels, 0, 1)
    if not FORMATS[name].keeps_alpha:
        pixels = over(pixels, 1.0)
    if name in ("EXR", "HDR") and not picture.is_high_range:
        pixels = _recoded(pixels, _to_linear)
    channels = pixels.shape[-1]
    if name == "HDR":
        return bytes(imagecodecs.rgbe_encode(np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))))
    if name == "EXR":
        planes = zip("YA" if channels < 3 else "RGBA", pixels.transpose(2, 0, 1).copy(), strict=False)
        OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, dict(planes)).write(file)
    elif picture.is_high_range:
        extras, photometric = ["assocalpha"] * has_alpha(pixels), "minisblack" if channels < 3 else "rgb"
        samples, layout = (pixels[..., 0], None) if channels == 1 else (pixels, "contig")
        tifffile.imwrite(
            file, samples, photometric=photometric, planarconfig=layout, extrasamples=extras, compression="zlib",
            metadata=None,
        )  # fmt: skip
    else:
        if has_alpha(pixels):
            alpha = pixels[..., -1:] = np.rint(255 * pixels[..., -1:]) / 255
            pixels[..., :-1] = _unpremultiplied(pixels[..., :-1], alpha)
        levels = np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8)
        Image.fromarray(levels[..., 0] if channels == 1 else levels).save(file, name, **FORMATS[name].options)
    return file.getvalue()


def decode(contents: bytes, is_high_range: bool) -> np.ndarray:
    """Reads back what `encode` made, on the scale of the picture that it was given."""
    pixels, is_linear = _shown(_raster(io.BytesIO(contents)))
    return _recoded(pixels, _to_srgb) if is_linear and not is_high_range else pixels


def has_alpha(pixels: np.ndarray) -> bool:
    return pixels.shape[-1] in (2, 4)


def over(pixels: np.ndarray, background: float) -> np.ndarray:
    return pixels[..., :-1] + background * (1 - pixels[..., -1:]) if has_alpha(pixels) else pixels


def _raster(file: io.BufferedIOBase) -> _Raster:
    magic = file.read(4)
    file.seek(0)
    if magic in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return _tiff(file)
    if magic == b"v/1\x01":
        return _exr(file)
    return _radiance(file) if magic.startswith(b"#?") else _by_pillow(file)


def _by_pillow(file: io.BufferedIOBase) -> _Raster:
    Image.init()
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN and name != "TIFF"])
    _require_few(*image.size)
    file.seek(0)
    data = file.read()
    # A camera's MPO is a JPEG with a preview.
    has_more_frames = getattr(image, "is_animated", False) and image.format != "MPO"
    image.load()
    exif = image.getexif()
    if image.format == "PNG":
        # Pillow drops the low byte of 16-bit colour.
        samples = imagecodecs.png_decode(data)
    elif image.mode[0] in "IF":
        samples = np.asarray(image, np.float32 if image.mode == "F" else np.uint16)
    elif image.mode == "CMYK":
        samples = np.asarray(image)
    else:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        samples = np.asarray(image.convert(mode + "A" * image.has_transparency_data))
    is_float = samples.dtype.kind == "f"
    white = 1 if is_float else np.iinfo(samples.dtype).max
    values = np.atleast_3d(samples / np.float32(white))
    with_alpha = has_alpha(values) and image.mode != "CMYK"
    raster = _Raster(
        values[..., :-1] if with_alpha else values,
        values[..., -1:] if with_alpha else None,
        _declared_space(image, data, exif),
        exif.get(ExifTags.Base.Orientation, 1),
        is_high_range=is_float and not _is_displayable(values),
        has_more_frames=has_more_frames,
        white=white,
    )
    return _with_tga_alpha(raster, data) if image.format == "TGA" and with_alpha else raster


def _declared_space(image: Image.Image, data: bytes, exif: Image.Exif) -> bytes | _Space | None:
    """Pillow reports some of the ways to declare a colour space, and the header shows the others."""
    info, profile = image.info, image.info.get("icc_profile")
    if "icc_profile" in info and profile is None:
        raise _Refused("its colour profile is damaged; remove or replace it")
    if image.format == "AVIF" and b"\0\0\0\x28clap" in data.partition(b"mdat")[0]:
        raise _Refused("its crop (a clean aperture) is not implemented; convert it to PNG")
    # ITU-T H.273's code points. In a PNG they overrule a profile.
    if image.format == "PNG" and (found := re.search(rb"(?s)\0\0\0\x04cICP(....)", data.partition(b"IDAT")[0])):
        primaries, transfer, _, is_full_range = found[1]
        if not is_full_range:
            raise _Refused("its cICP chunk declares a narrow range, which is not implemented")
        return _cicp_space(primaries, transfer)
    if profile:
        return bytes(profile)
    if image.format == "AVIF" and (found := re.search(rb"(?s)colrnclx(....)", data.partition(b"mdat")[0])):
        return _cicp_space(*struct.unpack(">HH", found[1]))
    if image.format == "JPEG2000" and (found := re.search(rb"(?s)(....)colr[\x02\x03]..", data.partition(b"jp2c")[0])):
        return data[found.end() : found.start() + int.from_bytes(found[1])]
    if image.format == "BMP" and int.from_bytes(data[14:18], "little") >= 108:
        kind = data[70:74][::-1]
        if kind == b"MBED":
            start, size = struct.unpack_from("<II", data, 126)
            return data[14 + start : 14 + start + size]
        if kind == b"LINK" or (not any(kind) and any(data[110:122])):
            raise _Refused("a linked or calibrated colour space in a BMP is not implemented; convert it to PNG")
    if "srgb" not in info and ("gamma" in info or "chromaticity" in info):
        # A gamma of 1 / 2.2 is how older writers say sRGB.
        gamma = 1 / (info.get("gamma") or 1 / 2.2)
        white_first = info.get("chromaticity")
        primaries = (*white_first[2:], *white_first[:2]) if white_first else _SRGB_PRIMARIES
        return _Space(primaries, None if abs(gamma - 2.2) < 0.03 else gamma)
    # How a camera marks Adobe RGB.
    if ExifTags.IFD.Interop in exif.get_ifd(ExifTags.IFD.Exif) and exif.get_ifd(ExifTags.IFD.Interop).get(1) == "R03":
        return _Space(_ADOBE_PRIMARIES, 2.2)
    return None


def _cicp_space(primaries: int, transfer: int) -> _Space:
    if primaries not in _CICP_PRIMARIES or transfer not in _CICP_GAMMAS:
        curve = {16: "PQ", 18: "HLG"}.get(transfer, transfer)
        raise _Refused(f"CICP primaries {primaries} with transfer {curve} are not implemented; convert it to EXR")
    return _Space(_CICP_PRIMARIES[primaries], _CICP_GAMMAS[transfer])


def _with_tga_alpha(raster: _Raster, data: bytes) -> _Raster:
    """A fourth channel may be padding, or already multiplied in."""
    extension = int.from_bytes(data[-26:-22], "little") if data.endswith(b"TRUEVISION-XFILE.\0") else 0
    if extension:
        meaning = data[extension + 494]
        return raster._replace(alpha=raster.alpha if meaning >= 3 else None, is_premultiplied=meaning == 4)
    # Many writers declare no alpha bits, and still mean the alpha that they wrote.
    is_padding = data[17] & 15 == 0 and not np.any(np.asarray(raster.alpha))
    return raster._replace(alpha=None) if is_padding else raster


def _tiff(file: io.BufferedIOBase) -> _Raster:
    with tifffile.TiffFile(file) as tiff:
        pages = (page.aspage() for page in tiff.pages)
        full = (page for page in pages if not (page.is_reduced or page.is_mask))
        if (page := next(full, None)) is None:
            raise _Refused("it has only a preview, or no image at all; a camera's raw file must be developed first")
        _require_few(page.imagewidth, page.imagelength)
        kind = getattr(page.photometric, "name", page.photometric)
        is_jpeg = page.compression == tifffile.COMPRESSION.JPEG and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        colours = {"MINISBLACK": 1, "MINISWHITE": 1, "PALETTE": 1, "RGB": 3, "SEPARATED": 4}.get(
            "RGB" if kind == "YCBCR" and is_jpeg else kind
        )
        tag = page.tags.valueof
        if colours is None or tag("InkSet", 1) != 1:
            raise _Refused(f"the photometric interpretation {kind} is not implemented; convert it to RGB")
        extras = [int(each) for each in page.extrasamples]
        if page.samplesperpixel > (5 if colours > 1 else 1 + any(extras)) or page.imagedepth > 1:
            raise _Refused(f"a TIFF of several bands or slices, {page.shape}, is no picture; save one of them")
        if page.dtype is None or page.dtype.kind == "c":
            raise _Refused(f"the sample format {tifffile.SAMPLEFORMAT(page.sampleformat).name} is not implemented")
        if tag("TransferFunction") is not None and not page.iccprofile:
            raise _Refused("its TransferFunction tag is not implemented; convert it to sRGB")
        if not all(page.databytecounts):
            raise _Refused("it is sparse: some of its tiles or strips have no data")
        # As (planes, depth, height, width, samples).
        samples = np.concatenate(page.asarray(squeeze=False)[:, 0], axis=-1)
        if tag("GDAL_NODATA") is not None and (samples == page.nodata).any():
            raise _Refused(f"some of its pixels are marked as having no data ({page.nodata}); fill them")
        # Signed and 32-bit integers are measurements, with no agreed white.
        is_data = samples.dtype.kind in "if" or samples.dtype.itemsize > 2
        if is_data and kind not in ("MINISBLACK", "RGB"):
            raise _Refused(f"{samples.dtype} samples with the photometric interpretation {kind} are not implemented")
        values = (samples if is_data else samples / np.float32(2 ** np.asarray(page.bitspersample) - 1)).astype("f")
        if is_data and np.abs(values - samples).max() > 1e-3 * (float(samples.max()) - float(samples.min())) > 0:
            raise _Refused(f"float32 cannot tell its {samples.dtype} values apart; subtract their mean")
        colour = 1 - values[..., :1] if kind == "MINISWHITE" else values[..., :colours]
        if kind == "PALETTE":
            # Some writers fill the 16-bit map with 8-bit values.
            palette = np.asarray(page.colormap).T
            colour = palette[samples[..., 0].astype(int)] / np.float32(65535 if palette.max() > 255 else 255)
        at = next((colours + index for index, meaning in enumerate(extras) if meaning), None)
        if not extras and page.samplesperpixel > colours:
            at = colours
        space: bytes | _Space | None = page.iccprofile
        is_high_range = is_data and not (samples.dtype.kind == "f" and _is_displayable(colour))
        if not space and (primaries := tag("PrimaryChromaticities")) is not None:
            ratios = np.array([*primaries, *tag("WhitePoint", (3127, 10000, 3290, 10000))])
            space = _Space(tuple(ratios[::2] / ratios[1::2]), 1.0 if is_high_range else None)
        alpha = None if at is None else values[..., at : at + 1]
        orientation = int(tag("Orientation", 1))
        white = 2 ** int(np.max(page.bitspersample)) - 1 if kind in ("MINISBLACK", "RGB") and not is_data else 1
        has_more_frames = next(full, None) is not None
        return _Raster(colour, alpha, space, orientation, 1 in extras, is_high_range, has_more_frames, white)


def _exr(file: io.BufferedIOBase) -> _Raster:
    parts = OpenEXR.File(file, header_only=True).parts
    if any("deep" in str(part.header.get("type")) for part in parts):
        raise _Refused("a deep EXR is not implemented; flatten it")
    for part in parts:
        for low, high in (part.header["dataWindow"], part.header["displayWindow"]):
            _require_few(*(int(last) - int(first) + 1 for first, last in zip(low, high, strict=True)))
    channels = parts[0].header["channels"]
    names = [channel.name for channel in channels]
    if any(channel.xSampling * channel.ySampling > 1 or channel.name.endswith("RY") for channel in channels):
        raise _Refused("luminance and chroma channels, or subsampled ones, are not implemented; save it as RGB")
    layers = [name[:-1] for name in names if name.rpartition(".")[2] == "R" and name[:-1] + "B" in names]
    layer = layers[0] if len(layers) == 1 else next((each for each in layers if each.endswith(".Combined.")), "")
    choices = [layer + each for each in "RGB"], ["Y"], names if len(names) == 1 else [""]
    if (chosen := next((choice for choice in choices if set(choice) <= set(names)), None)) is None:
        raise _Refused(f"it has no R, G and B, no Y, and no one layer of colour; its channels are {', '.join(names)}")
    chosen = chosen + [layer + "A"] * (layer + "A" in names and layer + "A" not in chosen)
    file.seek(0)
    # Of a damaged part, the library prints a line and leaves the part out.
    with contextlib.redirect_stdout(io.StringIO()) as complaint:
        image = OpenEXR.File(file, separate_channels=True)
    if len(image.parts) < len(parts):
        raise ValueError(complaint.getvalue().strip() or "its pixels cannot be read")
    header, planes = image.header(), image.channels()
    stored = np.stack([planes[name].pixels for name in chosen], axis=-1).astype(np.float32)
    # The picture is the display window. Where that has no data, it is empty.
    (low, high), (first, last) = (np.array(header[key], int)[:, ::-1] for key in ("displayWindow", "dataWindow"))
    values = np.zeros((*(high - low + 1), len(chosen)), np.float32)
    start = np.maximum(low, first)
    stop = np.maximum(np.minimum(high, last) + 1, start)
    values[tuple(map(slice, start - low, stop - low))] = stored[tuple(map(slice, start - first, stop - first))]
    space = _Space(header["chromaticities"], 1.0) if "chromaticities" in header else None
    colour, alpha = (values[..., :-1], values[..., -1:]) if has_alpha(values) else (values, None)
    return _Raster(colour, alpha, space, 1, True, True, len(parts) > 1)


def _radiance(file: io.BufferedIOBase) -> _Raster:
    found = re.match(rb"(?s)(.*?)\r?\n\r?\n([-+][XY]) +(\d+) +([-+][XY]) +(\d+)\r?\n", file.read(1 << 16))
    if found is None:
        raise ValueError("its Radiance header has no resolution line")
    rows, columns = int(found[3]), int(found[5])
    _require_few(columns, rows)
    file.seek(found.end())
    # The decoder takes one orientation, and ignores the rest of the header.
    plain = b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y %d +X %d\n" % (rows, columns)
    colour, space, is_xyz = imagecodecs.rgbe_decode(plain + file.read()), None, False
    for key, value in re.findall(r"(?m)^(EXPOSURE|COLORCORR|PRIMARIES|FORMAT)=(.*)", found[1].decode("latin-1")):
        if key == "FORMAT":
            if value.strip() not in ("32-bit_rle_rgbe", "32-bit_rle_xyze"):
                raise _Refused(f"the Radiance format {value.strip()} is not implemented")
            is_xyz = "xyze" in value
        elif key == "PRIMARIES":
            # Some writers put zeros for "unknown".
            space = _Space(numbers, 1.0) if any(numbers := tuple(map(float, value.split()))) else None
        elif (factors := np.float32(value.split())).all():
            colour /= factors
    orders = b"-Y+X", b"-Y-X", b"+Y-X", b"+Y+X", b"+X-Y", b"-X-Y", b"-X+Y", b"+X+Y"
    colour, space = (colour @ _XYZ_TO_RGB.T, None) if is_xyz else (colour, space)
    return _Raster(colour, None, space, orders.index(found[2] + found[4]) + 1, is_high_range=True)


def _require_few(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _Refused(f"{width:,} × {height:,} pixels is past the limit of {MAX_PIXELS:,}")


def _is_displayable(values: np.ndarray) -> bool:
    """Values with no unit are shades if they lie in [0, 1], and 8 bits would not flatten them."""
    low, high = values.min(), values.max()
    return bool(low >= 0 and high <= 1 and high - low >= 1 / 8)


def _shown(raster: _Raster) -> Picture:
    colour, alpha = raster.colour, raster.alpha
    # A depth map or a sensor's counts use a small part of 16 bits, which 8 would flatten.
    if raster.white > 255 and raster.space is None and np.ptp(colour) > 0 and not _is_displayable(colour):
        colour, raster = np.rint(colour * raster.white), raster._replace(is_high_range=True)
    if not (np.isfinite(colour).all() and (alpha is None or np.isfinite(alpha).all())):
        raise _Refused("some of its pixels are NaN or infinite")
    if alpha is not None and not -0.01 <= alpha.min() <= alpha.max() <= 1.01:
        raise _Refused(f"its alpha runs from {alpha.min():g} to {alpha.max():g}, which is outside 0 to 1")
    # A change of primaries alone is linear, and keeps the glow of a premultiplied pixel that has no alpha.
    is_linear = raster.space is None or getattr(raster.space, "gamma", None) == 1
    stays_premultiplied = raster.is_premultiplied and raster.is_high_range and is_linear
    if alpha is not None and raster.is_premultiplied and not stays_premultiplied:
        colour = _unpremultiplied(colour, alpha)
    colour = _in_srgb_primaries(colour, raster.space, linear=raster.is_high_range)
    if not raster.is_high_range:
        colour = np.clip(colour, 0, 1)
    if alpha is not None and alpha.min() < 1:
        colour = np.concatenate([colour if stays_premultiplied else colour * alpha, np.clip(alpha, 0, 1)], axis=-1)
    if raster.orientation in (5, 6, 7, 8):
        colour = colour.transpose(1, 0, 2)
    flips = _FLIPS.get(raster.orientation, ())
    return Picture(np.ascontiguousarray(np.flip(colour, flips), np.float32), raster.is_high_range)


def _in_srgb_primaries(colour: np.ndarray, space: bytes | _Space | None, *, linear: bool) -> np.ndarray:
    """Grey stays grey, and CMYK becomes RGB."""
    channels = colour.shape[-1]
    if isinstance(space, _Space):
        if space.gamma is None and (channels != 3 or np.allclose(space.primaries, _SRGB_PRIMARIES, atol=2e-3)):
            space = None
        elif channels == 3 and not np.allclose(space.primaries, _SRGB_PRIMARIES, atol=2e-3):
            light = _to_linear(colour) if space.gamma is None else colour**space.gamma
            light = light @ np.linalg.solve(_to_cones(_SRGB_PRIMARIES), _to_cones(space.primaries)).T.astype("f")
            return light if linear else _to_srgb(light)
        else:
            return colour**space.gamma if linear else _to_srgb(colour**space.gamma)
    if space is None:
        return (1 - colour[..., :3]) * (1 - colour[..., 3:]) if channels == 4 else colour
    model = {b"GRAY": "gray", b"RGB ": "rgb", b"CMYK": "cmyk"}.get(space[16:20])
    if model not in {1: ("gray", "rgb"), 3: ("rgb",), 4: ("cmyk",)}[channels]:
        raise _Refused(f"its colour profile is damaged, or is not for {channels} channels; remove or replace it")
    # Little CMS takes floating inks in percent.
    samples = np.repeat(colour, 3 if (channels, model) == (1, "rgb") else 1, axis=-1) * (100 if channels == 4 else 1)
    try:
        shown = imagecodecs.cms_transform(
            samples.astype(np.float32), space, imagecodecs.cms_profile("srgb"), colorspace=model, outcolorspace="rgb"
        )
    except imagecodecs.CmsError as error:
        raise _Refused(f"its colour profile cannot be used ({error}); remove or replace it") from None
    shown = shown.reshape(*colour.shape[:2], 3)[..., slice(1, 2) if channels == 1 else slice(3)]
    # Another maker's sRGB profile would only add rounding.
    if channels < 4 and np.abs(shown - colour).max() <= 1 / 255:
        shown = colour
    return _to_linear(shown) if linear else shown


def _to_cones(primaries: Sequence[float]) -> np.ndarray:
    """From linear RGB to Bradford's cone responses, as shares of white's. So white maps to white."""
    bradford = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
    x, y = np.reshape(primaries, (4, 2)).T
    cones = bradford @ np.stack([x, y, 1 - x - y])
    return cones[:, :3] * np.linalg.solve(cones[:, :3], cones[:, 3]) / cones[:, 3:]


def _to_linear(shade: np.ndarray) -> np.ndarray:
    return np.where(shade <= 0.04045, shade / 12.92, ((np.abs(shade) + 0.055) / 1.055) ** 2.4)


def _to_srgb(light: np.ndarray) -> np.ndarray:
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * np.abs(light) ** (1 / 2.4) - 0.055)


def _recoded(pixels: np.ndarray, curve: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    if not has_alpha(pixels):
        return curve(pixels)
    alpha = pixels[..., -1:]
    return np.concatenate([curve(_unpremultiplied(pixels[..., :-1], alpha)) * alpha, alpha], axis=-1)


def _unpremultiplied(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return np.divide(colour, alpha, out=np.zeros_like(colour), where=alpha > 0)
