"""Rounding and matmuls for kernels. The only allowances for Triton's interpreter are here."""

import torch
import triton
import triton.language as tl

from tilewright.runtime.fast_path import private, setting
from tilewright.runtime.registry import interpreting
from tilewright.runtime.triton.ptxas import INVARIANT

_INTERPRETED = tl.constexpr(interpreting())
_INVARIANT = tl.constexpr(INVARIANT)


def dot_precision(dtype: torch.dtype) -> str:
    """The PRECISION for `dot`: full float32 matmuls, unless the user has allowed TF32 in torch."""
    return "tf32" if dtype == torch.float32 and setting(private.matmul_precision) == "tf32" else "ieee"


@triton.constexpr_function
def runs_ptx() -> bool:
    """Whether the kernel is being compiled for an NVIDIA GPU that is here."""
    return not _INTERPRETED and tl.target_info.is_cuda()


@triton.jit
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A float32 `value` in `dtype`, rounded to nearest."""
    if _INTERPRETED and dtype == tl.bfloat16:
        # The interpreter truncates.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif _INTERPRETED and dtype == tl.float8e4nv:
        # The interpreter drops a carry into the exponent. A float32 this large has e4m3's spacing.
        power = (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 2.0**-6) * (1.5 * 2.0**20)
        result = (value + large - large).to(dtype)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def invariant_operand(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As `rounded`, to 16 bits and on Hopper, for a wgmma operand that stays in registers through a loop."""
    if _INTERPRETED:
        result = rounded(value, dtype)
    else:
        CODE: tl.constexpr = "cvt.rn." + ("f16" if dtype == tl.float16 else "bf16") + "x2.f32 $0, $2, $1; " + _INVARIANT
        result = tl.inline_asm_elementwise(CODE, "=r,r,r", [value], dtype.value, is_pure=True, pack=2)
    return result


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_float(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, rounded(value, pointers.dtype.element_ty), mask=mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in float32. `total` may be None."""
    if _INTERPRETED and a.dtype == tl.bfloat16:
        # The interpreter multiplies the raw bits.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def add_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """As `dot`, for a step of a long sum. A float32 dot adds its terms one by one, so here it starts from 0."""
    if a.dtype == tl.float32 and PRECISION == "ieee":
        # Triton would fold an addition back into the dot.
        total -= dot(-a, b, None, PRECISION)
    else:
        total = dot(a, b, total, PRECISION)
    return total


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Triton has none that runs on every vendor and in the interpreter. The series keeps small values' digits."""
    s = x * x
    series = x + x * s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))))
    decay = tl.exp(-2.0 * tl.abs(x))
    far = (1.0 - decay) / (1.0 + decay)
    return tl.where(s < 0.0625, series, tl.where(x < 0, -far, far))
