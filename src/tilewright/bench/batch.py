"""Times a batch beside one sequence: greedy, by the wall clock, through `generate_batch`, with the prefill left out."""

import statistics
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.bench.models import LLAMA_1B, LLAMA_8B, RandomModel
from tilewright.bench.random_weights import build_on_gpu
from tilewright.bench.results import Limits, Result, Timing
from tilewright.llm import Model, load
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]


class Job(NamedTuple):
    name: str
    model: RandomModel
    prompts: int
    prompt_tokens: int = 128
    new_tokens: int = 128


NAME = "batch"
JOBS = [
    Job("batch of 32, Llama 1B", LLAMA_1B, prompts=32),
    *(Job(f"batch of {count}, Llama 8B in Q4_K_M", LLAMA_8B._replace(quantize="q4_k_m"), count) for count in (4, 32)),
]


def measure(job: Job, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    # A step reads the weights once, and each sequence's cache.
    cache_bytes = job.model.cache_bytes(job.prompt_tokens + job.new_tokens // 2)
    floor = limits.floor_seconds(job.model.bytes_per_token() // job.prompts + cache_bytes, 0)
    result = Result(NAME, job.name, floor, tokens=1)
    prompts = np.random.default_rng(0).integers(10, job.model.config["vocab_size"], (job.prompts, job.prompt_tokens))
    runs = 6 if device.info.is_gpu else 2
    with tempfile.TemporaryDirectory() as folder:
        if job.model.is_written:
            job.model.write(Path(folder))
            loaded = cache(partial(load, folder, device=device.info.name))
        else:
            loaded = cache(partial(build_on_gpu, job.model, device))

        def seconds_per_token(rows: np.ndarray) -> Timing:
            rates = [_tokens_per_s(loaded(), rows.tolist(), job.new_tokens) for _ in range(runs)]
            return Timing(1 / statistics.median(rates[1:]))

        result.time_ours(partial(seconds_per_token, prompts))
        result.time_baseline("one sequence", partial(seconds_per_token, prompts[:1]))
    return result


def _tokens_per_s(model: Model, prompts: list[list[int]], count: int) -> float:
    if len(prompts) == 1:
        return model.generate(prompts[0], max_tokens=count, ignore_eos=True).decode_tokens_per_s
    # All start and end together, so each one's clock spans the whole batch's decoding.
    replies = model.generate_batch(prompts, max_tokens=count, ignore_eos=True, batch_size=len(prompts))
    return len(replies) * min(reply.decode_tokens_per_s for reply in replies)
