"""Times each workload beside its peers and the device's measured limits. docs/performance.md gives the method."""

from collections.abc import Collection, Iterator

from tilewright.bench import decode, ops, table
from tilewright.bench.results import Limits, Result
from tilewright.bench.timing import cuda_twin, measure_limits
from tilewright.errors import UnsupportedError
from tilewright.ops import catalog
from tilewright.runtime.registry import get_device

__all__ = ["Bench", "Limits", "Result"]


class Bench:
    """The workloads of the ops in `names`, or all. Iterating runs them.

    "decode" names the whole models, and "table" an embedding table's training step.
    """

    def __init__(self, names: Collection[str], device: str | None, *, match: str = "", peers: bool = True) -> None:
        workloads = catalog.workloads()
        catalog.require_known(names, [*(workload.op for workload in workloads), decode.NAME, table.NAME])
        self._workloads = [each for each in workloads if (not names or each.op in names) and match in each.name]
        self._models = [each for each in decode.MODELS if (not names or decode.NAME in names) and match in each.name]
        self._steps = [each for each in table.STEPS if (not names or table.NAME in names) and match in each.name]
        if not len(self):
            raise ValueError(f"no workload has {match!r} in its name")
        self.device = get_device(device)
        if self.device.info.name == "interpreter":
            raise UnsupportedError("the interpreter's times say nothing about a kernel; choose another device")
        self._peer_device = cuda_twin(self.device) if peers else None
        self.limits = measure_limits(self.device)

    def __len__(self) -> int:
        return len(self._workloads) + len(self._steps) + len(self._models)

    def __iter__(self) -> Iterator[Result]:
        for workload in self._workloads:
            yield ops.measure(workload, self.device, self._peer_device, self.limits)
        for step in self._steps:
            yield table.measure(step, self.device, self._peer_device, self.limits)
        for model in self._models:
            yield decode.measure(model, self.device, self._peer_device, self.limits)
