"""Times one training step of a transformers model: the forward pass, the loss and the backward pass."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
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
    def is_hybrid(self) -> bool:
        return "linear_num_value_heads" in self.config

    @property
    def flops(self) -> int:
        """Three matmuls for each weight, and seven halves of one for causal attention. The delta rule is left out."""
        config = self.config
        width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
        dim, attending = config.get("head_dim", width // heads), layers // 4 if self.is_hybrid else layers
        rows = config["vocab_size"] + 3 * layers * config["intermediate_size"]
        rows += attending * dim * ((2 + self.is_hybrid) * heads + 2 * config["num_key_value_heads"])
        if self.is_hybrid:
            keys, values = (config[f"linear_num_{x}_heads"] * config[f"linear_{x}_head_dim"] for x in ("key", "value"))
            rows += (layers - attending) * (2 * keys + 3 * values)
        return int(self.batch * self.length * (6 * rows * width + 7 * attending * self.length * heads * dim))


_QWEN3_5_2B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}
JOBS = [Step("Llama 1B", LLAMA_1B.settings), Step("Qwen3.5-2B", _QWEN3_5_2B)]


def measure(step: Step, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, step.name, limits.floor_seconds(0, step.flops), step.flops)
    result.time_ours(partial(_time, step, device, _ours))
    if baseline_device is device:
        beside = " with flash-linear-attention" * step.is_hybrid
        for name, contender in ("transformers", nullcontext), ("Liger", _liger):
            result.time_baseline(name + beside, partial(_time_baseline, step, device, contender))
    return result


def _time_baseline(step: Step, device: Device, contender: Contender) -> Timing:
    if step.is_hybrid:
        # transformers finds it by itself, and without it would run a far slower delta rule.
        import_module("fla.ops.gated_delta_rule")
    return _time(step, device, contender)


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
    import liger_kernel.transformers as liger

    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    try:
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type.removesuffix('_text')}")(model=model)
        yield
    finally:
        names.update(before)
