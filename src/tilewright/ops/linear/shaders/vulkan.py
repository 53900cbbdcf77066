"""Launches linear's cooperative-matrix GEMM, which wide MLP layers use too."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.ops.linear.contract import result_shape
from tilewright.ops.norm.contract import Norm
from tilewright.quant.weight import Quantized
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.vulkan.launch import Operand, Operands, Traits, launch
from tilewright.spec import ceil_div, clamp

_LINEAR = Path(__file__).with_name("linear.slang")
_NORMALIZE = Path(__file__).with_name("normalize.slang")


class Matrix(NamedTuple):
    """A matrix of `size` × K, or if `transposed` of K × `size`. With no array, it is all ones."""

    array: Array | None
    size: int
    transposed: bool = False


class Config(NamedTuple):
    tiles_m: int  # accumulator tiles of a subgroup; a workgroup has twice as many each way
    tiles_n: int  # even
    block_k: int


@launch_rule("vulkan.gemm")
def gemm_config(m: int, n: int, split_k: bool, traits: Traits) -> Config:
    """The largest block that the result fills, and that still leaves each SM a workgroup."""
    block_k = max(32, traits.tile)
    for tiles_m, tiles_n in ((4, 4), (2, 4), (2, 2)) if traits.is_gpu and traits.tile <= 16 else ():
        down, across = m / (2 * tiles_m * traits.tile), n / (2 * tiles_n * traits.tile)
        if min(down, across) > 0.5 and (split_k or down * across >= traits.num_sms):
            return Config(tiles_m, tiles_n, block_k)
    return Config(1, 2, block_k)


def multiply(
    x: Array,
    weight: Array | Quantized,
    bias: Array | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Array | None,
    out_dtype: str,
) -> Array:
    if isinstance(weight, Quantized):
        raise UnsupportedError("the 'vulkan' device takes no quantised weights; 'webgpu' and 'cuda' do")
    y = new_output(x, result_shape(x, weight, gated), out_dtype)
    outputs = y.shape[-1]
    launch_gemm(
        _LINEAR,
        Matrix(x if norm is None else _normalized(x, norm), math.prod(x.shape[:-1])),
        Matrix(weight, outputs),
        x.shape[-1],
        reads={"bias": bias, "residual": Operand(residual, 8, outputs)},
        writes={"y": Operand(y, 8, outputs)},
        constants={"ACTIVATION": activation},
        params={"scale": scale},
        gated=gated,
    )
    return y


def launch_gemm(
    shader: Path,
    left: Matrix,
    right: Matrix,
    k: int,
    *,
    reads: Operands,
    writes: Operands,
    constants: Mapping[str, object] | None = None,
    params: Mapping[str, float] | None = None,
    gated: bool = False,
    split_k: bool = False,
) -> None:
    """Runs a shader that includes gemm.slang. With `split_k`, its epilogue adds to the result atomically."""
    assert left.array is not None
    traits = left.array.owner.traits()
    tiles_m, tiles_n, block_k = gemm_config(left.size, right.size * (1 + gated), split_k, traits)
    block_m, block_n = 2 * tiles_m * traits.tile, 2 * tiles_n * traits.tile
    row_blocks, column_blocks = ceil_div(left.size, block_m), ceil_div(right.size, block_n // (1 + gated))
    blocks, steps = row_blocks * column_blocks, max(ceil_div(k, block_k), 1)
    steps_per_split = ceil_div(steps, clamp(2 * traits.num_sms // blocks, 1, steps)) if split_k else steps
    operands = {"left": left, "right": right}
    staged = [
        (block_k, size) if each.transposed else (size, block_k) for each, size in ((left, block_m), (right, block_n))
    ]
    launch(
        shader,
        blocks * ceil_div(steps, steps_per_split),
        reads={name: Operand(x, 8, size if transposed else k) for name, (x, size, transposed) in operands.items()}
        | dict(reads),
        writes=writes,
        constants={
            "THREADS": 4 * traits.lanes,
            "TILES_M": tiles_m,
            "TILES_N": tiles_n,
            "BLOCK_K": block_k,
            "STAGE_UNITS": sum(outer * (inner // 8 | 1) for outer, inner in staged),
            "LEFT_TRANSPOSED": left.transposed,
            "RIGHT_TRANSPOSED": right.transposed,
            "GATED": gated,
            **(constants or {}),
        },
        params={
            "rows": left.size,
            "columns": right.size,
            "k": k,
            "row_blocks": row_blocks,
            "column_blocks": column_blocks,
            "k_per_split": steps_per_split * block_k,
            **(params or {}),
        },
    )


def _normalized(x: Array, norm: Norm) -> Array:
    y, k = new_output(x, x.shape, "float16"), x.shape[-1]
    launch(
        _NORMALIZE,
        x.size // max(k, 1),
        reads={"x": Operand(x, 4, k), "gain": Operand(norm.weight, 4, k)},
        writes={"y": Operand(y, 4, k)},
        constants={"THREADS": 128 if x.owner.traits().is_gpu else 8},
        params={"width": k, "eps": float(norm.eps), "weight_offset": float(norm.weight_offset)},
    )
    return y
