"""y = activation(gate) * up;  dgate = dy * up * activation'(gate);  dup = dy * activation(gate)

The gate of SwiGLU and GeGLU. It is elementwise and memory-bound, and one kernel serves both passes. A program takes a
BLOCK_M × BLOCK_N tile. Each input has its own row stride, so the two halves of a fused gate-up GEMM are read in place.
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

_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["num_rows"])
def gated_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    dy: tl.tensor,
    y: tl.tensor,
    dgate: tl.tensor,
    dup: tl.tensor,
    num_rows: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    dy_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    GRADIENT_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Stores y, or with a `dy` the two gradients, or all three."""
    blocks_n = tl.cdiv(WIDTH, BLOCK_N)
    rows = (tl.program_id(0) // blocks_n).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) % blocks_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    gates = load_float(gate + rows * gate_stride + columns, mask)
    ups = load_float(up + rows * up_stride + columns, mask)
    if dy is not None:
        dys = load_float(dy + rows * dy_stride + columns, mask)
        store_float(dgate + rows * GRADIENT_STRIDE + columns, dys * ups * slope(gates, ACTIVATION), mask)
        store_float(dup + rows * GRADIENT_STRIDE + columns, dys * activate(gates, ACTIVATION), mask)
    if y is not None:
        store_float(y + rows * WIDTH + columns, activate(gates, ACTIVATION) * ups, mask)


def forward(gate: torch.Tensor, up: torch.Tensor, activation: str | None) -> torch.Tensor:
    refuse_float64("gated", gate, up)
    y = new_output(gate, gate.shape)
    _launch(gate, up, None, (y, None, None), activation)
    return y


def backward(
    gate: torch.Tensor, up: torch.Tensor, dy: torch.Tensor, activation: str | None, returns_y: bool
) -> list[torch.Tensor]:
    """dgate and dup, and then y again, for a caller that did not keep it."""
    dgate, dup = new_output(gate, gate.shape), new_output(up, up.shape)
    y = new_output(gate, gate.shape) if returns_y else None
    _launch(gate, up, dy, (y, dgate, dup), activation)
    return [dgate, dup] if y is None else [dgate, dup, y]


def stacked_forward(both: torch.Tensor, activation: str | None) -> torch.Tensor:
    """`both` has each row's gate, then its up."""
    gate, up = both.tensor_split(2, dim=-1)
    return forward(gate, up, activation)


def stacked_backward(both: torch.Tensor, dy: torch.Tensor, activation: str | None) -> torch.Tensor:
    dboth = new_output(both, both.shape)
    gate, up = both.tensor_split(2, dim=-1)
    _launch(gate, up, dy, (None, *dboth.tensor_split(2, dim=-1)), activation, sides=2)
    return dboth


def _launch(
    gate: torch.Tensor,
    up: torch.Tensor,
    dy: torch.Tensor | None,
    outputs: tuple[torch.Tensor | None, ...],
    activation: str | None,
    sides: int = 1,
) -> None:
    if gate.numel() == 0:
        return
    width = gate.shape[-1]
    num_rows = gate.numel() // width
    block_n = min(next_power_of_two(width), 1024)
    (gate, gate_stride), (up, up_stride) = as_rows(gate), as_rows(up)
    dy, dy_stride = (None, 0) if dy is None else as_rows(dy)
    launch(
        gated_kernel, ceil_div(num_rows, _TILE_ELEMENTS // block_n) * ceil_div(width, block_n),
        gate, up, dy, *outputs, num_rows, gate_stride, up_stride, dy_stride,
        WIDTH=width, BLOCK_N=block_n, BLOCK_M=_TILE_ELEMENTS // block_n, GRADIENT_STRIDE=sides * width,
        ACTIVATION=activation,
    )  # fmt: skip
