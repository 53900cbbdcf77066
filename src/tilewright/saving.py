"""Locked, atomic and durable saves.

A save to NAME holds `.tilewright-KEY.lock` and writes into the folder `.tilewright-KEY`, both beside NAME, with KEY a
hash of NAME. It removes both when it ends. The system frees the lock of a killed process, which is how the next save
into that folder, under any name, tells an abandoned draft from a live one.
"""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

_PREFIX = ".tilewright-"
_OURS = re.compile(rf"({re.escape(_PREFIX)}[0-9a-f]{{32}})(\.lock)?")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which becomes `path` if the block ends well. A link is followed, and kept."""
    final = Path(os.path.realpath(path))
    if os.path.lexists(final) and not final.is_file():
        # The rename would destroy a pipe or a device.
        raise OSError(errno.EISDIR if final.is_dir() else errno.EINVAL, "This is not a plain file", str(path))
    if final.exists() and not os.access(final, os.W_OK):
        raise OSError(errno.EACCES, "The file is read-only", str(path))
    try:
        with drafting(final) as draft:
            draft.touch()
            # Some writers put a private file of their own in the draft's place.
            mode = (final if final.is_file() else draft).stat().st_mode
            yield draft
            commit(draft, final, mode)
    except OSError as error:
        # The user knows nothing of drafts and locks. An error about some other file keeps that file's name.
        if error.errno and (error.filename in (None, str(final.parent)) or _PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Waits for any other save to `path`, and yields a name for its draft, which is removed unless committed."""
    _remove_abandoned(path.parent)
    key = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]
    with _holding(path.with_name(_PREFIX + key), blocking=True) as workspace:
        # A folder, so that it also catches the temporary files of whatever writes the draft.
        workspace.mkdir(exist_ok=True)
        yield workspace / path.name


def commit(draft: Path, path: Path, mode: int | None = None) -> None:
    """Put `draft` in the place of `path`, so that a crash or a power cut leaves one or the other, whole."""
    with draft.open("rb+") as file:
        if mode is not None:
            draft.chmod(mode)
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some network file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


@contextmanager
def _holding(workspace: Path, blocking: bool) -> Iterator[Path]:
    lock = workspace.with_name(f"{workspace.name}.lock")
    with filelock.FileLock(lock, blocking=blocking):
        try:
            shutil.rmtree(workspace, ignore_errors=True)
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
            # Safe only while it is held: filelock tries again if the file that it has locked is gone.
            # Windows refuses, and there filelock removes the file itself.
            with suppress(OSError):
                lock.unlink()


def _remove_abandoned(folder: Path) -> None:
    try:
        names = {found[1] for entry in folder.iterdir() if (found := _OURS.fullmatch(entry.name))}
    except PermissionError:
        return  # A folder may be writable and not readable.
    for name in names:
        # A live save's lock times out at once, and another user's may not open.
        with suppress(OSError), _holding(folder / name, blocking=False):
            pass
