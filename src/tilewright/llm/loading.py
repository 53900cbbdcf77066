"""`tw.load`. Everything that can be checked is checked before a weight is read."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import OutOfMemoryError
from tilewright.llm.checkpoint import CONFIG_FILE, Checkpoint
from tilewright.llm.config import Config
from tilewright.llm.families import Llama, find_family
from tilewright.llm.files import read_json, read_optional_json
from tilewright.llm.gguf.parts import read_parts
from tilewright.llm.gguf.settings import read_settings
from tilewright.llm.gguf.tensors import GGUFTensors
from tilewright.llm.gguf.vocabulary import read_vocabulary
from tilewright.llm.model import Model
from tilewright.llm.rotary import longest_context
from tilewright.llm.source import find_source
from tilewright.llm.storage import Request, Storage
from tilewright.llm.tokenizer import Tokenizer
from tilewright.llm.tokenizer_file import read_tokenizer
from tilewright.llm.uploader import THREADS, Uploader
from tilewright.llm.weights import Progress, Tensors, Weights
from tilewright.ops._common.operands import require_count
from tilewright.quant.encoding import require_format
from tilewright.runtime.exhaustion import MemoryGuard
from tilewright.runtime.registry import get_device
from tilewright.spec import dtype_name, format_bytes

_DTYPES = ("float32", "float16", "bfloat16")


class _Surveyed(NamedTuple):
    """A checkpoint of either kind, known to have all that its family needs."""

    family: type[Llama]
    config: Config
    tensors: Tensors
    requests: list[Request]
    tokenizer: Tokenizer
    end_tokens: set[int]


def load(
    source: str | os.PathLike[str],
    *,
    device: object = None,
    dtype: object = None,
    quantize: str | None = None,
    context: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Load a folder of safetensors or a GGUF file, by its path, or from the hub as "owner/repo[/file.gguf]".

    `dtype` is that of the dense weights, the activations and the cache, and defaults to the checkpoint's. `quantize`
    packs the matrices as "q8_0", "q4_0" or "q4_k" on their way to the device. `context` limits prompt and reply
    together, and defaults to the checkpoint's limit. `progress(done, total)` is told of bytes loaded.
    """
    if dtype is not None and (dtype if isinstance(dtype, str) else dtype_name(dtype)) not in _DTYPES:
        raise TypeError(f"load: unknown dtype {dtype!r}; use one of {', '.join(_DTYPES)}")
    if quantize is not None:
        require_format(quantize)
    if context is not None:
        require_count("load", "context", context, least=1)
    target = get_device(device)

    path = find_source(source, _read_config)
    family, config, tensors, requests, tokenizer, end_tokens = (_survey_folder if path.is_dir() else _survey_gguf)(path)
    limit = longest_context(config)
    if context is not None and context > limit:
        raise ValueError(f"load: a context of {context} tokens is past the checkpoint's limit of {limit}")

    has_kernels = target.info.backend != "reference"
    held = _own_dtype(requests, has_kernels) if dtype is None else dtype_name(dtype)
    storage = Storage(held, quantize, has_kernels)
    if notice := storage.notice(requests):
        warnings.warn(f"{tensors.path}: {notice}", stacklevel=2)
    total_bytes = sum(map(storage.bytes_held, requests))
    need = f"{source} needs {format_bytes(total_bytes)} in {storage.description(requests)}"
    if (free := target.free_bytes()) is not None and total_bytes > free:
        raise OutOfMemoryError(f"{need}, and {target.info.name} has {format_bytes(free)} free")
    with MemoryGuard(target, need), ThreadPoolExecutor(THREADS) as threads:
        uploader = Uploader(tensors, target.info.name, storage, threads, _counting(progress, total_bytes))
        decoder = family(config, uploader).decoder()
    return Model(decoder, tokenizer, end_tokens, target.info.name, int(context or limit), total_bytes)


def _survey_folder(folder: Path) -> _Surveyed:
    family, config = _read_config(folder / CONFIG_FILE)
    tensors = Checkpoint(folder)
    survey = Weights(tensors)
    family(config, survey).decoder()
    if unused := survey.unused(family.IGNORED):
        warnings.warn(f"{tensors.path}: {len(unused)} tensors are not used, such as {unused[0]}", stacklevel=3)
    tokenizer = read_tokenizer(folder, config.values["model_type"])
    path = folder / "generation_config.json"
    generation = Config(path, read_optional_json(path))
    ends = (generation if generation.is_set("eos_token_id") else config).integers("eos_token_id")
    return _Surveyed(family, config, tensors, survey.requests, tokenizer, {*ends, *tokenizer.end_tokens()})


def _survey_gguf(path: Path) -> _Surveyed:
    keys, metadata, stored = read_parts(path)
    architecture, config = read_settings(keys, metadata, stored)
    tensors = GGUFTensors(config, architecture, stored)
    family, config = find_family(config)
    survey = Weights(tensors)
    family(config, survey).decoder()
    # A converter keeps only what the model needs, so running without one would give wrong answers.
    if unused := survey.unused():
        raise keys.error(f"a count is false, or this variant is not supported: nothing uses the tensor {unused[0]}")
    tokenizer, ends = read_vocabulary(keys)
    return _Surveyed(family, config, tensors, survey.requests, tokenizer, ends | tokenizer.end_tokens())


def _read_config(path: Path) -> tuple[type[Llama], Config]:
    config = Config(path, read_json(path))
    if config.is_set("quantization_config"):
        method = config.section("quantization_config").values.get("quant_method", "an unnamed method")
        raise config.error(
            f"the weights are quantised with {method}, which is not supported; use a GGUF, or the original model"
        )
    if "AutoModelForCausalLM" in config.section("auto_map").values:
        raise config.error(
            "this model is defined by code of its own (auto_map), which Tilewright never runs; "
            "use a copy that loads without trust_remote_code"
        )
    return find_family(config)


def _own_dtype(requests: list[Request], has_kernels: bool) -> str:
    """That of most weights. Quantised ones have none: a GPU wants range in 16 bits, and the CPU their exact values."""
    elements: Counter[str] = Counter()
    for request in requests:
        for part in request.parts:
            elements[part.encoding.dtype or ("bfloat16" if has_kernels else "float32")] += part.size
    commonest = elements.most_common(1)[0][0]
    return commonest if commonest in _DTYPES else "float32"


def _counting(progress: Progress | None, total_bytes: int) -> Callable[[int], None]:
    done_bytes = 0

    def advance(more_bytes: int) -> None:
        nonlocal done_bytes
        done_bytes += more_bytes
        if progress:
            progress(done_bytes, total_bytes)

    return advance
