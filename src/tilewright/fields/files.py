"""Opening a user's file with a plain message, and replacing one without ever leaving half of it."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilewright.errors import FileFormatError


def read_start(path: Path, count: int) -> bytes:
    """At most `count` bytes, and at least one."""
    try:
        with path.open("rb") as file:
            start = file.read(count)
    except FileNotFoundError:
        raise FileFormatError(path, "the file is missing") from None
    except OSError as error:
        raise FileFormatError(path, f"the file cannot be read: {error.strerror}") from None
    if not start:
        raise FileFormatError(path, "the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise FileFormatError(path, "this is only a Git LFS pointer; run `git lfs pull` in its folder")
    return start


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which becomes `path` if the block ends well."""
    final = path.resolve()
    if final.exists() and not final.is_file():
        # The rename would destroy a pipe or a device.
        cause = errno.EISDIR if final.is_dir() else errno.EINVAL
        raise OSError(cause, "This is not a plain file", str(path))
    draft = final.with_name(f".{uuid.uuid4().hex}{final.suffix}")
    try:
        draft.touch()
        # Some writers put a private file of their own in the draft's place.
        mode = (final if final.is_file() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(final)
    except OSError as error:
        raise (OSError(error.errno, error.strerror, str(path)) if error.errno else error) from None
    finally:
        if draft.exists():
            draft.unlink()
