"""What lies between an expert's two matmuls: its bias, then an activation, a gate, or a clamped SwiGLU.

It is the epilogue of every first matmul. Their tiles are in the interleaved order, in which gate and up alternate.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate, slope
from tilewright.runtime.triton.numerics import load_float, store_float


@dataclass(frozen=True)
class Gate:
    """A kernel's constant. With a `limit` it is a `ClampedSwiGLU`. The defaults leave a result as it is."""

    activation: str | None = None
    gated: bool = False
    limit: float | None = None
    alpha: float = 1.0

    @property
    def sides(self) -> int:
        return 2 if self.gated else 1


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The clamped gate, its activation, and what that is multiplied by."""
    # Comparisons let NaN through, where a minimum would not.
    gate = tl.where(gate > GATE.limit, GATE.limit, gate)
    factor = tl.where(up > GATE.limit, GATE.limit, tl.where(up < -GATE.limit, -GATE.limit, up)) + 1
    return gate, gate * tl.sigmoid(GATE.alpha * gate), factor


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """Without a gate, `up` is not read. Gluon calls this too."""
    ACTIVATION: tl.constexpr = GATE.activation
    if GATE.limit is not None:
        _, activated, factor = _clamped(gate, up, GATE)
        result = activated * factor
    elif GATE.gated:
        result = activate(gate, ACTIVATION) * up
    else:
        result = activate(gate, ACTIVATION)
    return result


@triton.jit
def gate_slopes(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives of `apply_gate`, by gate and by up."""
    ACTIVATION: tl.constexpr = GATE.activation
    if GATE.limit is not None:
        low, activated, factor = _clamped(gate, up, GATE)
        by_gate = tl.where(gate > GATE.limit, 0.0, slope(GATE.alpha * low, "silu") * factor)
        slopes = by_gate, tl.where(tl.abs(up) > GATE.limit, 0.0, activated)
    elif GATE.gated:
        slopes = slope(gate, ACTIVATION) * up, activate(gate, ACTIVATION)
    else:
        slopes = slope(gate, ACTIVATION), up
    return slopes


@triton.jit
def store_gated(
    acc: tl.tensor,
    rows: tl.tensor,
    in_rows: tl.tensor,
    first_n: tl.tensor,
    end_n: tl.tensor,
    expert: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    preact: tl.tensor,
    N: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """For a tile of `expert`'s N weight rows, from `first_n` up to `end_n`. `preact` takes gate beside up."""
    SIDES: tl.constexpr = GATE.sides
    INNER: tl.constexpr = N // SIDES
    columns = first_n // SIDES + tl.arange(0, acc.shape[1] // SIDES)[None, :]
    in_columns = columns < end_n // SIDES
    gate, up = acc, acc
    if GATE.gated:
        gate, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
    if bias is not None:
        gate += load_float(bias + expert * N + columns, in_columns)
        if GATE.gated:
            up += load_float(bias + expert * N + INNER + columns, in_columns)
    mask = in_rows[:, None] & in_columns
    if preact is not None:
        store_float(preact + rows[:, None] * N + columns, gate, mask)
        if GATE.gated:
            store_float(preact + rows[:, None] * N + INNER + columns, up, mask)
    store_float(out + rows[:, None] * INNER + columns, apply_gate(gate, up, GATE), mask)
