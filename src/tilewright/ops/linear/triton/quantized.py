"""Picks the kernel for a quantised weight, and launches it on each part."""

import math
from typing import NamedTuple

import torch

from tilewright.ops.linear.triton import fp8_gemm, quantized_gemm, quantized_gemv, quantized_skinny_gemm
from tilewright.ops.linear.triton.epilogue import Epilogue
from tilewright.quant.triton.decode import layout_of
from tilewright.quant.triton.pairs import decodes_in_pairs
from tilewright.quant.weight import Rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import HAS_KNOWN_GLUON, Target, target_of

# Past this, dequantising the weight once for torch's matmul beats decoding it for each tile of x.
_GEMM_ROWS = 256


class Plan(NamedTuple):
    hopper_rows: int  # the most for `hopper_gemm`
    has_fp8: bool  # on tensor cores
    fp8_rows: int  # up to here a matmul is bound by its weight, so fp8 activations would lose digits for nothing


@launch_rule("triton.quantized_linear")
def plan(target: Target) -> Plan:
    has_fp8 = target.capability >= 89 or target.name == "interpreter"
    return Plan(2048 if HAS_KNOWN_GLUON and target.is_hopper else 0, has_fp8, fp8_rows=32)


def choose(x: torch.Tensor, parts: list[Rows], fp8_activations: bool) -> str:
    m, k, is_narrow = math.prod(x.shape[:-1]), x.shape[-1], x.element_size() == 2
    if not parts or m <= (1 if is_narrow else 2):
        return "gemv"
    hopper_rows, has_fp8, fp8_rows = plan(target_of(x.device))
    suits_tma = is_narrow and all(part.words.data_ptr() % 16 == 0 for part in parts)
    is_fp8 = len(parts) == 1 and parts[0].format.element.kind == "e4m3"
    if fp8_activations and has_fp8 and is_fp8 and suits_tma and m > fp8_rows and k <= fp8_gemm.MOST_K:
        return "fp8"
    layouts = [layout_of(part.format, k) for part in parts]
    is_plain = all(each.lattice is None and decodes_in_pairs(each, x.dtype == torch.bfloat16) for each in layouts)
    if m <= hopper_rows and suits_tma and is_plain and k % 128 == 0:
        return "hopper"
    if is_narrow and m <= quantized_skinny_gemm.ROWS:
        return "skinny"
    return "gemm" if m <= _GEMM_ROWS else "slabs"


def fuses_norm(kernel: str, x: torch.Tensor, gain: torch.Tensor | None, weight_offset: float) -> bool:
    if kernel in ("hopper", "skinny"):
        # They may round x times the gain before the divisor is known, which needs bfloat16's range.
        return x.dtype == torch.bfloat16 and (gain is None or gain.dtype == x.dtype) and weight_offset in (0, 1)
    return kernel in ("gemv", "fp8")


def multiply(
    kernel: str,
    x: torch.Tensor,
    parts: list[Rows],
    epilogue: Epilogue,
    gain: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
) -> None:
    """There is a norm if `eps` is given, which the kernel must be able to fuse."""
    norm, first_column = (gain, eps, weight_offset), 0
    for index, part in enumerate(parts):
        if kernel == "gemv":
            quantized_gemv.multiply(x, part, epilogue, first_column, *norm)
        elif kernel == "skinny":
            quantized_skinny_gemm.multiply(x, part, epilogue, first_column, *norm)
        elif kernel == "gemm":
            quantized_gemm.multiply(x, part, epilogue, first_column)
        elif kernel == "fp8":
            fp8_gemm.multiply(x, part, epilogue, *norm)
        elif index % 2 == 0:
            from tilewright.ops.linear.triton import hopper_gemm

            hopper_gemm.multiply(x, parts[index : index + 2], epilogue, first_column, *norm)
        first_column += len(part.words)
