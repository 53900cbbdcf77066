"""The Triton back end, under the reference's names."""

from tilewright.ops.optimizer.triton_gradient import gradient_entries
from tilewright.ops.optimizer.triton_norm import squared_norm
from tilewright.ops.optimizer.triton_update import update

__all__ = ["gradient_entries", "squared_norm", "update"]
