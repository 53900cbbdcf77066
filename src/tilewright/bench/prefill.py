"""Times a prompt: by the wall clock, from the call of `generate` to its first token, with nothing in the cache."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.bench.models import LLAMA_1B, LLAMA_8B, QWEN3_5_9B, QWEN3_30B, RandomModel
from tilewright.bench.random_weights import build_on_gpu, build_transformers
from tilewright.bench.results import Limits, Result, Timing
from tilewright.bench.timing import wall_seconds
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]


class Job(NamedTuple):
    name: str
    model: RandomModel
    tokens: int


NAME = "prefill"
JOBS = [Job(f"prefill, Llama 1B, {tokens:,} tokens", LLAMA_1B, tokens) for tokens in (2048, 128)]
JOBS.append(Job("prefill, Qwen3.5-9B, 8,192 tokens", QWEN3_5_9B, 8192))
JOBS += [
    Job(f"prefill, {name} in Q4_K_M, 2,048 tokens", model._replace(quantize="q4_k_m", is_written=False), 2048)
    for name, model in (("Llama 1B", LLAMA_1B), ("Llama 8B", LLAMA_8B), ("Qwen3 30B-A3B", QWEN3_30B))
]
# Enough for each contender to compile and record whatever it does.
_WARM_UPS = 3


def measure(job: Job, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    flops = job.model.prefill_flops(job.tokens)
    result = Result(NAME, job.name, limits.floor_seconds(job.model.bytes_per_token(), flops), flops, tokens=job.tokens)
    prompt = np.random.default_rng(0).integers(10, job.model.config["vocab_size"], (1, job.tokens))
    result.time_ours(partial(_ours, job.model, prompt[0].tolist(), device))
    if baseline_device is not None and job.model.is_written:
        for kind in ("eager", "compiled"):
            result.time_baseline(
                f"transformers, {kind}", partial(_transformers, job.model, prompt, baseline_device, kind)
            )
    return result


def _ours(shape: RandomModel, prompt: list[int], device: Device) -> Timing:
    model = build_on_gpu(shape, device)

    def first_token() -> None:
        prompt[0] = (prompt[0] + 1) % model.vocab_size
        if model.generate(prompt, max_tokens=1, ignore_eos=True).cached_tokens:
            raise AssertionError("a prompt was read from the cache, so its time is not that of a prefill")

    for _ in range(_WARM_UPS):
        first_token()
    return Timing(wall_seconds(first_token, device))


def _transformers(shape: RandomModel, prompt: np.ndarray, device: Device, kind: str) -> Timing:
    """The forward pass that its `generate` starts with, less the rest of that method, which would only add time."""
    import torch

    model: Any = build_transformers(shape.settings, device.info.name).eval()
    tokens = torch.tensor(prompt, device=model.device)

    def forward(tokens: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        output = model(input_ids=tokens, use_cache=True, logits_to_keep=1)
        cache = [array for layer in output.past_key_values.layers for array in (layer.keys, layer.values)]
        return output.logits[0, -1].argmax(), cache

    # This mode replays a CUDA graph, so the host's speed does not count against the baseline.
    run = torch.compile(forward, mode="reduce-overhead", dynamic=False) if kind == "compiled" else forward

    def first_token() -> None:
        with torch.no_grad():
            run(tokens)[0].item()

    for _ in range(_WARM_UPS):
        first_token()
    return Timing(wall_seconds(first_token, device))
