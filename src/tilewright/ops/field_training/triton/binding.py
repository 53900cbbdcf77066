"""Binds the loss's and Adam's Triton kernels to torch. Neither has a derivative: the loss returns its own."""

import torch

from tilewright.ops.field_training import contract
from tilewright.ops.field_training.triton.adam import launch_adam
from tilewright.ops.field_training.triton.loss import launch_loss, launch_scale
from tilewright.runtime.triton.binding import bind


def _fake_loss(prediction: torch.Tensor, *_: object) -> list[torch.Tensor]:
    return [prediction.new_empty(shape, dtype=torch.float32) for shape in ((), prediction.shape, (1,))]


def adam(
    state: contract.AdamState, matrix_count: int, settings: contract.Adam, rate_factor: torch.Tensor | None
) -> None:
    ranges = contract.ranges(state.parameters.shape[0], matrix_count, settings)
    _adam(*state, rate_factor, list(ranges), list(contract.coefficients(settings)))


loss = bind("field_loss", launch_loss, fake=_fake_loss)
scale_for = bind("loss_scale_for", launch_scale, fake=lambda grad: grad.new_empty(1, dtype=torch.float32))
_adam = bind("adam_step", launch_adam, mutates=contract.AdamState._fields)
