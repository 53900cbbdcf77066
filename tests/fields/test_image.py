"""Images are read as their headers declare them."""

import io
import struct
import zlib
from pathlib import Path
from unittest.mock import Mock

import imagecodecs
import numpy as np
import OpenEXR
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from tilewright import FileFormatError
from tilewright.fields.fitting import image_io
from tilewright.fields.fitting.image import psnr
from tilewright.fields.fitting.image_io import Picture

RGB = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)


@pytest.fixture
def shown(tmp_path):
    """Saves an image, and reads it on a scale of 255."""

    def read(image, name="a.png", **options):
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(tmp_path / name, **options)
        return 255 * image_io.read(tmp_path / name).pixels

    return read


@pytest.fixture
def read(tmp_path):
    def read(contents, is_high_range=False):
        (tmp_path / "a").write_bytes(contents)
        picture = image_io.read(tmp_path / "a")
        assert picture.is_high_range == is_high_range
        return picture.pixels

    return read


def tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def exr(channels, **header):
    OpenEXR.File(header, {name: np.float32(values) for name, values in channels.items()}).write(file := io.BytesIO())
    return file.getvalue()


def saved(pixels, kind, **options):
    Image.fromarray(np.uint8(pixels)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(pixels, **chunks):
    info = PngImagePlugin.PngInfo()
    for name, data in chunks.items():
        info.add(name.encode(), data)
    return saved(pixels, "PNG", pnginfo=info)


def radiance(header="", size="-Y 1 +X 1", pixels=(128, 64, 32, 133)):
    """The default pixel is (16, 8, 4)."""
    return f"#?RADIANCE\n{header}FORMAT=32-bit_rle_rgbe\n\n{size}\n".encode() + bytes(pixels)


def assert_levels(actual, expected, within=1e-3):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=within)


def linear_profile(space):
    """Pillow's sRGB profile, with a straight curve in place of each of its own."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag in (b"rTRC", b"gTRC", b"bTRC"):
        (at,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        profile[at : at + 12] = b"curv" + bytes(8)
    profile[16:20] = space
    return bytes(profile.replace(b"rTRC", b"kTRC") if space == b"GRAY" else profile)


def test_what_lies_under_transparent_pixels_is_gone(shown):
    alpha = np.resize(np.uint8([0, 255, 51]), (4, 6, 1))
    with_junk, clean = (shown(np.dstack([colour, alpha])) for colour in (RGB, RGB * (alpha > 0)))
    np.testing.assert_array_equal(with_junk, clean)
    assert_levels(clean, np.dstack([RGB * (alpha / 255), alpha]))
    assert_levels(shown(np.dstack([RGB, np.full_like(alpha, 255)])), RGB)


def test_a_palette_and_its_transparent_entry(shown):
    image = Image.frombytes("P", (2, 1), bytes([1, 0]))
    image.putpalette([9, 8, 7, 200, 100, 50])
    assert_levels(shown(image), [[[200, 100, 50], [9, 8, 7]]])
    for name in ("a.png", "a.gif"):
        assert_levels(shown(image, name, transparency=0), [[[200, 100, 50, 255], [0, 0, 0, 0]]])


def test_grey_of_every_depth(shown):
    assert_levels(shown(np.array([[True, False]])), [[[255], [0]]])
    assert_levels(shown(np.uint8([[7, 200]])), [[[7], [200]]])
    assert_levels(shown(np.uint8([[[100, 51], [9, 0]]])), [[[20, 51], [0, 0]]])
    assert_levels(shown(np.float32([[0.2, 1]]), "a.tif"), [[[51], [255]]])
    deep = np.uint16([[100, 30000, 65535]])
    for name in ("a.png", "a.tif", "a.pgm"):
        assert_levels(shown(deep, name), deep[..., None] / 257)
    assert_levels(shown(deep.astype(">u2"), "a.tif"), deep[..., None] / 257)
    assert_levels(shown(deep, transparency=30000), [[[100 / 257, 255], [0, 0], [255, 255]]])


@pytest.mark.parametrize(
    "values",
    [np.float32([[28, 228]]), np.float64([[-1, 3]]), np.float16([[0, 1e-3]]), np.int16([[-300, 9]]), np.int8([[-3, 9]]),
     np.uint32([[70_000, 1]]), np.float32([[[0.5, 2, 900]]]), np.uint16([[28, 228]]), np.uint16([[[9, 700, 4095]]])],
    ids=lambda values: str(values.dtype),
)  # fmt: skip
def test_measurements_keep_their_values(read, values):
    contents = tiff(values, photometric="rgb" if values.ndim == 3 else "minisblack")
    np.testing.assert_array_equal(read(contents, is_high_range=True), np.atleast_3d(values))


def test_a_depth_map_in_16_bits_keeps_its_values(read):
    depths = np.uint16([[30_000, 30_001, 31_500]])
    for contents in imagecodecs.png_encode(depths), b"P5 3 1 65535\n" + depths.astype(">u2").tobytes():
        np.testing.assert_array_equal(read(bytes(contents), is_high_range=True), depths[..., None])


DEEP = np.uint16([[[1000, 30001, 65535], [3, 2, 1]]])
PALETTE = np.resize(np.uint16([[0, 65535], [13107, 0], [65535, 0]]).repeat(128, axis=1), (3, 256))
HALF_CLEAR = np.uint8([[[102, 51, 0, 102]]])
CONVENTIONS = {
    "16-bit colour": (tiff(DEEP, photometric="rgb", compression="lzw", predictor=True, byteorder=">"), DEEP / 65535),
    "16-bit PNG": (imagecodecs.png_encode(DEEP), DEEP / 65535),
    "planes": (tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), RGB / 255),
    "tiles in a BigTIFF": (tiff(RGB, tile=(16, 16), bigtiff=True), RGB / 255),
    "12 bits": (tiff(np.uint16([[4095, 819]]), bitspersample=12), [[[1], [0.2]]]),
    "white is zero": (tiff(np.uint16([[0, 13107]]), photometric="miniswhite"), [[[1], [0.8]]]),
    "white is zero, 1 bit": (tiff(np.array([[True, False]]), photometric="miniswhite"), [[[0], [1]]]),
    "a palette": (tiff(np.uint8([[0, 255]]), colormap=PALETTE), [[[0, 0.2, 1], [1, 0, 0]]]),
    "premultiplied": (tiff(HALF_CLEAR, photometric="rgb", extrasamples=["assocalpha"]), [[[0.4, 0.2, 0, 0.4]]]),
    "straight": (tiff(HALF_CLEAR, photometric="rgb", extrasamples=["unassalpha"]), [[[0.16, 0.08, 0, 0.4]]]),
    "no alpha": (tiff(HALF_CLEAR, photometric="rgb", extrasamples=["unspecified"]), [[[0.4, 0.2, 0]]]),
    "a PGM's maximum": (b"P5 2 1 1000\n" + struct.pack(">HH", 1000, 200), [[[1], [0.2]]]),
    "a TGA's padding": (
        saved([[[255, 51, 0, 0]]], "TGA")[:17] + bytes([0, 0, 51, 255, 0]) + bytes(26),
        [[[1, 0.2, 0]]],
    ),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_declared_convention_is_applied(read, name):
    contents, expected = CONVENTIONS[name]
    assert_levels(read(contents), expected, within=1e-6)


def test_a_tiffs_preview_is_passed_over_and_its_ycbcr_is_decoded(read):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(RGB, subfiletype=1)
        writer.write(np.full((16, 16, 3), [200, 30, 90], np.uint8), compression="jpeg")
    assert_levels(255 * read(file.getvalue()), np.full((16, 16, 3), [200, 30, 90]), within=2)


def test_a_colour_space_that_is_declared_without_a_profile(read):
    assert_levels(255 * read(png([[128]], gAMA=struct.pack(">I", 100_000))), [[[188]]], within=0.5)
    assert_levels(255 * read(png(RGB, gAMA=struct.pack(">I", 45_455))), RGB)
    # sRGB's red is (0.9175, 0.2003, 0.1386) in Display P3, and (0.8586, 0, 0) in Adobe RGB.
    p3 = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
    exif = Image.Exif()
    exif[0x8769] = {0xA005: {1: "R03"}}
    for contents in (
        png([[[234, 51, 35]]], cHRM=p3),
        png([[[234, 51, 35]]], cICP=bytes([12, 13, 0, 1])),
        saved([[[234, 51, 35]]], "AVIF", quality=100).replace(b"nclx\0\1", b"nclx\0\x0c"),
        saved([[[219, 0, 0]]], "WEBP", lossless=True, exif=exif),
    ):
        assert_levels(255 * read(contents), [[[255, 0, 0]]], within=4)


def test_a_profile_that_pillow_does_not_report(read):
    profile, bmp, jp2 = linear_profile(b"RGB "), saved([[[128, 0, 255]]], "BMP"), saved([[[128, 0, 255]]], "JPEG2000")
    extra = bytes(16) + b"DEBM" + bytes(52) + struct.pack("<III", 128, len(profile), 0)
    bmp = bmp[:10] + struct.pack("<II", 138, 124) + bmp[18:54] + extra + bmp[54:] + profile
    header, box = jp2.index(b"jp2h") - 4, jp2.index(b"colr") - 4
    sizes = [struct.pack(">I", int.from_bytes(jp2[at : at + 4]) + len(profile) - 4) for at in (header, box)]
    jp2 = jp2[:header] + sizes[0] + jp2[header + 4 : box] + sizes[1] + b"colr\2\0\0" + profile + jp2[box + 15 :]
    for contents in (bmp, jp2):
        assert_levels(255 * read(contents), [[[188, 0, 255]]], within=1)


def test_radiance(read):
    assert_levels(read(radiance(), True), [[[16, 8, 4]]])
    assert_levels(read(radiance("EXPOSURE=2\nEXPOSURE= 2\nCOLORCORR=1 2 1\n"), True), [[[4, 1, 1]]])
    # D65's white.
    assert_levels(read(radiance(pixels=(190, 200, 218, 136)).replace(b"rgbe", b"xyze"), True), [[[200] * 3]], within=1)
    ramp = [byte for level in (1, 2, 3, 4, 5, 6) for byte in (level, 0, 0, 136)]
    for size, expected in {
        "+Y 2 +X 3": [[4, 5, 6], [1, 2, 3]],
        "-Y 2 -X 3": [[3, 2, 1], [6, 5, 4]],
        "+X 2 +Y 3": [[3, 6], [2, 5], [1, 4]],
        "-X 2 -Y 3": [[4, 1], [5, 2], [6, 3]],
    }.items():
        assert read(radiance(size=size, pixels=ramp), True)[..., 0].tolist() == expected


def test_exr(read):
    colour = {"R": [[900.0]], "G": [[-1.0]], "B": [[0.5]]}
    assert_levels(read(exr(colour | {"A": [[0.0]], "Z": [[7.0]]}), True), [[[900, -1, 0.5, 0]]])
    assert_levels(read(exr({f"View.Combined.{name}": each for name, each in colour.items()}), True), [[[900, -1, 0.5]]])
    windows = {"dataWindow": np.int32([[1, 0], [3, 0]]), "displayWindow": np.int32([[0, 0], [2, 1]])}
    cropped = exr({"Z": [[5, 6, 7]]}, **{name: tuple(corners) for name, corners in windows.items()})
    assert read(cropped, True)[..., 0].tolist() == [[0, 5, 6], [0, 0, 0]]
    # The first column of the published matrix from ACEScg to linear sRGB.
    aces = exr(
        {"R": [[1]], "G": [[0]], "B": [[0]]}, chromaticities=(0.713, 0.293, 0.165, 0.83, 0.128, 0.044, 0.32168, 0.33767)
    )
    assert_levels(read(aces, True), [[[1.705, -0.130, -0.024]]])


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["TIFF", "EXR"])
def test_high_range_is_written_exactly(read, name, channels):
    pixels = np.tile(np.float32([-2, 7e5, 30, 0.6][-channels:]) * (100 if channels % 2 else 1), (3, 4, 1))
    np.testing.assert_array_equal(read(image_io.encode(Picture(pixels, True), name), True), pixels)


def test_an_ordinary_picture_becomes_linear_light_in_an_exr(read):
    assert_levels(read(image_io.encode(Picture(np.float32([[[188 / 255]]])), "EXR"), True), [[[0.503]]])


TURNS = {
    2: np.fliplr, 3: lambda pixels: np.rot90(pixels, 2), 4: np.flipud, 5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1), 7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1), 8: np.rot90,
}  # fmt: skip


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.avif", "a.webp", "a.jpg"])
@pytest.mark.parametrize(("orientation", "turn"), TURNS.items())
def test_exif_orientation_is_applied_once(shown, name, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_levels(shown(RGB, name, exif=exif, lossless=True), turn(shown(RGB, name, lossless=True)))


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk(shown, name):
    assert_levels(shown(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), name), [[[255, 0, 0]]], within=2)


def test_a_colour_profile_is_applied(shown):
    # Half of the light is 188 in sRGB.
    assert_levels(shown(np.uint8([[[128, 0, 255]]]), icc_profile=linear_profile(b"RGB ")), [[[188, 0, 255]]], within=1)
    for grey in (np.uint8([[128, 0, 255]] * 3), np.uint16([[32896, 0, 65535]] * 3)):
        assert_levels(shown(grey, icc_profile=linear_profile(b"GRAY")), [[[188], [0], [255]]] * 3, within=1)


def test_a_cmyk_profile_is_applied(shown):
    """Its table makes lightness fall evenly with black. A lightness of 49.8 is 118 in sRGB."""
    ramp, corners = bytes(range(256)), bytes([255, 128, 128, 0, 128, 128] * 8)
    table = (
        b"mft1"
        + struct.pack(">4x4B9I", 4, 3, 2, 0, *np.eye(3, dtype=int).ravel() << 16)
        + 4 * ramp
        + corners
        + 3 * ramp
    )
    header = struct.pack(">I4xB3x", 144 + len(table), 2) + b"prtrCMYKLab " + bytes(12) + b"acsp" + bytes(88)
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    assert_levels(
        shown(Image.new("CMYK", (1, 1), (255, 0, 0, 128)), "a.tif", icc_profile=profile), [[[118] * 3]], within=1
    )


def test_an_animation_gives_its_first_frame(shown):
    with pytest.warns(UserWarning, match="only the first"):
        assert_levels(shown(RGB, save_all=True, append_images=[Image.fromarray(255 - RGB)]), RGB)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("name", image_io.FORMATS)
def test_each_format_writes_each_kind_of_picture(name, channels):
    pixels = np.tile(np.float32([0.2, 0.4, 0.1, 0.6][-channels:]), (8, 8, 1))
    contents = image_io.encode(Picture(pixels), name)
    assert name in ("EXR", "HDR") or Image.open(io.BytesIO(contents)).format == name
    assert psnr(image_io.decode(contents, False), pixels, with_alpha=image_io.FORMATS[name].keeps_alpha) > 40


def test_psnr_sees_the_alpha_of_a_white_picture():
    white, clear = np.ones((1, 1, 2)), np.zeros((1, 1, 2))
    assert psnr(white, clear, with_alpha=True) == pytest.approx(3.0103)
    assert psnr(white, clear, with_alpha=False) == 100


def png_of_size(width, height):
    """Its header claims that size, and its data is for a smaller one, so decoding it would fail."""
    data = bytearray(image_io.encode(Picture(RGB / 255), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return data


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "the file is empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "neither an image"),
        (png_of_size(6, 4)[:70], "the image is damaged: .*truncated"),
        (png_of_size(9000, 8000), "9,000 × 8,000 pixels is past the limit"),
        (png_of_size(10_000, 10_000), "past the limit"),
        (png_of_size(100_000, 100_000), "past the limit"),
        (radiance(size="-Y 9000 +X 9000"), "past the limit"),
        (exr({"Y": [[1]]}, displayWindow=(np.int32([0, 0]), np.int32([9000, 9000]))), "past the limit"),
        (radiance()[:-1], "damaged"),
        (exr({"Y": [[1]]})[:-2], "damaged"),
        (tiff(RGB)[:-9], "damaged"),
        (tiff(np.float32([[np.nan, 1]])), "NaN or infinite"),
        (tiff(np.int32([[2_000_000_001, 2_000_000_009]])), "float32 cannot tell"),
        (tiff(np.complex64([[1, 2]])), "sample format COMPLEX"),
        (tiff(RGB, photometric="cielab"), "interpretation CIELAB"),
        (tiff(np.float32([[0, 9]]), photometric="miniswhite"), "float32 samples with .* MINISWHITE"),
        (tiff(RGB, photometric="minisblack", planarconfig="contig"), "several bands"),
        (tiff(np.int16([[-9999, 9]]), extratags=[(42113, "s", 0, "-9999")]), "no data"),
        (tiff(RGB, subfiletype=1), "only a preview"),
        (exr({"U": [[1]], "V": [[1]]}), "its channels are U, V"),
        (png(RGB, cICP=bytes([9, 16, 0, 1])), "transfer PQ"),
        (saved(RGB, "PNG", icc_profile=b"damaged"), "colour profile is damaged"),
        (saved(RGB, "JPEG", icc_profile=linear_profile(b"RGB ")[:200]), "colour profile cannot be used"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_with_its_cause(tmp_path, contents, cause):
    (tmp_path / "a.png").write_bytes(contents)
    with pytest.raises(FileFormatError, match=f"a.png: .*{cause}"):
        image_io.read(tmp_path / "a.png")


def test_a_decoders_error_with_no_message_is_named_by_its_type(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(saved(RGB, "PNG"))
    monkeypatch.setattr(imagecodecs, "png_decode", Mock(side_effect=EOFError))
    with pytest.raises(FileFormatError, match="is damaged: EOFError"):
        image_io.read(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("name", "picture", "cause"),
    [
        ("a.webp", Picture(np.zeros((1, 20_000, 1))), "WEBP cannot hold 20,000 × 1 pixels"),
        ("a.png", Picture(np.ones((1, 1, 1)), True), "the input is in high range"),
        ("a.hdr", Picture(-np.ones((1, 1, 1)), True), "no negative values"),
    ],
)
def test_a_format_that_cannot_hold_the_picture_is_refused(name, picture, cause):
    with pytest.raises(ValueError, match=cause):
        image_io.format_for(Path(name), picture)
