"""The names of `tw`."""

import tilewright.reference as reference
from tilewright.errors import ContextLengthError, FileFormatError, OutOfMemoryError, UnsupportedError
from tilewright.fields import Field
from tilewright.llm import Completion, Model, Reply, TokenLogprob, ToolCall, load
from tilewright.ops.activation import gated
from tilewright.ops.attention import attention, attention_packed, merge_attention, merge_partials
from tilewright.ops.convolution import causal_conv
from tilewright.ops.cross_entropy import linear_cross_entropy
from tilewright.ops.elementwise import add, copy, scaled
from tilewright.ops.linear import linear
from tilewright.ops.mlp import mlp, mlp_backward
from tilewright.ops.moe import grouped_linear, moe, moe_combine, moe_dispatch, moe_route
from tilewright.ops.moe.contract import ClampedSwiGLU, SharedExpert
from tilewright.ops.norm import rms_norm
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope import rope, rope_and_cache, write_kv
from tilewright.ops.rows import gather_rows, scatter_add_rows, scatter_copy_rows
from tilewright.ops.sampling import random_state, sample
from tilewright.ops.scan import gated_delta_rule
from tilewright.quant.quantize import quantize
from tilewright.quant.weight import Quantized
from tilewright.runtime.arrays import asarray, record, synchronize, to_numpy, zeros
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.registry import backend_of, devices
from tilewright.runtime.shader.array import Array

__all__ = [
    "Array",
    "ClampedSwiGLU",
    "Completion",
    "ContextLengthError",
    "DeviceInfo",
    "Field",
    "FileFormatError",
    "Model",
    "Norm",
    "OutOfMemoryError",
    "Quantized",
    "Reply",
    "SharedExpert",
    "TokenLogprob",
    "ToolCall",
    "UnsupportedError",
    "add",
    "asarray",
    "attention",
    "attention_packed",
    "backend_of",
    "causal_conv",
    "copy",
    "devices",
    "gated",
    "gated_delta_rule",
    "gather_rows",
    "grouped_linear",
    "linear",
    "linear_cross_entropy",
    "load",
    "merge_attention",
    "merge_partials",
    "mlp",
    "mlp_backward",
    "moe",
    "moe_combine",
    "moe_dispatch",
    "moe_route",
    "quantize",
    "random_state",
    "record",
    "reference",
    "rms_norm",
    "rope",
    "rope_and_cache",
    "sample",
    "scaled",
    "scatter_add_rows",
    "scatter_copy_rows",
    "synchronize",
    "to_numpy",
    "write_kv",
    "zeros",
]
