"""A field as a safetensors file: its flat arrays, with the rest in the metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from tilewright.errors import FileFormatError, UnsupportedError
from tilewright.fields.config import Config, build_config
from tilewright.fields.trainer import array_dtypes
from tilewright.reading import read_start
from tilewright.saving import replacing

FORMAT = "tilewright.field"
VERSION = 1
_CODES = {"float32": "F32", "int32": "I32"}


class Snapshot(NamedTuple):
    config: Config
    steps: int
    arrays: dict[str, np.ndarray]  # "gradients" is left out unless some wait for an update


def write(path: Path, snapshot: Snapshot) -> None:
    network = snapshot.config.network
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "in_dims": str(network.in_dims),
        "out_dims": str(network.out_dims),
        "steps": str(snapshot.steps),
        "config": snapshot.config.text,
    }
    metadata["crc32"] = _checksum(metadata, snapshot.arrays)
    with replacing(path) as draft:
        try:
            safetensors.numpy.save_file(snapshot.arrays, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from None


def read(path: Path) -> Snapshot:
    if read_start(path, 32)[8:9] != b"{":
        raise FileFormatError(path, "this is not a saved field, nor any safetensors file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = dict(file.metadata() or {})
            config, steps = _described(path, metadata)
            arrays = {name: file.get_tensor(name) for name in _checked_names(path, file, config)}
    except safetensors.SafetensorError as error:
        raise FileFormatError(path, f"the file is cut short or damaged: {error}") from None
    if metadata.pop("crc32", None) != _checksum(metadata, arrays):
        raise FileFormatError(path, "the file is damaged: its checksum does not match its contents")
    return Snapshot(config, steps, arrays)


def _described(path: Path, metadata: Mapping[str, str]) -> tuple[Config, int]:
    if metadata.get("format") != FORMAT:
        raise FileFormatError(path, "this safetensors file was not written by Field.save")
    if (version := metadata.get("version", "")) != str(VERSION):
        cause = "upgrade Tilewright" if version.isdecimal() and version != "0" else "the file is damaged"
        raise FileFormatError(path, f"its format version is {version!r}, and this release reads {VERSION}: {cause}")
    try:
        in_dims, out_dims, steps = (int(metadata[key]) for key in ("in_dims", "out_dims", "steps"))
        # As a dict: a string would be taken for a path.
        return build_config(in_dims, out_dims, dict(json.loads(metadata["config"]))), steps
    except KeyError as error:
        raise FileFormatError(path, f"the file is damaged: its metadata lacks {error}") from None
    except (ValueError, TypeError, UnsupportedError, RecursionError) as error:
        raise FileFormatError(path, f"its description of the field cannot be used: {error}") from None


def _checked_names(path: Path, file: Any, config: Config) -> list[str]:
    dtypes, names = array_dtypes(config), list(file.keys())
    if odd := (dtypes.keys() ^ names) - {"gradients"}:
        raise FileFormatError(path, f"the file is damaged: the array {min(odd)!r} is missing, or does not belong")
    for name in names:
        array = file.get_slice(name)
        found, expected = (
            (array.get_dtype(), array.get_shape()),
            (_CODES[dtypes[name]], [config.network.parameter_count]),
        )
        if found != expected:
            raise FileFormatError(path, f"the array {name!r} is {found}, but the configuration needs {expected}")
    return names


def _checksum(metadata: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
    return f"{checksum:08x}"
