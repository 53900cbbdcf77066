"""Fits a field to an image or a mesh: checks the outputs, trains from a pool on the device, and writes the results."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import FileFormatError, UnsupportedError
from tilewright.fields.encodings import with_derived_scale
from tilewright.fields.field import Field
from tilewright.fields.fitting.task import MESH_SUFFIXES, Progress, Task, not_finite
from tilewright.runtime.arrays import asarray
from tilewright.runtime.registry import get_device
from tilewright.saving import replacing

MAX_BATCH = 1 << 22
# Reading the loss drains the device's queue, so it is done only about this often.
_SECONDS_BETWEEN_LOOKS = 0.25


# A run that overflows ends in one message of our own.
@np.errstate(over="ignore", invalid="ignore")
def fit(
    source: Path,
    *,
    out: Path | None = None,
    field_path: Path | None = None,
    steps: int | None = None,
    batch: int | None = None,
    config: Mapping[str, Any] | None = None,
    resolution: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: Progress = lambda *_: None,
) -> dict[str, Any]:
    """Returns the figures of the run. Each section of `config` replaces the one that would have been chosen."""
    require_outputs(source, {"--out": out, "--field": field_path})
    info = get_device(device).info
    steps = steps or (1000 if info.is_gpu else 500)
    progress("Reading", 0, None)
    task = _task_for(source, out, resolution, info.is_gpu)
    sections = {**_config(task, steps), **(config or {})}
    sections["encoding"] = with_derived_scale(sections["encoding"], task.instant_ngp_resolution)
    field = Field(task.in_dims, task.out_dims, sections, device=info.name, seed=seed)
    batch = batch or task.default_batch
    points, targets = task.samples(batch, steps, np.random.default_rng(seed), progress)
    batch = min(batch, len(points))

    def look(done: int) -> None:
        progress(f"Training, {task.live_figure(field)}", done, steps)

    seconds = _train(field, points, targets, steps, batch, look)
    figures, contents = task.finish(field, progress)
    # Both files are complete before either replaces an earlier one.
    with contextlib.ExitStack() as drafts:
        if out is not None:
            drafts.enter_context(replacing(out)).write_bytes(contents)
        if field_path is not None:
            field.save(field_path)
    return {**figures, "steps": steps, "batch": batch, "seconds": seconds, "device": field.device}


def require_outputs(source: Path, outputs: Mapping[str, Path | None], role: str = "the input") -> None:
    """Checked first, so that a run is not lost at its end."""
    taken = {role: source}
    for flag, path in outputs.items():
        if path is None:
            continue
        final = Path(os.path.realpath(path))
        for name, other in taken.items():
            if final == Path(os.path.realpath(other)) or (final.exists() and other.exists() and final.samefile(other)):
                raise ValueError(f"{flag} {path} would overwrite {name}")
        if not final.parent.is_dir():
            raise FileNotFoundError(f"{flag}: there is no folder {final.parent}")
        if os.path.lexists(final) and not final.is_file():
            raise ValueError(f"{flag} {path} is {'a folder' if final.is_dir() else 'not a plain file'}")
        if final.exists() and not os.access(final, os.W_OK):
            raise PermissionError(f"{flag} {path} is read-only")
        try:
            tempfile.TemporaryFile(dir=final.parent).close()
        except OSError as error:
            raise OSError(f"{flag}: no file can be made in {final.parent}: {error.strerror}") from None
        taken[flag] = path


def _task_for(source: Path, out: Path | None, resolution: int | None, on_gpu: bool) -> Task:
    if source.exists() and not source.is_file():
        raise FileFormatError(source, "this is a folder" if source.is_dir() else "this is not a plain file")
    is_mesh = source.suffix.lower() in MESH_SUFFIXES
    if resolution is not None and not is_mesh:
        raise ValueError("--resolution is for meshes; a picture has the size of its input")
    try:
        if is_mesh:
            from tilewright.fields.fitting.mesh import MeshTask
        else:
            from tilewright.fields.fitting.image import ImageTask
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"fit needs {error.name}: pip install 'tilewright[fit]'") from None
    return MeshTask(source, out, resolution, on_gpu) if is_mesh else ImageTask(source, out, on_gpu)


def _config(task: Task, steps: int) -> dict[str, Any]:
    """The rate halves at each tenth of the run from its middle on, which settles the noise of small batches."""
    adam = {"otype": "Adam", "learning_rate": 1e-2, "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 1e-8}
    start = max(steps // 2, 20)
    decay = {"decay_start": start, "decay_interval": start // 5, "decay_end": 2 * start - 1, "decay_base": 0.5}
    return {
        "encoding": task.encoding,
        "network": {"otype": "FullyFusedMLP", "activation": "ReLU", "n_neurons": 64, "n_hidden_layers": 2},
        "loss": {"otype": task.loss},
        "optimizer": {"otype": "ExponentialDecay", **decay, "nested": adam},
    }


def _train(
    field: Field, points: np.ndarray, targets: np.ndarray, steps: int, batch: int, look: Callable[[int], None]
) -> float:
    """Goes round the shuffled pool, so a batch is a view on the device. Returns the seconds that it took."""
    count = len(points)
    pool = [asarray(np.concatenate([rows, rows[:batch]]), device=field.device) for rows in (points, targets)]
    started = looked = time.perf_counter()
    stride = next_look = 1
    for done in range(1, steps + 1):
        start = (done - 1) * batch % count
        loss = field.step(*(rows[start : start + batch] for rows in pool))
        if done in (next_look, steps):
            if not math.isfinite(value := float(loss)):
                raise not_finite(f"the loss is {'NaN' if math.isnan(value) else 'infinite'} at step {done}")
            if time.perf_counter() - looked < _SECONDS_BETWEEN_LOOKS:
                stride *= 2
            look(done)
            next_look, looked = done + stride, time.perf_counter()
    return time.perf_counter() - started
