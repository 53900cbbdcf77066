"""Turns a path or a hub name into a folder of safetensors or a GGUF file, on this machine."""

import os
import re
from pathlib import Path

from tilewright.errors import FileFormatError
from tilewright.llm.loading.gguf.header import MAGIC
from tilewright.llm.loading.gguf.parts import is_gguf_name, only_model
from tilewright.llm.loading.hub import fetch_gguf, fetch_repository
from tilewright.llm.loading.safetensors import CONFIG_FILE, INDEX_FILE, SINGLE_FILE

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+)")


def locate(source: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's own raises on an unknown user
    if path.is_dir() and source != "":
        return _in_folder(path)
    if path.is_file():
        if path.name in (CONFIG_FILE, SINGLE_FILE, INDEX_FILE):
            return path.parent
        if is_gguf_name(path.name) or _starts_as_gguf(path):
            return path
        raise FileFormatError(path, f"this is not a GGUF file; give one, or the folder that holds {CONFIG_FILE}")
    if is_gguf_name(path.name):
        if isinstance(source, str) and not path.parent.is_dir() and (found := _HUB_FILE.fullmatch(source)):
            return fetch_gguf(found[1], found[2])
        raise FileNotFoundError(
            f"{os.fspath(source)!r} is neither a file nor a hub name such as 'owner/repo/file.gguf'"
        )
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"{os.fspath(source)!r} is neither a folder nor a hub name such as 'owner/model'")
    return fetch_repository(source)


def _in_folder(folder: Path) -> Path:
    """Safetensors come first. A GGUF often has a config.json beside it, and nothing else."""
    names = [path.name for path in folder.iterdir()]
    if SINGLE_FILE in names or INDEX_FILE in names:
        return folder
    return folder / (only_model(folder, names) or "")


def _starts_as_gguf(path: Path) -> bool:
    """Ollama names its files by their hash."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
