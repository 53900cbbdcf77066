"""A folder in torch.distributed.checkpoint's format, replaced by one rename and read without running any of its code.

`.metadata` is the index, followed by its SHA-256, which torch's own reader ignores. Each save puts its data in a new
subfolder, and renames its index into place last.
"""

import dataclasses
import hashlib
import io
import os
import pickle
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from tilewright.errors import FileFormatError
from tilewright.nn.ranks import Ranks

_INDEX = ".metadata"
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")
_ADMITTED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex",
        "TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING",
    },
}  # fmt: skip


def write(folder: Path, tensors: dict[str, torch.Tensor], ranks: Ranks) -> None:
    writer = _Writer(folder, ranks.gathered(f"data-{uuid.uuid4().hex}")[0])
    with _plain_errors(lambda cause: OSError(f"{folder} could not be written: {cause}")):
        dcp.save(tensors, storage_writer=writer, process_group=ranks.group, no_dist=ranks.is_alone)


class Stored:
    """The tensors in a folder. A rank reads what it needs with no help from the others."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._reader = _Reader(folder)
        self._entries = self._reader.index.state_dict_metadata

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self._entries if key.startswith(prefix)]

    def like(self, key: str) -> torch.Tensor:
        """A meta tensor of the stored shape and dtype."""
        entry = self._entries.get(key)
        # torch would unpickle any other kind of entry with no restriction.
        if not isinstance(entry, TensorStorageMetadata):
            raise FileFormatError(self.folder, f"it has no tensor {key}, so save_checkpoint did not write it")
        # torch leaves as they were the elements that no chunk covers.
        if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
            raise FileFormatError(self.folder, f"it has only a part of {key}")
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def require_shapes(self, targets: dict[str, torch.Tensor]) -> None:
        for key, target in targets.items():
            if (shape := self.like(key).shape) != target.shape:
                cause = f"{key} has shape {tuple(shape)} in the checkpoint and {tuple(target.shape)} here"
                raise FileFormatError(self.folder, cause)
            if target.is_meta:
                raise ValueError(f"{key} is on the meta device, and cannot be filled; call to_empty first")

    def read(self, key: str) -> torch.Tensor:
        tensor = torch.empty_like(self.like(key), device="cpu")
        self.read_into({key: tensor})
        return tensor

    def read_into(self, targets: dict[str, torch.Tensor]) -> None:
        self.require_shapes(targets)
        with _plain_errors(lambda _: FileFormatError(self.folder, "its data is damaged, or cannot be read")):
            dcp.load(targets, storage_reader=self._reader, no_dist=True)


@contextmanager
def _plain_errors(make_error: Callable[[str], Exception]) -> Iterator[None]:
    """torch's CheckpointException is no Exception, and its message is a page of tracebacks."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        if not isinstance(error, Exception):
            raise error from None
        raise make_error(str(error).partition("\n")[0]) from error


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, data_folder: str) -> None:
        self._data = folder / data_folder
        super().__init__(self._data)

    def finish(self, metadata: Metadata, results: list[list[Any]]) -> None:
        """Runs on one rank, once all have written and synced their data."""
        data, folder = self._data, self._data.parent
        super().finish(metadata, results)
        # Some releases of torch fill in a copy of `metadata`, and leave this one without its places.
        places = {written.index: written.storage_data for rank in results for written in rank}
        for name in {place.relative_path for place in places.values()}:
            if not (data / name).is_file():
                raise FileNotFoundError(f"{data / name} is missing: every rank must see the same folder")
        for place in places.values():
            place.relative_path = f"{data.name}/{place.relative_path}"
        with (data / _INDEX).open("wb") as file:
            # `storage_meta` is only the path of this save, which a checkpoint that is shared should not give away.
            index = pickle.dumps(dataclasses.replace(metadata, storage_data=places, storage_meta=None))
            file.write(index + hashlib.sha256(index).digest())
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(data)
        (data / _INDEX).replace(folder / _INDEX)
        _sync_folder(folder)
        for other in folder.iterdir():
            if other != data and _DATA_FOLDER.fullmatch(other.name):
                shutil.rmtree(other)


def _sync_folder(folder: Path) -> None:
    # Windows cannot open a folder.
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ADMITTED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which save_checkpoint never writes")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Reads the index at once, and checks that the data it points to is all there."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            signed = (folder / _INDEX).read_bytes()
            if hashlib.sha256(signed[:-32]).digest() != signed[-32:]:
                raise ValueError("it is damaged, or save_checkpoint did not write it")
            self.index: Metadata = _IndexUnpickler(io.BytesIO(signed)).load()
            ends: dict[str, int] = {}
            for place in self.index.storage_data.values():
                ends[place.relative_path] = max(place.offset + place.length, ends.get(place.relative_path, 0))
        except FileNotFoundError:
            raise FileFormatError(folder, f"there is no checkpoint here: {_INDEX} is missing") from None
        # A damaged pickle can raise nearly anything.
        except Exception as error:
            raise FileFormatError(folder / _INDEX, f"cannot be read: {error}") from None
        for name, end in ends.items():
            if PurePath(name).anchor or ".." in PurePath(name).parts:
                raise FileFormatError(folder / _INDEX, f"it points outside the checkpoint, to {name}")
            if not (folder / name).is_file():
                raise FileFormatError(folder / name, "is missing")
            if (size := (folder / name).stat().st_size) < end:
                raise FileFormatError(folder / name, f"is cut short: it has {size} of {end} bytes")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index
