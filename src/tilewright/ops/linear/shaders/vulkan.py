"""Launches linear's cooperative-matrix product, which wide perceptron layers use too."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.linear.contract import result_shape
from tilewright.ops.norm.contract import Norm
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.vulkan.launch import Operand, Operands, launch
from tilewright.runtime.vulkan.traits import Traits
from tilewright.spec import ceil_div, clamp

_LINEAR = Path(__file__).with_name("linear.slang")
_NORMALIZE = Path(__file__).with_name("normalize.slang")


class Factor(NamedTuple):
    """A matrix of `lines` × depth, or if `transposed` of depth × `lines`. With no array, it is all ones."""

    array: Array | None
    lines: int
    transposed: bool = False


class ProductPlan(NamedTuple):
    tall: int  # tiles to a subgroup; a workgroup has twice as many each way
    wide: int  # even
    step: int  # depths to a slice


@launch_rule("vulkan.product")
def product_plan(rows: int, lines: int, split: bool, traits: Traits) -> ProductPlan:
    """The largest block that the result fills, and that still leaves each processor a workgroup."""
    step = max(32, traits.tile)
    for tall, wide in ((4, 4), (2, 4), (2, 2)) if traits.is_gpu and traits.tile <= 16 else ():
        down, across = rows / (2 * tall * traits.tile), lines / (2 * wide * traits.tile)
        if min(down, across) > 0.5 and (split or down * across >= traits.num_sms):
            return ProductPlan(tall, wide, step)
    return ProductPlan(1, 2, step)


def multiply(
    x: Array,
    weight: Array,
    bias: Array | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Array | None,
    out_dtype: str,
) -> Array:
    y = new_output(x, result_shape(x, weight, gated), out_dtype)
    outputs = y.shape[-1]
    launch_product(
        _LINEAR,
        Factor(x if norm is None else _normalized(x, norm), math.prod(x.shape[:-1])),
        Factor(weight, outputs),
        x.shape[-1],
        reads={"bias": bias, "residual": Operand(residual, 8, outputs)},
        writes={"y": Operand(y, 8, outputs)},
        constants={"ACTIVATION": activation},
        params={"scale": scale},
        gated=gated,
    )
    return y


def launch_product(
    shader: Path,
    left: Factor,
    right: Factor,
    depth: int,
    *,
    reads: Operands,
    writes: Operands,
    constants: Mapping[str, object] | None = None,
    params: Mapping[str, float] | None = None,
    gated: bool = False,
    split: bool = False,
) -> None:
    """Runs a shader that includes product.slang. With `split`, it adds its result, so workgroups may share a depth."""
    assert left.array is not None
    traits = left.array.owner.traits()
    tall, wide, step = product_plan(left.lines, right.lines * (1 + gated), split, traits)
    block_rows, block_lines = 2 * tall * traits.tile, 2 * wide * traits.tile
    row_blocks, column_blocks = ceil_div(left.lines, block_rows), ceil_div(right.lines, block_lines // (1 + gated))
    blocks, steps = row_blocks * column_blocks, max(ceil_div(depth, step), 1)
    span = ceil_div(steps, clamp(2 * traits.num_sms // blocks, 1, steps)) if split else steps
    factors = {"left": left, "right": right}
    staged = [
        (step, lines) if each.transposed else (lines, step)
        for each, lines in ((left, block_rows), (right, block_lines))
    ]
    launch(
        shader,
        blocks * ceil_div(steps, span),
        reads={name: Operand(x, 8, lines if transposed else depth) for name, (x, lines, transposed) in factors.items()}
        | dict(reads),
        writes=writes,
        constants={
            "THREADS": 4 * traits.lanes,
            "TALL": tall,
            "WIDE": wide,
            "STEP": step,
            "STAGE_UNITS": sum(outer * (inner // 8 | 1) for outer, inner in staged),
            "LEFT_TRANSPOSED": left.transposed,
            "RIGHT_TRANSPOSED": right.transposed,
            "GATED": gated,
            **(constants or {}),
        },
        params={
            "rows": left.lines,
            "columns": right.lines,
            "depth": depth,
            "row_blocks": row_blocks,
            "column_blocks": column_blocks,
            "span": span * step,
            **(params or {}),
        },
    )


def _normalized(x: Array, norm: Norm) -> Array:
    y, depth = new_output(x, x.shape, "float16"), x.shape[-1]
    launch(
        _NORMALIZE,
        x.size // max(depth, 1),
        reads={"x": Operand(x, 4, depth), "gain": Operand(norm.weight, 4, depth)},
        writes={"y": Operand(y, 4, depth)},
        constants={"THREADS": 128 if x.owner.traits().is_gpu else 8},
        params={"depth": depth, "eps": float(norm.eps), "weight_offset": float(norm.weight_offset)},
    )
    return y
