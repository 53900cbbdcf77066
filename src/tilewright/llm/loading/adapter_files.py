"""Reads a PEFT LoRA folder for a model. Every tensor must have its place, and every targeted module its tensors."""

import re
import warnings
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.adapter import Module, modules_of, without_root
from tilewright.llm.loading.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGE_ADVICE, AdapterConfig
from tilewright.llm.loading.file_tensor import FLOAT_CODES, FileTensor
from tilewright.llm.loading.safetensors import PICKLE_ADVICE, read_header
from tilewright.llm.loading.text_files import is_present
from tilewright.llm.loading.tokenizer_files import read_template
from tilewright.llm.models import Llama
from tilewright.llm.models.adapters import Parts, Updates
from tilewright.llm.models.config import Config
from tilewright.llm.models.gemma4_unified import Gemma4Unified
from tilewright.llm.models.layers import Decoder, Projection, head_part
from tilewright.llm.models.rewrite import parts_of
from tilewright.llm.text.chat_template import ChatTemplate
from tilewright.ops.rows import gather_rows
from tilewright.quant.weight import Quantized
from tilewright.runtime.arrays import to_numpy
from tilewright.spec import NUMPY_DTYPES, Tensor

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# PEFT saves the embedding and the head whole, if it targets either.
_TABLE = re.compile(r"(embed_tokens|embeddings|lm_head)(\.base_layer)?\.weight")
# By how much of its length a row of those may differ from the model's, through rounding alone.
_DENSE_ERROR, _PACKED_ERROR = 0.01, 0.25
_UNSUPPORTED = {
    r"lora_embedding_": "the embedding",
    r"\.experts\.|\.(gate|router)\.lora_": "routed experts and their routers",
    r"\.kv_b_proj\.": "kv_b_proj, which latent attention absorbs",
}


class _Factors(NamedTuple):
    module: Module
    a: FileTensor
    b: FileTensor
    scale: float


class AdapterFiles:
    """Checks all that it can without a weight, so `decoder` may be a planner's."""

    def __init__(self, folder: Path, family: type[Llama], config: Config, decoder: Decoder) -> None:
        self._folder, self._path = folder, folder / ADAPTER_WEIGHTS
        self._settings = AdapterConfig(folder / ADAPTER_CONFIG)
        if not is_present(self._path) and is_present(folder / "adapter_model.bin"):
            raise FileFormatError(folder / "adapter_model.bin", PICKLE_ADVICE)
        head = Projection(None, None, parts=(head_part(config.count("vocab_size"), config.count("hidden_size")),))
        modules: dict[str, list[tuple[Parts, Module]]] = {}
        for projection in (*parts_of(decoder, Projection), head):
            for module in modules_of(projection, config):
                modules.setdefault(without_root(module.name), []).append((projection.parts, module))
        pairs, self._tables = self._sorted(family, modules)
        self._require_targets(pairs, modules)
        self._factors: dict[Parts, list[_Factors]] = {}
        for name, pair in pairs.items():
            for parts, module in modules[without_root(name)]:
                rank, (outputs, inputs) = self._settings.rank(name), module.shape
                a, b = self._found(name, pair, "A", (rank, inputs)), self._found(name, pair, "B", (outputs, rank))
                self._factors.setdefault(parts, []).append(_Factors(module, a, b, self._settings.scale(name)))

    def updates(self, decoder: Decoder, template: ChatTemplate | None) -> Updates:
        """For the model, once it is loaded."""
        for stored in self._tables:
            _require_unchanged(stored, decoder.head if "lm_head" in stored.name else decoder.embedding, decoder)
        if (own := read_template(self._folder)) and own.source.strip() != (template.source.strip() if template else ""):
            warnings.warn(
                f"{self._folder}: this adapter has a chat template of its own, and the base model's is used; "
                "to use the adapter's, give the adapter as the model",
                stacklevel=3,
            )
        return {parts: partial(_joined, factors, _height(parts)) for parts, factors in self._factors.items()}

    def _sorted(
        self, family: type[Llama], modules: Collection[str]
    ) -> tuple[dict[str, dict[str, FileTensor]], list[FileTensor]]:
        """Each module's A and B, by the name that PEFT gave it, and the copies of the embedding and the head."""
        pairs, tables = dict[str, dict[str, FileTensor]](), []
        for stored in read_header(self._path):
            name = stored.name.removeprefix("base_model.model.")
            found, path = _FACTOR.fullmatch(name), without_root(name)
            if name.startswith(family.IGNORED):
                continue
            if not stored.encoding.dtype:
                raise self._error(f"{name} is stored as {stored.encoding.code}; supported: {', '.join(FLOAT_CODES)}")
            if found and without_root(found[1]) in modules:
                pairs.setdefault(found[1], {})[found[2]] = stored
            elif _TABLE.fullmatch(path):
                tables.append(stored)
            elif what := next((what for pattern, what in _UNSUPPORTED.items() if re.search(pattern, name)), None):
                raise self._error(f"it has {name}, and Tilewright cannot adapt {what}; {MERGE_ADVICE}")
            elif not (found and issubclass(family, Gemma4Unified) and _is_idle_kv(without_root(found[1]), modules)):
                raise self._error(
                    f"nothing in the model uses {name}: the adapter is of another kind, or another base's"
                )
        if not pairs:
            raise self._error("it has no LoRA for any layer of the text model")
        if len(set(map(without_root, pairs))) < len(pairs):
            raise self._error("it has two LoRAs for one module, under different roots")
        return pairs, tables

    def _require_targets(self, names: Collection[str], paths: Collection[str]) -> None:
        """PEFT would drop a tensor that is not targeted, and leave a module with none as it is."""
        for name in names:
            if self._settings.targets(name) is False:
                raise self._error(f"it has a LoRA for {name}, which {ADAPTER_CONFIG} does not target")
        longest, present = max(names, key=len), set(map(without_root, names))
        root = longest.removesuffix(without_root(longest)) or "model."
        for path in paths:
            if path not in present and self._settings.targets(name := path if path == "lm_head" else root + path):
                raise self._error(f"it has no LoRA for {name}, which is targeted, so it is for another base model")

    def _found(self, name: str, pair: dict[str, FileTensor], side: str, shape: tuple[int, int]) -> FileTensor:
        if side not in pair:
            raise self._error(f"the tensor {name}.lora_{side}.weight is missing")
        if (stored := pair[side]).shape != shape:
            raise self._error(
                f"{name}.lora_{side}.weight has shape {stored.shape}, but this model and the rank in {ADAPTER_CONFIG} "
                f"imply {shape}; was it trained on another base model?"
            )
        return stored

    def _error(self, cause: str) -> FileFormatError:
        return FileFormatError(self._path, cause)


def _is_idle_kv(path: str, modules: Collection[str]) -> bool:
    """Gemma 4's layers that share their KV have these modules in some releases of transformers, and never run them."""
    return (
        path.endswith((".k_proj", ".v_proj"))
        and f"{path[:-6]}q_proj" in modules
        and f"{path[:-6]}k_proj" not in modules
    )


def _height(parts: Parts) -> int:
    return sum(len(part[2]) if len(part) == 3 else part[1][0] for part in parts)


def _joined(factors: Sequence[_Factors], outputs: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """One update for the modules of a projection: their ranks end to end, each with zeros in the others' outputs."""
    all_a, all_b = [], []
    for module, a, b, scale in factors:
        all_a.append(_read(a, 1.0, dtype)[:, module.columns])
        all_b.append(np.zeros((a.rows, outputs), NUMPY_DTYPES[dtype]))
        all_b[-1][:, module.places] = _read(b, scale, dtype)[module.rows].T
    return np.ascontiguousarray(np.concatenate(all_a)), np.concatenate(all_b)


def _read(stored: FileTensor, scale: float, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        values = (stored.values(range(stored.rows)).astype(np.float32) * np.float32(scale)).astype(NUMPY_DTYPES[dtype])
        if not np.isfinite(values).all():
            raise FileFormatError(stored.path, f"{stored.name} holds NaN, or a value past the range of {dtype}")
    return values


def _require_unchanged(stored: FileTensor, table: Tensor, decoder: Decoder) -> None:
    error = _PACKED_ERROR if isinstance(table, Quantized) else _DENSE_ERROR

    def is_same(piece: range) -> bool:
        rows = to_numpy(gather_rows(table, decoder.device.upload(np.array(piece, np.int32))))
        ours, theirs = rows.astype(np.float32), stored.values(piece).astype(np.float32)
        # The rows of unused tokens are often too small for a format to hold.
        lengths = np.linalg.norm(ours, axis=1)
        return bool(np.all(np.linalg.norm(theirs - ours, axis=1) <= error * np.maximum(lengths, lengths.mean())))

    if stored.shape != tuple(table.shape) or not all(map(is_same, stored.pieces())):
        raise FileFormatError(
            stored.path, f"{stored.name} is not the base model's, and Tilewright cannot replace it; {MERGE_ADVICE}"
        )
