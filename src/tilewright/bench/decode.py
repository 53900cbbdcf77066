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
from tilewright.bench.random_weights import build
from tilewright.bench.results import Limits, Result, Timing
from tilewright.errors import UnsupportedError
from tilewright.llm import Model, load
from tilewright.runtime.device import Device
from tilewright.spec import Tensor

__all__ = ["JOBS", "NAME", "measure"]

NAME = "decode"
JOBS = MODELS
_PROMPT = np.random.default_rng(0).integers(10, 30000, 128).tolist()
_NEW_TOKENS = 128


def measure(model: RandomModel, device: Device, peer_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, model.name, limits.floor_seconds(model.bytes_per_token(), 0))
    if not model.is_written:
        result.time_ours(partial(_ours, model, partial(_build, model, device), device, result.memory))
        return result
    with tempfile.TemporaryDirectory() as folder:
        model.write(Path(folder))
        make = partial(load, folder, device=device.info.name, quantize=model.quantize)
        result.time_ours(partial(_ours, model, make, device, result.memory))
        if peer_device is not None and model.quantize is None:
            for kind in ("eager", "compiled"):
                result.time_peer(f"transformers, {kind}", partial(_transformers, folder, peer_device, kind))
    return result


def _build(shape: RandomModel, device: Device) -> Model:
    if not device.info.is_gpu:
        raise UnsupportedError("a model of this size is timed only on a GPU")
    return build(shape, device.info.name)


def _ours(shape: RandomModel, make: Callable[[], Model], device: Device, memory: dict[str, int]) -> Timing:
    gc.collect()
    device_peak = watch_device(device) if device.info.is_gpu else None
    model, host_peak = with_host_peak(make)
    runs = 6 if device.info.is_gpu else 2
    rates = [model.generate(_PROMPT, max_tokens=_NEW_TOKENS, ignore_eos=True).decode_tokens_per_s for _ in range(runs)]
    if device_peak is not None:
        sizes = [shape.file_bytes(each) for each in shape.shapes().values()]
        memory["weights and cache"] = sum(sizes) + shape.cache_bytes(len(_PROMPT) + _NEW_TOKENS)
        memory["device peak"] = device_peak()
        if shape.is_written:
            memory["largest tensor"] = max(2 * math.prod(each) for each in shape.shapes().values())
            memory["host growth on load"] = host_peak
    return Timing(1 / statistics.median(rates[1:]))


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

    # The best run, so that no warm-up counts against the peer.
    return Timing(min(seconds_per_token() for _ in range(4 if kind == "compiled" else 2)))
