"""The operands and tiling of a kernel that includes `weight_tile.wgsl`: linear's GEMM, and the experts'."""

from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.shaders.webgpu import config as norm_config
from tilewright.ops.norm.shaders.webgpu import normalize
from tilewright.quant.shaders.webgpu import Weight, bind
from tilewright.quant.weight import Quantized
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, dtype_of

BLOCK_N = 128
_TO_FLOAT16 = Path(__file__).with_name("to_float16.wgsl")


class Arithmetic(Enum):
    FLOAT32 = auto()
    PAIRS = auto()  # of float16
    TENSOR_CORES = auto()


class Float16Tiling(NamedTuple):
    block_k: int
    subgroups_m: int  # these two are for tensor cores
    subgroups_n: int
    thread_rows: int  # and this is for pairs


def arithmetic(x: Array, weight: Weight, out_dtype: str) -> Arithmetic:
    """The fastest that keeps the error bound. A float32 operand keeps its products."""
    kinds = [format.element.kind for _, format in weight.parts] if isinstance(weight, Quantized) else [dtype_of(weight)]
    traits = x.owner.traits()
    if "float32" in (dtype_of(x), *kinds) or 0 in x.shape:
        return Arithmetic.FLOAT32
    if traits.matrix:
        return Arithmetic.TENSOR_CORES
    return Arithmetic.PAIRS if traits.float16 and out_dtype == "bfloat16" else Arithmetic.FLOAT32


def tallest_tile(traits: Traits, kind: Arithmetic) -> int:
    """128 rows need a little over 16 KiB of workgroup memory, and in float16, 22."""
    if kind is not Arithmetic.FLOAT32 and not traits.is_gpu:
        # A software driver takes minutes to compile many tiles for each subgroup.
        return 32
    return 128 if traits.shared_bytes >= 24 * 1024 else 64 if kind is Arithmetic.FLOAT32 else 32


@launch_rule("webgpu.float16_gemm")
def float16_tiling(block_m: int, is_dense_on_tensor_cores: bool, traits: Traits) -> Float16Tiling:
    if not traits.is_gpu:
        return Float16Tiling(32, 2, 8, 4)
    block_k = 64 if traits.shared_bytes >= 40 * 1024 else 32
    if block_m == 128 and traits.matrix and traits.matrix.lanes == 32:
        # NVIDIA's driver gives a multiprocessor 48 KiB in all, and two workgroups must fit, to hide each other's loads.
        return Float16Tiling(32, 2, 2, 8)
    # Half as many subgroups of 64 lanes make the same threads, at most 256.
    across = 2 if traits.matrix and traits.matrix.lanes == 64 else 4
    if block_m == 32 and block_k == 64 and is_dense_on_tensor_cores:
        # Bound by memory, which wants many threads to ask for it.
        return Float16Tiling(block_k, 1, 2 * across, 4)
    return Float16Tiling(block_k, 2 if block_m == 128 else 1, across, max(block_m // 16, 4))


def tile_operands(
    x: Array, weight: Weight, norm: Norm | None, kind: Arithmetic, block_m: int
) -> tuple[dict[str, Operand], dict[str, Any]]:
    """The reads and the constants. It first launches what x needs. The params must include `x_rows`."""
    k, traits, is_float16 = x.shape[-1], x.owner.traits(), kind is not Arithmetic.FLOAT32
    reads, parts = bind("weight", weight, 8 if is_float16 else 4)
    constants: dict[str, Any] = {"K": k, "BLOCK_M": block_m, "PARTS": parts, "FLOAT16": is_float16}
    tiling = float16_tiling(block_m, not parts and kind is Arithmetic.TENSOR_CORES, traits)
    if not is_float16:
        if norm is not None:
            x = normalize(x, norm.weight, None, None, float(norm.eps), float(norm.weight_offset), 1.0, False)[0]
        return {"x": Operand(x, 4, k), **reads}, constants | {"THREADS": 2 * block_m, "BLOCK_K": 16}
    if traits.matrix:
        threads = tiling.subgroups_m * tiling.subgroups_n * traits.matrix.lanes
    else:
        threads = 16 * block_m // tiling.thread_rows
    halves, factors = _to_float16(x, norm, kind, tiling.block_k, swapped=bool(parts))
    constants |= {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= {"MATRIX": traits.matrix, "THREADS": threads}
    return {"x": Operand(halves, 8, 32), "factors": Operand(factors), **reads}, constants


def _to_float16(x: Array, norm: Norm | None, kind: Arithmetic, block_k: int, swapped: bool) -> tuple[Array, Array]:
    k, (gain, eps, offset) = x.shape[-1], norm or Norm(None)
    rows, padded = x.size // k, ceil_div(k, block_k) * block_k
    halves, factors = new_output(x, (padded // 32, rows, 32), "float16"), new_output(x, (rows,), "float32")
    sizes = {"THREADS": norm_config(k).threads, "K": k, "PADDED_K": padded}
    launch(
        _TO_FLOAT16,
        rows,
        reads={"x": Operand(x, 8, k), "gain": Operand(gain, 8, k)},
        writes={"halves": Operand(halves, 8, 32), "factors": factors},
        constants=sizes | {"NORMED": norm is not None, "PAIRS": kind is Arithmetic.PAIRS, "SWAPPED": swapped},
        params={"rows": rows, "eps": float(eps), "weight_offset": float(offset)},
    )
    return halves, factors
