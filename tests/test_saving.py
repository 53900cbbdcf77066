"""Saves that race, fail or are killed."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilewright.saving import replacing

KILLED = """
import os, pathlib, signal, sys
from tilewright.saving import replacing

with replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    draft.with_name(".a-writers-own-draft").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def save(path, text="new"):
    with replacing(path) as draft:
        draft.write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["a", "b"])
def test_the_next_save_removes_what_a_killed_one_left_and_nothing_else(tmp_path, name):
    mine = dict.fromkeys(["a", "a.lock", ".a.lock", ".tilewright-notes", f".{'0' * 32}.png"], "old")
    for each, text in mine.items():
        (tmp_path / each).write_text(text)
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a"], timeout=120).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) > len(mine)
    save(tmp_path / name)
    assert contents(tmp_path) == mine | {name: "new"}


def test_a_live_draft_is_left_alone(tmp_path):
    with replacing(tmp_path / "a") as draft:
        draft.write_text("slow")
        save(tmp_path / "b")
    assert contents(tmp_path) == {"a": "slow", "b": "new"}


def test_saves_to_one_place_take_turns(tmp_path):
    def count(path):
        with replacing(path) as draft:
            draft.write_text(str(int(path.read_text()) + 1))

    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text("0")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, paths * 100))
    assert contents(tmp_path) == {"a": "100", "b": "100"}


def test_a_failure_names_its_own_file_and_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match="No space") as caught, replacing(tmp_path / "a"), replacing(tmp_path / "b"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert caught.value.filename == str(tmp_path / "b")
    with pytest.raises(FileNotFoundError, match="absent/a"):
        save(tmp_path / "absent" / "a")
    assert not contents(tmp_path)


def test_a_link_is_followed_and_the_longest_name_works(tmp_path):
    (tmp_path / "link").symlink_to("n" * 255)
    save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and contents(tmp_path) == {"link": "new", "n" * 255: "new"}


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_file_is_kept(tmp_path):
    save(tmp_path / "a", "old")
    (tmp_path / "a").chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        save(tmp_path / "a")
    assert contents(tmp_path) == {"a": "old"}


def test_the_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, (tmp_path / "a").exists())))
    save(tmp_path / "a")
    assert synced == [((tmp_path / "a").stat().st_ino, False), (tmp_path.stat().st_ino, True)]
