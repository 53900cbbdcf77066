"""Runs a long, varied job, and reports the host's and the device's memory after a warm-up and at the end."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.bench.chat_checkpoint import write_chat_checkpoint
from tilewright.bench.field import Step
from tilewright.bench.memory import held_bytes
from tilewright.bench.models import SMALL_LLAMA
from tilewright.bench.results import Limits, Result, Timing
from tilewright.fields import Field
from tilewright.llm import Model, load
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "soak"

_LONGEST_PROMPT, _LONGEST_REPLY, _TURNS, _MOST_PROMPTS = 1000, 400, 4, 8
_FIELD = Step("image", 2, 3, 15, batch=1 << 16)


class Soak(NamedTuple):
    """`work` goes on for ever, and yields how many units it has just done."""

    total: int
    unit: str
    work: Callable[[Device], Iterator[int]]

    @property
    def name(self) -> str:
        return f"memory over {self.total:,} {self.unit}"


def _replies(device: Device) -> Iterator[int]:
    """In turn: a chat, a raw prompt, a stream that is left unfinished and a batch. Sizes and sampling always change."""
    with tempfile.TemporaryDirectory() as folder:
        write_chat_checkpoint(SMALL_LLAMA, Path(folder))
        model = load(folder, device=device.info.name)
    rng = np.random.default_rng(0)
    while True:
        messages = []
        for _ in range(_TURNS):
            messages.append({"role": "user", "content": model.detokenize(_prompt(model, rng)[:100])})
            reply = model.generate(messages, **_options(rng))
            messages.append({"role": "assistant", "content": reply.text[:500]})
            yield len(reply.tokens)
        yield len(model.generate(_prompt(model, rng), **_options(rng)).tokens)
        next(model.stream(_prompt(model, rng), **_options(rng)), None)
        prompts = [_prompt(model, rng) for _ in range(rng.integers(1, _MOST_PROMPTS + 1))]
        yield sum(len(reply.tokens) for reply in model.generate_batch(prompts, **_options(rng)))


def _prompt(model: Model, rng: np.random.Generator) -> list[int]:
    return rng.integers(300, model.vocab_size, rng.integers(1, _LONGEST_PROMPT)).tolist()


def _options(rng: np.random.Generator) -> dict[str, Any]:
    sampling = {"temperature": rng.uniform(0.5, 1.5), "top_k": int(rng.integers(2, 100)), "top_p": rng.uniform(0.5, 1)}
    length = {"max_tokens": int(rng.integers(1, _LONGEST_REPLY)), "ignore_eos": True}
    return length | sampling if rng.integers(2) else length


def _field_steps(device: Device) -> Iterator[int]:
    """Runs of steps on batches from the host. Each run has a new size, and ends with a look at the field."""
    field = Field(_FIELD.in_dims, _FIELD.out_dims, _FIELD.config, device=device.info.name)
    (x, target), rng = _FIELD.samples(), np.random.default_rng(0)
    while True:
        size, steps = int(rng.integers(1, _FIELD.batch)), int(rng.integers(1, 100))
        for _ in range(steps):
            loss = field.step(x[:size], target[:size])
        field(x[:size])
        float(loss)
        yield steps


JOBS = [Soak(100_000, "generated tokens", _replies), Soak(10_000, "field steps", _field_steps)]


def measure(soak: Soak, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, soak.name, None)
    result.time_ours(partial(_run, soak, device, result))
    return result


def _run(soak: Soak, device: Device, result: Result) -> Timing:
    """Memory rises and falls with the size of the latest call, so each figure is the most over a fifth of the total."""
    work, fifth = soak.work(device), soak.total // 5
    warm = _most_held(work, fifth, device)
    start = time.perf_counter()
    fifths = [_most_held(work, fifth, device) for _ in range(5)]
    seconds = time.perf_counter() - start
    for place in warm:
        result.memory |= {f"{place} after warm-up": warm[place], f"{place} at the end": fifths[-1][place]}
        result.notes[f"{place}, by fifths"] = ", ".join(f"{each[place] / 1e6:,.0f}" for each in fifths) + " MB"
    return Timing(seconds)


def _most_held(work: Iterator[int], count: int, device: Device) -> dict[str, int]:
    most: dict[str, int] = {}
    while count > 0:
        count -= next(work)
        most = {place: max(size, most.get(place, 0)) for place, size in held_bytes(device).items()}
    return most
