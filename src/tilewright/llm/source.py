"""Turns a folder or a hub name into a folder, downloading only the files that a model needs."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from tilewright.errors import FileFormatError
from tilewright.llm.checkpoint import INDEX_FILE, PICKLE_ADVICE, PICKLE_SUFFIXES, SINGLE_FILE, shard_names

CONFIG_FILE = "config.json"
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_SECONDS = 10


def find_folder(source: str | os.PathLike[str], check_config: Callable[[Path], object]) -> Path:
    """`check_config` sees a hub model's config.json before any weights are fetched."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's own raises on an unknown user
    if path.suffix == ".gguf":
        raise FileFormatError(source, "GGUF files are not supported; use the model's safetensors checkpoint")
    if path.is_dir() and source != "":
        return path
    if path.is_file():
        if path.name in (CONFIG_FILE, SINGLE_FILE, INDEX_FILE):
            return path.parent
        raise FileFormatError(path, f"this is a file; give the folder that holds {CONFIG_FILE} and the weights")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"{os.fspath(source)!r} is neither a folder nor a hub name such as 'owner/model'")
    return _from_hub(source, check_config)


def _from_hub(name: str, check_config: Callable[[Path], object]) -> Path:
    import huggingface_hub as hub

    try:
        listing = hub.model_info(name, timeout=_HUB_SECONDS)
    # Each release of the client has its own HTTP library, whose errors share no base with anything else.
    except Exception as error:
        config = hub.try_to_load_from_cache(name, CONFIG_FILE)
        if isinstance(config, str) and _has_weights(Path(config).parent):
            return Path(config).parent
        raise _explained(name, error) from error

    def fetch(file: str, revision: str | None) -> Path:
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision))
        except Exception as error:
            raise _explained(name, error) from error

    files, commit = {file.rfilename for file in listing.siblings or ()}, listing.sha
    if CONFIG_FILE not in files:
        raise FileFormatError(name, f"this repository has no {CONFIG_FILE}")
    config_path = fetch(CONFIG_FILE, commit)
    check_config(config_path)
    if not files & {SINGLE_FILE, INDEX_FILE}:
        is_pickled = any(file.endswith(PICKLE_SUFFIXES) for file in files)
        raise FileFormatError(name, PICKLE_ADVICE if is_pickled else "this repository has no safetensors weights")
    weights = [SINGLE_FILE] if SINGLE_FILE in files else shard_names(fetch(INDEX_FILE, commit))
    for file in (*filter(files.__contains__, _SMALL_FILES), *weights):
        fetch(file, commit)
    # A fetch with no revision makes this commit the cached one. It comes last, so an interrupted update spoils nothing.
    fetch(CONFIG_FILE, None)
    return config_path.parent


def _has_weights(folder: Path) -> bool:
    if (folder / INDEX_FILE).is_file() and all((folder / name).is_file() for name in shard_names(folder / INDEX_FILE)):
        return True
    return (folder / SINGLE_FILE).is_file()


def _explained(name: str, error: Exception) -> Exception:
    from huggingface_hub import errors

    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(f"{name} is gated: accept its licence on the hub, then run `hf auth login`")
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return FileNotFoundError(
            f"{name} is neither a folder nor a model that the hub offers; for a private one, run `hf auth login`"
        )
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
        return OSError(f"{name} cannot be saved to the cache: {reason}")
    return ConnectionError(f"the hub cannot be reached ({reason}), and there is no complete cached copy of {name}")
