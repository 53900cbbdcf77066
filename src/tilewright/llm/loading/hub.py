"""Downloads only the files that a model needs, and falls back on a complete cached copy."""

import contextlib
import os
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tilewright.errors import FileFormatError
from tilewright.llm.loading.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig
from tilewright.llm.loading.config_file import read_config
from tilewright.llm.loading.gguf.parts import model_names, only_model, part_names, tagged_model
from tilewright.llm.loading.hub_names import HubName
from tilewright.llm.loading.quantized.schemes import MODELOPT_FILE
from tilewright.llm.loading.safetensors import (
    CONFIG_FILE,
    INDEX_FILE,
    PICKLE_ADVICE,
    PICKLE_SUFFIXES,
    SINGLE_FILE,
    shard_names,
)

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
)
_TEMPLATE_FILES = [name for name in _SMALL_FILES if "template" in name or name == "tokenizer_config.json"]
_HUB_SECONDS = 10
# The client retries its downloads after these statuses, but not its listing.
_BUSY_STATUSES, _RETRY_SECONDS = (408, 429, 500, 502, 503, 504), (1, 2, 4)
# In a repository's cache, this marks each GGUF that was only fetched by `revision`. It never stands in for main's.
_PINNED = "tilewright-pinned"


class _Repository:
    """Its files at one commit."""

    def __init__(self, name: HubName) -> None:
        import huggingface_hub.constants

        # The client would say so too, after a third of a second of imports.
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise _unreachable(name, "HF_HUB_OFFLINE is set")
        listing = _listing(name)
        self.name, self._commit = name, listing.sha
        self.files = {file.rfilename for file in listing.siblings or ()}

    def fetch(self, file: str) -> Path:
        return self._download(file, self._commit)

    def keep(self, file: str) -> None:
        """Makes this commit the revision's cached one. It comes last, so that an interrupted update spoils nothing."""
        if _snapshot(self.name) != _cache_of(self.name) / "snapshots" / self._commit:
            self._download(file, self.name.revision)

    def _download(self, file: str, revision: str | None) -> Path:
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self.name.repository, file, revision=revision))
        except Exception as error:
            raise _explained(self.name, error) from error

    def mark_pinned(self, file: str) -> None:
        cache = _cache_of(self.name)
        mark = cache / _PINNED / self._commit / file
        # If the cache cannot be written, a download will say so.
        with contextlib.suppress(OSError):
            if self.name.revision is None:
                mark.unlink()
            elif not (cache / "snapshots" / self._commit / file).exists():
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def _listing(name: HubName) -> Any:
    import huggingface_hub

    waits = list(_RETRY_SECONDS)
    while True:
        try:
            return huggingface_hub.model_info(name.repository, revision=name.revision, timeout=_HUB_SECONDS)
        # Each release of the client has its own HTTP library, whose errors share no base with anything else.
        except Exception as error:
            if not waits or _status(error) not in _BUSY_STATUSES:
                raise _explained(name, error) from error
        time.sleep(waits.pop(0))


def fetch(name: HubName) -> Path:
    """The GGUF that `name` picks. If it picks none, the folder of safetensors, or else the only GGUF."""
    is_whole = not (name.file or name.folder or name.tag)
    try:
        repository = _Repository(name)
    except OSError:
        if is_whole and (folder := _snapshot(name)) and (folder / CONFIG_FILE).is_file() and _has_weights(folder):
            return folder
        if found := _cached_gguf(name) or (_cached_adapter(name) if is_whole else None):
            return found
        raise
    if (is_whole and repository.files & {SINGLE_FILE, INDEX_FILE}) or not (file := _gguf_of(name, repository.files)):
        return _fetch_folder(repository)
    return _fetch_gguf(repository, part_names(file))


def fetch_adapter(name: HubName) -> Path:
    """Its folder, which a URL may name within the repository."""
    if name.file or name.tag:
        raise ValueError(f"{name.file or name.tag} picks a GGUF, and an adapter must be a PEFT folder")
    try:
        repository = _Repository(name)
    except OSError:
        if found := _cached_adapter(name):
            return found
        raise
    folder = _fetch_adapter(repository)
    repository.keep(_within(name, ADAPTER_CONFIG))
    return folder


def _fetch_adapter(repository: _Repository) -> Path:
    name, files = repository.name, repository.files
    if _within(name, ADAPTER_CONFIG) not in files:
        raise FileFormatError(str(name), f"this repository has no {_within(name, ADAPTER_CONFIG)}")
    config = AdapterConfig(repository.fetch(_within(name, ADAPTER_CONFIG)))
    if _within(name, ADAPTER_WEIGHTS) not in files:
        is_pickled = _within(name, "adapter_model.bin") in files
        raise FileFormatError(str(name), PICKLE_ADVICE if is_pickled else f"this repository has no {ADAPTER_WEIGHTS}")
    for file in filter(files.__contains__, (_within(name, each) for each in (*_TEMPLATE_FILES, ADAPTER_WEIGHTS))):
        repository.fetch(file)
    return config.path.parent


def _cached_adapter(name: HubName) -> Path | None:
    snapshot = _snapshot(name)
    weights = snapshot and snapshot / _within(name, ADAPTER_WEIGHTS)
    return weights.parent if weights and weights.is_file() else None


def _within(name: HubName, file: str) -> str:
    return f"{name.folder}/{file}" if name.folder else file


def _fetch_gguf(repository: _Repository, parts: list[str]) -> Path:
    repository.mark_pinned(parts[0])
    first, *_ = map(repository.fetch, parts)
    if repository.name.revision:
        repository.keep(parts[0])
    return first


def _fetch_folder(repository: _Repository) -> Path:
    name, files = str(repository.name), repository.files
    if ADAPTER_CONFIG in files:
        folder = _fetch_adapter(repository)
        if not files & {SINGLE_FILE, INDEX_FILE}:
            repository.keep(ADAPTER_CONFIG)
            return folder
    if CONFIG_FILE not in files:
        raise FileFormatError(name, f"this repository has no {CONFIG_FILE}")
    config = repository.fetch(CONFIG_FILE)
    if MODELOPT_FILE in files:
        repository.fetch(MODELOPT_FILE)
    # What cannot run is refused before its weights are fetched.
    read_config(config)
    if not files & {SINGLE_FILE, INDEX_FILE}:
        is_pickled = any(file.endswith(PICKLE_SUFFIXES) for file in files)
        raise FileFormatError(name, PICKLE_ADVICE if is_pickled else "this repository has no safetensors weights")
    weights = [SINGLE_FILE] if SINGLE_FILE in files else shard_names(repository.fetch(INDEX_FILE))
    for file in (*filter(files.__contains__, _SMALL_FILES), *weights):
        repository.fetch(file)
    repository.keep(CONFIG_FILE)
    return config.parent


def _gguf_of(name: HubName, files: Collection[str]) -> str | None:
    """One of the model's files, if all are among `files`. None if there is no GGUF, and `name` asks for none."""
    if name.tag:
        file: str | None = tagged_model(name.repository, files, name.tag)
    elif name.folder:
        file = only_model(name.repository, (each for each in files if each.startswith(f"{name.folder}/")))
    else:
        file = name.file or only_model(name.repository, files)
    missing = [f"file {part}" for part in part_names(file) if part not in files] if file else []
    if missing or (name.folder and not file):
        what = missing[0] if missing else f"GGUF model in {name.folder}/"
        raise FileNotFoundError(f"{name} has no {what}; its GGUF models: {', '.join(model_names(files)) or 'none'}")
    return file


def _cache_of(name: HubName) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.repository.replace('/', '--')}")


def _snapshot(name: HubName) -> Path | None:
    """The folder of the commit that was last kept for this revision."""
    cache, revision = _cache_of(name), name.revision or "main"
    try:
        commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else (cache / "refs" / revision).read_text()
    except (OSError, ValueError):
        return None
    folder = cache / "snapshots" / commit
    return folder if os.path.isdir(folder) else None  # noqa: PTH112 - Path raises for a name that is too long


def _cached_gguf(name: HubName) -> Path | None:
    """The newest complete copy, if only one model matches. Each file of main may be from another commit."""
    cache, own = _cache_of(name), _snapshot(name)
    # Only first parts are marked, so only they count.
    firsts = {
        path: path.relative_to(folder).as_posix()
        for folder in cache.glob("snapshots/*")
        for path in folder.rglob("*")
        if folder == own or not (name.revision or (cache / _PINNED / path.relative_to(folder.parent)).is_file())
        if model_names([path.name]) == [path.name]
        if all(path.with_name(part).is_file() for part in part_names(path.name))
    }
    try:
        file = _gguf_of(name, {part for first in firsts.values() for part in part_names(first)})
    except (FileNotFoundError, FileFormatError):
        return None
    copies = [path for path in firsts if file and firsts[path] == part_names(file)[0]]
    return max(copies, key=lambda path: path.lstat().st_mtime, default=None)


def _has_weights(folder: Path) -> bool:
    if (folder / INDEX_FILE).is_file() and all((folder / name).is_file() for name in shard_names(folder / INDEX_FILE)):
        return True
    return (folder / SINGLE_FILE).is_file()


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explained(name: HubName, error: Exception) -> OSError:
    from huggingface_hub import errors

    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(f"{name.repository} is gated: accept its licence on the hub, then run `hf auth login`")
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(f"{name.repository} has no branch, tag or commit named {name.revision!r}")
    if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
        return FileNotFoundError(
            f"{name} is neither a folder nor a model that the hub offers; for a private one, run `hf auth login`"
        )
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
        return OSError(f"{name} cannot be saved to the cache: {reason}")
    return _unreachable(name, reason)


def _unreachable(name: HubName, reason: str) -> ConnectionError:
    return ConnectionError(f"the hub cannot be reached ({reason}), and there is no complete cached copy of {name}")
