"""A field's file: exact resumption, the version 1 sample, and every kind of damage."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tilewright as tw

SAMPLE = Path(__file__).parent / "samples" / "field_v1.safetensors"
X = np.float32([[0.25, 0.5], [0.9, 0.1], [0.4, 0.8]])
TARGET = np.float32([[1], [0], [-1]])


def test_version_1_loads_and_resumes():
    field = tw.Field.load(SAMPLE, "cpu")
    assert (field.in_dims, field.out_dims, field.steps, field.config["optimizer"]["otype"]) == (2, 1, 5, "Ema")
    np.testing.assert_allclose(field(X)[:, 0], [0.25859, 0.00391508, -0.341125], rtol=1e-4)
    field.step(X, TARGET)
    np.testing.assert_allclose(field(X)[:, 0], [0.375959, 0.00987022, -0.450065], rtol=1e-4)


@pytest.mark.parametrize("is_midway", [False, True])
def test_a_saved_field_resumes_bit_for_bit(tmp_path, is_midway):
    field = tw.Field.load(SAMPLE, "cpu")
    field.step(X, TARGET)
    if is_midway:
        field.backward(X, TARGET)
    field.save(str(tmp_path / "field"))
    resumed = tw.Field.load(str(tmp_path / "field"), device="cpu")
    for _ in range(4):
        assert resumed.step(X, TARGET) == field.step(X, TARGET)
    assert np.array_equal(resumed(X), field(X)) and np.array_equal(resumed.parameters, field.parameters)
    assert (resumed.steps, resumed.config) == (10, field.config)


def rewritten(change):
    def damage(_):
        with safetensors.safe_open(SAMPLE, "numpy") as file:
            metadata = file.metadata()
        arrays = safetensors.numpy.load_file(SAMPLE)
        change(arrays, metadata)
        return safetensors.numpy.save(arrays, metadata)

    return damage


def described(**entries):
    return rewritten(lambda _, metadata: metadata.update(entries))


HUGE = json.dumps({"encoding": {"otype": "HashGrid", "log2_hashmap_size": 24}})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"\x89PNG\r\n\x1a\n" + data[16:], "not a saved field"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: safetensors.numpy.save({"weight": np.ones(2)}), "not written by Field.save"),
        (described(version="2"), "version is '2'.*upgrade"),
        (described(steps="6"), "checksum"),
        (described(config='"/a/path.json"'), "description"),
        (described(config='{"loss": {"otype": "L9"}}'), "unknown otype 'L9'"),
        (described(config=HUGE), "'average' is missing, or does not belong"),
        (rewritten(lambda _, metadata: metadata.pop("in_dims")), "lacks 'in_dims'"),
        (rewritten(lambda arrays, _: arrays.pop("first_moments")), "'first_moments' is missing"),
        (rewritten(lambda arrays, _: arrays.update(steps=arrays["steps"][1:])), "'steps' is .*needs"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, damage, cause):
    (tmp_path / "bad").write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(tw.FileFormatError, match=f"bad: .*{cause}"):
        tw.Field.load(tmp_path / "bad", "cpu")


def test_a_path_that_is_no_file_is_named(tmp_path):
    for path, cause in ((tmp_path / "absent", "missing"), (tmp_path, "directory")):
        with pytest.raises(tw.FileFormatError, match=cause):
            tw.Field.load(path, "cpu")
    with pytest.raises(FileNotFoundError, match="absent/field"):
        tw.Field.load(SAMPLE, "cpu").save(tmp_path / "absent" / "field")


def test_saving_does_not_replace_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a plain file"):
        tw.Field.load(SAMPLE, "cpu").save(pipe)
    assert pipe.is_fifo()


def test_saving_replaces_a_file_whole_or_not_at_all(tmp_path, monkeypatch):
    field, path = tw.Field.load(SAMPLE, "cpu"), tmp_path / "field"
    path.write_bytes(b"older")
    path.chmod(0o640)
    field.save(path)
    saved = path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o640 and tw.Field.load(path, "cpu").steps == 5

    def interrupted(arrays, draft, metadata):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        field.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == saved


# The system kills it in the midst of safetensors' own write.
KILLED_SAVE = """
import resource, signal, sys
import tilewright as tw

field = tw.Field.load(sys.argv[1], "cpu")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
field.save(sys.argv[2])
"""


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    run = subprocess.run([sys.executable, "-B", "-c", KILLED_SAVE, SAMPLE, tmp_path / "first"], timeout=120)
    assert run.returncode == -signal.SIGXFSZ
    assert list(tmp_path.glob("*/first"))
    tw.Field.load(SAMPLE, "cpu").save(tmp_path / "second")
    assert list(tmp_path.iterdir()) == [tmp_path / "second"]


def test_a_full_disk_is_named_and_nothing_is_left(tmp_path):
    field, limits = tw.Field.load(SAMPLE, "cpu"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(OSError, match=r"field cannot be written: .*too large"):
            field.save(tmp_path / "field")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
