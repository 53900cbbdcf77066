"""A folder in torch.distributed.checkpoint's format, replaced by one rename and read without running any of its code.

`.metadata` is the index, followed by its SHA-256, and has a CRC-32 for each chunk. torch's own reader ignores both.
A save takes the index's lock, puts its data in a new subfolder, and renames its index into place last. A load takes no
lock: it opens every file first, so a save that removes them meanwhile does it no harm.
"""

import dataclasses
import hashlib
import io
import pickle
import re
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from tilewright import saving
from tilewright.errors import FileFormatError
from tilewright.nn.tables.sharding import Ranks

_INDEX = ".metadata"
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")
_DATA_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?")
_READ_BYTES = 1 << 24
_OPEN_ATTEMPTS = 20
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
    data = folder / ranks.gathered(f"data-{uuid.uuid4().hex}")[0]

    def failure(error: Exception) -> OSError:
        if isinstance(error, OSError) and error.errno:
            return OSError(error.errno, f"The checkpoint could not be written: {error.strerror}", str(folder))
        return OSError(f"{folder} could not be written: {_first_line(error)}")

    # No rank returns before the first has tidied up.
    with ranks.failing_together(), ExitStack() as held:
        with ranks.failing_together(), _plain_errors(failure):
            draft = held.enter_context(_drafting(data)) if ranks.is_first else None
        with _plain_errors(failure):
            writer = _Writer(data, draft)
            dcp.save(tensors, storage_writer=writer, process_group=ranks.group, no_dist=ranks.is_alone)


@contextmanager
def _drafting(data: Path) -> Iterator[Path]:
    """Holds the lock and yields the draft of the index. Before and after, removes the data that no index names."""
    folder = data.parent
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for each in made:
            saving.sync_folder(each.parent)
        with saving.drafting(folder / _INDEX) as draft:
            # What a killed save left may take the room that this one needs. A damaged index keeps all its data.
            with suppress(FileFormatError):
                named = _file_ends(folder, _read_index(folder)[1]) if (folder / _INDEX).exists() else {}
                _remove_data(set(folder.iterdir()) - {(folder / name).parent for name in named})
            draft.touch()
            try:
                yield draft
            except BaseException:
                # An interrupt may come after the commit.
                if draft.exists():
                    _remove_data([data])
                raise
            _remove_data(set(folder.iterdir()) - {data})
    except BaseException:
        with suppress(OSError):
            for each in made:
                each.rmdir()
        raise


def _remove_data(paths: Iterable[Path]) -> None:
    """Removes only what a save writes. Whatever resists, such as an open file on Windows, is left to the next save."""
    for path in paths:
        if _DATA_FOLDER.fullmatch(path.name) and not path.is_symlink():
            with suppress(OSError):
                for file in path.iterdir():
                    if _DATA_FILE.fullmatch(file.name):
                        file.unlink()
                path.rmdir()


class _Writer(dcp.FileSystemWriter):
    def __init__(self, data: Path, draft: Path | None) -> None:
        super().__init__(data)
        self._data, self._draft = data, draft

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            results = super().write_data(plan, planner)
        except RuntimeError as error:
            # After a write has failed, torch.save raises an error of its own as it closes the archive.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        for place in (written.storage_data for written in results.wait()):
            with (self._data / place.relative_path).open("rb") as file:
                place.crc32 = _crc32(file, place)
        return results

    def finish(self, metadata: Metadata, results: list[list[Any]]) -> None:
        """Runs on the first rank, once all have written and synced their data."""
        data = self._data
        assert self._draft is not None
        super().finish(metadata, results)
        (data / _INDEX).unlink()
        # Some releases of torch fill in a copy of `metadata`, and leave this one without its places.
        places = {written.index: written.storage_data for rank in results for written in rank}
        for name in {place.relative_path for place in places.values()}:
            if not (data / name).is_file():
                raise FileNotFoundError(f"{data / name} is missing: every rank must see the same folder")
        for place in places.values():
            place.relative_path = f"{data.name}/{place.relative_path}"
        # `storage_meta` is only the path of this save, which a checkpoint that is shared should not give away.
        index = pickle.dumps(dataclasses.replace(metadata, storage_data=places, storage_meta=None))
        self._draft.write_bytes(index + hashlib.sha256(index).digest())
        saving.sync_folder(data)
        saving.sync_folder(data.parent)
        saving.commit(self._draft, data.with_name(_INDEX))


@contextmanager
def opened(folder: Path, ranks: Ranks) -> Iterator["Stored"]:
    """The same checkpoint on every rank, also while another job saves to `folder`."""
    for _ in range(_OPEN_ATTEMPTS):
        with ExitStack() as held:
            with ranks.failing_together():
                digest, index = _read_index(folder)
                files = _open_files(folder, digest, index, held)
            digests = ranks.gathered(None if files is None else digest)
            if files is not None and len(set(digests)) == 1:
                yield Stored(folder, index, files)
                return
    raise FileFormatError(folder, "the ranks see different checkpoints here, or it changes too fast to be opened")


def _read_index(folder: Path) -> tuple[bytes, Metadata]:
    """The index's SHA-256, and the index."""
    try:
        signed = (folder / _INDEX).read_bytes()
        if hashlib.sha256(signed[:-32]).digest() != signed[-32:]:
            raise ValueError("it is damaged, or save_checkpoint did not write it")
        return signed[-32:], _IndexUnpickler(io.BytesIO(signed)).load()
    except FileNotFoundError:
        raise FileFormatError(folder, f"there is no checkpoint here: {_INDEX} is missing") from None
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        raise FileFormatError(folder / _INDEX, f"cannot be read: {error}") from None


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ADMITTED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which save_checkpoint never writes")
        return super().find_class(module, name)


def _file_ends(folder: Path, index: Metadata) -> dict[str, int]:
    """The least size of each file that `index` names."""
    ends: dict[str, int] = {}
    try:
        for place in index.storage_data.values():
            name = place.relative_path
            ends[name] = max(place.offset + place.length, ends.get(name, 0))
        outside = [name for name in ends if PurePath(name).anchor or ".." in PurePath(name).parts]
    except (AttributeError, TypeError) as error:
        raise FileFormatError(folder / _INDEX, f"cannot be read: {error}") from None
    if outside:
        raise FileFormatError(folder / _INDEX, f"it points outside the checkpoint, to {outside[0]}")
    return ends


def _open_files(folder: Path, digest: bytes, index: Metadata, held: ExitStack) -> dict[Path, IO[bytes]] | None:
    """None if a save has replaced the checkpoint since `index` was read."""
    files: dict[Path, IO[bytes]] = {}
    for name, end in _file_ends(folder, index).items():
        path = folder / name
        with suppress(FileNotFoundError):
            if path.is_file():
                files[path] = held.enter_context(path.open("rb"))
        if path not in files:
            if _read_index(folder)[0] != digest:
                return None
            raise FileFormatError(path, "is missing")
        if (size := files[path].seek(0, io.SEEK_END)) < end:
            raise FileFormatError(path, f"is cut short: it has {size} of {end} bytes")
    return files


class Stored:
    """The tensors of an open checkpoint. A rank checks and reads the chunks that it needs, with no other's help."""

    def __init__(self, folder: Path, index: Metadata, files: dict[Path, IO[bytes]]) -> None:
        self.folder = folder
        self._index, self._files, self._entries = index, files, index.state_dict_metadata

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

    def read(self, key: str) -> torch.Tensor:
        targets = {key: torch.empty_like(self.like(key), device="cpu")}
        self.check(targets)
        self.read_into(targets)
        return targets[key]

    def check(self, targets: dict[str, torch.Tensor]) -> None:
        """Raises unless `read_into(targets)` would find the right shapes and undamaged data. Writes nothing."""
        for key, target in targets.items():
            if (shape := self.like(key).shape) != target.shape:
                cause = f"{key} has shape {tuple(shape)} in the checkpoint and {tuple(target.shape)} here"
                raise FileFormatError(self.folder, cause)
            if target.is_meta:
                raise ValueError(f"{key} is on the meta device, and cannot be filled; call to_empty first")
        self._load(targets, _Checker)

    def read_into(self, targets: dict[str, torch.Tensor]) -> None:
        self._load(targets, _Reader)

    def _load(self, targets: dict[str, torch.Tensor], reader: type["_Reader"]) -> None:
        def failure(error: Exception) -> FileFormatError:
            if isinstance(error, FileFormatError):
                return error
            return FileFormatError(self.folder, f"its data cannot be read: {_first_line(error)}")

        with _plain_errors(failure):
            dcp.load(targets, storage_reader=reader(self.folder, self._index, self._files), no_dist=True)


class _OpenFiles(FileSystem):
    def __init__(self, files: dict[Path, IO[bytes]]) -> None:
        self._files = files

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        yield self._files[path]


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, index: Metadata, files: dict[Path, IO[bytes]]) -> None:
        super().__init__(folder)
        self._folder, self._index, self._files = folder, index, files
        self.fs = _OpenFiles(files)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index


class _Checker(_Reader):
    """Lets torch plan which chunks this rank needs, and verifies those in place of loading them."""

    def read_data(self, plan: Any, planner: Any) -> Any:
        for chunk in dict.fromkeys(item.storage_index for item in plan.items):
            place = self._index.storage_data[chunk]
            path = self._folder / place.relative_path
            if not _is_intact(self._files[path], place):
                raise FileFormatError(path, f"is damaged: the checksum of {chunk.fqn} does not match")
        return super().read_data(dataclasses.replace(plan, items=[]), planner)


def _is_intact(file: IO[bytes], place: Any) -> bool:
    if hasattr(place, "crc32"):
        return _crc32(file, place) == place.crc32
    # Version 1 has none, but a chunk is a zip archive, with checksums of its own unless torch was told to leave them 0.
    file.seek(place.offset)
    try:
        with zipfile.ZipFile(io.BytesIO(file.read(place.length))) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, EOFError):
        return False


def _crc32(file: IO[bytes], place: Any) -> int:
    file.seek(place.offset)
    checksum = 0
    for start in range(0, place.length, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, place.length - start)), checksum)
    return checksum


@contextmanager
def _plain_errors(reword: Callable[[Exception], Exception]) -> Iterator[None]:
    """torch's CheckpointException is no Exception, and its message is a page of tracebacks."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        raise (reword(error) if isinstance(error, Exception) else error) from None
    except OSError as error:
        raise reword(error) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
