"""A whole run: check the folder and the data, load the model, and train, with saves that a later run can resume."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright.finetune import batches, folder
from tilewright.finetune.batches import Example
from tilewright.finetune.examples import listed, read_examples
from tilewright.finetune.folder import History
from tilewright.finetune.ranks import Ranks, joined, training_device
from tilewright.finetune.scoring import Scorer
from tilewright.finetune.trainer import Trainer, learning_rate
from tilewright.llm.loading.loader import Plan, load_decoder, plan_checkpoint
from tilewright.llm.models.rotary import context_limit
from tilewright.ops._common.operands import require_number
from tilewright.quant.encoding import require_format
from tilewright.reading import read_start
from tilewright.runtime.device import Device
from tilewright.runtime.exhaustion import MemoryGuard
from tilewright.spec import ceil_div

_USUAL_LENGTH, _PASSES, _LEAST_STEPS = 2048, 3, 30
# The default share of the examples, and the most that it comes to.
_HELD_OUT, _MOST_HELD_OUT = 0.05, 200
_EVALUATIONS = 10
_SAMPLED_TENSORS = 64


class Settings(NamedTuple):
    """Each is the option of that name, and None is its default. A run resumes only with the same."""

    steps: int | None
    batch: int
    length: int | None
    rank: int
    alpha: float | None
    lr: float
    held_out: float | None
    seed: int
    dtype: str | None
    quantize: str | None


class Job(NamedTuple):
    data: Path
    held_out_data: Path | None
    out: Path
    source: str
    revision: str | None
    device: str | None
    resume: bool
    save_seconds: float
    # What is being done, how much of it is, and how much there is.
    show: Callable[[str, int, int], None]
    note: Callable[[str], None]


def finetune(job: Job, settings: Settings) -> dict[str, Any] | None:
    """Only rank 0 writes, speaks and has a result."""
    _check(job, settings)
    device = training_device(job.device)
    with joined(device) as ranks:
        if ranks.own:
            job = job._replace(show=lambda *_: None, note=lambda _: None)
        else:
            folder.require_usable(job.out, job.resume)
        with nullcontext() if ranks.own else folder.claimed(job.out):
            result = _Run(job, settings, device, ranks).train()
        return None if ranks.own else result


def _check(job: Job, settings: Settings) -> None:
    for option, value in (("--lr", settings.lr), ("--alpha", settings.alpha)):
        if value is not None and not 0 < value < float("inf"):
            raise ValueError(f"{option} must be a finite number above 0, got {value}")
    require_number("finetune", "--save-every", job.save_seconds, least=0)
    if settings.held_out is not None and not 0 <= settings.held_out < 1:
        raise ValueError(f"--held-out is a share of the examples, from 0 to below 1, got {settings.held_out}")
    if settings.held_out is not None and job.held_out_data:
        raise ValueError("give --held-out or --held-out-data, and not both")
    if settings.dtype not in (None, "bfloat16", "float32"):
        raise ValueError(f"--dtype must be bfloat16 or float32, which have a gradient's range, got {settings.dtype!r}")
    if settings.quantize is not None:
        require_format(settings.quantize)


class _Run:
    def __init__(self, job: Job, given: Settings, device: Device, ranks: Ranks) -> None:
        self._job, self._device, self._ranks = job, device, ranks
        history, self._arrays = History({}), dict[str, torch.Tensor]()
        # Asked again, now that the folder is locked.
        if not ranks.own and folder.require_usable(job.out, job.resume):
            history, self._arrays = folder.read_state(job.out)
        self._history, self._is_resumed = ranks.first((history, bool(self._arrays)))
        self._plan = plan = plan_checkpoint(job.source, job.revision)
        if template := plan.tokenizer.template:
            plan.tokenizer.template = template.at(self._history.started)
        limit = context_limit(plan.config).tokens
        if given.length and given.length > limit:
            raise ValueError(f"--length is {given.length:,}, past the model's limit of {limit:,} tokens")
        self._length, self._too_long = given.length or min(_USUAL_LENGTH, limit), 0
        scorer = Scorer(plan.tokenizer, plan.eos_tokens, plan.config.count("vocab_size"), self._length)
        examples = self._read(job.data, scorer)
        if job.held_out_data:
            self._examples, self._held_out = examples, self._read(job.held_out_data, scorer)
        else:
            share = min(_HELD_OUT, _MOST_HELD_OUT / len(examples)) if given.held_out is None else given.held_out
            self._examples, self._held_out = batches.hold_out(examples, share, given.seed)
        self._steps = given.steps or max(_PASSES * ceil_div(len(self._examples), given.batch), _LEAST_STEPS)
        self._alpha = given.alpha or 2.0 * given.rank
        self._dtype = given.dtype or ("bfloat16" if device.info.is_gpu else "float32")
        self._settings = given._replace(steps=self._steps, length=self._length, alpha=self._alpha, dtype=self._dtype)
        options = {f"--{name.replace('_', '-')}": value for name, value in self._settings._asdict().items()}
        data = _digest(examples, self._held_out if job.held_out_data else [])
        self._identity = {"model": _fingerprint(plan), "data": data, **options}

    def _read(self, path: Path, scorer: Scorer) -> list[Example]:
        examples, too_long, unused_keys, lost = read_examples(path, scorer, partial(self._job.show, "Reading"))
        if too_long:
            self._too_long += len(too_long)
            self._job.note(
                f"warning: {path}: {len(too_long):,} of {len(too_long) + len(examples):,} examples have over "
                f"{self._length:,} tokens, and are left out ({listed(too_long)}); --length raises that limit"
            )
        if lost:
            self._job.note(
                f"warning: {path}: the chat template leaves out the reasoning of {len(lost):,} of {len(examples):,} "
                f"examples ({listed(lost)}), so the model learns to answer without it; "
                "some templates keep it if chat_template_kwargs turns it on, or if it is in the content"
            )
        if unused_keys:
            self._job.note(f"{path}: these keys are not used: {', '.join(map(repr, unused_keys[:10]))}")
        return examples

    def train(self) -> dict[str, Any]:
        job, ranks, settings = self._job, self._ranks, self._settings
        history, arrays, is_resumed = self._history, self._arrays, self._is_resumed
        if not is_resumed:
            history.identity = ranks.first(self._identity)
        _require_same(history.identity, self._identity, f"the run in {job.out}" if is_resumed else "rank 0")

        progress = partial(job.show, "Loading")
        decoder = load_decoder(job.source, self._plan, self._device, self._dtype, settings.quantize, progress)
        first, start = len(history.losses), time.monotonic()
        with MemoryGuard(self._device, "training does not fit; lower --length or --rank, or add --quantize q4_k"):
            trainer = Trainer(
                decoder, self._plan.config, settings.rank, self._alpha, settings.seed, self._length, ranks
            )
            if is_resumed:
                if arrays and any(arrays[name].shape != own.shape for name, own in trainer.arrays.items()):
                    raise ValueError(f"the run in {job.out} adapts other layers than this release of Tilewright does")
                trainer.restore(arrays, first)
                arrays.clear()
            self._announce(trainer, first, is_resumed)
            tokens = self._loop(trainer, history)
        return {
            "out": str(job.out),
            "device": self._device.info.name,
            "ranks": ranks.total,
            **settings._asdict(),
            "examples": len(self._examples),
            "held_out": len(self._held_out),
            "too_long": self._too_long,
            "parameters": trainer.lora.parameters.numel(),
            "resumed_from": first,
            "first_loss": history.losses[0],
            "loss": history.losses[-1],
            "first_held_out_loss": history.held_out[0][1] if history.held_out else None,
            "held_out_loss": history.held_out[-1][1] if history.held_out else None,
            "tokens": tokens,
            "seconds": time.monotonic() - start,
        }

    def _announce(self, trainer: Trainer, first: int, is_resumed: bool) -> None:
        note, tokens = self._job.note, batches.count_tokens(self._examples)
        note(
            f"Examples: {len(self._examples):,} to train on, and {len(self._held_out):,} held out. "
            f"Tokens: {tokens:,}, with {batches.count_scored(self._examples):,} scored. Steps: {self._steps:,}. "
            f"Parameters: {trainer.lora.parameters.numel():,}, on {self._device.info.name}."
        )
        if self._job.resume:
            note(
                f"Resuming after step {first:,}." if is_resumed else "There is no save to resume, so this starts anew."
            )
        if not folder.can_plot():
            note("The plot of the loss needs matplotlib: pip install 'tilewright[plot]'")

    def _loop(self, trainer: Trainer, history: History) -> int:
        """Gives the count of tokens that it trained on."""
        job, settings, steps, tokens = self._job, self._settings, self._steps, 0
        job.show("Training", len(history.losses), steps)
        if self._held_out and not history.held_out:
            history.held_out.append([0, trainer.evaluate(self._held_out)])
        saved_at = time.monotonic()
        for step in range(len(history.losses), steps):
            batch, done = batches.batch_of(self._examples, settings.batch, settings.seed, step), step + 1
            try:
                history.losses.append(trainer.step(batch, learning_rate(settings.lr, step, steps)))
            except FloatingPointError as error:
                raise FloatingPointError(f"at step {done:,}, {error}; try a lower --lr") from None
            tokens += batches.count_tokens(batch)
            job.show(f"Training, loss {history.losses[-1]:.3f}", done, steps)
            if done % ceil_div(steps, _EVALUATIONS) == 0 or done == steps:
                line = f"step {done:,} of {steps:,}: loss {history.losses[-1]:.4f}"
                if self._held_out:
                    history.held_out.append([done, trainer.evaluate(self._held_out)])
                    line += f", held out {history.held_out[-1][1]:.4f}"
                job.note(line)
            if done < steps and time.monotonic() - saved_at >= job.save_seconds:
                self._save(trainer, history)
                saved_at = time.monotonic()
        self._save(trainer, history)
        return tokens

    def _save(self, trainer: Trainer, history: History) -> None:
        """The state goes first: it marks the folder as a run's, and the rest can be written again from it."""
        if self._ranks.own:
            return
        job = self._job
        # From another directory, "folder:Q4_K_M" would be a hub name. A link keeps its name, by which parts are found.
        is_local = any(map(os.path.exists, (job.source, job.source.rpartition(":")[0])))
        source = str(Path(job.source).absolute()) if is_local else job.source
        folder.write_state(job.out, history, trainer.arrays)
        folder.write_adapter(job.out, trainer.lora, source, job.revision)
        folder.write_losses(job.out, history)


def _require_same(theirs: dict[str, Any], ours: dict[str, Any], who: str) -> None:
    changed = [key for key in ours if theirs.get(key) != ours[key]]
    if "model" in changed:
        raise ValueError(f"{who} has another model")
    # Another length also changes which examples there are.
    if "data" in changed and "--length" not in changed:
        raise ValueError(f"{who} has other data, or another tokenizer or chat template for it")
    for key in changed:
        if key != "data":
            had, has = ("the default" if each.get(key) is None else each[key] for each in (theirs, ours))
            raise ValueError(f"{who} has {had} for {key}, and this has {has}")


def _digest(*files: list[Example]) -> str:
    digest = hashlib.sha256()
    for examples in files:
        digest.update(repr([[len(sequence.tokens) for sequence in example] for example in examples]).encode())
        for tokens, is_scored in (sequence for example in examples for sequence in example):
            digest.update(tokens.astype("<i4").tobytes() + is_scored.tobytes())
    return digest.hexdigest()


def _fingerprint(plan: Plan) -> str:
    """Of config.json or a GGUF's first keys, the tensors' shapes and some values. A model may move, but not change."""
    digest = hashlib.sha256(read_start(plan.config.path, 1 << 20))
    used = {part.name for request in plan.requests for part in request.parts}
    tensors = [each for _, each in sorted(plan.tensors.tensors.items()) if each.name in used]
    digest.update(repr([(each.name, *each.shape) for each in tensors]).encode())
    for each in tensors[:: ceil_div(len(tensors), _SAMPLED_TENSORS)]:
        digest.update(each.values(each.pieces()[0]).astype("<f4").ravel()[:4096].tobytes())
    return digest.hexdigest()
