"""Times each workload beside its baselines and the device's measured limits. docs/performance.md gives the method."""

from collections.abc import Collection, Iterator
from types import ModuleType

from tilewright.bench import (
    adapters,
    batch,
    decode,
    draft,
    field,
    finetune,
    gguf,
    loading,
    ops,
    prefill,
    ranks,
    serve,
    soak,
    startup,
    sweep,
    table,
    training,
)
from tilewright.bench.results import Limits, Result
from tilewright.bench.timing import cuda_twin, measure_limits
from tilewright.errors import UnsupportedError
from tilewright.ops._common import catalog
from tilewright.runtime.registry import get_device

__all__ = ["Bench", "Limits", "Result"]

# Workloads that are more than one op. Each module has a NAME, JOBS that have names, and `measure`, as `ops` has.
_SUITES: list[ModuleType] = [
    table, field, training, finetune, decode, prefill, batch, adapters, sweep, loading, startup, soak, serve, gguf,
    ranks, draft,
]  # fmt: skip


class Bench:
    """The workloads of the ops and suites in `names`, or all. Iterating runs them."""

    def __init__(self, names: Collection[str], device: str | None, *, match: str = "", baselines: bool = True) -> None:
        known = [(workload.op, ops.measure, workload) for workload in catalog.workloads()]
        known += [(suite.NAME, suite.measure, job) for suite in _SUITES for job in suite.JOBS]
        catalog.require_known(names, [name for name, *_ in known])
        self._jobs = [(run, job) for name, run, job in known if (not names or name in names) and match in job.name]
        if not self._jobs:
            raise ValueError(f"no workload has {match!r} in its name")
        self.device = get_device(device)
        if self.device.info.name == "interpreter":
            raise UnsupportedError("the interpreter's times say nothing about a kernel; choose another device")
        self._baseline_device = cuda_twin(self.device) if baselines else None
        self._has_baselines = baselines
        self.limits = measure_limits(self.device)

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Result]:
        for run, job in self._jobs:
            # The other suites' baselines need torch on a GPU.
            baseline_device = self.device if run is gguf.measure and self._has_baselines else self._baseline_device
            yield run(job, self.device, baseline_device, self.limits)
