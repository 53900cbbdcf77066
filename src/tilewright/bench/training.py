"""Times one training step of a transformers model: the forward pass, the loss and the backward pass."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from tilewright.bench.models import LLAMA_1B
from tilewright.bench.random_weights import build_transformers
from tilewright.bench.results import Limits, Result, Timing
from tilewright.bench.timing import wall_seconds
from tilewright.errors import UnsupportedError
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "training"
# Timed together, so that the host may run ahead of the device as it does in training.
_STEPS = 3
Contender = Callable[[Any], AbstractContextManager[object]]


class Step(NamedTuple):
    """A dense bfloat16 model with tied embeddings, and every weight trained."""

    model: str
    config: Mapping[str, Any]
    batch: int = 4
    length: int = 2048

    @property
    def name(self) -> str:
        return f"training step, {self.model}, {self.batch} × {self.length:,} tokens"

    @property
    def flops(self) -> int:
        """Three matmuls for each weight, and seven halves of one for causal attention."""
        width, layers = self.config["hidden_size"], self.config["num_hidden_layers"]
        kv_width = width // self.config["num_attention_heads"] * self.config["num_key_value_heads"]
        weights = width * (
            self.config["vocab_size"] + layers * (2 * (width + kv_width) + 3 * self.config["intermediate_size"])
        )
        return int(self.batch * self.length * (6 * weights + 7 * layers * self.length * width))


JOBS = [Step("Llama 1B", LLAMA_1B.settings)]


def measure(step: Step, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, step.name, limits.floor_seconds(0, step.flops), step.flops)
    result.time_ours(partial(_time, step, device, _ours))
    if baseline_device is device:
        result.time_baseline("transformers", partial(_time, step, device, nullcontext))
        result.time_baseline("Liger", partial(_time, step, device, _liger))
    return result


def _time(step: Step, device: Device, contender: Contender) -> Timing:
    """By the wall clock, on a model of the contender's own. The peak counts the weights and their gradients."""
    if device.info.backend != "triton":
        raise UnsupportedError("a training step needs CUDA")
    if find_spec("transformers") is None:
        raise UnsupportedError("a training step needs transformers: pip install 'tilewright[hf]'")
    import torch

    # The last contender's model may still be held by a reference cycle.
    gc.collect()
    torch.cuda.empty_cache()
    place = device.info.name
    before = torch.cuda.memory_allocated(place)
    model = build_transformers(step.config, place).train()
    tokens = torch.randint(step.config["vocab_size"], (step.batch, step.length), device=place)

    def run(steps: int) -> None:
        for _ in range(steps):
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            model.zero_grad()

    with contender(model):
        run(1)
        torch.cuda.reset_peak_memory_stats(place)
        seconds = wall_seconds(partial(run, _STEPS), device) / _STEPS
    return Timing(seconds, peak_bytes=torch.cuda.max_memory_allocated(place) - before)


def _ours(model: Any) -> AbstractContextManager[object]:
    import tilewright.hf as hf

    return nullcontext(hf.patch(model))


@contextmanager
def _liger(model: Any) -> Iterator[None]:
    """Liger also replaces names in transformers' own module. They are put back, for whatever runs next."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    names = dict(vars(modeling_llama))
    try:
        apply_liger_kernel_to_llama(model=model)
        yield
    finally:
        vars(modeling_llama).update(names)
