"""GGUF files from the command line, and from a hub on a local port."""

import os
import shutil
import subprocess
import sys

import mock_hub
import pytest
from gguf_files import convert
from loras import save_lora

import tilewright as tw

QUESTION = [{"role": "user", "content": "Why is the sky blue today?"}]
# The hub's client reads its address as it is imported, so these loads need a process of their own.
LOAD_EACH = """
import sys, tilewright as tw
for source in sys.argv[1:]:
    try:
        print(tw.load(source).generate([5, 6], max_tokens=3).tokens)
    except (OSError, tw.FileFormatError) as error:
        print(error)
"""


def python(*arguments, typed=""):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"TILEWRIGHT_DEVICE": "cpu"}
    return subprocess.run(command, env=environment, input=typed.encode(), capture_output=True, timeout=120, check=True)


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "repository").mkdir()
    with mock_hub.serving(tmp_path / "repository", tmp_path / "home") as server:
        yield server


def test_chat_with_a_gguf_that_is_quantised_as_it_loads(tiny_llama, tmp_path):
    path = convert(tiny_llama, tmp_path / "m.gguf")
    typed = QUESTION[0]["content"] + "\nWhy?"
    result = python("-m", "tilewright", "chat", "--model", path, "--quantize", "q4_0", "--max-tokens", 12, typed=typed)
    rounded, exact = (
        tw.load(tiny_llama, device="cpu", quantize=each).generate(QUESTION, max_tokens=12).text
        for each in ("q4_0", None)
    )
    assert result.stdout.decode().startswith(rounded + "\n") and rounded != exact
    assert result.stderr.count(b" cached) at ") == 1


def test_only_the_named_model_is_fetched_and_then_needs_no_network(hub, tiny_llama):
    (hub.folder / "split").mkdir()
    convert(tiny_llama, hub.folder / "split" / "m.gguf", split_max_tensors=12)
    convert(tiny_llama, hub.folder / "other.gguf")
    parts = [f"split/m-0000{number}-of-00002.gguf" for number in (1, 2)]
    reply = str(tw.load(tiny_llama, device="cpu").generate([5, 6], max_tokens=3).tokens)

    def load_each(*files):
        return python("-c", LOAD_EACH, *(mock_hub.NAME + file for file in files)).stdout.decode().splitlines()

    split, absent, unnamed = load_each(f"/{parts[1]}", "/absent.gguf", "")
    assert split == reply and [name for name in hub.sent if name.endswith(".gguf")] == parts
    assert absent == f"tests/tiny has no file absent.gguf; its GGUF models: other.gguf, {parts[0]}"
    assert "there are 2 GGUF models; name one, as in tests/tiny/other.gguf" in unnamed

    hub.is_down = True
    split, unnamed, other = load_each(f"/{parts[0]}", "", "/other.gguf")
    assert split == unnamed == reply and "no complete cached copy" in other


def test_a_busy_hub_is_asked_again(hub, tiny_llama):
    convert(tiny_llama, hub.folder / "m.gguf")
    hub.busy = [429, 503]
    reply = tw.load(tiny_llama, device="cpu").generate([5, 6], max_tokens=3).tokens
    assert python("-c", LOAD_EACH, mock_hub.NAME).stdout.decode().strip() == str(reply) and not hub.busy


def test_modelopts_settings_are_fetched_before_any_weights(hub, tiny_llama):
    shutil.copytree(tiny_llama, hub.folder, dirs_exist_ok=True)
    (hub.folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    assert b"unknown ModelOpt quantisation 'W4A8_AWQ'" in python("-c", LOAD_EACH, mock_hub.NAME).stdout
    assert "model.safetensors" not in hub.sent


def test_another_kind_of_adapter_on_the_hub_is_refused_before_any_weights_are_fetched(hub, tiny_llama):
    shutil.copytree(tiny_llama, hub.folder, dirs_exist_ok=True)
    (hub.folder / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    assert b"unknown kind of adapter 'IA3'" in python("-c", LOAD_EACH, mock_hub.NAME).stdout
    assert "model.safetensors" not in hub.sent


def test_an_adapter_on_the_hub_is_fetched_and_then_found_offline(hub, tiny_llama, monkeypatch):
    lora = save_lora(tiny_llama, hub.folder)
    expected = tw.load(tiny_llama, device="cpu", adapter=lora).generate([5, 6], max_tokens=3).tokens
    as_option = f"print(tw.load({str(tiny_llama)!r}, adapter=source).generate([5, 6], max_tokens=3).tokens)"
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        assert python("-c", LOAD_EACH + as_option, mock_hub.NAME).stdout.decode() == f"{expected}\n" * 2
    assert expected != tw.load(tiny_llama, device="cpu").generate([5, 6], max_tokens=3).tokens
