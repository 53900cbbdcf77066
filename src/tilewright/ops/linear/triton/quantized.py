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
from tilewright.runtime.triton.pdl import reads_early

# Past this, dequantising the weight once for torch's matmul beats decoding it for each tile of x.
_GEMM_ROWS = 256
# With a smaller weight, `hopper_gemv` would leave SMs or warps idle.
_DECODE_OUTPUTS_PER_SM, _LEAST_DECODE_K = 15, 768


class Plan(NamedTuple):
    hopper_rows: int  # the most for `hopper_gemm`
    decode_rows: int  # and for `hopper_gemv`
    has_fp8: bool  # on tensor cores
    fp8_rows: int  # up to here a matmul is bound by its weight, so fp8 activations would lose digits for nothing


@launch_rule("triton.quantized_linear")
def plan(target: Target) -> Plan:
    has_fp8 = target.capability >= 89 or target.name == "interpreter"
    has_gluon = HAS_KNOWN_GLUON and target.is_hopper
    return Plan(2048 * has_gluon, 4 * has_gluon, has_fp8, fp8_rows=32)


def suits_hopper_gemv(x: torch.Tensor, parts: list[Rows], gain: torch.Tensor | None) -> bool:
    m, k, target = math.prod(x.shape[:-1]), x.shape[-1], target_of(x.device)
    if not (reads_early(x.device) and m <= plan(target).decode_rows):
        return False
    # Narrow floats would have their scales rounded, which a lone row is spared.
    kinds = {"integer", "table", "bfloat16"} | ({"e2m1", "e4m3"} if m > 1 else set())
    vectors = [x] if gain is None else [x, gain]
    return (
        sum(len(part.words) for part in parts) >= _DECODE_OUTPUTS_PER_SM * target.num_sms
        and k >= _LEAST_DECODE_K
        and all(len(words) and format.element.kind in kinds and words.stride(0) % 4 == 0 for words, format in parts)
        and all(each.dtype == torch.bfloat16 and each.is_contiguous() for each in vectors)
        and all(each.data_ptr() % 16 == 0 for each in (*vectors, *(part.words for part in parts)))
    )


def choose(x: torch.Tensor, parts: list[Rows], fp8_activations: bool) -> str:
    m, k, is_narrow = math.prod(x.shape[:-1]), x.shape[-1], x.element_size() == 2
    if not parts or m <= (1 if is_narrow else 2):
        return "gemv"
    hopper_rows, _, has_fp8, fp8_rows = plan(target_of(x.device))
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
    return kernel in ("gemv", "hopper_gemv", "fp8")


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
            from tilewright.ops.linear.triton import hopper_gemm, hopper_gemv

            module = hopper_gemm if kernel == "hopper" else hopper_gemv
            module.multiply(x, parts[index : index + 2], epilogue, first_column, *norm)
        first_column += len(part.words)
