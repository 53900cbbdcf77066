"""`tw.load`. Everything that can be checked is checked before a weight is read."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import FileFormatError, OutOfMemoryError, UnsupportedError
from tilewright.llm.engine.drafters import DraftModel, Lookup, ModelDrafter
from tilewright.llm.engine.request import Sampling
from tilewright.llm.loading.adapter_config import ADAPTER_CONFIG, MERGE_ADVICE, AdapterConfig
from tilewright.llm.loading.adapter_files import AdapterFiles
from tilewright.llm.loading.config_file import read_config
from tilewright.llm.loading.generation_defaults import read_defaults, read_gguf_defaults
from tilewright.llm.loading.gguf.hparams import read_hparams
from tilewright.llm.loading.gguf.parts import read_parts
from tilewright.llm.loading.gguf.tensors import VISION_TENSORS, GGUFCheckpoint
from tilewright.llm.loading.gguf.tokenizer import read_gguf_tokenizer
from tilewright.llm.loading.gpt_oss_stacks import restack
from tilewright.llm.loading.locate import locate, locate_adapter
from tilewright.llm.loading.plan import Checkpoint, Placement, Planner, WeightRequest
from tilewright.llm.loading.quantized.tensors import assemble, is_blank_bias
from tilewright.llm.loading.safetensors import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, VALUE_HEAD, SafetensorsCheckpoint
from tilewright.llm.loading.text_files import is_present, read_optional_json
from tilewright.llm.loading.tokenizer_files import read_template, read_tokenizer
from tilewright.llm.loading.upload import Uploader
from tilewright.llm.model import Model
from tilewright.llm.models import Llama, find_family
from tilewright.llm.models.adapters import Updates
from tilewright.llm.models.config import Config
from tilewright.llm.models.deepseek_v3 import DeepSeekV3
from tilewright.llm.models.gpt_oss import GptOss
from tilewright.llm.models.layers import Decoder
from tilewright.llm.models.mistral3 import Mistral3
from tilewright.llm.models.rotary import context_limit
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.ops._common.operands import require_count
from tilewright.quant.encoding import require_format
from tilewright.runtime.device import Device, Progress
from tilewright.runtime.exhaustion import MemoryGuard
from tilewright.runtime.registry import get_device
from tilewright.spec import FP8, dtype_name, format_bytes

_DTYPES = ("float32", "float16", "bfloat16")
_DEFAULT_ADAPTER = "default"
_LOOKUP = "lookup"
# Models of one family may differ in their special and spare tokens.
_LEAST_SHARED_VOCABULARY = 0.95


class Plan(NamedTuple):
    """A checkpoint of either kind, known to have all that its family needs."""

    family: type[Llama]
    config: Config
    planner: Planner
    decoder: Decoder  # the planner's, which has no weights
    tokenizer: Tokenizer
    eos_tokens: set[int]
    defaults: dict[str, Any]

    @property
    def tensors(self) -> Checkpoint:
        return self.planner.checkpoint

    @property
    def requests(self) -> list[WeightRequest]:
        return self.planner.requests


def load(
    source: str | os.PathLike[str],
    *,
    device: object = None,
    dtype: object = None,
    quantize: str | None = None,
    cache_dtype: str | None = None,
    context: int | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    compile_progress: Progress | None = None,
) -> Model:
    """Load a folder of safetensors or a GGUF file, by its path, or from the hub by its name or URL.

    A name is "owner/repo", "owner/repo/file.gguf" or "owner/repo:Q4_K_M", and `revision` a branch, tag or commit.
    `dtype` is that of the dense weights, the activations and the KV cache, and defaults to the checkpoint's. `quantize`
    packs the matrices as "q8_0", "q4_0" or "q4_k" on their way to the device. `context` limits prompt and reply
    together, and defaults to the checkpoint's limit. `progress(done, total)` is told of bytes loaded, and then
    `compile_progress` of kernels compiled. `cache_dtype="fp8"` holds keys and values as e4m3, a byte each.
    `adapter` is a PEFT LoRA, which calls then get by default. A `source` that is one loads its base model too.
    `draft` guesses tokens ahead, to gain speed: a smaller model with the same vocabulary, or "lookup".
    """
    if dtype is not None and (dtype if isinstance(dtype, str) else dtype_name(dtype)) not in _DTYPES:
        raise TypeError(f"load: unknown dtype {dtype!r}; use one of {', '.join(_DTYPES)}")
    if cache_dtype not in (None, "fp8"):
        raise ValueError(f"load: unknown cache_dtype {cache_dtype!r}; use 'fp8', or leave it out for the model's dtype")
    if quantize is not None:
        require_format(quantize)
    if context is not None:
        require_count("load", "context", context, least=1)
    if not isinstance(draft, str | os.PathLike | None):
        raise TypeError(f"load: draft must be a model's path or name, or {_LOOKUP!r}, got {type(draft).__name__}")
    target = get_device(device)

    plan, files = _plan_with_adapter(locate(source, revision), None if adapter is None else locate_adapter(adapter))
    family, config, *_, tokenizer, eos_tokens, defaults = plan
    if cache_dtype and issubclass(family, DeepSeekV3):
        raise UnsupportedError(f"load: {source} has latent attention, which takes no fp8 cache; leave out cache_dtype")
    limit, cause = context_limit(config)
    if context is not None and context > limit:
        own = f"the checkpoint's limit of {limit}"
        passed = f"{limit}, the most that Tilewright can run exactly, since there {cause}" if cause else own
        raise ValueError(f"load: a context of {context} tokens is past {passed}")

    draft_plan = None if draft is None or draft == _LOOKUP else _plan_draft(draft, plan)
    placement, total_bytes, need = _placed(source, plan, target, dtype, quantize)
    filters = {key: defaults[key] for key in ("temperature", "top_k", "top_p", "min_p") if defaults.get(key)}

    # A function, so that the guard can drop its variables, which hold the weights.
    def build() -> Model:
        uploader = Uploader(plan.planner, target, placement, _counting(progress, total_bytes))
        decoder = family(config, uploader).decoder()
        model = Model(
            decoder, config, tokenizer, eos_tokens, target.info.name, int(context or limit), total_bytes, defaults,
            FP8 if cache_dtype else None, partial(_open_adapter, family, config, decoder, tokenizer),
        )  # fmt: skip
        if draft is not None:
            small = draft_plan and _draft_model(draft, draft_plan, model, target, dtype, quantize)
            if not model.engine.use_drafter(ModelDrafter(small, model.vocab_size) if small else Lookup()) and small:
                warnings.warn(f"{draft} is not enough faster than {source} to pay, so it will not draft", stacklevel=3)
        with target.compiling(partial(model.engine.rehearse, Sampling(**filters)), compile_progress):
            uploader.fill()
        if files:
            model.engine.add_adapter(_DEFAULT_ADAPTER, partial(files.updates, decoder, tokenizer.template))
            model.default_adapter = _DEFAULT_ADAPTER
        return model

    with MemoryGuard(target, need):
        model = build()
    # The rehearsal and the upload have left blocks that no step will fit.
    target.release_idle()
    return model


def plan_checkpoint(source: str | os.PathLike[str], revision: str | None) -> Plan:
    """Of a model with no adapter. transformers applies one that it finds, so the weights alone would be another."""
    path = locate(source, revision)
    if is_present(path / ADAPTER_CONFIG):
        raise FileFormatError(path, f"an adapter cannot be a draft, or the base of another; {MERGE_ADVICE}")
    return _plan(path)


def _plan(path: Path) -> Plan:
    return (_plan_folder if path.is_dir() else _plan_gguf)(path)


def _plan_with_adapter(path: Path, adapter: Path | None) -> tuple[Plan, AdapterFiles | None]:
    if adapter is None and is_present(path / ADAPTER_CONFIG):
        has_weights = is_present(path / SINGLE_FILE) or is_present(path / INDEX_FILE)
        plan, adapter = _plan(path) if has_weights else _plan_base(AdapterConfig(path / ADAPTER_CONFIG)), path
        plan.tokenizer.template = read_template(path) or plan.tokenizer.template
    else:
        plan = plan_checkpoint(path, None)
    return plan, None if adapter is None else AdapterFiles(adapter, plan.family, plan.config, plan.decoder)


def _plan_base(adapter: AdapterConfig) -> Plan:
    base, revision = map(adapter.values.get, ("base_model_name_or_path", "revision"))
    advice = "load the base model, with this folder as its adapter (--adapter)"
    if not base or not isinstance(base, str):
        raise adapter.error(f"base_model_name_or_path is not set; {advice}")
    try:
        return plan_checkpoint(base, revision)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{adapter.path}: its base model is not found: {error}; {advice}") from None


def _plan_draft(source: str | os.PathLike[str], model: Plan) -> Plan:
    try:
        plan = plan_checkpoint(source, None)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"the draft is not {_LOOKUP!r}, and is not found: {error}") from None
    if plan.tokenizer.is_present and model.tokenizer.is_present:
        is_same = model.tokenizer.share_in_common(plan.tokenizer) >= _LEAST_SHARED_VOCABULARY
    else:
        is_same = plan.config.count("vocab_size") == model.config.count("vocab_size")
    if not is_same:
        raise ValueError(f"load: the draft {source} has another vocabulary; use a smaller one of the model's family")
    return plan


def _draft_model(
    source: object, plan: Plan, model: Model, target: Device, dtype: object, quantize: str | None
) -> DraftModel:
    placement, total_bytes, _ = _placed(source, plan, target, dtype, quantize)
    context = min(context_limit(plan.config).tokens, model.context)
    return DraftModel(_uploaded(plan, target, placement, None, total_bytes), context, total_bytes)


def _open_adapter(
    family: type[Llama], config: Config, decoder: Decoder, tokenizer: Tokenizer, source: str | os.PathLike[str]
) -> Callable[[], Updates]:
    return partial(AdapterFiles(locate_adapter(source), family, config, decoder).updates, decoder, tokenizer.template)


def load_decoder(
    source: str, plan: Plan, target: Device, dtype: str, quantize: str | None, progress: Progress | None
) -> Decoder:
    """The weights alone, with no engine and no kernels for it, as a trainer wants them."""
    placement, total_bytes, need = _placed(source, plan, target, dtype, quantize)
    with MemoryGuard(target, need):
        return _uploaded(plan, target, placement, progress, total_bytes)


def _uploaded(plan: Plan, target: Device, placement: Placement, progress: Progress | None, total_bytes: int) -> Decoder:
    uploader = Uploader(plan.planner, target, placement, _counting(progress, total_bytes))
    decoder = plan.family(plan.config, uploader).decoder()
    uploader.fill()
    return decoder


def _placed(
    source: object, plan: Plan, target: Device, dtype: object, quantize: str | None
) -> tuple[Placement, int, str]:
    """Also the bytes that the weights take, and a phrase that says so. Raises if they cannot fit."""
    requests = plan.requests
    placement = Placement(_own_dtype(requests) if dtype is None else dtype_name(dtype), quantize)
    if notice := placement.notice(requests):
        warnings.warn(f"{plan.tensors.path}: {notice}", stacklevel=3)
    total_bytes = sum(map(placement.bytes_held, requests))
    need = f"{source} needs {format_bytes(total_bytes)} in {placement.description(requests)}"
    if (free := target.free_bytes()) is not None and total_bytes > free:
        advice = placement.what_would_fit(requests, free)
        raise OutOfMemoryError(f"{need}, and {target.info.name} has {format_bytes(free)} free; {advice}")
    return placement, total_bytes, need


def _plan_folder(folder: Path) -> Plan:
    family, config, quantization = read_config(folder / CONFIG_FILE)
    tensors = SafetensorsCheckpoint(folder)
    if quantization:
        assemble(tensors.tensors, quantization, family.IGNORED)
    if issubclass(family, GptOss):
        restack(tensors.tensors)
    planner = Planner(tensors)
    decoder = family(config, planner).decoder()
    unused = planner.unused((*family.IGNORED, VALUE_HEAD))
    if unused := [name for name in unused if not is_blank_bias(name, tensors.tensors)]:
        more = f", or {len(unused) - 1} more" * (len(unused) > 1)
        raise FileFormatError(
            tensors.path,
            f"the model in {CONFIG_FILE} does not use the tensor {unused[0]}{more}; "
            "correct that file if it is wrong, or else this variant is not supported",
        )
    tokenizer = read_tokenizer(folder, config.values["model_type"], is_tekken=issubclass(family, Mistral3))
    path = folder / "generation_config.json"
    generation = Config(path, read_optional_json(path))
    ends = (generation if generation.is_set("eos_token_id") else config).integers("eos_token_id")
    defaults = read_defaults(generation if is_present(path) else config, config.count("vocab_size"))
    return Plan(family, config, planner, decoder, tokenizer, {*ends, *tokenizer.eos_tokens()}, defaults)


def _plan_gguf(path: Path) -> Plan:
    keys, metadata, stored = read_parts(path)
    architecture, config = read_hparams(keys, metadata, stored)
    tensors = GGUFCheckpoint(config, architecture, stored)
    family, config = find_family(config)
    planner = Planner(tensors)
    decoder = family(config, planner).decoder()
    if unused := planner.unused(VISION_TENSORS):
        raise keys.error(f"a count is false, or this variant is not supported: nothing uses the tensor {unused[0]}")
    tokenizer, ends = read_gguf_tokenizer(keys)
    defaults = read_gguf_defaults(keys, config.count("vocab_size"))
    return Plan(family, config, planner, decoder, tokenizer, ends | tokenizer.eos_tokens(), defaults)


def _own_dtype(requests: list[WeightRequest]) -> str:
    """That of most weights. Quantised ones have none, and want range in 16 bits."""
    elements: Counter[str] = Counter()
    for request in requests:
        for part in request.parts:
            elements[part.encoding.dtype or "bfloat16"] += part.size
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
