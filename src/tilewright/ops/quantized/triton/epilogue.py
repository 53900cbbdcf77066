"""What the mat-vec and the tiles share: how a gated weight's rows are paired, and all that follows the sums.

A line is a row of the weight, in the order in which kernels take them: with a gate, gate and up alternate.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float


class Epilogue(NamedTuple):
    """`y[:, first:] = residual + scale * activation(sums + bias)`, with the gate's product before the scale."""

    y: torch.Tensor
    first: int = 0
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    activation: str | None = None
    gated: bool = False
    scale: float = 1.0

    def arguments(self) -> tuple[Any, ...]:
        residual, residual_stride = (None, 0) if self.residual is None else as_rows(self.residual)
        bias = None if self.bias is None else self.bias.contiguous()
        return self.y, bias, residual, self.y.shape[-1], residual_stride, self.first, self.scale

    def constants(self, lines: int) -> dict[str, Any]:
        return {"LINES": lines, "GATED": self.gated, "ACTIVATION": self.activation}


@triton.jit
def row_of(lines: tl.tensor, LINES: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    return (lines >> 1) + (lines & 1) * (LINES // 2) if GATED else lines


@triton.jit
def finish(
    sums: tl.tensor,
    rows: tl.tensor,
    in_rows: tl.tensor,
    first_line: tl.tensor,
    end_line: tl.tensor,
    epilogue: tl.tuple,
    bias: tl.tensor,
    residual: tl.tensor,
    LINES: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """`sums` has `rows` of x by the lines from `first_line`, of which those before `end_line` are stored."""
    y, y_stride, residual_stride, first, scale = epilogue
    PAIR: tl.constexpr = 2 if GATED else 1
    outputs = first_line // PAIR + tl.arange(0, sums.shape[1] // PAIR)[None, :]
    in_outputs = outputs < end_line // PAIR
    outputs += first
    if GATED:
        sums, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    if bias is not None:
        sums += load_float(bias + outputs, in_outputs)
    result = activate(sums, ACTIVATION)
    if GATED:
        if bias is not None:
            up += load_float(bias + LINES // 2 + outputs, in_outputs)
        result *= up
    result *= scale
    mask = in_rows[:, None] & in_outputs
    if residual is not None:
        result += load_float(residual + rows[:, None] * residual_stride + outputs, mask)
    store_float(y + rows[:, None] * y_stride + outputs, result, mask)
