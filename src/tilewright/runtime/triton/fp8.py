"""The e4m3 values of an fp8 KV cache. Where Triton has no such type, a kernel gets their bytes."""

import torch
import triton
import triton.language as tl

from tilewright.runtime.triton.launch import target_of
from tilewright.runtime.triton.numerics import rounded


def kernel_view(x: torch.Tensor) -> torch.Tensor:
    """x as a kernel for its device can take it."""
    return x.view(torch.uint8) if x.element_size() == 1 and target_of(x.device).capability < 89 else x


@triton.jit
def widened(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A tile of e4m3 in `dtype`, which is exact. Any other tile stays as it is."""
    if tile.dtype == tl.uint8:
        bits = tile.to(tl.int32)
        # As a float16 that is 256 times too small. Only NaN carries into the exponent's top bit.
        magnitude = (bits & 0x7F) << 7
        half = magnitude | ((magnitude + 0x80) & 0x4000) | ((bits & 0x80) << 8)
        result = rounded(half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0, dtype)
    elif tile.dtype == tl.float8e4nv:
        result = tile.to(dtype)
    else:
        result = tile
    return result


@triton.jit
def narrowed(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A float32 `value` in `dtype`, rounded to nearest. In e4m3 it is NaN past 448, where a GPU would saturate."""
    if dtype.primitive_bitwidth == 8:
        bits = value.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        normal = (magnitude - 0x3C000000 + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20
        # A float32 this large has the subnormals' spacing.
        subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(magnitude > 0x43E00000, 0x7F, tl.where(magnitude < 0x3C800000, subnormal, normal))
        result = (code | ((bits >> 24) & 0x80)).to(tl.uint8).to(dtype, bitcast=True)
    else:
        result = rounded(value, dtype)
    return result
