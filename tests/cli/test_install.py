"""The main job, installed outside the checkout, with no torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.network
def test_from_a_wheel_and_from_a_git_url(tmp_path, tiny_llama):
    clone, programs = tmp_path / "clone", tmp_path / "venv" / "bin"
    shutil.copytree(ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        run("git", *step, cwd=clone)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, clone)
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    pip = sys.executable, "-m", "pip", "--python", programs / "python"
    ours = "PYTHONPATH", "TRITON_INTERPRET", "TILEWRIGHT_WEBGPU"
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    outside = {"env": environment, "cwd": programs}
    ask = programs / "tilewright", "generate", "Why is the sky blue?", "--max-tokens"

    # Where scripts/test has set uv up, it links the dependencies from its cache. pip would take half a minute.
    uv = "uv", "pip", "install", "--python", programs / "python"
    first = uv if "UV_DEFAULT_INDEX" in os.environ and shutil.which("uv") else (*pip, "install", "--no-compile")
    run(*first, *tmp_path.glob("*.whl"), **outside)
    installed = {path.name for path in programs.parent.glob("lib/*/site-packages/*")}
    assert "numpy" in installed and not installed & {"torch", "scipy", "skimage", "trimesh", "networkx", "PIL"}
    answer = run(*ask, "12", **outside)
    assert "sky" in answer.stdout
    assert ("No GPU was found" in answer.stderr) == ("\ncpu: " in answer.stderr)

    run(*pip, "install", "--no-compile", "--force-reinstall", "--no-deps", f"git+{clone.as_uri()}", **outside)
    result = json.loads(run(*ask, "3", "--model", tiny_llama, "--device", "webgpu", "--json", **outside).stdout)
    expected = tw.load(tiny_llama, device="cpu").generate([{"role": "user", "content": ask[2]}], max_tokens=3)
    assert (result["tokens"], result["device"]) == (expected.tokens, "webgpu:0")

    (tmp_path / "ramp.pgm").write_bytes(b"P5 8 8 255\n" + bytes(range(0, 256, 4)))
    (tmp_path / "solid.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    fit = programs / "tilewright", "fit", "--device", "cpu", "--json", "--steps", "60", "--batch", "256"
    run(
        programs / "python",
        "-c",
        "import tilewright as tw; tw.Field(2, 1, device='cpu').step([[0, 0]], [[1]])",
        **outside,
    )
    for name in ("ramp.pgm", "solid.obj"):
        refusal = subprocess.run([*fit, tmp_path / name], capture_output=True, text=True, **outside)
        assert refusal.returncode == 1 and "pip install 'tilewright[fit]'" in refusal.stderr
    run(*first, f"{next(tmp_path.glob('*.whl'))}[fit]", **outside)
    picture = run(*fit, tmp_path / "ramp.pgm", "--out", tmp_path / "fitted.png", **outside)
    assert json.loads(picture.stdout)["psnr"] > 25
    mesh = run(*fit, tmp_path / "solid.obj", "--out", tmp_path / "fitted.ply", "--resolution", "16", **outside)
    assert json.loads(mesh.stdout)["iou"] > 0.3
