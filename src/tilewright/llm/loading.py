"""`tw.load`. Everything that can be checked is checked before a weight is read."""

import os
import warnings
from pathlib import Path

from tilewright.errors import UnsupportedError
from tilewright.llm.checkpoint import Checkpoint
from tilewright.llm.config import Config
from tilewright.llm.families import FAMILIES, Llama
from tilewright.llm.files import read_json, read_optional_json
from tilewright.llm.model import Model
from tilewright.llm.rotary import frequencies, longest_context
from tilewright.llm.source import CONFIG_FILE, find_folder
from tilewright.llm.tokenizer import Tokenizer
from tilewright.llm.weights import Progress, Uploader, Weights
from tilewright.ops.operands import require_count
from tilewright.runtime.device import Device
from tilewright.runtime.registry import get_device
from tilewright.spec import dtype_name, format_bytes, itemsize

_DTYPES = ("float32", "float16", "bfloat16")


def load(
    source: str | os.PathLike[str],
    *,
    device: object = None,
    dtype: object = None,
    quantize: str | None = None,
    context: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Load a safetensors checkpoint from a folder or by its hub name.

    `dtype` is that of the weights, the activations and the cache, and defaults to the checkpoint's. `context` limits
    prompt and reply together, and defaults to the checkpoint's limit. `progress(done, total)` is told of bytes loaded.
    """
    if dtype is not None and (dtype if isinstance(dtype, str) else dtype_name(dtype)) not in _DTYPES:
        raise TypeError(f"load: unknown dtype {dtype!r}; use one of {', '.join(_DTYPES)}")
    if quantize is not None:
        raise UnsupportedError(f"load: no kernel takes {quantize!r} weights; the smallest dtype is bfloat16")
    if context is not None:
        require_count("load", "context", context, least=1)
    target = get_device(device)

    folder = find_folder(source, _read_config)
    family, config = _read_config(folder / CONFIG_FILE)
    limit = longest_context(config)
    if context is not None and context > limit:
        raise ValueError(f"load: a context of {context} tokens is past the checkpoint's limit of {limit}")
    checkpoint = Checkpoint(folder)
    survey = Weights(checkpoint)
    family(config, survey).decoder()
    if unused := survey.unused():
        warnings.warn(f"{checkpoint.path}: {len(unused)} tensors are not used, such as {unused[0]}", stacklevel=2)
    tokenizer = Tokenizer(folder, config.values["model_type"])
    end_tokens = _end_tokens(folder, config) | tokenizer.end_tokens()

    stored_dtype = survey.elements.most_common(1)[0][0]
    held = dtype_name(dtype) if dtype is not None else stored_dtype if stored_dtype in _DTYPES else "float32"
    total_bytes = survey.elements.total() * itemsize(held)
    _require_room(target, source, total_bytes, held)
    try:
        decoder = family(config, Uploader(checkpoint, target.info.name, held, total_bytes, progress)).decoder()
    except UnsupportedError as error:
        raise UnsupportedError(f"{source} needs {format_bytes(total_bytes)} in {held}, and {error}") from None
    return Model(decoder, tokenizer, end_tokens, target.info.name, int(context or limit), total_bytes)


def _read_config(path: Path) -> tuple[type[Llama], Config]:
    config = Config(path, read_json(path))
    family = FAMILIES[config.choice("model_type", FAMILIES, "architecture")]
    if config.is_set("quantization_config"):
        method = config.section("quantization_config").values.get("quant_method", "an unnamed method")
        raise config.error(f"the weights are quantised with {method}, which is not supported; use the original model")
    if "AutoModelForCausalLM" in config.section("auto_map").values:
        raise config.error("this model is defined by code of its own (auto_map), which Tilewright never runs")
    config = config.with_defaults(family.DEFAULTS)
    # Rotary settings are refused now, before any download of weights.
    frequencies(config, head_dim=2)
    return family, config


def _end_tokens(folder: Path, config: Config) -> set[int]:
    path = folder / "generation_config.json"
    generation = Config(path, read_optional_json(path))
    return set((generation if generation.is_set("eos_token_id") else config).integers("eos_token_id"))


def _require_room(device: Device, source: object, needed: int, dtype: str) -> None:
    free = device.free_bytes()
    if free is not None and needed > free:
        raise UnsupportedError(
            f"{source} needs {format_bytes(needed)} in {dtype}, and {device.info.name} has {format_bytes(free)} free"
        )
