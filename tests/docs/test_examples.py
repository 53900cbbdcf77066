"""Each program in examples/ runs for a few steps, learns, and draws its chart."""

import os
import re
import runpy
import subprocess
import sys

import pytest
import torch
from manual import ROOT


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def printed(script, *arguments):
        chart = tmp_path / "chart.png"
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "--out", str(chart)])
        with torch.random.fork_rng([]):
            runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        assert chart.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return printed


def first_and_last_losses(printed):
    return [(float(first), float(last)) for first, last in re.findall(r"loss ([\d.]+) -> ([\d.]+)", printed)]


def test_finetune(run, tiny_llama, tmp_path):
    (text := tmp_path / "text.txt").write_text("The same few words, again and again. " * 20)
    stock, patched = first_and_last_losses(run("finetune.py", "--model", tiny_llama, "--text", text, "--length", 64))
    assert stock[1] < stock[0] and patched == pytest.approx(stock, rel=0.02)


def test_train_moe(run):
    losses = first_and_last_losses(run("train_moe.py", "--steps", 100))
    assert len(losses) == 2 and all(last < 0.6 * first for first, last in losses)


def test_train_ngram(run):
    lines = run("train_ngram.py", "--steps", 30, "--device", "cpu").splitlines()
    without, with_table = (float(line.split(": ")[1].split()[0]) for line in lines[:2])
    assert with_table < without < 5


def test_train_distributed(tmp_path):
    def losses(ranks, *arguments):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--standalone"]
        command += ["--local-addr", "127.0.0.1", ROOT / "examples" / "train_distributed.py", "--device", "cpu"]
        command += ["--checkpoint", tmp_path / "run", *arguments]
        printed = subprocess.check_output(list(map(str, command)), env=environment, text=True, timeout=300)
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): ([\d.]+)", printed)}

    first, resumed = losses(2, "--steps", 10, "--offload"), losses(1, "--steps", 11, "--ddp")
    assert first[10] < 0.75 * first[1] and list(resumed) == [11] and resumed[11] < 0.75 * first[1]


def test_each_example_has_a_test():
    assert all(f"test_{script.stem}" in globals() for script in (ROOT / "examples").glob("*.py"))
