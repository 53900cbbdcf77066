"""Times one training step of a large embedding table: the lookup, the backward pass and the update."""

import gc
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.bench.results import Limits, Result, Timing
from tilewright.bench.timing import device_seconds, host_seconds
from tilewright.errors import UnsupportedError
from tilewright.runtime.device import Device
from tilewright.spec import format_bytes

__all__ = ["JOBS", "NAME", "measure"]

NAME = "table"
_BASELINE = "Embedding + SparseAdam"


class Step(NamedTuple):
    """A bfloat16 table, and ids whose odds fall as 1 / rank."""

    method: str
    rows: int
    width: int = 768
    batch: int = 65536

    @property
    def name(self) -> str:
        return f"table step, {self.method}, {self.rows:,}×{self.width}, {self.batch:,} Zipf ids"

    @property
    def row_bytes(self) -> int:
        """A row's weights and optimizer state."""
        return 2 * self.width + (8 * self.width if self.method == "SparseAdamW" else 12)

    def ids(self) -> np.ndarray:
        rng, odds = np.random.default_rng(0), 1 / np.arange(1, self.rows + 1)
        # The hot rows of a real table are not neighbours.
        return rng.permutation(self.rows)[rng.choice(self.rows, self.batch, p=odds / odds.sum())]

    def moved_bytes(self, ids: np.ndarray) -> int:
        """The lookup reads each touched row and writes its output. The update reads the gradient and those rows."""
        return 2 * self.batch * 2 * self.width + len(np.unique(ids)) * (2 * self.width + 2 * self.row_bytes)


JOBS = [Step(method, rows) for method in ("SparseAdamW", "RowwiseAdam") for rows in (4_000_000, 400_000)]


def measure(step: Step, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    ids = step.ids()
    result = Result(NAME, step.name, limits.floor_seconds(step.moved_bytes(ids), 0))
    result.time_ours(partial(_time, step, ids, device, result.memory))
    if baseline_device is device and step.method == "SparseAdamW":
        result.time_baseline(_BASELINE, partial(_time, step, ids, device, None))
    return result


def _time(step: Step, ids: np.ndarray, device: Device, memory: dict[str, int] | None) -> Timing:
    """Ours, which fills `memory`, or without that the baseline."""
    if device.info.backend != "triton":
        raise UnsupportedError("a table step needs CUDA")
    import torch

    # The last contender's table may still be held by a reference cycle.
    gc.collect()
    torch.cuda.empty_cache()
    needed, free = step.rows * step.row_bytes, device.free_bytes()
    if free is not None and needed + (2 << 30) > free:
        raise UnsupportedError(f"the table and its state take {format_bytes(needed)}; {format_bytes(free)} is free")

    place = device.info.name
    batch = device.upload(ids)
    incoming = torch.randn(step.batch, step.width, dtype=torch.bfloat16, device=place)
    torch.cuda.reset_peak_memory_stats(place)
    before = torch.cuda.memory_allocated(place)
    table, optimizer = _contender(step, place, is_ours=memory is not None)

    def call() -> None:
        table(batch).backward(incoming)
        optimizer.step()
        optimizer.zero_grad()

    call()
    state = [x for x in optimizer.state[table.weight].values() if isinstance(x, torch.Tensor)]
    held = table.weight.nbytes + sum(x.nbytes for x in state)
    extra = torch.cuda.max_memory_allocated(place) - before - held
    if memory is not None:
        memory.update({"weights": table.weight.nbytes, "state": held - table.weight.nbytes, "peak beyond them": extra})
    return Timing(device_seconds([call], device), host_seconds(call, device), extra)


def _contender(step: Step, place: str, *, is_ours: bool) -> tuple[Any, Any]:
    import torch

    import tilewright.nn as nn
    import tilewright.optim as optim

    if is_ours:
        table = nn.SparseEmbedding(step.rows, step.width, dtype=torch.bfloat16, device=place)
        return table, getattr(optim, step.method)([table])
    baseline = torch.nn.Embedding(step.rows, step.width, sparse=True, dtype=torch.bfloat16, device=place)
    return baseline, torch.optim.SparseAdam(baseline.parameters())
