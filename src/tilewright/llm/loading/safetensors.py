"""The tensors of a folder of safetensors files. The safetensors package validates each file."""

from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FLOAT_CODES, Encoding, FileTensor
from tilewright.llm.loading.text_files import is_present, parse_json, read_json
from tilewright.reading import require_content
from tilewright.spec import NUMPY_DTYPES, Shape

CONFIG_FILE = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# TRL saves one beside the policy. It takes no part in the logits.
VALUE_HEAD = "v_head."
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
PICKLE_ADVICE = "the weights are pickles, which can run code, so they are not opened; convert them to safetensors"
# Those that weights, codes and their factors may have.
DTYPES = {
    **{code: np.dtype(NUMPY_DTYPES[name]) for code, name in FLOAT_CODES.items()},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 32, 64)},
    "U8": np.dtype(np.uint8),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}

_MAX_HEADER_BYTES = 100_000_000


class SafetensorsCheckpoint:
    def __init__(self, folder: Path) -> None:
        if is_present(folder / SINGLE_FILE):
            self.path, files = folder / SINGLE_FILE, [SINGLE_FILE]
        elif is_present(folder / INDEX_FILE):
            self.path, files = folder / INDEX_FILE, shard_names(folder / INDEX_FILE)
        elif any(folder.glob("*-of-*.safetensors")):
            raise FileFormatError(folder / INDEX_FILE, "the file is missing, so the shards beside it cannot be used")
        elif any(path.suffix in PICKLE_SUFFIXES and "model" in path.name for path in folder.iterdir()):
            raise FileFormatError(folder, PICKLE_ADVICE)
        else:
            raise FileFormatError(folder, f"the weights are missing: there is neither {SINGLE_FILE} nor {INDEX_FILE}")
        self.tensors: dict[str, FileTensor] = {}
        for stored in (stored for name in files for stored in read_header(folder / name)):
            if (other := self.tensors.setdefault(stored.name, stored)) is not stored and not other.equals(stored):
                cause = f"{stored.name} is also in {other.path.name}, with other values; the shards are of two saves"
                raise FileFormatError(stored.path, cause)

    def find(self, name: str, shape: Shape) -> FileTensor:
        if name not in self.tensors:
            codes = (f"{name.removesuffix('weight')}qweight", f"{name}_packed", f"{name}_blocks")
            hint = f", and {CONFIG_FILE} does not say how it is quantised" * any(map(self.tensors.get, codes))
            raise FileFormatError(self.path, f"the tensor {name} is missing{hint}")
        stored = self.tensors[name]
        if stored.shape != shape:
            raise FileFormatError(stored.path, f"{name} has shape {stored.shape}, but config.json implies {shape}")
        if not (stored.encoding.dtype or stored.encoding.format or stored.encoding.decode):
            supported = ", ".join(FLOAT_CODES)
            raise FileFormatError(stored.path, f"{name} is stored as {stored.encoding.code}; supported: {supported}")
        return stored


def shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise FileFormatError(index, "weight_map must name the file of each tensor")
    names = sorted(set(files.values()))
    if outside := [name for name in names if Path(name).name != name or not name.endswith(".safetensors")]:
        raise FileFormatError(index, f"{outside[0]!r} is not a safetensors file in the same folder")
    return names


def read_header(path: Path) -> list[FileTensor]:
    size = require_content(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES or file.peek(1)[:1] not in (b"{", b""):
            raise FileFormatError(path, "this is not a safetensors file")
        if 8 + length > size:
            raise FileFormatError(path, f"the file is cut short: it ends inside its header, after {size:,} bytes")
        entries = parse_json(path, file.read(length))
    entries.pop("__metadata__", None)
    try:
        expected = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        if size < expected:
            raise FileFormatError(path, f"the file is cut short: it has {size:,} of its {expected:,} bytes")
        safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, LookupError, TypeError) as error:
        raise FileFormatError(path, f"the header is damaged: {error}") from None
    return [
        FileTensor(path, name, _encoding(entry["dtype"]), tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
        for name, entry in entries.items()
    ]


def _encoding(code: str) -> Encoding:
    """Any other dtype is refused only if the model asks for that tensor."""
    return Encoding(code, 1, DTYPES[code].itemsize if code in DTYPES else 1)
