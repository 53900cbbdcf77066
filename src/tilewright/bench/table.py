"""Times one training step of a large embedding table: the lookup, the backward pass and the update."""

import gc
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.bench.results import Limits, Result, Timing
from tilewright.bench.timing import device_seconds, host_seconds, wall_seconds
from tilewright.errors import UnsupportedError
from tilewright.runtime.device import Device
from tilewright.runtime.registry import get_device
from tilewright.spec import format_bytes

__all__ = ["JOBS", "NAME", "measure"]

NAME = "table"
# An offloaded table's steps take turns at so many batches, so that a prefetch is of other rows than the step's.
_BATCHES = 4


class Step(NamedTuple):
    """A bfloat16 table, and ids whose odds fall as 1 / rank. Or with `bag`, a float32 one, and bags of uniform ids."""

    method: str
    rows: int
    width: int = 768
    batch: int = 65536
    bag: int = 0
    offload: bool = False
    prefetch: bool = False

    @property
    def name(self) -> str:
        ids = f"bags of {self.bag}" if self.bag else "Zipf ids"
        place = ", in host memory" * self.offload + ", prefetched" * self.prefetch
        return f"table step, {self.method}, {self.rows:,}×{self.width}, {self.batch:,} {ids}{place}"

    @property
    def weight_bytes(self) -> int:
        return self.width * (4 if self.bag else 2)

    @property
    def row_bytes(self) -> int:
        """A row's weights and optimizer state."""
        return self.weight_bytes + {"SparseAdamW": 8 * self.width, "RowwiseAdam": 12, "RowwiseAdagrad": 4}[self.method]

    @property
    def baseline(self) -> str | None:
        if self.bag:
            return "EmbeddingBag + Adagrad"
        return "Embedding + SparseAdam" if self.method == "SparseAdamW" and not self.offload else None

    def ids(self) -> np.ndarray:
        """One batch after another, on the first axis."""
        rng = np.random.default_rng(0)
        if self.bag:
            return rng.integers(self.rows, size=(1, self.batch, self.bag))
        odds, shape = 1 / np.arange(1, self.rows + 1), (_BATCHES if self.offload else 1, self.batch)
        # The hot rows of a real table are not neighbours.
        return rng.permutation(self.rows)[rng.choice(self.rows, shape, p=odds / odds.sum())]

    def moved_bytes(self, ids: np.ndarray) -> int:
        """The lookup reads each touched row and writes its output. The update reads the gradient and those rows."""
        return 2 * self.batch * self.weight_bytes + len(np.unique(ids)) * (self.weight_bytes + 2 * self.row_bytes)


JOBS = [
    *(Step(method, rows) for method in ("SparseAdamW", "RowwiseAdam") for rows in (4_000_000, 400_000)),
    Step("RowwiseAdagrad", 4_000_000, 128, bag=20),
    *(Step("RowwiseAdam", 20_000_000, offload=True, prefetch=prefetch) for prefetch in (False, True)),
]


def measure(step: Step, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    ids = step.ids()
    # The bus bounds an offloaded table, and not the GPU's memory.
    result = Result(NAME, step.name, None if step.offload else limits.floor_seconds(step.moved_bytes(ids[0]), 0))
    result.time_ours(partial(_time, step, ids, device, result, is_ours=True))
    if baseline_device is device and step.baseline:
        result.time_baseline(step.baseline, partial(_time, step, ids, device, result, is_ours=False))
    return result


def _time(step: Step, ids: np.ndarray, device: Device, result: Result, *, is_ours: bool) -> Timing:
    if device.info.backend != "triton":
        raise UnsupportedError("a table step needs CUDA")
    import torch

    # The last contender's table may still be held by a reference cycle.
    gc.collect()
    torch.cuda.empty_cache()
    needed, free = step.rows * step.row_bytes, (get_device("cpu") if step.offload else device).free_bytes()
    if free is not None and needed + (2 << 30) > free:
        raise UnsupportedError(f"the table and its state take {format_bytes(needed)}; {format_bytes(free)} is free")

    place = device.info.name
    batches = [device.upload(each) for each in ids]
    incoming = torch.randn(step.batch, step.width, dtype=torch.float32 if step.bag else torch.bfloat16, device=place)
    torch.cuda.reset_peak_memory_stats(place)
    before = torch.cuda.memory_allocated(place)
    table, optimizer = _contender(step, incoming, is_ours=is_ours)
    call = _stepper(table, optimizer, batches, incoming, step.prefetch)
    for _ in batches:
        call()
    state = [x for x in optimizer.state[table.weight].values() if isinstance(x, torch.Tensor)]
    held = table.weight.nbytes + sum(x.nbytes for x in state)
    extra = torch.cuda.max_memory_allocated(place) - before - (0 if step.offload else held)
    if is_ours:
        sizes = {"weights": table.weight.nbytes, "state": held - table.weight.nbytes, "peak beyond them": extra}
        result.memory.update(sizes)
    wall = wall_seconds(call, device)
    result.notes[f"wall clock, {'ours' if is_ours else step.baseline}"] = f"{wall * 1e6:,.0f} µs"
    # Events on one stream would miss a prefetch.
    return Timing(wall if step.offload else device_seconds([call], device), host_seconds(call, device), extra)


def _stepper(table: Any, optimizer: Any, batches: list[Any], incoming: Any, prefetch: bool) -> Callable[[], None]:
    pairs = itertools.pairwise(itertools.cycle(batches))

    def call() -> None:
        ids, coming = next(pairs)
        found = table(ids)
        if prefetch:
            table.prefetch(coming)
        found.backward(incoming)
        optimizer.step()
        optimizer.zero_grad()

    return call


def _contender(step: Step, like: Any, *, is_ours: bool) -> tuple[Any, Any]:
    import torch

    import tilewright.nn as nn
    import tilewright.optim as optim

    options = {"dtype": like.dtype, "device": like.device}
    if is_ours:
        kind = nn.SparseEmbeddingBag if step.bag else nn.SparseEmbedding
        table = kind(step.rows, step.width, offload=step.offload, **options)
        return table, getattr(optim, step.method)([table])
    if step.bag:
        bags = torch.nn.EmbeddingBag(step.rows, step.width, mode="sum", sparse=True, **options)
        return bags, torch.optim.Adagrad(bags.parameters())
    baseline = torch.nn.Embedding(step.rows, step.width, sparse=True, **options)
    return baseline, torch.optim.SparseAdam(baseline.parameters())
