"""Times whole models: one sequence, greedy, by the wall clock, through `generate`, with the prefill left out."""

import gc
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.bench.memory import watch_device, with_host_peak
from tilewright.bench.models import MODELS, RandomModel
from tilewright.bench.random_weights import build_on_gpu
from tilewright.bench.results import Limits, Result, Timing
from tilewright.llm import Model, load
from tilewright.runtime.device import Device
from tilewright.spec import Tensor

__all__ = ["JOBS", "NAME", "measure"]

NAME = "decode"
JOBS = MODELS
_PROMPT = np.random.default_rng(0).integers(10, 30000, 128).tolist()
_NEW_TOKENS = 128


def measure(model: RandomModel, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    if model.long_context:
        return _measure_long(model, model.long_context, device, limits)
    result = Result(NAME, model.name, limits.floor_seconds(model.bytes_per_token(), 0), tokens=1)
    if not model.is_written:
        result.time_ours(partial(_ours, model, partial(build_on_gpu, model, device), device, result.memory))
        return result
    with tempfile.TemporaryDirectory() as folder:
        model.write(Path(folder))
        make = partial(load, folder, device=device.info.name, quantize=model.quantize)
        result.time_ours(partial(_ours, model, make, device, result.memory))
        if baseline_device is not None and model.quantize is None:
            for kind in ("eager", "compiled"):
                result.time_baseline(f"transformers, {kind}", partial(_transformers, folder, baseline_device, kind))
    return result


def _measure_long(model: RandomModel, context: int, device: Device, limits: Limits) -> Result:
    """Beside the same model after a short prompt, whose rate is scaled by the bytes that a token reads in each case."""
    short_bytes, long_bytes = (
        model.bytes_per_token() + model.cache_bytes(tokens + _NEW_TOKENS // 2) for tokens in (len(_PROMPT), context)
    )
    result = Result(NAME, model.name, limits.floor_seconds(long_bytes, 0), tokens=1)

    def ours() -> Timing:
        gc.collect()
        device_peak = watch_device(device) if device.info.is_gpu else int
        built = build_on_gpu(model, device)
        short_rate = _rate(built, [_PROMPT] * 6)
        # The prompts differ in their last token, so all but the first find the rest in the cache.
        text = np.random.default_rng(0).integers(10, 30000, context - 1).tolist()
        rate = _rate(built, [[*text, last] for last in range(4)])
        predicted = short_rate * short_bytes / long_bytes
        result.notes[f"at {len(_PROMPT)} tokens of context"] = f"{short_rate:,.1f} tok/s"
        result.notes["its bytes predict"] = f"{predicted:,.1f} tok/s, of which this is {rate / predicted:.0%}"
        result.memory["weights and cache"] = model.weight_bytes() + model.cache_bytes(context + _NEW_TOKENS)
        result.memory["device peak"] = device_peak()
        return Timing(1 / rate)

    result.time_ours(ours)
    return result


def _rate(model: Model, prompts: list[list[int]]) -> float:
    """The median in tokens a second, less the first prompt, which warms up."""
    replies = [model.generate(prompt, max_tokens=_NEW_TOKENS, ignore_eos=True) for prompt in prompts]
    return statistics.median(reply.decode_tokens_per_s for reply in replies[1:])


def _ours(shape: RandomModel, make: Callable[[], Model], device: Device, memory: dict[str, int]) -> Timing:
    gc.collect()
    device_peak = watch_device(device) if device.info.is_gpu else None
    model, host_peak = with_host_peak(make)
    rate = _rate(model, [_PROMPT] * (6 if device.info.is_gpu else 2))
    if device_peak is not None:
        memory["weights and cache"] = shape.weight_bytes() + shape.cache_bytes(len(_PROMPT) + _NEW_TOKENS)
        memory["device peak"] = device_peak()
        if shape.is_written:
            memory["largest tensor"] = max(2 * math.prod(each) for each in shape.shapes().values())
            memory["host growth on load"] = host_peak
    return Timing(1 / rate)


def _transformers(folder: str, device: Device, kind: str) -> Timing:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(device.info.name)
    prompt = torch.tensor([_PROMPT], device=model.device)
    # With a static cache, `generate` compiles the decode step and replays it as a CUDA graph.
    options = {"cache_implementation": "static"} if kind == "compiled" else {}

    def seconds_per_token() -> float:
        prefilled: list[float] = []

        def note_prefill(_: Tensor, scores: Tensor) -> Tensor:
            if not prefilled:
                device.synchronize()
                prefilled.append(time.perf_counter())
            return scores

        tokens = model.generate(
            prompt, max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=None, pad_token_id=0,
            logits_processor=[note_prefill], **options,
        )  # fmt: skip
        device.synchronize()
        return float((time.perf_counter() - prefilled[0]) / (tokens.shape[1] - len(_PROMPT) - 1))

    # The best run, so that no warm-up counts against the baseline.
    return Timing(min(seconds_per_token() for _ in range(4 if kind == "compiled" else 2)))
