"""`tw.Field`: a neural field that trains on any device."""

import json
import math
import os
from pathlib import Path
from typing import Any, Self

import numpy as np

from tilewright.fields import stored
from tilewright.fields.config import Source, build_config
from tilewright.fields.network import Views
from tilewright.fields.stored import Snapshot
from tilewright.fields.trainer import Replays, Trainer, require_room
from tilewright.ops._common.array_api import cast, namespace
from tilewright.ops._common.operands import require_count, require_floats, require_shape
from tilewright.ops.elementwise import add
from tilewright.runtime.arrays import asarray, to_numpy
from tilewright.runtime.device import Device
from tilewright.runtime.exhaustion import MemoryGuard
from tilewright.runtime.recording import refuse_while_recording
from tilewright.runtime.registry import device_of, get_device
from tilewright.runtime.shader.array import Array
from tilewright.spec import Shape, Tensor, dtype_of


class Field:
    """A learnt function from points of `in_dims` columns, which a grid wants in [0, 1], to `out_dims` values.

    `config` is tiny-cuda-nn's JSON, as a dict or a path; None is a hash grid with a small network. Points may have any
    leading axes, and host data is uploaded. Results are float32 arrays of the field's device.
    """

    def __init__(
        self, in_dims: int, out_dims: int, config: Source = None, *, device: object = None, seed: int = 0
    ) -> None:
        built = build_config(in_dims, out_dims, config)
        require_count("Field", "seed", seed, least=0)
        require_room(built, place := get_device(device))
        self._start(Snapshot(built, 0, {"parameters": built.network.initial_parameters(seed)}), place)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: object = None) -> Self:
        """Reads what `save` wrote, on any device. Training goes on as if it had not stopped."""
        place = get_device(device)
        snapshot = stored.read(Path(path))
        require_room(snapshot.config, place)
        field = cls.__new__(cls)
        field._start(snapshot, place)
        return field

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes safetensors, with the configuration and the optimizer's state. A failure leaves an old file whole."""
        stored.write(Path(path), self._snapshot())

    @property
    def in_dims(self) -> int:
        return self._network.in_dims

    @property
    def out_dims(self) -> int:
        return self._network.out_dims

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the configuration."""
        return json.loads(self._trainer.config.text)

    @property
    def device(self) -> str:
        return self._device.info.name

    @property
    def steps(self) -> int:
        """How many updates there have been, by `step` and by `update`."""
        return self._steps

    @property
    def parameters(self) -> Tensor:
        """The flat vector that training changes, in the layout of tiny-cuda-nn's `params`. `tw.copy` can fill it."""
        if self._trainer.watched is None:
            self._trainer.watch_parameters()
        return self._trainer.arrays["parameters"]

    def __call__(self, x: Any, *, averaged: bool = True) -> Tensor:
        """The values at x, of shape (..., out_dims). Under Ema, `averaged=False` takes the weights being trained."""
        points, leading = self._points("Field", x, keep_graph=True)
        with self._guard(points), self._device.without_autocast():
            return self._values(points, self._weights(averaged)).reshape(*leading, self.out_dims)

    def gradient(self, x: Any, *, averaged: bool = True) -> Tensor:
        """The derivative of each value by each column of its point, of shape (..., out_dims, in_dims)."""
        points, leading = self._points("Field.gradient", x, keep_graph=True)
        with self._guard(points), self._device.without_autocast():
            if _is_tracked(points):
                slopes = _jacobian_by_autograd(self(points, averaged=averaged), points)
            else:
                slopes = _jacobian_by_backward(self._trainer, self._weights(averaged), points)
        return slopes.reshape(*leading, self.out_dims, self.in_dims)

    def step(self, x: Any, target: Any) -> Tensor:
        """One update towards `target`. Returns the loss before it, as a scalar on the device, and does not wait."""
        refuse_while_recording("step a Field, which records itself")
        points, targets, _ = self._batch("Field.step", x, target=target)
        if points.shape[0] == 0:
            return self._device.zeros((), "float32")
        with self._training_guard(points):
            self._follow_writes()
            self._trainer.schedule(self._steps)
            loss = self._replays(points, targets)
        self._count_step()
        return loss

    def backward(self, x: Any, grad_out: Any) -> Tensor:
        """For a loss of your own, whose gradient by `field(x)` is `grad_out`. Returns its gradient by x.

        The parameters' gradients add up until `update` or `step`.
        """
        points, grads, leading = self._batch("Field.backward", x, grad_out=grad_out)
        with self._training_guard(points), self._device.without_autocast():
            return self._trainer.add_gradients(points, grads).reshape(*leading, self.in_dims)

    def update(self) -> None:
        """Applies the gradients that have added up, and clears them."""
        refuse_while_recording("update a Field, which counts its steps on the host")
        with self._training_guard(None):
            self._follow_writes()
            self._trainer.schedule(self._steps)
            self._trainer.update()
        self._count_step()

    def __repr__(self) -> str:
        sizes = f"{self.in_dims} -> {self.out_dims}, {self._network.parameter_count:,} parameters"
        return f"Field({sizes}, {self.steps:,} steps, device={self.device!r})"

    def __getstate__(self) -> tuple[Snapshot, str]:
        """Copied one by one, the views of the parameters would come apart from them."""
        return self._snapshot(), self.device

    def __setstate__(self, state: tuple[Snapshot, str]) -> None:
        self._start(state[0], get_device(state[1]))

    def _start(self, snapshot: Snapshot, device: Device) -> None:
        refuse_while_recording("make a Field")
        self._device, self._network, self._steps = device, snapshot.config.network, snapshot.steps
        size = f"a field of {self._network.parameter_count:,} parameters"
        with MemoryGuard(device, f"{size} does not fit; lower log2_hashmap_size"):
            self._trainer = Trainer(snapshot.config, device, snapshot.arrays)
        self._replays = Replays(self._trainer.step, device)
        self._average: tuple[int, Views] | None = None

    def _values(self, points: Tensor, parameters: Views) -> Tensor:
        if _is_tracked(points):
            return self._network.tracked_outputs(points, parameters)
        features = self._network.features(points, parameters, self._trainer.dtype)
        return self._network.outputs(features, parameters, "float32")

    def _count_step(self) -> None:
        self._steps += 1
        _mark_changed(self._trainer.arrays["parameters"])
        if self._trainer.watched is not None:
            self._trainer.watch_parameters()

    def _follow_writes(self) -> None:
        if self._trainer.follow_writes(self._steps):
            self._average = None

    def _guard(self, points: Tensor) -> MemoryGuard:
        return MemoryGuard(self._device, f"{len(points):,} points at once do not fit; give fewer", self._replays.forget)

    def _training_guard(self, points: Tensor | None) -> MemoryGuard:
        self._trainer.has_updated = False
        job = "an update" if points is None else f"a batch of {len(points):,} points"
        return MemoryGuard(self._device, f"{job} does not fit, so the gradients were cleared", self._abandon_batch)

    def _abandon_batch(self) -> None:
        """Part of its gradients may have been added, and the next update would apply them."""
        self._replays.forget()
        self._device.clear(self._trainer.arrays["gradients"])
        if self._trainer.has_updated:
            self._count_step()

    def _snapshot(self) -> Snapshot:
        self._follow_writes()
        arrays = {name: to_numpy(array) for name, array in self._trainer.arrays.items()}
        if not arrays["gradients"].any():
            del arrays["gradients"]
        return Snapshot(self._trainer.config, self._steps, arrays)

    def _weights(self, averaged: bool) -> Views:
        if not averaged or self._trainer.config.optimizer.average_decay is None:
            return self._trainer.parameters
        refuse_while_recording("use a Field's average, which depends on its count of steps")
        self._follow_writes()
        if self._average is None or self._average[0] != self._steps:
            self._average = self._steps, self._trainer.averaged(self._steps)
        return self._average[1]

    def _batch(self, op: str, x: Any, **paired: Any) -> tuple[Tensor, Tensor, Shape]:
        """Points and the one array that has a row of `out_dims` for each, as matrices, and their leading shape."""
        points, leading = self._points(op, x, keep_graph=False)
        ((name, data),) = paired.items()
        values = self._float32(op, name, data, keep_graph=False)
        require_shape(op, (*leading, self.out_dims), **{name: values})
        return points, values if values.ndim == 2 else values.reshape(points.shape[0], self.out_dims), leading

    def _points(self, op: str, x: Any, *, keep_graph: bool) -> tuple[Tensor, Shape]:
        points = self._float32(op, "x", x, keep_graph=keep_graph)
        if points.ndim == 0 or points.shape[-1] != self.in_dims:
            raise ValueError(f"{op}: x must have shape (..., {self.in_dims}), got {tuple(points.shape)}")
        leading = tuple(points.shape[:-1])
        return points if points.ndim == 2 else points.reshape(math.prod(leading), self.in_dims), leading

    def _float32(self, op: str, name: str, data: Any, *, keep_graph: bool) -> Tensor:
        if getattr(data, "requires_grad", False) and not (keep_graph and _is_tracked(data)):
            data = data.detach()
        is_array = isinstance(data, Array) or hasattr(data, "is_cuda")
        if is_array and device_of(data) is self._device:
            if dtype_of(data) == "float32":
                return data
            require_floats(op, **{name: data})
            return data.astype("float32") if isinstance(data, Array) else cast(data, "float32")
        if is_array and not getattr(data, "is_cpu", False):
            raise ValueError(f"{op}: {name} is on {data.device}, but the field is on {self.device}; see tw.asarray")
        if is_array and data.requires_grad:
            raise ValueError(f"{op}: torch cannot follow {name} to {self.device} and back; pass {name}.detach()")
        return asarray(data if is_array else np.asarray(data), "float32", device=self.device)


def _is_tracked(x: Tensor) -> bool:
    """Whether torch's autograd is following x."""
    if not getattr(x, "requires_grad", False):
        return False
    import torch

    return torch.is_grad_enabled()


def _mark_changed(parameters: Tensor) -> None:
    """torch does not see a replay write, and would differentiate an earlier result with the new weights."""
    if hasattr(parameters, "is_cuda"):
        import torch

        torch.autograd.graph.increment_version(parameters)


def _jacobian_by_backward(trainer: Trainer, parameters: Views, x: Tensor) -> Tensor:
    """A backward pass for each value."""
    network, place = trainer.network, trainer.device.info.name
    features = network.features(x, parameters, trainer.dtype)
    unscaled = asarray([1.0], device=place)
    zeros = trainer.device.zeros((x.shape[0], network.out_dims), "float32")
    rows: list[Tensor] = [
        network.backward(x, features, parameters, add(zeros, one_hot), unscaled, dst=None, input_gradient=True)
        for one_hot in asarray(np.eye(network.out_dims, dtype=np.float32), device=place)
    ]
    if len(rows) == 1:
        return rows[0]
    if isinstance(x, Array):
        from tilewright.ops.encoding.shaders.launch import side_by_side

        return side_by_side(rows)
    return namespace(x).stack(rows, axis=1)


def _jacobian_by_autograd(values: Tensor, x: Tensor) -> Tensor:
    """The result has true derivatives of its own by x."""
    import torch

    rows = [torch.autograd.grad(column.sum(), x, create_graph=True)[0] for column in values.unbind(1)]
    return torch.stack(rows, dim=1)
