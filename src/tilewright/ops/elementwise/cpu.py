"""`copy`, `add`, `scaled` and `take_columns` on the CPU."""

import math

import numpy as np

from tilewright.ops._common.overlap import overlaps
from tilewright.runtime.cpu.arrays import as_rows, copied, copy_into, operand, written
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import View
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor, dtype_of

_BAD_COLUMN = Fault("take_columns: a column is out of range").code


@kernel
def _add(first: int, last: int, scratch: View, a: View, b: View, out: View) -> None:
    for row in range(first, last):
        for i in range(len(b)):
            out[row, i] = a[row, i] + b[i]


@kernel
def _scale(first: int, last: int, scratch: View, x: View, out: View, factor: float) -> None:
    for i in range(first, last):
        out[i] = x[i] * factor


@kernel
def _take(first: int, last: int, scratch: View, x: View, order: View, out: View) -> int:
    for row in range(first, last):
        for i in range(len(order)):
            if not 0 <= order[i] < len(order):
                return _BAD_COLUMN
            out[row, i] = x[row, order[i]]
    return 0


def copy(src: Tensor, dst: Tensor) -> Tensor:
    with written(dst) as target:
        copy_into(copied(src) if overlaps(np.asarray(src), dst) else src, target)
    return dst


def add(a: Tensor, b: Tensor) -> Tensor:
    out, shape = empty(a.shape, dtype_of(a)), (math.prod(a.shape[: a.ndim - b.ndim]), b.size)
    _add(shape[0], operand(a, *shape), operand(b, b.size), out.reshape(shape), cost=b.size)
    return out


def scaled(x: Tensor, factor: float) -> Tensor:
    out = empty(x.shape, dtype_of(x))
    _scale(x.size, operand(x, x.size), out.reshape(-1), factor, cost=1)
    return out


def take_columns(x: Tensor, order: Tensor) -> Tensor:
    rows, out = as_rows(x), empty(x.shape, dtype_of(x))
    _take(len(rows), rows, operand(order), as_rows(out), cost=4 * len(order))
    return out
