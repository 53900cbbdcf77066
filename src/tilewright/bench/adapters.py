"""Times decoding with LoRA adapters on every linear layer, beside the same model with none, by the wall clock."""

import itertools
import statistics
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tilewright.bench.models import LLAMA_8B, RandomModel
from tilewright.bench.random_weights import build_on_gpu
from tilewright.bench.results import Limits, Result, Timing
from tilewright.llm import Model
from tilewright.llm.models.adapters import Updates
from tilewright.llm.models.layers import Projection
from tilewright.llm.models.rewrite import parts_of
from tilewright.ops._common.case import normal
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

_RANK, _PROMPT_TOKENS, _NEW_TOKENS = 16, 128, 128


class Job(NamedTuple):
    name: str
    model: RandomModel
    prompts: int
    adapters: int


NAME = "adapters"
JOBS = [
    Job(f"{work} of rank {_RANK}, Llama 8B in {label}", LLAMA_8B._replace(quantize=quantize), prompts, adapters)
    for label, quantize in (("bfloat16", None), ("Q4_K_M", "q4_k_m"))
    for work, prompts, adapters in (("decode with one adapter", 1, 1), ("batch of 32 with four adapters", 32, 4))
]


def measure(job: Job, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    cache_bytes = job.model.cache_bytes(_PROMPT_TOKENS + _NEW_TOKENS // 2)
    floor = limits.floor_seconds(job.model.bytes_per_token() // job.prompts + cache_bytes, 0)
    result, names = Result(NAME, job.name, floor, tokens=1), [str(index) for index in range(job.adapters)]

    @cache
    def loaded() -> Model:
        model = build_on_gpu(job.model, device)
        for name in names:
            model.engine.add_adapter(name, partial(random_updates, model))
        return model

    def seconds_per_token(adapters: Sequence[str | None]) -> Timing:
        rates = [tokens_per_s(loaded(), job.prompts, adapters) for _ in range(6)]
        return Timing(1 / statistics.median(rates[1:]))

    result.time_ours(partial(seconds_per_token, names))
    result.time_baseline("no adapter", partial(seconds_per_token, [None]))
    return result


def random_updates(model: Model) -> Updates:
    """Each of a projection's modules has ranks of its own. The values do not affect the time."""

    @cache
    def draw(rank: int, outputs: int, inputs: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        a, b = (normal((rank, width), dtype, 0.01).values(np.random.default_rng(0)) for width in (inputs, outputs))
        return a, b

    projections = parts_of(model._decoder, Projection)
    return {each.parts: partial(draw, _RANK * len(each.parts), *each.weight.shape) for each in projections}


def tokens_per_s(model: Model, count: int, adapters: Sequence[str | None], new_tokens: int = _NEW_TOKENS) -> float:
    """Of `count` sequences that take the adapters in turn, and that start and end together."""
    prompts = np.random.default_rng(0).integers(10, model.vocab_size, (count, _PROMPT_TOKENS)).tolist()
    generations = [
        model.prepare(prompt, max_tokens=new_tokens, ignore_eos=True, adapter=adapter)
        for prompt, adapter in zip(prompts, itertools.cycle(adapters))
    ]
    model._run_batch(generations, count)
    return count * min(each.completion.decode_tokens_per_s for each in generations if each.completion)
