"""RMSNorm on the CPU. A task is a row, which is held in float32 between its two passes."""

import math

import numpy as np

from tilewright.runtime.cpu.arrays import as_rows, operand
from tilewright.runtime.cpu.kernel import kernel, subroutine
from tilewright.runtime.cpu.maths import convert, dot
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import View
from tilewright.spec import Tensor, dtype_of


@subroutine
def normalize_in_place(z: View, weight: View | None, eps: float, weight_offset: float) -> None:
    """For the kernels that fuse a norm. `z` is float32."""
    factor = np.float32(1 / math.sqrt(dot(z, z) / len(z) + eps))
    for i in range(len(z)):
        z[i] = z[i] * factor if weight is None else z[i] * factor * (weight_offset + weight[i])


@kernel
def _normalize(
    first: int, last: int, scratch: View, x: View, weight: View | None, residual: View | None, post: View | None,
    out: View, sums: View | None, eps: float, weight_offset: float, scale: float,
) -> None:  # fmt: skip
    z = scratch[: x.shape[1]]
    for row in range(first, last):
        for i in range(len(z)):
            z[i] = x[row, i] if residual is None else x[row, i] + residual[row, i]
        if sums is not None:
            convert(z, sums[row])
        normalize_in_place(z, weight, eps, weight_offset)
        for i in range(len(z)):
            out[row, i] = scale * (z[i] if post is None else z[i] + post[row, i])


def normalize(
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    post_residual: Tensor | None,
    eps: float,
    weight_offset: float,
    scale: float,
    return_sum: bool,
) -> list[Tensor]:
    rows, out = as_rows(x), empty(x.shape, dtype_of(x))
    sums = empty(x.shape, dtype_of(x if residual is None else residual)) if return_sum else None
    _normalize(
        len(rows), rows, operand(weight), as_rows(residual), as_rows(post_residual), as_rows(out), as_rows(sums),
        float(eps), float(weight_offset), float(scale), cost=2 * x.shape[-1], scratch=x.shape[-1],
    )  # fmt: skip
    return [out] if sums is None else [out, sums]
