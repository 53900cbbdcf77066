"""Images are read as a viewer shows them."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from tilewright import FileFormatError
from tilewright.fields.image import files
from tilewright.fields.image.task import psnr

RGB = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)


@pytest.fixture
def shown(tmp_path):
    """Saves an image, and reads it on a scale of 255."""

    def read(image, name="a.png", **options):
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(tmp_path / name, **options)
        return 255 * files.read(tmp_path / name)

    return read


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


def test_floats_past_white_are_cut_and_nan_is_refused(shown):
    with pytest.warns(UserWarning, match="values from -1 to 3"):
        assert_levels(shown(np.float32([[-1, 3]]), "a.tif"), [[[0], [255]]])
    with pytest.raises(FileFormatError, match="NaN or infinite"):
        shown(np.float32([[np.nan, 1]]), "a.tif")


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.jpg"])
@pytest.mark.parametrize(("orientation", "turn"), [(2, np.fliplr), (6, lambda pixels: np.rot90(pixels, -1))])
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
    for grey in (np.uint8([[128]]), np.uint16([[32896]])):
        assert_levels(shown(grey, icc_profile=linear_profile(b"GRAY")), [[[188]]], within=1)
    with pytest.warns(UserWarning, match="colour profile is ignored"):
        assert_levels(shown(RGB, icc_profile=b"damaged"), RGB)


def test_an_animation_gives_its_first_frame(shown):
    with pytest.warns(UserWarning, match="only the first"):
        assert_levels(shown(RGB, save_all=True, append_images=[Image.fromarray(255 - RGB)]), RGB)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("name", files.FORMATS)
def test_each_format_writes_each_kind_of_picture(name, channels):
    pixels = np.tile(np.float32([0.2, 0.4, 0.1, 0.6][-channels:]), (8, 8, 1))
    contents = files.encode(pixels, name)
    assert Image.open(io.BytesIO(contents)).format == name
    assert psnr(files.decode(contents), pixels, with_alpha=files.FORMATS[name].keeps_alpha) > 40


def test_psnr_sees_the_alpha_of_a_white_picture():
    white, clear = np.ones((1, 1, 2)), np.zeros((1, 1, 2))
    assert psnr(white, clear, with_alpha=True) == pytest.approx(3.0103)
    assert psnr(white, clear, with_alpha=False) == 100


def png_of_size(width, height):
    """Its header claims that size, and its data is for a smaller one, so decoding it would fail."""
    data = bytearray(files.encode(RGB / 255, "PNG"))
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
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_with_its_cause(tmp_path, contents, cause):
    (tmp_path / "a.png").write_bytes(contents)
    with pytest.raises(FileFormatError, match=f"a.png: .*{cause}"):
        files.read(tmp_path / "a.png")


def test_a_format_too_small_for_the_picture_is_refused():
    with pytest.raises(ValueError, match="WEBP cannot hold 20,000 × 1 pixels"):
        files.format_for(Path("a.webp"), 1, 20_000)
