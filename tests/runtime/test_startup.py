"""What keeps a start short: the cache on disk, and importing no more than is needed."""

import os
import subprocess
import sys

import pytest

from tilewright.bench import soak, startup
from tilewright.bench.results import OURS
from tilewright.runtime.disk_cache import cache_folder, read, write
from tilewright.runtime.registry import get_device
from tilewright.runtime.shader import templates

SMALL = startup.SMOLLM2._replace(
    config=startup.SMOLLM2.config | {"num_hidden_layers": 1, "hidden_size": 72, "vocab_size": 400}
)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cache_folder("kind")


def test_each_key_has_its_value_in_a_private_folder(cache, tmp_path):
    write(b"1", "kind", "a", "b")
    write(b"2", "kind", "ab")
    assert [read("kind", *key) for key in (("a", "b"), ("ab",), ("a",))] == [b"1", b"2", b""]
    assert cache == tmp_path / "tilewright" / "kind" and cache.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_not_used_and_can_be_replaced(cache, damage):
    write(b"value", "kind", "key")
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert read("kind", "key") == b""
    write(b"again", "kind", "key")
    assert read("kind", "key") == b"again"


def test_a_cache_that_cannot_be_written_is_empty(cache):
    cache.rmdir()
    cache.write_text("a file, where the folder would be")
    write(b"value", "kind", "key")
    assert read("kind", "key") == b""


@pytest.mark.skipif(os.name != "posix", reason="it sets POSIX modes")
@pytest.mark.parametrize("opening", ["owner", "file", "folder"])
def test_an_entry_that_another_user_could_have_written_is_not_used(cache, opening, monkeypatch):
    write(b"planted", "kind", "key")
    (path,) = cache.iterdir()
    if opening == "owner" and os.geteuid() == 0:
        os.chown(path, 1234, -1)
    elif opening == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    else:
        (path if opening == "file" else cache).chmod(0o777)
    assert read("kind", "key") == b""


def test_an_entry_is_used_whatever_the_umask(cache):
    before = os.umask(0)
    try:
        write(b"value", "kind", "key")
        assert read("kind", "key") == b"value"
    finally:
        os.umask(before)


def test_the_cache_is_never_under_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", ".cache")
    assert not cache_folder("kind").is_relative_to(tmp_path)


def test_only_an_edited_template_is_compiled_again(cache, tmp_path, monkeypatch):
    for text, expected in ("{{ n + 1 }}", "4"), ("{{ n - 1 }}", "2"), ("{{ n + 1 }}", "4"):
        (tmp_path / "part.wgsl").write_text(text)
        (tmp_path / "whole.wgsl").write_text('#include "part.wgsl"')
        templates._environment.cache_clear()
        assert templates.preprocess(tmp_path / "whole.wgsl", tmp_path, {"n": 3}) == expected
    templates._environment.cache_clear()
    monkeypatch.setattr("jinja2.Environment.compile", pytest.fail)
    assert templates.preprocess(tmp_path / "whole.wgsl", tmp_path, {"n": 4}) == "5"


def test_generate_on_webgpu_imports_only_what_it_needs(tmp_path):
    startup.write_hub_cache(SMALL, tmp_path)
    # Opening it here has filled the cache.
    get_device("webgpu")
    command = "-X", "importtime", "-m", "tilewright", "generate", "Hi", "--model", "random/weights", "--max-tokens", "0"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1", "TILEWRIGHT_DEVICE": "webgpu"}
    done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    slow = {
        "torch",
        "pycparser",
        "rich",
        "numpy.f2py",
        "huggingface_hub.hf_api",
        "tilewright.bench",
        "tilewright.fields",
    }
    assert imported & {"wgpu", "wgpudawn"} and not slow & imported


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_an_import(module, tmp_path):
    (tmp_path / f"{module}.py").write_text("raise KeyboardInterrupt")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-m", "tilewright", "chat"], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_the_benchmark_times_to_the_first_output_and_reports_a_failure():
    seconds = startup.seconds_to_output(["-c", "import time; time.sleep(0.1); print(flush=True)"], os.environ)
    assert seconds > 0.1
    with pytest.raises(RuntimeError, match="failed with status 1: no model"):
        startup.seconds_to_output(["-c", "raise SystemExit('no model')"], os.environ)


def test_the_soak_shows_a_leak():
    def leak(_):
        kept = []
        while True:
            # So large a block is mapped afresh, whatever the allocator has to spare.
            kept.append(b"x" * (33 << 20))
            yield 1

    result = soak.measure(soak.Soak(5, "blocks", leak), get_device("cpu"), None, None)
    assert result.timings[OURS].seconds and result.memory["host at the end"] > result.memory["host after warm-up"] + 1e8
