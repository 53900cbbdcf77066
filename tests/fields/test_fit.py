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

import numpy as np
import pytest
import skimage.data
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
