"""The launch rules of the tiled products. Each product has a name of its own, so that it can be tuned alone."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target
from tilewright.runtime.triton.numerics import dot_precision
from tilewright.spec import clamp, next_power_of_two


class Tiling(NamedTuple):
    rows: int
    columns: int
    step: int  # along the summed axis
    warps: int
    stages: int
    band: int  # how many tiles of rows are in flight together
    short_rows: int = 0  # a lower tile for an expert's last few rows, or 0 for none

    def constants(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "SHORT_ROWS": self.short_rows, "COLUMNS": self.columns, "STEP": self.step}
        return sizes | {"BAND": self.band, "num_warps": self.warps, "num_stages": self.stages}


Rule = Callable[[Target, int, int, int, int], Tiling]


def _tiling(target: Target, itemsize: int, rows: int, columns: int, depth: int) -> Tiling:
    """For each expert's product of about `rows` by `columns`, summed over `depth`."""
    if itemsize == 4:
        limits = 64, 64, 32
    elif rows < 64:
        # Bound by the weights' bytes: many narrow programs with long steps keep the most loads in flight.
        limits = 64, 64, 128
    else:
        limits = 128, 256 if target.is_hopper else 128, 64
    # An expert often has more rows than is typical, and a second tile would read its weights again.
    height, width, step = (
        clamp(next_power_of_two(size), 16, limit)
        for size, limit in zip((2 * rows, columns, depth), limits, strict=True)
    )
    stages = clamp(target.shared_bytes // ((height + width) * step * itemsize), 2, 4)
    short_rows = 64 if height == 128 and target.is_hopper else 0
    return Tiling(height, width, step, 8 if height * width >= 128 * 128 else 4, stages, 1, short_rows)


def _named(name: str) -> Rule:
    return launch_rule(name)(_tiling)


gate_up = _named("triton.moe_gate_up")
product = _named("triton.moe_product")
gated_gradient = _named("triton.moe_gated_gradient")
input_gradient = _named("triton.moe_input_gradient")


def operand_format(a: torch.Tensor, b: torch.Tensor) -> tuple[int, str]:
    """The item size and the precision of a product. Operands of two dtypes are multiplied as float32."""
    dtype = a.dtype if a.dtype == b.dtype else torch.float32
    return dtype.itemsize, dot_precision(dtype)
