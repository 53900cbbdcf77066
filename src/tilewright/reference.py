"""Every op in plain array code, for NumPy arrays and torch tensors. This is the specification of the kernels."""

from tilewright.ops.activation.reference import gated
from tilewright.ops.elementwise.reference import add, copy
from tilewright.ops.linear.reference import linear
from tilewright.ops.norm.reference import rms_norm
from tilewright.ops.rows.reference import gather_rows

__all__ = [
    "add",
    "copy",
    "gated",
    "gather_rows",
    "linear",
    "rms_norm",
]
