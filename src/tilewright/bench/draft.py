"""Times speculative decoding by the wall clock, through `generate`, beside the same model with no draft."""

import gc
import inspect
import statistics
from collections.abc import Sequence as Listing
from typing import Any, NamedTuple

import numpy as np

from tilewright.bench.models import LLAMA_8B, RandomModel
from tilewright.bench.random_weights import build_on_gpu
from tilewright.bench.results import Limits, Result, Timing
from tilewright.llm import Model, load
from tilewright.llm.engine.drafters import Lookup
from tilewright.llm.engine.request import Sequence
from tilewright.llm.text.prompts import Prompt
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "draft"
_REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_RUNS = 5
_CODE = """
    def summarize(orders):
        totals = {}
        for order in orders:
            if order.status == "cancelled":
                continue
            price = order.quantity * order.unit_price
            if order.discount:
                price -= price * order.discount / 100
            totals[order.customer] = totals.get(order.customer, 0) + price
        ranking = sorted(totals.items(), key=lambda item: item[1], reverse=True)
        for position, (customer, amount) in enumerate(ranking, start=1):
            print(f"{position}. {customer} spent {amount:.2f} this month")
        return ranking
"""


class Verify(NamedTuple):
    """A step of four tokens, beside a step of one."""

    name: str
    model: RandomModel


class Reply(NamedTuple):
    name: str
    prompt: str


JOBS = [
    Verify("verify 4 tokens, Llama 8B in Q4_K_M", LLAMA_8B._replace(quantize="q4_k_m")),
    Reply(
        "lookup, an edit",
        f"```python\n{inspect.cleandoc(_CODE)}\n```\nAdd type hints.",
    ),
    Reply("lookup, free text", "Write a story about a lighthouse keeper who finds a map."),
]


class _Wrong(Lookup):
    """Promises three right tokens and gives random ones, so that every step verifies four and gains nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._tokens = np.random.default_rng(1).integers(10, 30000, (256, 3)).tolist()

    def odds(self, sequence: Sequence) -> list[float]:
        return [1.0] * 3

    def propose(self, sequences: list[Sequence], count: int) -> list[Listing[int]]:
        return [self._tokens[each.draws] for each in sequences]


def measure(job: Verify | Reply, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    gc.collect()
    result = Result(NAME, job.name, None, tokens=1)
    result.time_ours(lambda: _verify(job, device, result) if isinstance(job, Verify) else _reply(job, device, result))
    return result


def _verify(job: Verify, device: Device, result: Result) -> Timing:
    model, prompt = build_on_gpu(job.model, device), np.random.default_rng(0).integers(10, 30000, 128).tolist()
    (plain,) = _seconds([model], prompt, max_tokens=128)
    model.engine.use_drafter(_Wrong())
    (ours,) = _seconds([model], prompt, max_tokens=128)
    result.time_baseline("a plain step", lambda: Timing(plain))
    return Timing(ours)


def _reply(job: Reply, device: Device, result: Result) -> Timing:
    models = [load(_REAL_MODEL, device=device.info.name, draft=draft) for draft in ("lookup", None)]
    messages = [{"role": "user", "content": job.prompt}]
    reply = models[0].generate(messages, max_tokens=200)
    result.notes["drafts"] = f"{reply.accepted_tokens} of {reply.drafted_tokens} right, in {len(reply.tokens)} tokens"
    ours, plain = _seconds(models, messages, max_tokens=200)
    result.time_baseline("no draft", lambda: Timing(plain))
    return Timing(ours)


def _seconds(models: list[Model], prompt: Prompt, **options: Any) -> list[float]:
    """For each model, the median for a token. They take turns, and the first turn warms up."""
    rates = [[each.generate(prompt, **options).decode_tokens_per_s for each in models] for _ in range(1 + _RUNS)]
    return [1 / statistics.median(own) for own in zip(*rates[1:], strict=True)]
