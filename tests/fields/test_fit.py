"""`tilewright fit`, from a file to its results."""

import errno
import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import OpenEXR
import pytest
import skimage.data
import tifffile
import trimesh
from PIL import Image
from tiny_field import TINY

import tilewright as tw
from tilewright import cli

QUICK = ("--steps", 2, "--batch", 64)


@pytest.fixture
def fit(monkeypatch, capsys, tmp_path):
    """Runs the command in this process and in an empty folder, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilewright", "fit", *map(str, arguments)])
        return cli._run(), *capsys.readouterr()

    return run


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(skimage.data.astronaut()[60:180:8, 140:300:8]).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def figures(outcome):
    assert outcome[0] == 0, outcome
    return json.loads(outcome[1])


def assert_mistake(outcome, cause):
    status, out, err = outcome
    assert status != 0 and out == "" and cause in err and len(err.splitlines()) == 1, outcome


def psnr_of(path, original):
    return skimage.metrics.peak_signal_noise_ratio(np.asarray(Image.open(original)), np.asarray(Image.open(path)))


@pytest.mark.parametrize(("name", "kind"), [("out.png", "PNG"), ("OUT.JPG", "JPEG")])
def test_the_psnr_is_of_the_picture_as_written(fit, photo, name, kind):
    result = figures(fit(photo, "--out", name, "--field", "field.safetensors", "--steps", 80, "--json"))
    assert Image.open(name).format == kind
    assert result["psnr"] == pytest.approx(psnr_of(name, photo), abs=0.01) and result["psnr"] > 25
    assert (result["steps"], result["device"]) == (80, "cpu") and result["seconds"] > 0
    value = tw.Field.load("field.safetensors")([[17.5 / 20, 2.5 / 15]])
    np.testing.assert_allclose(255 * value[0], np.asarray(Image.open(photo))[2, 17], atol=25)


def test_a_float_tiff_comes_back_with_its_values(fit, photo):
    values = np.float32(28 + np.asarray(Image.open(photo).convert("L")) * (200 / 255))
    tifffile.imwrite("heights.tif", values)
    result = figures(fit("heights.tif", "--out", "out.tif", "--field", "field.safetensors", "--steps", 120, "--json"))
    written = tifffile.imread("out.tif")
    assert np.abs(written - values).mean() < 2
    assert result["psnr"] == pytest.approx(
        skimage.metrics.peak_signal_noise_ratio(values, written, data_range=200), abs=3
    )
    value = tw.Field.load("field.safetensors")([[17.5 / 20, 2.5 / 15]]).item()
    assert result["offset"] + result["scale"] * np.sinh(value) == pytest.approx(values[2, 17], abs=6)
    assert_mistake(fit("heights.tif", "--out", "out.png"), "the input is in high range")


@pytest.mark.parametrize(("source", "out"), [("sky.hdr", "out.exr"), ("sky.exr", "out.hdr")])
def test_a_sun_and_its_sky_are_both_fitted(fit, source, out):
    sky = np.float32(np.linspace(0.2, 1, 16)[:, None, None] * np.ones((16, 16, 1)) * [0.5, 0.7, 1])
    sky[3:6, 3:6] = 20_000
    Path("sky.hdr").write_bytes(imagecodecs.rgbe_encode(sky))
    OpenEXR.File({}, {"RGB": sky}).write("sky.exr")
    assert figures(fit(source, "--out", out, "--steps", 300, "--json"))["psnr"] > 30
    written = OpenEXR.File(out).channels()["RGB"].pixels if out == "out.exr" else imagecodecs.imread(out, codec="rgbe")
    np.testing.assert_allclose(written, sky, rtol=0.1, atol=0.05)


def test_a_grid_with_no_scale_gets_instant_ngps(fit):
    def fitted(source, log2_size):
        grid = {"otype": "HashGrid", "n_levels": 16, "log2_hashmap_size": log2_size, "base_resolution": 16}
        options = "--config", json.dumps({"encoding": grid}), "--field", "field.safetensors", *QUICK
        assert fit(*source, *options)[0] == 0
        return tw.Field.load("field.safetensors")

    Image.new("RGB", (512, 8)).save("wide.png")
    matrices = 64 * (32 + 64 + 16)
    assert fitted(["wide.png"], 24).parameters.size == matrices + 425_472
    trimesh.creation.box().export("box.obj")
    scale = fitted(["box.obj", "--resolution", 8], 10).config["encoding"]["per_level_scale"]
    assert 16 * scale**15 == pytest.approx(2048)


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda", "webgpu", "vulkan"])
def test_the_astronaut_reaches_35_db(fit, on):
    Image.fromarray(skimage.data.astronaut()).save("astronaut.png")
    result = figures(fit("astronaut.png", "--out", "out.png", "--device", on, "--json"))
    assert result["steps"] == 1000 and psnr_of("out.png", "astronaut.png") >= 35


def test_a_kernel_device_trains_from_views_of_the_pool(fit, photo, webgpu):
    def psnr(device, steps):
        options = "--steps", steps, "--batch", 128, "--config", json.dumps(TINY), "--json"
        return figures(fit(photo, "--device", device, *options))["psnr"]

    assert psnr(webgpu, 30) == pytest.approx(psnr("cpu", 30), abs=0.02)
    assert psnr("cpu", 30) > psnr("cpu", 10) + 1


def test_a_mesh_comes_back_closed_facing_outwards_and_in_its_own_place(fit):
    box = trimesh.creation.box(bounds=[[100, -8, 3], [140, 12, 13]])
    trimesh.Trimesh(box.vertices, box.faces[1:, ::-1]).export("box.obj")
    with pytest.warns(UserWarning, match="box.obj is open: 3 edges"):
        options = "--steps", 120, "--batch", 256, "--resolution", 32, "--json"
        result = figures(fit("box.obj", "--out", "out.stl", "--field", "field.safetensors", *options))
    mesh = trimesh.load("out.stl")
    assert mesh.is_watertight and mesh.is_winding_consistent and len(mesh.faces) == result["triangles"]
    np.testing.assert_allclose(mesh.bounds, box.bounds, atol=2)
    assert 0.85 < result["iou"] <= min(mesh.volume / box.volume, box.volume / mesh.volume) + 0.01
    points = (np.array([[120, 2, 8], [120, 2, 14]]) - result["origin"]) / result["size"]
    inside, outside = result["size"] * tw.Field.load("field.safetensors")(points)[:, 0]
    assert -6 < inside < -2 and 0 < outside < 2


def test_one_pixel_fits_and_nothing_is_written_unasked(fit):
    Image.new("L", (1, 1), 200).save("dot.png")
    status, out, err = fit("dot.png", "--steps", 150)
    assert status == 0 and float(out.split()[1]) > 40 and "Nothing will be written" in err
    assert [path.name for path in Path().iterdir()] == ["dot.png"]


def test_a_configuration_is_a_file_or_inline_and_replaces_whole_sections(fit, photo):
    text = '{"loss": {"otype": "L1"}, // a comment\n"network": {"n_neurons": 16, "n_hidden_layers": 1}}'
    Path("config.json").write_text(text)
    for config in (text, "config.json"):
        assert fit(photo, "--config", config, "--field", "field.safetensors", *QUICK)[0] == 0
        used = tw.Field.load("field.safetensors").config
        assert used["network"] == {"n_neurons": 16, "n_hidden_layers": 1} and used["loss"] == {"otype": "L1"}
        assert used["encoding"]["otype"] == "HashGrid"
    assert_mistake(fit(photo, "--config", "config.json", "--field", "config.json"), "would overwrite --config")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "photo.png"], "would overwrite the input"),
        (["--out", "link.png"], "would overwrite the input"),
        (["--field", "twin.png"], "would overwrite the input"),
        (["--out", "a.png", "--field", "./a.png"], "would overwrite --out"),
        (["--out", "nowhere/a.png"], "there is no folder"),
        (["--field", "."], "is a folder"),
        (["--field", "pipe"], "not a plain file"),
        (["--out", "a.obj"], "must end in one of .png"),
        (["--resolution", 64], "is for meshes"),
        (["--batch", 1 << 40], "--batch"),
        (["--config", "{oops"], "--config: this is not valid JSON"),
        (["--config", "none.json"], "none.json: the file is missing"),
        (["--config", '{"loss": {"otype": "L3"}}'], "L3"),
    ],
)
def test_a_mistake_is_named_before_training(fit, photo, monkeypatch, arguments, cause):
    monkeypatch.setattr(tw.Field, "step", lambda *_: pytest.fail("training began"))
    Path("link.png").symlink_to(photo)
    Path("twin.png").hardlink_to(photo)
    os.mkfifo("pipe")
    assert_mistake(fit("photo.png", *arguments), cause)


def test_a_missing_library_names_the_extra(fit, photo, monkeypatch):
    for name in ("image", "image_io"):
        monkeypatch.delitem(sys.modules, f"tilewright.fields.fitting.{name}", raising=False)
        monkeypatch.delattr(f"tilewright.fields.fitting.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert_mistake(fit(photo), "fit needs tifffile: pip install 'tilewright[fit]'")


def test_a_folder_that_takes_no_file_is_found_before_the_input_is_read(fit, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    assert_mistake(fit("missing.png", "--out", "a.png"), "Read-only file system")


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("notes.txt", "hello", "neither an image"),
        ("empty.obj", "# nothing\n", "the mesh is empty"),
        ("flat.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "flat.obj: the mesh encloses no volume"),
    ],
)
def test_a_bad_input_gets_one_line(fit, name, contents, cause):
    Path(name).write_text(contents)
    assert_mistake(fit(name), cause)


@pytest.mark.filterwarnings("error")
def test_a_nan_loss_stops_the_run_and_leaves_earlier_outputs(fit, photo):
    earlier = [Path("out.png"), Path("field.safetensors")]
    for path in earlier:
        path.write_text("earlier")
    config = '{"optimizer": {"learning_rate": 1e30}}'
    assert_mistake(fit(photo, "--out", earlier[0], "--field", earlier[1], "--config", config), "nothing was written")
    assert [path.read_text() for path in earlier] == ["earlier"] * 2 and len(list(Path().iterdir())) == 3


def test_a_terminal_shows_the_live_figure_and_ctrl_c_leaves_an_earlier_output(photo, tmp_path):
    (out := tmp_path / "out.png").write_text("earlier")
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "tilewright", "fit", photo, "--out", out, "--steps", "20000", "--device", "cpu"],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
        # A shell's background job ignores Ctrl-C, and hands that on.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    try:
        shown = b""
        while b"Training, PSNR" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        while b"Stopped" not in shown:
            shown += os.read(screen, 4096)
        assert process.wait(60) == 130
    finally:
        process.kill()
        os.close(screen)
    assert out.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2
