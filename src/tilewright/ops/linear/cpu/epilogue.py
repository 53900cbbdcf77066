"""`linear` on the CPU: a matmul in float32, and then one pass for all that follows it."""

from tilewright.ops.activation.cpu import activate
from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.cpu.matmul import matmul
from tilewright.ops.norm.contract import Norm
from tilewright.runtime.cpu.arrays import as_rows, operand
from tilewright.runtime.cpu.kernel import Static, kernel
from tilewright.runtime.cpu.maths import smaller
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Value, View, simd, vectors
from tilewright.spec import Tensor, ceil_div, clamp

RUN = 1024
# Bounds the float32 results that a long prompt holds at once. Each slab of rows unpacks the weights again.
_SLAB_VALUES, _SLAB_ROWS = 4 << 20, (192, 528)


@simd
def finish_run(
    y: View, bias: View | None, residual: View | None, out: View, row: Value, start: Value, activation: str | None,
    gated: bool, scale: Value,
) -> None:  # fmt: skip
    def biased(column: Value, count: Value | None) -> Value:
        return y[row].load(column, count) if bias is None else y[row].load(column, count) + bias.load(column, count)

    for at, count in vectors(smaller(out.shape[1] - start, RUN)):
        value = activate(biased(start + at, count), activation)
        value = scale * (value * biased(out.shape[1] + start + at, count) if gated else value)
        out[row].store(start + at, value if residual is None else value + residual[row].load(start + at, count), count)


@kernel
def _finish(
    first: int, last: int, scratch: View, y: View, bias: View | None, residual: View | None, out: View,
    activation: str | None, gated: bool, scale: float,
) -> None:  # fmt: skip
    runs = (out.shape[1] + RUN - 1) // RUN
    for task in range(first, last):
        finish_run(y, bias, residual, out, task // runs, task % runs * RUN, activation, gated, scale)


def slab_rows(weight: Tensor) -> int:
    return clamp(_SLAB_VALUES // max(weight.shape[0], 1), *_SLAB_ROWS)


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Tensor | None,
    out_dtype: str,
) -> Tensor:
    result = empty(result_shape(x, weight, gated), out_dtype)
    x, out, residual, bias = as_rows(x), as_rows(result), as_rows(residual), operand(bias)
    is_bare = bias is residual is activation is None and not gated and scale == 1 and out_dtype == "float32"
    slab = slab_rows(weight)
    for start in range(0, len(x), slab):
        rows = slice(start, start + slab)
        y = matmul(x[rows], weight, norm, out=out[rows] if is_bare else None)
        if not is_bare:
            _finish(
                len(y) * ceil_div(out.shape[1], RUN), y, bias, None if residual is None else residual[rows], out[rows],
                activation, Static(gated), scale, cost=(4 if activation else 1) * min(out.shape[1], RUN),
            )  # fmt: skip
        del y
    return result
