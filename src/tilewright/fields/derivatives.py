"""The derivatives of a field's values by its points, as (count, out_dims, in_dims)."""

import numpy as np

from tilewright.fields.network import Views
from tilewright.fields.trainer import Trainer
from tilewright.ops._common.array_api import namespace
from tilewright.ops.elementwise import add
from tilewright.runtime.arrays import asarray
from tilewright.runtime.shader.array import Array
from tilewright.spec import Tensor


def is_tracked(x: Tensor) -> bool:
    """Whether torch's autograd is following x."""
    if not getattr(x, "requires_grad", False):
        return False
    import torch

    return torch.is_grad_enabled()


def mark_changed(parameters: Tensor) -> None:
    """torch does not see a replay write, and would differentiate an earlier result with the new weights."""
    if hasattr(parameters, "is_cuda"):
        import torch

        torch.autograd.graph.increment_version(parameters)


def by_backward(trainer: Trainer, parameters: Views, x: Tensor) -> Tensor:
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


def by_autograd(values: Tensor, x: Tensor) -> Tensor:
    """The result has true derivatives of its own by x."""
    import torch

    rows = [torch.autograd.grad(column.sum(), x, create_graph=True)[0] for column in values.unbind(1)]
    return torch.stack(rows, dim=1)
