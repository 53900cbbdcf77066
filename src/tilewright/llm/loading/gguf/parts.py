"""The files of one model. A split one is name-00001-of-00003.gguf and so on, and its first part has the keys."""

import re
from collections.abc import Iterable
from pathlib import Path

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.gguf.header import Metadata, read_header
from tilewright.llm.models.config import Config

_PART = re.compile(r"(.*-)\d{5}(-of-(?!00000)(\d{5})\.gguf)", re.IGNORECASE | re.ASCII)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf$|(^|/)\._", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """All the files of the model that `name` is one of, in order."""
    found = _PART.fullmatch(name)
    return [f"{found[1]}{number:05}{found[2]}" for number in range(1, int(found[3]) + 1)] if found else [name]


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def model_names(files: Iterable[str]) -> list[str]:
    """The first file of each model. Vision towers, calibration data and macOS's shadow files are not models."""
    return sorted({part_names(file)[0] for file in files if is_gguf_name(file) and not _NOT_A_MODEL.search(file)})


def only_model(place: str | Path, files: Iterable[str]) -> str | None:
    names = model_names(files)
    if len(names) > 1:
        raise FileFormatError(
            place, f"there are {len(names)} GGUF models; name one, as in {place}/{names[0]}: {', '.join(names)}"
        )
    return next(iter(names), None)


def tagged_model(place: str | Path, files: Iterable[str], tag: str) -> str:
    """The one whose name has `tag` as a word, in either case. Q4_K is not Q4_K_M, and F16 is not BF16."""
    names, word = model_names(files), re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    if not (found := only_model(place, filter(word.search, names))):
        raise FileNotFoundError(f"{place} has no GGUF in {tag}; its GGUF models: {', '.join(names) or 'none'}")
    return found


def read_parts(path: Path) -> tuple[Config, Metadata, dict[str, FileTensor]]:
    """The first part's keys, checked and raw, and every part's tensors."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    first = read_header(paths[0])
    tensors: dict[str, FileTensor] = {}
    for index, each in enumerate(paths):
        header = read_header(each) if index else first
        _check_place(Config(each, header.metadata), index, len(paths))
        for stored in header.tensors:
            if tensors.setdefault(stored.name, stored) is not stored:
                raise FileFormatError(each, f"the tensor {stored.name} appears twice")
    keys = Config(paths[0], first.metadata)
    if len(paths) > 1 and (stated := keys.count("split.tensors.count")) != len(tensors):
        raise keys.error(f"split.tensors.count is {stated}, and the parts hold {len(tensors)} tensors")
    return keys, first.metadata, tensors


def _check_place(keys: Config, index: int, count: int) -> None:
    # A file that was merged from parts has a count of 0.
    stated_index, stated_count = (int(keys.number(key, 0, may_be_zero=True)) for key in ("split.no", "split.count"))
    if (stated_index, stated_count or 1) != (index, count):
        raise keys.error(
            f"this is part {stated_index + 1} of {stated_count or 1}, and is named as part {index + 1} of {count}; "
            "the parts of a split model must keep names such as model-00001-of-00002.gguf"
        )
