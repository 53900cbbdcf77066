"""y = residual + scale * activation(acc + bias): the epilogue of every Triton kernel of `linear`

A gated weight stacks gate over up, and `activation(gate) * up` comes before the scale. A kernel takes
`Epilogue.arguments()`, and hands them on as one tuple.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float


class Epilogue(NamedTuple):
    y: torch.Tensor
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    activation: str | None = None
    gated: bool = False
    scale: float = 1.0
    # Only a GEMV takes one. See `update.py`.
    update: Sequence[torch.Tensor] = ()

    def arguments(self) -> tuple[Any, ...]:
        """y, bias, residual, residual_stride and scale."""
        residual, residual_stride = (None, 0) if self.residual is None else as_rows(self.residual)
        return self.y, None if self.bias is None else self.bias.contiguous(), residual, residual_stride, self.scale

    def constants(self) -> dict[str, Any]:
        return {"GATED": self.gated, "ACTIVATION": self.activation}


@triton.jit
def bias_and_activate(
    acc: tl.tensor,
    up: tl.tensor,
    columns: tl.tensor,
    in_columns: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """`up` is read only if GATED."""
    if bias is not None:
        acc += load_float(bias + columns, in_columns)
    acc = activate(acc, ACTIVATION)
    if GATED:
        if bias is not None:
            up += load_float(bias + OUTPUTS + columns, in_columns)
        acc *= up
    return acc


@triton.jit
def store_output(
    acc: tl.tensor,
    up: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    in_columns: tl.tensor,
    mask: tl.tensor,
    epilogue: tl.tuple,
    y_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    y, bias, residual, residual_stride, scale = epilogue
    acc = bias_and_activate(acc, up, columns, in_columns, bias, OUTPUTS, GATED, ACTIVATION) * scale
    if residual is not None:
        acc += load_float(residual + rows * residual_stride + columns, mask)
    store_float(y + rows * y_stride + columns, acc, mask)


@triton.jit
def weight_row(n: tl.tensor, N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The weight's row at position `n` of the interleaved order, in which gate and up alternate."""
    return (n >> 1) + (n & 1) * (N // 2) if GATED else n


@triton.jit
def store_interleaved(
    acc: tl.tensor,
    rows: tl.tensor,
    in_rows: tl.tensor,
    first_n: tl.tensor,
    end_n: tl.tensor,
    epilogue: tl.tuple,
    y_stride: tl.tensor,
    first_column: tl.tensor,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """For a tile in the interleaved order, from `first_n` up to `end_n`. The weight's row 0 is y's `first_column`."""
    PAIR: tl.constexpr = 2 if GATED else 1
    columns = first_n // PAIR + tl.arange(0, acc.shape[1] // PAIR)[None, :]
    in_columns = columns < end_n // PAIR
    columns += first_column
    up = acc
    if GATED:
        acc, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
    mask = in_rows[:, None] & in_columns
    store_output(acc, up, rows[:, None], columns, in_columns, mask, epilogue, y_stride, N // PAIR, GATED, ACTIVATION)
