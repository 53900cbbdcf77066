"""Downloads only the files that a model needs, and falls back on a complete cached copy."""

import glob
import os
import time
from pathlib import Path
from typing import Any

from tilewright.errors import FileFormatError
from tilewright.llm.loading.config_file import read_config
from tilewright.llm.loading.gguf.parts import model_names, only_model, part_names
from tilewright.llm.loading.safetensors import (
    CONFIG_FILE,
    INDEX_FILE,
    PICKLE_ADVICE,
    PICKLE_SUFFIXES,
    SINGLE_FILE,
    refuse_adapter,
    shard_names,
)

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
)
_HUB_SECONDS = 10
# The client retries its downloads after these statuses, but not its listing.
_BUSY_STATUSES, _RETRY_SECONDS = (408, 429, 500, 502, 503, 504), (1, 2, 4)


class _Repository:
    """Its files at one commit."""

    def __init__(self, name: str) -> None:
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
        """Makes this commit the cached one. It comes last, so that an interrupted update spoils nothing."""
        if _cached(self.name, file) != self.fetch(file):
            self._download(file, None)

    def _download(self, file: str, revision: str | None) -> Path:
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=revision))
        except Exception as error:
            raise _explained(self.name, error) from error


def _listing(name: str) -> Any:
    import huggingface_hub

    waits = list(_RETRY_SECONDS)
    while True:
        try:
            return huggingface_hub.model_info(name, timeout=_HUB_SECONDS)
        # Each release of the client has its own HTTP library, whose errors share no base with anything else.
        except Exception as error:
            if not waits or _status(error) not in _BUSY_STATUSES:
                raise _explained(name, error) from error
        time.sleep(waits.pop(0))


def fetch_repository(name: str) -> Path:
    """Its folder, or its GGUF if that is the only model that it has."""
    try:
        repository = _Repository(name)
    except OSError:
        if (config := _cached(name, CONFIG_FILE)) and _has_weights(config.parent):
            return config.parent
        if found := _cached_gguf(name, "**/*.gguf"):
            return found
        raise
    files = repository.files
    has_safetensors = files & {SINGLE_FILE, INDEX_FILE}
    if not has_safetensors and (file := only_model(name, files)):
        return _fetch_parts(repository, file)
    refuse_adapter(name, files)
    if CONFIG_FILE not in files:
        raise FileFormatError(name, f"this repository has no {CONFIG_FILE}")
    config = repository.fetch(CONFIG_FILE)
    # What cannot run is refused before its weights are fetched.
    read_config(config)
    if not has_safetensors:
        is_pickled = any(file.endswith(PICKLE_SUFFIXES) for file in files)
        raise FileFormatError(name, PICKLE_ADVICE if is_pickled else "this repository has no safetensors weights")
    weights = [SINGLE_FILE] if SINGLE_FILE in files else shard_names(repository.fetch(INDEX_FILE))
    for file in (*filter(files.__contains__, _SMALL_FILES), *weights):
        repository.fetch(file)
    repository.keep(CONFIG_FILE)
    return config.parent


def fetch_gguf(name: str, file: str) -> Path:
    try:
        repository = _Repository(name)
    except OSError:
        if found := _cached_gguf(name, glob.escape(file)):
            return found
        raise
    return _fetch_parts(repository, file)


def _fetch_parts(repository: _Repository, file: str) -> Path:
    parts = part_names(file)
    if missing := [part for part in parts if part not in repository.files]:
        offered = ", ".join(model_names(repository.files)) or "none"
        raise FileNotFoundError(f"{repository.name} has no file {missing[0]}; its GGUF models: {offered}")
    first, *_ = map(repository.fetch, parts)
    return first


def _cached(name: str, file: str) -> Path | None:
    """The file at the commit that was last kept."""
    try:
        path = _cache_of(name) / "snapshots" / (_cache_of(name) / "refs" / "main").read_text() / file
    except (OSError, ValueError):
        return None
    return path if os.path.isfile(path) else None  # noqa: PTH113 - Path raises for a name that is too long


def _cache_of(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _cached_gguf(name: str, pattern: str) -> Path | None:
    """The newest complete copy, if only one model matches. Each file of a repository may be from another commit."""
    found = [
        path
        for path in _cache_of(name).glob(f"snapshots/*/{pattern}")
        if model_names([path.name]) and all(path.with_name(part).is_file() for part in part_names(path.name))
    ]
    is_one_model = len(model_names(path.name for path in found)) == 1
    return max(found, key=lambda path: path.lstat().st_mtime) if is_one_model else None


def _has_weights(folder: Path) -> bool:
    if (folder / INDEX_FILE).is_file() and all((folder / name).is_file() for name in shard_names(folder / INDEX_FILE)):
        return True
    return (folder / SINGLE_FILE).is_file()


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explained(name: str, error: Exception) -> OSError:
    from huggingface_hub import errors

    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(f"{name} is gated: accept its licence on the hub, then run `hf auth login`")
    if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
        return FileNotFoundError(
            f"{name} is neither a folder nor a model that the hub offers; for a private one, run `hf auth login`"
        )
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
        return OSError(f"{name} cannot be saved to the cache: {reason}")
    return _unreachable(name, reason)


def _unreachable(name: str, reason: str) -> ConnectionError:
    return ConnectionError(f"the hub cannot be reached ({reason}), and there is no complete cached copy of {name}")
