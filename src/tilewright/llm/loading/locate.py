"""Turns a path or a hub name into a folder of safetensors or a GGUF file, on this machine."""

import os
from pathlib import Path

from tilewright.errors import FileFormatError
from tilewright.llm.loading.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tilewright.llm.loading.gguf.header import MAGIC
from tilewright.llm.loading.gguf.parts import is_gguf_name, only_model, tagged_model
from tilewright.llm.loading.hub import fetch, fetch_adapter
from tilewright.llm.loading.hub_names import read_hub_name
from tilewright.llm.loading.safetensors import CONFIG_FILE, INDEX_FILE, SINGLE_FILE


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A path that exists wins over a hub name."""
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"load: revision must be text, got {type(revision).__name__}")
    text = os.fspath(source)
    if found := _local(text):
        if revision is not None:
            raise ValueError(f"{text} is on this machine, and only a model on the hub has a revision")
        return found
    # A GGUF that is missing from a folder here is not looked for on the hub.
    is_file, parent = is_gguf_name(text), os.path.dirname(text)  # noqa: PTH120 - Path's own gives "." for none
    is_mislaid = is_file and os.path.isdir(parent) and ":" not in text  # noqa: PTH112 - Path raises for a long name
    if isinstance(source, str) and not is_mislaid and (name := read_hub_name(source, revision)):
        return fetch(name)
    kind, example = ("file", "owner/repo/file.gguf") if is_file else ("folder", "owner/model")
    raise FileNotFoundError(f"{text!r} is neither a {kind} nor a hub name such as {example!r}")


def locate_adapter(source: str | os.PathLike[str]) -> Path:
    """A PEFT folder."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an adapter is a folder or a hub name, got {type(source).__name__}")
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path's own raises on an unknown user
    if text and os.path.exists(path):  # noqa: PTH110 - Path raises for a long name
        folder = path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path
        if not (folder / ADAPTER_CONFIG).exists():
            raise FileFormatError(path, f"an adapter must be a PEFT folder, with {ADAPTER_CONFIG} in it")
        return folder
    if isinstance(source, str) and (name := read_hub_name(source, None)):
        return fetch_adapter(name)
    raise FileNotFoundError(f"{text!r} is neither a folder nor a hub name such as 'owner/adapter'")


def _local(source: str) -> Path | None:
    text = os.path.expanduser(source)  # noqa: PTH111 - Path's own raises on an unknown user
    path, (folder, _, tag) = Path(text), text.rpartition(":")
    if text and path.is_dir():
        return _in_folder(path)
    if path.is_file():
        if path.name in (CONFIG_FILE, SINGLE_FILE, INDEX_FILE, ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            return path.parent
        if is_gguf_name(path.name) or _starts_as_gguf(path):
            return path
        raise FileFormatError(path, f"this is not a GGUF file; give one, or the folder that holds {CONFIG_FILE}")
    if folder and tag[:1].isalnum() and Path(folder).is_dir():
        return Path(folder, tagged_model(folder, (path.name for path in Path(folder).iterdir()), tag))
    return None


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
