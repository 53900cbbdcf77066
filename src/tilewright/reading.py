"""Opening a user's file with a plain message."""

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


def require_content(path: Path) -> int:
    """The size of a plain file that is more than a placeholder. A pipe or a device might never end."""
    if path.exists() and not path.is_file():
        raise FileFormatError(path, "this is not a file")
    read_start(path, 64)
    return path.stat().st_size
