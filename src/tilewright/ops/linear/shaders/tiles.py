"""The operands and tiling of a kernel that includes `weight_tile.wgsl`: linear's GEMM, and the experts'."""

from pathlib import Path
from typing import NamedTuple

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
from tilewright.runtime.webgpu.matrix import Matrix
from tilewright.spec import ceil_div, dtype_of

BLOCK_N = 128
# Every BLOCK_K divides this.
K_UNIT = 64
_TO_FLOAT16 = Path(__file__).with_name("to_float16.wgsl")


class TensorTiling(NamedTuple):
    block_k: int
    stages: int
    subgroups_m: int
    subgroups_n: int


def tensor_cores(x: Array, weight: Weight) -> Matrix | None:
    """The adapter's, unless an operand is float32, which keeps its products."""
    dense = [format.element.kind for _, format in weight.parts] if isinstance(weight, Quantized) else [dtype_of(weight)]
    return None if "float32" in (dtype_of(x), *dense) or 0 in x.shape else x.owner.traits().matrix


def tallest_tile(traits: Traits) -> int:
    """128 rows need a little over 16 KiB of workgroup memory, and 22 on tensor cores."""
    if traits.matrix and not traits.is_gpu:
        return 32
    return 128 if traits.shared_bytes >= 24 * 1024 else 64


@launch_rule("webgpu.tensor_gemm")
def tensor_tiling(block_m: int, is_quantized: bool, shared_bytes: int, is_gpu: bool) -> TensorTiling:
    block_k = 64 if is_gpu and shared_bytes >= 40 * 1024 else 32
    if not is_gpu:
        # A software driver takes minutes to compile many tiles for each subgroup.
        return TensorTiling(block_k, 1, 2, 8)
    return TensorTiling(block_k, 1, 2 if block_m == 128 else 1, 4)


def tile_operands(
    x: Array, weight: Weight, norm: Norm | None, block_m: int
) -> tuple[dict[str, Operand], dict[str, object]]:
    """The reads and the constants. It first launches what x needs."""
    k, traits, matrix = x.shape[-1], x.owner.traits(), tensor_cores(x, weight)
    reads, parts = bind("weight", weight, 8 if matrix else 4)
    constants = {"K": k, "BLOCK_M": block_m, "PARTS": parts, "MATRIX": matrix}
    tiling = tensor_tiling(block_m, bool(parts), traits.shared_bytes, traits.is_gpu)
    if matrix is None:
        if norm is not None:
            x = normalize(x, norm.weight, None, None, float(norm.eps), float(norm.weight_offset), 1.0, False)[0]
        return {"x": Operand(x, 4, k), **reads}, constants | {"THREADS": 2 * block_m}
    halves, factors = _to_float16(x, norm, swapped=bool(parts))
    constants |= {name.upper(): value for name, value in tiling._asdict().items()}
    constants |= {"THREADS": tiling.subgroups_m * tiling.subgroups_n * matrix.lanes, "PADDED_K": halves.shape[1]}
    return {"x": Operand(halves, 8, halves.shape[1]), "factors": Operand(factors), **reads}, constants


def _to_float16(x: Array, norm: Norm | None, swapped: bool) -> tuple[Array, Array]:
    k, (gain, eps, offset) = x.shape[-1], norm or Norm(None)
    rows, padded = x.size // k, ceil_div(k, K_UNIT) * K_UNIT
    halves, factors = new_output(x, (rows, padded), "float16"), new_output(x, (rows,), "float32")
    sizes = {"THREADS": norm_config(k).threads, "K": k, "PADDED_K": padded}
    launch(
        _TO_FLOAT16,
        rows,
        reads={"x": Operand(x, 8, k), "gain": Operand(gain, 8, k)},
        writes={"halves": Operand(halves, 8, padded), "factors": factors},
        constants=sizes | {"NORMED": norm is not None, "SWAPPED": swapped},
        params={"eps": float(eps), "weight_offset": float(offset)},
    )
    return halves, factors
