"""What the chunked kernels are compiled for: the sizes of the heads, and the tiles that suit them."""

import math
from typing import NamedTuple

import torch
import triton
from triton.tools.ragged_tma import create_ragged_descriptor

from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, target_of
from tilewright.runtime.triton.numerics import dot_precision
from tilewright.spec import next_power_of_two

_MAX_CHUNK = 64
# With Triton 3.9, the pipelined wgmma kernels gave NaN, or other bits from run to run, and the cause is not known.
_TRUSTS_WGMMA = triton.__version__.startswith("3.6.")


class Config(NamedTuple):
    chunk: int
    block_k: int
    block_v: int  # the columns of a state that one program carries
    carry_stages: int
    gradient_block_v: int
    gradient_stages: int
    use_tma: bool


@launch_rule("triton.scan")
def config(key_dim: int, value_dim: int, element_size: int, target: Target) -> Config:
    """A tile takes at most 16 KB. In float32, the sums of a longer chunk would lose the last digits."""
    block_k = max(next_power_of_two(key_dim), 16)
    avoids_wgmma = target.is_hopper and not _TRUSTS_WGMMA
    rows = min(32 if avoids_wgmma else 128 // element_size, 16384 // (block_k * element_size))
    chunk, block_v = rows if element_size == 2 else 16, min(max(next_power_of_two(value_dim), 16), rows)
    stage_bytes = chunk * (2 * block_k + block_v + 2 * chunk) * element_size
    # Only wgmma reads its operands in place. Elsewhere, one stage is in registers.
    stages = min(max((target.shared_bytes - 32768) // stage_bytes + (not target.is_hopper), 1), 3)
    if avoids_wgmma:
        stages = 1
    use_tma = target.is_hopper and element_size == 2 and not avoids_wgmma
    return Config(chunk, block_k, block_v, stages, min(block_v, 32), stages, use_tma)


class Problem(NamedTuple):
    """One compile-time argument. The strides are between tokens: as constants, they leave an address one register."""

    HEADS: int
    VALUE_HEADS: int
    KEY_DIM: int
    VALUE_DIM: int
    Q_STRIDE: int
    K_STRIDE: int
    V_STRIDE: int
    NORMALIZE: bool
    CORRECTS: bool
    TILED: bool
    CHUNK: int
    TF32: bool


class Operands(NamedTuple):
    """After `describe`, q, k and v are (tokens, heads, dim), for all sequences."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    log_decay: torch.Tensor
    beta: torch.Tensor


def by_token(x: torch.Tensor) -> torch.Tensor:
    """As (tokens, heads, dim), with a token's values side by side. Offsets within a chunk must fit in int32."""
    x = x.flatten(0, -3)
    return x if x[:1].is_contiguous() and x.stride(0) * _MAX_CHUNK < 2**31 else x.contiguous()


def tiled(x: torch.Tensor | None, rows: int, columns: int, tiles: Config) -> object:
    """What `load_tile` and `store_tile` take for x, (rows, heads, dim): a TMA descriptor if they can use one."""
    if x is None or not tiles.use_tma or x.numel() == 0 or min(x.stride()) == 0 or x.stride(2) != 1:
        return x
    if math.gcd(x.data_ptr(), math.gcd(*x.stride()[:2]) * x.element_size()) % 16:
        return x
    return create_ragged_descriptor(x, [rows, 1, columns])


def describe(given: Operands, normalize: bool, corrects: bool, tiled_heads: bool) -> tuple[Operands, Problem, Config]:
    (heads, key_dim), (value_heads, value_dim) = given.k.shape[-2:], given.v.shape[-2:]
    q, k, v = map(by_token, given[:3])
    tiles = config(key_dim, value_dim, v.element_size(), target_of(v.device))
    problem = Problem(
        heads, value_heads, key_dim, value_dim, q.stride(0), k.stride(0), v.stride(0), normalize, corrects,
        tiled_heads, tiles.chunk, dot_precision(v.dtype) == "tf32",
    )  # fmt: skip
    return Operands(q, k, v, given.log_decay.contiguous(), given.beta.contiguous()), problem, tiles
