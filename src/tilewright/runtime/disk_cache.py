"""Keeps what is slow to compute at every start. A folder that is gone, damaged or read-only costs only time."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder(kind: str) -> Path:
    """Raises RuntimeError for a user with no home."""
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "tilewright", kind).absolute()


def cached(kind: str, key: tuple[str, ...], make: Callable[[], bytes]) -> bytes:
    """What `make` returns, or returned in an earlier process. `key` must hold all that this depends on."""
    name = hashlib.sha256(ascii(key).encode()).hexdigest()
    with contextlib.suppress(OSError, RuntimeError):
        stored = (cache_folder(kind) / name).read_bytes()
        if stored == _sealed(name, data := stored[_DIGEST_BYTES:]):
            return data
    data = make()
    with contextlib.suppress(OSError, RuntimeError):
        _write(cache_folder(kind) / name, _sealed(name, data))
    return data


def _sealed(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest() + data


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
