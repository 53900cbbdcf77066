"""The two ends of a field's training step: the loss with its gradient, and Adam. Formulas are tiny-cuda-nn's."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.operands import common_backend
from tilewright.ops.field_training import contract
from tilewright.ops.field_training.contract import Adam, AdamState
from tilewright.spec import Tensor

__all__ = ["adam_step", "field_loss", "loss_scale_for"]


def field_loss(prediction: Tensor, target: Tensor, kind: str) -> tuple[Tensor, Tensor, Tensor]:
    """`(loss, grad, loss_scale)`, all float32: the mean of `contract.LOSSES[kind]`, its gradient, and that one's scale.

    The gradient is not scaled, and holds a relative loss's divisor constant. With no elements the loss is 0.
    """
    backend = common_backend("field_loss", prediction, target)
    contract.check_loss(prediction, target, kind)
    loss, grad, loss_scale = kernels("field_training", backend).loss(prediction, target, kind)
    return loss, grad, loss_scale


def loss_scale_for(grad: Tensor) -> Tensor:
    """The power of two, of shape (1,), that brings the largest finite |grad| into [32, 64). 1 if that is 0."""
    backend = common_backend("loss_scale_for", grad)
    contract.check_scale(grad)
    return kernels("field_training", backend).scale_for(grad)


def adam_step(state: AdamState, matrix_count: int, settings: Adam, rate_factor: Tensor | None = None) -> None:
    """One step of Adam in place, which leaves every gradient 0.

    The first `matrix_count` entries are the network's. By default a later entry whose gradient is 0 is left alone.
    So is any entry whose gradient is NaN or too large to square, so each has a step count of its own.
    Any `rate_factor`, a scalar, multiplies the rate. It is an array so that a recorded step can follow a schedule.
    """
    contract.check_adam(state, matrix_count, settings, rate_factor)
    backend = common_backend("adam_step", *state, optional=(rate_factor,))
    kernels("field_training", backend).adam(state, int(matrix_count), settings, rate_factor)
