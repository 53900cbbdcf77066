"""The command line, as a process."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import mock_hub
import pytest
from checkpoints import edit_json

import tilewright as tw
from tilewright.bench import Result

QUESTION = [{"role": "user", "content": "Why?"}]


def start(*arguments, stdin=subprocess.DEVNULL, **environment):
    command = [sys.executable, "-m", "tilewright", *map(str, arguments)]
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background job ignores Ctrl-C, and hands that on.
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    environment = os.environ | {"TILEWRIGHT_DEVICE": "cpu"} | environment
    return subprocess.Popen(command, env=environment, preexec_fn=hear_ctrl_c, **pipes)


def finish(process, typed=""):
    try:
        out, err = process.communicate(typed.encode(), timeout=120)
    finally:
        process.kill()
    return process.returncode, out.decode(), err.decode()


def run(*arguments, typed="", **environment):
    return finish(start(*arguments, stdin=subprocess.PIPE, **environment), typed)


def assert_mistake(outcome, cause):
    status, out, err = outcome
    assert status != 0 and out == "" and cause in err and len(err.splitlines()) <= 2, outcome


@pytest.fixture(scope="module")
def model(tiny_llama):
    return tw.load(tiny_llama, device="cpu")


@pytest.fixture
def hub(folder, tmp_path):
    with mock_hub.serving(folder, tmp_path / "home") as server:
        yield server


def test_generate_streams_to_stdout_and_reports_on_stderr(tiny_llama, model):
    status, out, err = run("generate", "--model", tiny_llama, "--max-tokens", 9, typed="Why?\r\n")
    assert (status, out) == (0, model.generate(QUESTION, max_tokens=9).text + "\n")
    assert "reply 9 tokens" in err


def test_generate_raw_as_json(tiny_llama, model):
    result = json.loads(run("generate", "Why?", "--model", tiny_llama, "--raw", "--json", "--max-tokens", 5)[1])
    expected = model.generate("Why?", max_tokens=5)
    assert [result[key] for key in ("text", "tokens", "finish_reason")] == [expected.text, expected.tokens, "length"]
    assert result["device"] == "cpu" and result["prefill_tokens_per_s"] > 0 and result["decode_tokens_per_s"] > 0


def test_chat_remembers_until_it_is_reset(tiny_llama, model):
    first = model.generate(QUESTION, max_tokens=4).text
    second = model.generate([*QUESTION, {"role": "assistant", "content": first}, *QUESTION], max_tokens=4).text
    status, out, _ = run("chat", "--model", tiny_llama, "--max-tokens", 4, typed="Why?\n\nWhy?\n/reset\nWhy?\n")
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "tpu"], "unknown device 'tpu'; this machine has"),
        (["--context", 8], "tokens, and the context holds 8"),
        (["--dtype", "int8"], "unknown dtype 'int8'"),
        (["--model", "~nobody-at-all/model"], "neither a folder nor a hub name"),
        (["--max-tokens", "many"], "--max-tokens"),
        (["--model", "./no/such/folder"], "neither a folder nor a hub name"),
    ],
)
def test_mistakes(tiny_llama, arguments, cause):
    assert_mistake(run("generate", "Why?", "--model", tiny_llama, *arguments), cause)


def test_a_silent_pipe_is_waited_for_with_a_notice(tiny_llama, model):
    process = start("generate", "Why?", "--model", tiny_llama, "--max-tokens", 9, stdin=subprocess.PIPE)
    assert b"</dev/null" in process.stderr.readline()
    expected = model.generate([{"role": "user", "content": "Late\n\nWhy?"}], max_tokens=9).text
    assert finish(process, "Late\n")[:2] == (0, expected + "\n")


@pytest.mark.parametrize("arguments", [["generate"], ["chat"], ["perplexity", "-"]])
def test_a_huge_stdin_is_refused_before_its_end(tiny_llama, tmp_path, arguments):
    (path := tmp_path / "huge.txt").write_bytes(b"</s>" * (15 << 20))
    with path.open("rb") as file:
        assert_mistake(finish(start(*arguments, "--model", tiny_llama, stdin=file)), "is past the limit of 16 MiB")
        assert file.tell() < 17 << 20
    path.unlink()


def test_under_nohup_and_an_ascii_locale(tiny_llama, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps({"enum": ["Köln"]}))
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    with Path(os.devnull).open("wb") as stdin:
        status, out, _ = finish(
            start("generate", "Where?", "-m", tiny_llama, "--schema", schema, stdin=stdin, **ascii_locale)
        )
    assert (status, json.loads(out)) == (0, "Köln")


def test_damaged_weights(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:9000])
    assert_mistake(run("generate", "Why?", "--model", folder), "model.safetensors: the file is cut short")


def test_ctrl_c_during_a_reply(folder):
    edit_json(folder / "config.json", max_position_embeddings=10**6)
    edit_json(folder / "generation_config.json", eos_token_id=[])
    edit_json(folder / "tokenizer_config.json", "eos_token")
    process = start("generate", "Why?", "--model", folder, "--raw", "--max-tokens", 10**5)
    assert process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    status, _, err = finish(process)
    assert status == 130 and "Traceback" not in err


def interrupt_download(hub, arguments):
    """Leaves the hub down."""
    hub.is_down, hub.stalls = False, True
    hub.has_stalled.clear()
    process = start(*arguments)
    assert hub.has_stalled.wait(120)
    process.send_signal(signal.SIGINT)
    status, _, err = finish(process)
    assert status == 130 and "Traceback" not in err
    hub.is_down, hub.stalls = True, False


def test_an_interrupted_download_resumes_and_a_finished_one_needs_no_network(hub, model):
    arguments = "generate", "Why?", "--model", mock_hub.NAME, "--max-tokens", 3
    answer = model.generate(QUESTION, max_tokens=3).text + "\n"
    hub.is_down = True
    assert_mistake(run(*arguments), "there is no complete cached copy of tests/tiny")
    interrupt_download(hub, arguments)
    assert_mistake(run(*arguments), "no complete cached copy")
    for hub.is_down in (False, True):
        assert run(*arguments)[:2] == (0, answer)

    hub.commit = "b" * 40
    (hub.folder / "model.safetensors").write_bytes(b"an update" * 1000)
    interrupt_download(hub, arguments)
    assert run(*arguments)[:2] == (0, answer)


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    assert_mistake(run("generate", "Why?", "--model", mock_hub.NAME), "unknown architecture 'mamba'")
    assert "config.json" in hub.sent and "model.safetensors" not in hub.sent
    assert_mistake(run("generate", "Why?", "--model", "tests/absent"), "neither a folder nor a model")


def test_devices_and_check():
    assert [line.split()[0] for line in run("devices")[1].splitlines()] == [info.name for info in tw.devices()]
    assert run("check", "scaled", "--device", "webgpu")[:2] == (0, "scaled            4 of 4 passed\n")
    assert_mistake(run("check", "softmax"), "unknown op 'softmax'; choose from adam_step, add,")


def test_a_baseline_that_fails_is_reported_in_one_plain_line():
    def refuse():
        raise RuntimeError("\nno kernel for this shape\nand a long trace")

    result = Result("op", "name", None)
    result.time_baseline("theirs", refuse)
    assert result.timings["theirs"].problem == "RuntimeError: no kernel for this shape"


def test_bench_reports_and_plots(tmp_path):
    chart = tmp_path / "chart.png"
    status, out, _ = run("bench", "rms_norm", "--match", "wall time", "--json", "--plot", chart)
    (result,) = json.loads(out)["results"]
    assert status == 0 and result["timings"]["Tilewright"]["seconds"] > 0
    assert chart.read_bytes().startswith(b"\x89PNG") and list(tmp_path.iterdir()) == [chart]
    assert_mistake(run("bench", "--plot", tmp_path / "absent" / "chart.png"), "there is no folder")
