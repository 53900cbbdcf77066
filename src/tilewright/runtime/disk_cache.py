"""Keeps what is slow to compute at every start. A folder that is gone, damaged or read-only costs only time.

Some entries are code. A digest shows damage, but anyone can compute one, so what others could write is not read.
"""

import contextlib
import hashlib
import os
import stat
import threading
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder(kind: str) -> Path:
    """Raises RuntimeError for a user with no home, and for a folder that is another user's, or open to all."""
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # A relative one would be read from whichever folder the program is run in.
    folder = ((root if root.is_absolute() else Path.home() / ".cache") / "tilewright" / kind).absolute()
    with contextlib.suppress(OSError):
        if not _is_trusted(folder.stat(), stat.S_IWOTH):
            raise RuntimeError(f"other users can write to {folder}")
    return folder


def cached(kind: str, key: tuple[str, ...], make: Callable[[], bytes]) -> bytes:
    """What `make` returns, or returned in an earlier process. `key` must hold all that this depends on."""
    name = hashlib.sha256(ascii(key).encode()).hexdigest()
    with contextlib.suppress(OSError, RuntimeError), (cache_folder(kind) / name).open("rb") as file:
        # The open file is checked too, since the folder may have been swapped by now.
        stored = file.read() if _is_trusted(os.fstat(file.fileno()), stat.S_IWGRP | stat.S_IWOTH) else b""
        if stored == _sealed(name, data := stored[_DIGEST_BYTES:]):
            return data
    data = make()
    with contextlib.suppress(OSError, RuntimeError):
        _write(cache_folder(kind) / name, _sealed(name, data))
    return data


def _is_trusted(status: os.stat_result, refused_modes: int) -> bool:
    """Whether it is this user's or root's. Windows reports neither owners nor such modes."""
    return not hasattr(os, "geteuid") or (status.st_uid in (0, os.geteuid()) and not status.st_mode & refused_modes)


def _sealed(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest() + data


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        draft.touch(mode=0o644, exist_ok=False)
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
