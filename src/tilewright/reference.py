"""Every op in plain array code, for NumPy arrays and torch tensors. This is the specification of the kernels."""

from tilewright.ops.activation.reference import gated
from tilewright.ops.attention.reference import attention, attention_packed, merge_attention, merge_partials
from tilewright.ops.convolution.reference import causal_conv
from tilewright.ops.cross_entropy.reference import linear_cross_entropy
from tilewright.ops.elementwise.reference import add, copy, scaled
from tilewright.ops.linear.reference import linear
from tilewright.ops.mlp.reference import mlp, mlp_backward
from tilewright.ops.moe.reference import grouped_linear, moe, moe_combine, moe_dispatch, moe_route
from tilewright.ops.norm.reference import rms_norm
from tilewright.ops.rope.reference import rope, rope_and_cache, write_kv
from tilewright.ops.rows.reference import gather_rows, scatter_add_rows, scatter_copy_rows
from tilewright.ops.sampling.reference import sample
from tilewright.ops.scan.reference import gated_delta_rule

__all__ = [
    "add",
    "attention",
    "attention_packed",
    "causal_conv",
    "copy",
    "gated",
    "gated_delta_rule",
    "gather_rows",
    "grouped_linear",
    "linear",
    "linear_cross_entropy",
    "merge_attention",
    "merge_partials",
    "mlp",
    "mlp_backward",
    "moe",
    "moe_combine",
    "moe_dispatch",
    "moe_route",
    "rms_norm",
    "rope",
    "rope_and_cache",
    "sample",
    "scaled",
    "scatter_add_rows",
    "scatter_copy_rows",
    "write_kv",
]
