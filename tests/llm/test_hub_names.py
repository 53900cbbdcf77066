"""Hub names as people paste them, against a hub on a local port."""

import shutil
import subprocess
import sys

import mock_hub
import pytest
from checkpoints import edit_json
from gguf_files import convert

import tilewright as tw
from tilewright.llm.loading.hub_names import HubName, read_hub_name

SITE = "https://huggingface.co"
# The hub's client reads its address as it is imported, so these need a process of their own.
FIND_EACH = """
import sys, tilewright as tw
from tilewright.llm.loading.locate import locate
for argument in sys.argv[1:]:
    source, _, revision = argument.partition(" ")
    try:
        path = locate(source, revision or None)
        print(tw.load(source, revision=revision or None, device="cpu").context if path.is_dir() else path.read_text())
    except (OSError, ValueError) as error:
        print(error)
"""


def find_each(*sources):
    """A GGUF gives its text, and a folder its model's context."""
    done = subprocess.run([sys.executable, "-c", FIND_EACH, *sources], capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def write(folder, *names, saying=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(saying or name)
    return folder


@pytest.fixture
def hub(tmp_path):
    with mock_hub.serving(tmp_path / "main", tmp_path / "home") as server:
        yield server


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ("a/b", {}),
        ("a/b:latest", {}),
        ("a/b:Q4_K_M", {"tag": "Q4_K_M"}),
        ("a/b:m.gguf", {"file": "m.gguf"}),
        ("a/b/q/m.gguf", {"file": "q/m.gguf"}),
        ("hf.co/a/b", {}),
        ("hf.co/a/b:UD-Q4_K_XL", {"tag": "UD-Q4_K_XL"}),
        ("huggingface.co/a/b/m.gguf", {"file": "m.gguf"}),
        ("HTTP://www.HuggingFace.co/a/b/?library=transformers#usage", {}),
        (f"{SITE}/a/b/tree/main", {}),
        (f"{SITE}/a/b/tree/v1.0/", {"revision": "v1.0"}),
        (f"{SITE}/a/b/tree/refs%2Fpr%2F7", {"revision": "refs/pr/7"}),
        (f"{SITE}/a/b/tree/main/Q8_0", {"folder": "Q8_0"}),
        (f"{SITE}/a/b/commit/0123abc", {"revision": "0123abc"}),
        (f"{SITE}/a/b/blob/v2/config.json", {"revision": "v2"}),
        (f"{SITE}/a/b/blob/refs/pr/7/m.gguf", {"revision": "refs/pr/7", "file": "m.gguf"}),
        (f"{SITE}/a/b/resolve/main/q/m%2B%201.gguf?download=true", {"file": "q/m+ 1.gguf"}),
        (f"{SITE}/a/b?show_file_info=m.gguf", {"file": "m.gguf"}),
    ],
)
def test_forms(source, fields):
    assert read_hub_name(source, None) == HubName("a/b", **fields)


@pytest.mark.parametrize(
    ("source", "revision", "cause"),
    [
        ("https://huggingface.co.example.invalid/a/b", None, "^huggingface.co.example.invalid is not the hub"),
        ("https://huggingface.co@example.invalid/a/b", None, "^example.invalid is not the hub"),
        (f"{SITE}/datasets/a", None, "not the page of a model"),
        (f"{SITE}/datasets/a/b/blob/main/m.gguf", None, "not the page of a model"),
        (f"{SITE}/a/b/discussions/3", None, "not the page of a model"),
        (f"{SITE}/a/b/blob/main/fp8/model.safetensors", None, "not a GGUF file; .* give a/b"),
        (f"{SITE}/a/b/tree/main", "v2", "names the revision 'main', and revision is 'v2'"),
        (f"{SITE}/a/b/tree/..%2F..", None, "not the name of a branch"),
        ("a/b", "", "not the name of a branch"),
    ],
)
def test_mistakes(source, revision, cause):
    with pytest.raises(ValueError, match=cause):
        read_hub_name(source, revision)


def test_a_tag_picks_one_model_or_lists_the_choices(hub):
    split = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    quants = "Q4_K", "Q4_K_M", "IQ4_K", "F16", "BF16", "Q2_K", "UD-Q2_K"
    write(hub.folder, *(f"m-{quant}.gguf" for quant in quants), *split, "mmproj-F16.gguf")
    other = mock_hub.MockHub(hub.folder)
    picked = {
        "tests/tiny:q4_k": "m-Q4_K.gguf",
        "hf.co/tests/tiny:F16": "m-F16.gguf",
        "tests/tiny:Q8_0": split[0],
        f"{SITE}/tests/tiny/tree/main/Q8_0": split[0],
        f"{hub.url}/tests/tiny/resolve/main/m-F16.gguf?download=true": "m-F16.gguf",
    }
    refused = "tests/tiny:Q2_K", "tests/tiny:Q5_0", f"{SITE}/tests/tiny/tree/main/fp8"
    *found, two, none, empty, elsewhere = find_each(
        *picked, *refused, f"{other.url}/tests/tiny/resolve/main/m-F16.gguf"
    )
    other.shutdown()
    assert found == list(picked.values()) and hub.sent.count("m-F16.gguf") == 1
    assert set(filter(None, hub.sent)) == {*found, *split}
    assert two.endswith("name one, as in tests/tiny/m-Q2_K.gguf: m-Q2_K.gguf, m-UD-Q2_K.gguf")
    assert none.startswith(f"tests/tiny has no GGUF in Q5_0; its GGUF models: {split[0]}, m-BF16.gguf, m-F16.gguf")
    assert empty.startswith("tests/tiny has no GGUF model in fp8/; its GGUF models: ")
    assert "is not the hub" in elsewhere and not other.asked

    hub.is_down = True
    *found, absent = find_each(*picked, "tests/tiny:Q4_K_M")
    assert found == list(picked.values()) and "no complete cached copy" in absent


def test_a_revision_never_stands_in_for_another(hub, tiny_llama, tmp_path):
    write(shutil.copytree(tiny_llama, hub.folder), "m-Q8_0.gguf", saying="new")
    old = write(shutil.copytree(tiny_llama, tmp_path / "old"), "m-Q8_0.gguf", "m-Q4_0.gguf", saying="old")
    edit_json(old / "config.json", max_position_embeddings=64)
    hub.revisions["refs/pr/1"] = "b" * 40, old
    expected = {
        "tests/tiny": "512",
        "tests/tiny:Q8_0": "new",
        "tests/tiny:Q8_0 refs/pr/1": "old",
        "tests/tiny:Q4_0 refs/pr/1": "old",
        f"{SITE}/tests/tiny/tree/refs%2Fpr%2F1": "64",
        f"tests/tiny {'b' * 40}": "64",
    }
    absent = "tests/tiny has no branch, tag or commit named 'v9'"
    assert find_each(*expected, "tests/tiny v9") == [*expected.values(), absent]

    hub.is_down = True
    *found, unknown, only_old = find_each(*expected, "tests/tiny v9", "tests/tiny:Q4_0")
    assert found == list(expected.values())
    assert unknown.endswith("no complete cached copy of tests/tiny at v9") and "no complete cached copy" in only_old


def test_a_path_that_exists_wins(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tilewright.llm.loading.locate.fetch", lambda name: pytest.fail(f"{name} was fetched"))
    for name in ("hf.co/a/b", "a/b:Q4_0", "a/b"):
        shutil.copytree(tiny_llama, name)
    edit_json(tmp_path / "a/b:Q4_0/config.json", max_position_embeddings=64)
    convert(tiny_llama, tmp_path / "a/b/m-F32.gguf")
    assert [tw.load(name, device="cpu").context for name in ("hf.co/a/b", "a/b:Q4_0", "a/b:f32")] == [512, 64, 512]
    with pytest.raises(FileNotFoundError, match=r"a/b has no GGUF in Q8_0; its GGUF models: m-F32\.gguf"):
        tw.load("a/b:Q8_0")
    with pytest.raises(ValueError, match="only a model on the hub has a revision"):
        tw.load("a/b", revision="v1")
