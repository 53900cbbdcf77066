"""A field's arrays, and the launches that train them. Points here are float32, of shape (count, in_dims)."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tilewright.errors import OutOfMemoryError
from tilewright.fields.config import Config
from tilewright.fields.network import Views
from tilewright.ops.elementwise import add, copy, scaled
from tilewright.ops.field_training import adam_step, field_loss, loss_scale_for
from tilewright.ops.field_training.contract import AdamState
from tilewright.runtime.arrays import record
from tilewright.runtime.device import Device
from tilewright.spec import Tensor, format_bytes

KEPT_SIZES = 4


def array_dtypes(config: Config) -> dict[str, str]:
    """The arrays that a field holds, each with an entry for every parameter."""
    dtypes = dict.fromkeys(AdamState._fields, "float32") | {"steps": "int32"}
    return dtypes if config.optimizer.average_decay is None else dtypes | {"average": "float32"}


def require_room(config: Config, device: Device) -> None:
    count = config.network.parameter_count
    needed, free = 4 * count * len(array_dtypes(config)), device.free_bytes()
    if free is not None and needed > free:
        raise OutOfMemoryError(
            f"a field of {count:,} parameters takes {format_bytes(needed)} with its optimizer, and "
            f"{device.info.name} has {format_bytes(free)} free; lower log2_hashmap_size"
        )


class Trainer:
    def __init__(self, config: Config, device: Device, start: Mapping[str, np.ndarray]) -> None:
        """An array that `start` lacks is zero."""
        self.config, self.device, self.network = config, device, config.network
        shape = (self.network.parameter_count,)
        self.arrays = {
            name: device.upload(start[name]) if name in start else device.zeros(shape, dtype)
            for name, dtype in array_dtypes(config).items()
        }
        self._state = AdamState(*(self.arrays[name] for name in AdamState._fields))
        self.parameters = self.network.split(self._state.parameters)
        self._gradients = self.network.split(self._state.gradients)
        self._one, self._rate_factor = (device.upload(np.ones((), np.float32)) for _ in range(2))
        self._scheduled = 1.0
        self.watched: Tensor | None = None
        # Set once Adam is launched, for a caller that must know whether a step that failed had got so far.
        self.has_updated = False
        # float16 is for tensor cores and bandwidth. NumPy only emulates it.
        self.dtype = "float32" if device.info.backend in ("cpu", "reference") else "float16"

    def add_gradients(self, x: Tensor, grad_out: Tensor) -> Tensor:
        """Returns the gradient of x."""
        features = self.network.features(x, self.parameters, self.dtype)
        scale = loss_scale_for(grad_out)
        return self.network.backward(
            x, features, self.parameters, grad_out, scale, dst=self._gradients, input_gradient=True
        )

    def schedule(self, steps_done: int) -> None:
        """Sets the rate of the next updates, recorded ones too. By launches, since an upload may wait for the GPU."""
        if (factor := self.config.optimizer.rate_factor(steps_done)) != self._scheduled:
            copy(scaled(self._one, factor), self._rate_factor)
            self._scheduled = factor

    def step(self, x: Tensor, target: Tensor) -> Tensor:
        """Returns the loss."""
        with self.device.without_autocast():
            loss = self._add_loss_gradients(x, target)
        self.update()
        return loss

    def update(self) -> None:
        optimizer = self.config.optimizer
        factor = None if optimizer.decay is None else self._rate_factor
        adam_step(self._state, self.network.matrix_count, optimizer.adam, factor)
        self.has_updated = True
        if (decay := optimizer.average_decay) is not None:
            average = self.arrays["average"]
            copy(add(scaled(average, decay), scaled(self._state.parameters, 1 - decay)), average)

    def averaged(self, steps_done: int) -> Views:
        """The average starts from zero. Its correction waits until here, so that a recorded update needs no count."""
        decay = self.config.optimizer.average_decay
        if decay is None or steps_done == 0:
            return self.parameters
        return self.network.split(scaled(self.arrays["average"], 1 / (1 - decay**steps_done)))

    def watch_parameters(self) -> None:
        """Notes their values, so that `follow_writes` can tell a caller's write from an update."""
        if "average" in self.arrays:
            if self.watched is None:
                self.watched = self.device.empty((self.network.parameter_count,), "float32")
            copy(self._state.parameters, self.watched)

    def follow_writes(self, steps_done: int) -> bool:
        """If a caller has written to the parameters, restarts the average from them. Only their values can show it."""
        decay, parameters = self.config.optimizer.average_decay, self._state.parameters
        if decay is None or self.watched is None or float(field_loss(parameters, self.watched, "l1")[0]) == 0:
            return False
        copy(scaled(parameters, 1 - decay**steps_done), self.arrays["average"])
        self.watch_parameters()
        return True

    def _add_loss_gradients(self, x: Tensor, target: Tensor) -> Tensor:
        features = self.network.features(x, self.parameters, self.dtype)
        prediction = self.network.outputs(features, self.parameters, "float32")
        loss, grad, scale = field_loss(prediction, target, self.config.loss)
        self.network.backward(x, features, self.parameters, grad, scale, dst=self._gradients, input_gradient=False)
        return loss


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
