"""Times a whole step of `tilewright finetune`, optimizer included, beside transformers with PEFT and Liger."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.bench.models import LLAMA_8B, RandomModel
from tilewright.bench.random_weights import build_on_gpu, build_transformers
from tilewright.bench.results import Limits, Result, Timing
from tilewright.bench.timing import wall_seconds
from tilewright.bench.training import _liger
from tilewright.errors import UnsupportedError
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "finetune"
_RANK, _ALPHA, _RATE = 16, 32, 1e-5


class Step(NamedTuple):
    """Every linear layer but the head is adapted, each layer is checkpointed, and every token is scored."""

    title: str
    model: RandomModel
    batch: int = 1
    length: int = 2048

    @property
    def name(self) -> str:
        return f"LoRA step, {self.title}, rank {_RANK}, {self.batch} × {self.length:,} tokens"

    @property
    def tokens(self) -> np.ndarray:
        return np.random.default_rng(0).integers(self.model.config["vocab_size"], size=(self.batch, self.length + 1))


JOBS = [
    Step(title, model, batch)
    for batch in (1, 4)
    for title, model in (
        ("Llama 8B in bfloat16", LLAMA_8B),
        ("Llama 8B in Q4_K_M", LLAMA_8B._replace(quantize="q4_k_m")),
    )
]


def measure(step: Step, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, step.name, None, tokens=step.batch * step.length)
    result.time_ours(partial(_time, device, partial(_ours, step, device)))
    if baseline_device is device and not step.model.quantize:
        # PEFT's default is float32, as ours is. In bfloat16 it casts less, and small updates are rounded away.
        for name, is_wide in (("PEFT and Liger", True), ("the same, all bfloat16", False)):
            result.time_baseline(name, partial(_time_theirs, step, device, is_wide))
    return result


def _time(device: Device, make: Callable[[], Callable[[], object]]) -> Timing:
    """By the wall clock. The peak counts the weights, the adapter and the optimizer's state."""
    if device.info.backend != "triton":
        raise UnsupportedError("a LoRA step of this size needs CUDA")
    import torch

    # The last contender's model may still be held by a reference cycle.
    gc.collect()
    torch.cuda.empty_cache()
    before, run = torch.cuda.memory_allocated(device.info.name), make()
    run()
    torch.cuda.reset_peak_memory_stats(device.info.name)
    seconds = wall_seconds(run, device)
    return Timing(seconds, peak_bytes=torch.cuda.max_memory_allocated(device.info.name) - before)


def _ours(step: Step, device: Device) -> Callable[[], object]:
    from tilewright.finetune.batches import Sequence
    from tilewright.finetune.ranks import Ranks
    from tilewright.finetune.trainer import Trainer

    model = build_on_gpu(step.model, device)
    trainer = Trainer(model._decoder, model._config, _RANK, _ALPHA, 0, step.length, Ranks())
    return partial(trainer.step, [[Sequence(row, np.arange(len(row)) > 0)] for row in step.tokens], _RATE)


def _time_theirs(step: Step, device: Device, is_wide: bool) -> Timing:
    with ExitStack() as patches:
        return _time(device, partial(_theirs, step, device, is_wide, patches.enter_context))


def _theirs(step: Step, device: Device, is_wide: bool, enter: Callable[[Any], object]) -> Callable[[], object]:
    """What transformers' Trainer does in a step, with `bf16=True` for a float32 adapter."""
    import peft
    import torch

    base = build_transformers(step.model.settings, device.info.name)
    enter(_liger(base))
    base.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.device(device.info.name):
        model = peft.get_peft_model(base, config, autocast_adapter_dtype=is_wide).train()
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, _RATE, weight_decay=0.0, fused=True)
    tokens = torch.from_numpy(step.tokens[:, :-1].copy()).to(device.info.name)

    def run() -> float:
        with torch.autocast("cuda", torch.bfloat16, enabled=is_wide):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run
