"""Whole runs on a tiny model: what they write, resuming, refusals, and several ranks."""

import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from chats import template
from checkpoints import SIZES, TOKENS, edit_json, edit_tensors, their_model
from commands import command
from gguf_files import convert
from PIL import Image
from servers import wait_for

import tilewright as tw
from tilewright.finetune import folder as run_folder
from tilewright.finetune.trainer import Trainer, learning_rate

pytestmark = pytest.mark.usefixtures("on_cpu")

SAMPLE = Path(__file__).parent / "samples" / "training_state_v1.safetensors"
STATE, ADAPTER = run_folder.STATE_FILE, "adapter_model.safetensors"
# Of very different lengths, so that a mean over ranks or packs would differ from one over tokens.
LINES = [{"prompt": f"{n}:", "completion": "abcdefg"[n % 7] * (1 + n * n % 37)} for n in range(12)]
OPTIONS = {"--device": "cpu", "--steps": 6, "--batch": 3, "--length": 48, "--rank": 2, "--lr": 0.01, "--held-out": 0.2}


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    """Its files change with neither torch nor transformers, so the sample stays its own."""
    path, rng = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("fixed") / "model"), np.random.RandomState(0)

    def draw(tensors):
        for name, x in sorted(tensors.items()):
            tensors[name] = torch.tensor((x.ndim == 1) + 0.15 * rng.standard_normal(x.shape), dtype=torch.float32)

    edit_tensors(path, draw)
    (path / "config.json").write_bytes(json.dumps({"model_type": "llama", **SIZES}).encode())
    (path.parent / "data.jsonl").write_text("".join(json.dumps(line) + "\n" for line in LINES))
    return path


def arguments(model, out, *flags, data=None, **changes):
    options = OPTIONS | {"--model": model, "--out": out} | {f"--{k.replace('_', '-')}": v for k, v in changes.items()}
    words = [word for pair in options.items() if pair[1] is not None for word in pair]
    return list(map(str, ["finetune", data or model.parent / "data.jsonl", *words, *flags, "--json"]))


def run(*args, **changes):
    status, out, err = command(*arguments(*args, **changes))
    assert status == 0, err
    return json.loads(out)


def refusal(*args, **changes):
    status, out, err = command(*arguments(*args, **changes))
    assert status != 0 and not out
    return err.splitlines()[-1]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def losses(folder):
    with (folder / "loss.csv").open() as file:
        return np.array([[float(cell or "nan") for cell in row] for row in list(csv.reader(file))[1:]])


def assert_close(folder, expected):
    np.testing.assert_allclose(losses(folder), losses(expected), rtol=1e-4)
    torch.testing.assert_close(
        *(safetensors.torch.load_file(x / ADAPTER) for x in (folder, expected)), atol=1e-4, rtol=0
    )


def stop_at(monkeypatch, count, error):
    real, done = Trainer.step, []

    def step(*args):
        done.append(1)
        if len(done) == count + 1:
            raise error
        return real(*args)

    monkeypatch.setattr(Trainer, "step", step)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    """The folder of a run that nothing stopped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        run(model, out := tmp_path_factory.mktemp("whole"))
    return out


def test_the_folder_has_an_adapter_that_peft_and_we_both_apply(model, whole):
    assert set(contents(whole)) == {"adapter_config.json", ADAPTER, STATE, "loss.csv", "loss.png"}
    assert Image.open(whole / "loss.png").size == (1050, 600)
    with torch.no_grad():
        theirs = peft.PeftModel.from_pretrained(their_model(model), whole, torch_device="cpu")
        expected = theirs(torch.tensor([TOKENS])).logits[0].numpy()
        by_name = transformers.AutoModelForCausalLM.from_pretrained(whole)
        np.testing.assert_allclose(by_name(torch.tensor([TOKENS])).logits[0], expected, atol=2e-4)
    np.testing.assert_allclose(tw.load(whole, device="cpu").logits(TOKENS), expected, atol=2e-4)
    assert np.abs(tw.load(model, device="cpu").logits(TOKENS) - expected).max() > 0.5


def test_the_steps_and_held_out_losses_are_those_of_peft_with_torchs_optimizer(model, tmp_path):
    (held := tmp_path / "held.jsonl").write_text(json.dumps(LINES[5]))
    options = {"batch": len(LINES), "steps": 3, "held_out": None, "held_out_data": held}
    # A rate this small leaves the adapter as it starts.
    run(model, tmp_path / "start", **options | {"lr": 1e-30, "steps": 1})
    result, tokenize = run(model, tmp_path / "out", **options), tw.load(model, device="cpu").tokenize
    theirs = peft.PeftModel.from_pretrained(
        their_model(model), tmp_path / "start", is_trainable=True, torch_device="cpu"
    )

    def loss_of(lines):
        ids = [torch.tensor([*tokenize(line["prompt"] + line["completion"]), 1]) for line in lines]
        labels = [x.where(torch.arange(len(x)) > len(line["prompt"]), -100) for x, line in zip(ids, lines, strict=True)]
        padded = torch.nn.utils.rnn.pad_sequence
        return theirs(padded(ids, True, 0), labels=padded(labels, True, -100)).loss

    trained = [each for each in theirs.parameters() if each.requires_grad]
    optimizer, expected = torch.optim.Adam(trained), [[0, np.nan, loss_of(LINES[5:6]).item()]]
    for step, rate in enumerate([0.01, 0.02 / 3, 0.01 / 3], 1):
        optimizer.param_groups[0]["lr"] = rate
        (loss := loss_of(LINES)).backward()
        assert torch.nn.utils.clip_grad_norm_(trained, 1.0) > 1
        optimizer.step()
        optimizer.zero_grad()
        expected.append([step, loss.item(), loss_of(LINES[5:6]).item()])
    np.testing.assert_allclose(losses(tmp_path / "out"), expected, rtol=1e-4)
    assert (result["loss"], result["held_out_loss"]) == pytest.approx(expected[-1][1:], rel=1e-4)
    assert (result["examples"], result["held_out"], result["too_long"]) == (12, 1, 0)


def test_the_rate_rises_and_falls_and_is_never_zero():
    rates = [learning_rate(1, step, 100) for step in range(100)]
    assert rates[:5] == [0.2, 0.4, 0.6, 0.8, 1] and rates[4:] == sorted(rates[4:], reverse=True) and rates[-1] == 1 / 96


def test_a_killed_run_resumes_to_the_same_bits(model, whole, tmp_path):
    words = [sys.executable, "-m", "tilewright", *arguments(model, out := tmp_path / "out", save_every=0)]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        try:
            wait_for(lambda: (out / STATE).exists() or process.poll() is not None)
            process.send_signal(signal.SIGSTOP)
            assert "holds a run already; add --resume" in refusal(model, out)
            assert "another run is writing to" in refusal(model, out, "--resume")
        finally:
            process.kill()
    assert 0 < run(model, out, "--resume")["resumed_from"] < 6
    assert contents(out).keys() == contents(whole).keys()
    assert all(contents(out)[name] == contents(whole)[name] for name in (ADAPTER, "loss.csv"))
    assert run(model, out, "--resume")["resumed_from"] == 6 and contents(out)[ADAPTER] == contents(whole)[ADAPTER]


def test_a_run_resumes_though_its_template_writes_the_time(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "model")
    (other / "chat_template.jinja").write_text("{{ strftime_now('%S.%f') }}" + template())
    reply = {"role": "assistant", "content": "b", "reasoning_content": "why"}
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "a"}, reply]}))
    status, _, err = command(*arguments(other, tmp_path / "out", data=data, steps=1))
    assert status == 0 and "leaves out the reasoning of 1 of 1 examples (line 1)" in err
    assert run(other, tmp_path / "out", "--resume", data=data, steps=1)["resumed_from"] == 1


def test_a_local_base_is_found_from_another_directory(model, tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    convert(model, tmp_path / "files" / "m-Q8_0.gguf")
    monkeypatch.chdir(tmp_path)
    run("files:Q8_0", "out", data=model.parent / "data.jsonl", steps=1, length=None)
    monkeypatch.chdir(tmp_path / "out")
    assert tw.load(".", device="cpu").adapters == ("default",)


def test_the_state_of_version_1_resumes(model, whole, tmp_path):
    (out := tmp_path / "out").mkdir()
    shutil.copy(SAMPLE, out / STATE)
    assert run(model, out, "--resume")["resumed_from"] == 3
    assert_close(out, whole)


def test_ctrl_c_and_a_full_disk_leave_the_last_save(model, whole, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 2, KeyboardInterrupt)
        assert "with --resume goes on from the last save" in refusal(model, tmp_path, "--resume", save_every=0)
    before = contents(tmp_path)

    def fill_up(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", fill_up)
        assert f"No space left on device: '{tmp_path / STATE}'" in refusal(model, tmp_path, "--resume")
    assert contents(tmp_path) == before and run(model, tmp_path, "--resume")["resumed_from"] == 2
    assert contents(tmp_path)[ADAPTER] == contents(whole)[ADAPTER]


def test_a_run_resumes_only_as_it_began(model, whole, tmp_path):
    out, other = shutil.copytree(whole, tmp_path / "out"), shutil.copytree(model, tmp_path / "model")
    data = shutil.copy(model.parent / "data.jsonl", tmp_path)
    for option, value in {
        "steps": 7,
        "batch": 4,
        "length": 20,
        "rank": 3,
        "lr": 0.1,
        "seed": 1,
        "held-out": 0.3,
    }.items():
        assert refusal(model, out, "--resume", **{option: value}).endswith(f"for --{option}, and this has {value}")
    Path(data).write_text(Path(data).read_text().replace("11:", "12:"))
    assert "has other data" in refusal(model, out, "--resume", data=data)
    edit_json(other / "config.json", rms_norm_eps=0.1)
    assert "has another model" in refusal(other, out, "--resume", data=model.parent / "data.jsonl")
    shutil.copy(model / "config.json", other)
    edit_tensors(other, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.01))
    assert "has another model" in refusal(other, out, "--resume", data=model.parent / "data.jsonl")
    assert contents(out) == contents(whole)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: data[:-100], "the file is damaged"),
        (lambda data: data[:-5000] + bytes(4096) + data[-904:], "its checksum is wrong"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "its version is 2, and this release reads 1"),
        (lambda data: data.replace(b"tilewright.finetune", b"tilewright.anything"), "not the state of a run"),
    ],
)
def test_a_state_that_cannot_be_trusted_is_refused(edit, cause, model, tmp_path):
    (tmp_path / STATE).write_bytes(edit(SAMPLE.read_bytes()))
    assert cause in refusal(model, tmp_path, "--resume")


def test_a_users_folder_is_never_written_to(model, tmp_path):
    (tmp_path / ADAPTER).write_text("mine")
    assert "is not empty; name a new folder" in refusal(model, tmp_path)
    assert f"has no {STATE} to resume from" in refusal(model, tmp_path, "--resume")
    assert "is not a folder" in refusal(model, tmp_path / ADAPTER)
    assert contents(tmp_path) == {ADAPTER: b"mine"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"device": "webgpu"}, "runs on 'cuda' or 'cpu'"),
        ({"dtype": "float16"}, "--dtype must be bfloat16 or float32"),
        ({"lr": "nan"}, "--lr must be a finite number above 0"),
        ({"held_out": 1}, "from 0 to below 1"),
        ({"length": 513}, "past the model's limit of 512 tokens"),
        ({"quantize": "q1"}, "unknown format"),
        ({"data": "missing.jsonl"}, "missing.jsonl: the file is missing"),
        ({"lr": 1e30}, "is no longer finite; try a lower --lr"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(changes, cause, model, tmp_path):
    assert cause in refusal(model, tmp_path / "out", **changes) and not any(tmp_path.iterdir())


def test_long_examples_are_reported_and_a_terminal_gets_a_bar(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "400")
    words = arguments(model, tmp_path, length=30, steps=2, quantize="q8_0")[:-1]
    status, out, err = command(*words, terminals=["stderr"])
    assert status == 0 and out.startswith("loss ") and "; held out, " in out
    assert "3 of 12 examples have over 30 tokens, and are left out (lines 7, 9, 11)" in err
    assert "Training, loss" in err and "2/2" in err


def test_two_ranks_go_on_from_one_as_it_would_have(model, whole, tmp_path):
    shutil.copy(SAMPLE, tmp_path / STATE)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = [*launcher, "--nproc-per-node=2", "-m", "tilewright", *arguments(model, tmp_path, "--resume")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["ranks"] == 2 and done.stderr.count("step 6 of 6") == 1
    assert_close(tmp_path, whole)


@pytest.mark.gpu
def test_a_run_on_a_gpu_resumes_to_the_same_bits_and_is_near_the_cpus(model, whole, tmp_path, monkeypatch):
    assert run(model, tmp_path / "whole", device="cuda")["dtype"] == "bfloat16"
    np.testing.assert_allclose(losses(tmp_path / "whole"), losses(whole), rtol=0.03)
    with monkeypatch.context() as patch:
        stop_at(patch, 2, KeyboardInterrupt)
        refusal(model, tmp_path / "out", device="cuda", save_every=0)
    assert run(model, tmp_path / "out", "--resume", device="cuda")["resumed_from"] == 2
    assert contents(tmp_path / "out")[ADAPTER] == contents(tmp_path / "whole")[ADAPTER]
