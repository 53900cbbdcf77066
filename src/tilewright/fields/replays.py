"""Repeats a step on new batches from a recording of it."""

from collections.abc import Callable
from typing import NamedTuple

from tilewright.ops.elementwise import copy
from tilewright.runtime.arrays import record
from tilewright.runtime.device import Device
from tilewright.spec import Tensor

KEPT_SIZES = 4


class _Recording(NamedTuple):
    x: Tensor
    target: Tensor
    replay: Callable[[], Tensor]


class Replays:
    """Calls `step(x, target)`, which returns a loss.

    Recording takes longer than a step, and holds the step's memory. So a batch size is recorded only when it comes
    again, and only the latest few sizes are remembered.
    """

    def __init__(self, step: Callable[[Tensor, Tensor], Tensor], device: Device) -> None:
        self._step, self._device = step, device
        self._latest: dict[int, _Recording | None] = {}

    def __call__(self, x: Tensor, target: Tensor) -> Tensor:
        count = x.shape[0]
        if count not in self._latest:
            if len(self._latest) == KEPT_SIZES:
                del self._latest[next(iter(self._latest))]
            self._latest[count] = None
            return self._step(x, target)
        recording = self._latest[count] = self._latest.pop(count)
        # The next replay writes over the loss. Its copy is allocated first, so that nothing fails after a replay.
        result = self._device.empty((), "float32")
        if recording is None:
            x, target = (copy(array, self._device.zeros(tuple(array.shape), "float32")) for array in (x, target))
            # Recording runs the step once, but on CUDA the array that it returns is not the one that this run filled.
            loss, step = self._device.zeros((), "float32"), self._step
            self._latest[count] = _Recording(x, target, record(lambda *batch: copy(step(*batch), loss), x, target))
        else:
            copy(x, recording.x)
            copy(target, recording.target)
            loss = recording.replay()
        return copy(loss, result)

    def forget(self) -> None:
        self._latest.clear()
