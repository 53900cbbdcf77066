"""Keeps what is slow to compute at every start. A folder that is gone, damaged or read-only costs only time.

Some entries are code. A digest shows damage, but anyone can compute one, so what others could write is not read.
"""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from platformdirs.unix import Unix

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder(kind: str) -> Path:
    """Raises OSError if it cannot be made, and RuntimeError for a user with no home or a folder that is not safe."""
    root = Unix("tilewright").user_cache_path
    for folder in (root, root / kind):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_trusted(folder.stat(), stat.S_IWOTH)
    return root / kind


def read(kind: str, *key: str) -> bytes:
    """What was last written under `key`, or nothing."""
    with contextlib.suppress(OSError, RuntimeError), _path(kind, key).open("rb") as file:
        # The open file is checked too, since the folder may have been swapped by now.
        _require_trusted(os.fstat(file.fileno()), stat.S_IWGRP | stat.S_IWOTH)
        digest, data = file.read(_DIGEST_BYTES), file.read()
        if digest == _digest(key, data):
            return data
    return b""


def write(data: bytes, kind: str, *key: str) -> None:
    """This need not be atomic: half an entry fails its digest."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(kind, key)
        path.unlink(missing_ok=True)
        path.touch(mode=0o600, exist_ok=False)
        path.write_bytes(_digest(key, data) + data)


def _path(kind: str, key: tuple[str, ...]) -> Path:
    return cache_folder(kind) / _digest(key, b"").hex()


def _digest(key: tuple[str, ...], data: bytes) -> bytes:
    return hashlib.sha256(ascii(key).encode() + data).digest()


def _require_trusted(status: os.stat_result, refused_modes: int) -> None:
    """It must be this user's or root's. Windows reports neither owners nor such modes."""
    if hasattr(os, "geteuid") and (status.st_uid not in (0, os.geteuid()) or status.st_mode & refused_modes):
        raise RuntimeError("other users can write to the cache")
