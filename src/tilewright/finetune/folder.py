"""A run's folder: the adapter as PEFT reads it, the losses, and the state that a run resumes from."""

import csv
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch

from tilewright.errors import FileFormatError
from tilewright.finetune.lora import Lora
from tilewright.llm.loading.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tilewright.saving import replacing

STATE_FILE = "training_state.safetensors"
_FORMAT, _VERSION = "tilewright.finetune", 1
# As the drafts of a save do.
_HIDDEN = ".tilewright-"


@dataclass
class History:
    """`identity` has all that the result depends on, by the name of its option. Each step so far has a loss."""

    identity: dict[str, Any]
    losses: list[float] = field(default_factory=list)
    # Pairs of a count of steps and a loss.
    held_out: list[list[float]] = field(default_factory=list)
    # A chat template that writes the date gets this one, so that a later day gives the same tokens.
    started: str = field(default_factory=lambda: datetime.now().isoformat())


def require_usable(folder: Path, resume: bool) -> bool:
    """Whether there is a run to resume. Nothing else that a folder holds is ever written over."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--out: {folder} is not a folder")
    has_state = (folder / STATE_FILE).exists()
    if has_state and not resume:
        raise FileExistsError(
            f"--out: {folder} holds a run already; add --resume to go on with it, or name a new folder"
        )
    if not has_state and folder.exists() and any(not each.name.startswith(_HIDDEN) for each in folder.iterdir()):
        lacking = f", and has no {STATE_FILE} to resume from" * resume
        raise FileExistsError(f"--out: {folder} is not empty{lacking}; name a new folder")
    return has_state


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other runs out. The system frees the lock of a killed process. A new folder that stays empty is removed."""
    is_new, lock = not folder.exists(), folder / f"{_HIDDEN}finetune.lock"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(lock, blocking=False).acquire()
    except filelock.Timeout:
        raise FileExistsError(f"--out: another run is writing to {folder}") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
                if is_new:
                    folder.rmdir()


def write_state(folder: Path, history: History, arrays: dict[str, torch.Tensor]) -> None:
    arrays, text = {name: array.cpu() for name, array in arrays.items()}, json.dumps(asdict(history))
    metadata = {"format": _FORMAT, "version": str(_VERSION), "history": text, "crc32": _checksum(text, arrays)}
    _write_tensors(folder / STATE_FILE, arrays, metadata)


def read_state(folder: Path) -> tuple[History, dict[str, torch.Tensor]]:
    path = folder / STATE_FILE
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, arrays = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise FileFormatError(path, f"the file is damaged: {error}") from None
    if metadata.get("format") != _FORMAT:
        raise FileFormatError(path, "this is not the state of a run of tilewright finetune")
    if metadata.get("version") != str(_VERSION):
        cause = f"its version is {metadata.get('version')}, and this release reads {_VERSION}; upgrade Tilewright"
        raise FileFormatError(path, cause)
    if metadata.get("crc32") != _checksum(metadata.get("history", ""), arrays):
        raise FileFormatError(path, "the file is damaged: its checksum is wrong")
    return History(**json.loads(metadata["history"])), arrays


def _checksum(text: str, arrays: dict[str, torch.Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def write_adapter(folder: Path, lora: Lora, base_model: str, revision: str | None) -> None:
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": matrix.clone(memory_format=torch.contiguous_format)
        for name, pair in lora.matrices(lora.parameters.cpu()).items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        # In full, since a vision tower or a router may have modules whose names end alike.
        "target_modules": list(lora.shapes),
    }
    _write_tensors(folder / ADAPTER_WEIGHTS, tensors, {"format": "pt"})
    with replacing(folder / ADAPTER_CONFIG) as draft:
        draft.write_text(json.dumps(config, indent=2) + "\n")


def _write_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from None


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def write_losses(folder: Path, history: History) -> None:
    losses, held_out = dict(enumerate(history.losses, 1)), {int(step): loss for step, loss in history.held_out}
    with replacing(folder / "loss.csv") as draft, draft.open("w", newline="") as file:
        rows = [(step, losses.get(step), held_out.get(step)) for step in sorted(losses.keys() | held_out.keys())]
        csv.writer(file).writerows([("step", "loss", "held_out_loss"), *rows])
    if not can_plot():
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(losses), list(losses.values()), linewidth=1, label="training")
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), marker="o", label="held out")
    axes.set(xlabel="step", ylabel="loss, in nats for each scored token", ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    with replacing(folder / "loss.png") as draft:
        figure.savefig(draft, dpi=150)
