"""Inputs and forced settings that the mixture-of-experts cases and workloads share."""

import math
from typing import Any

from tilewright.ops._common.case import Data, Layout, normal
from tilewright.spec import Shape

LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "expanded")
_SIZES = {"rows": 16, "columns": 32, "step": 16}
SMALL_GRADIENT_TILES = {f"triton.moe_weight_gradient.{field}": size for field, size in _SIZES.items()} | {
    "triton.moe_weight_gradient.programs": 3
}
# Hopper's path, which the interpreter can run too.
DESCRIBED = {f"triton.moe_streamed.{field}": size for field, size in _SIZES.items()} | SMALL_GRADIENT_TILES
DESCRIBED |= {"triton.moe_streamed.enabled": True, "triton.moe_weight_gradient.described": True}
NO_SUBGROUPS = {"webgpu.device.subgroups": False}
FOLDED = {"webgpu.device.grid_limit": 5}
SMALL_BINDINGS = {"webgpu.device.binding_bytes": 4096}


def small_tiles(*rules: str) -> dict[str, int]:
    sizes = {"rows": 32, "short_rows": 16, "columns": 16, "step": 16, "band": 2}
    return {f"triton.moe_{rule}.{field}": size for rule in rules for field, size in sizes.items()}


def permutation(shape: Shape, dtype: str = "int32", layout: Layout = "contiguous") -> Data:
    return Data(shape, dtype, lambda rng: rng.permutation(math.prod(shape)), layout)


def layer_arguments(
    experts: Data, sizes: Shape, dtype: str = "float32", layout: Layout = "contiguous"
) -> dict[str, Any]:
    num_experts, hidden, inner = sizes
    return {
        "x": normal((*experts.shape[:-1], hidden), dtype, layout=layout),
        "gate_up": normal((num_experts, 2 * inner, hidden), dtype, max(hidden, 1) ** -0.5, layout),
        "down": normal((num_experts, hidden, inner), dtype, max(inner, 1) ** -0.5, layout),
        "experts": experts,
        "weights": normal(experts.shape, scale=0.5, layout=layout),
    }
