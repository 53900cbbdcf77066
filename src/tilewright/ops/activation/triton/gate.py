"""y = activation(gate) * up;  dgate = dy * up * activation'(gate);  dup = dy * activation(gate)

A program takes a tile of rows and columns. Rows have strides of their own, so the two halves of one product
are read in place.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.activation.triton.functions import activate, slope
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, next_power_of_two

_TILE = 2048


@triton.jit(do_not_specialize=["row_count"])
def gate_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    dy: tl.tensor,
    result: tl.tensor,
    dup: tl.tensor,
    row_count: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    dy_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """`result` is y, or dgate when there is a `dy`."""
    blocks = tl.cdiv(WIDTH, BLOCK)
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (rows < row_count) & (columns < WIDTH)
    gates = load_float(gate + rows * gate_stride + columns, mask)
    ups = load_float(up + rows * up_stride + columns, mask)
    if dy is None:
        store_float(result + rows * WIDTH + columns, activate(gates, ACTIVATION) * ups, mask)
    else:
        upstream = load_float(dy + rows * dy_stride + columns, mask)
        store_float(result + rows * WIDTH + columns, upstream * ups * slope(gates, ACTIVATION), mask)
        store_float(dup + rows * WIDTH + columns, upstream * activate(gates, ACTIVATION), mask)


def forward(gate: torch.Tensor, up: torch.Tensor, activation: str | None) -> torch.Tensor:
    refuse_float64("gated", gate, up)
    y = new_output(gate, gate.shape)
    _launch(gate, up, None, y, None, activation)
    return y


def backward(
    gate: torch.Tensor, up: torch.Tensor, dy: torch.Tensor, activation: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    dgate, dup = new_output(gate, gate.shape), new_output(up, up.shape)
    _launch(gate, up, dy, dgate, dup, activation)
    return dgate, dup


def _launch(
    gate: torch.Tensor,
    up: torch.Tensor,
    dy: torch.Tensor | None,
    result: torch.Tensor,
    dup: torch.Tensor | None,
    activation: str | None,
) -> None:
    if gate.numel() == 0:
        return
    width = gate.shape[-1]
    row_count = gate.numel() // width
    block = min(next_power_of_two(width), 1024)
    (gate, gate_stride), (up, up_stride) = as_rows(gate), as_rows(up)
    dy, dy_stride = (None, 0) if dy is None else as_rows(dy)
    launch(
        gate_kernel, ceil_div(row_count, _TILE // block) * ceil_div(width, block),
        gate, up, dy, result, dup, row_count, gate_stride, up_stride, dy_stride,
        WIDTH=width, BLOCK=block, ROWS=_TILE // block, ACTIVATION=activation,
    )  # fmt: skip
