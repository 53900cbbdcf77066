"""`lora_linear` on the CPU: x times a, the matmul in float32, then one pass that adds the update and ends the row."""

from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.cpu.epilogue import RUN, finish_run, slab_rows
from tilewright.ops.linear.cpu.inputs import prepared
from tilewright.ops.linear.cpu.matmul import matmul
from tilewright.ops.lora.contract import ADAPTER_FAULT, LoRA
from tilewright.ops.norm.contract import Norm
from tilewright.runtime.cpu.arrays import as_rows, operand
from tilewright.runtime.cpu.kernel import Static, kernel
from tilewright.runtime.cpu.maths import dot, fma, smaller
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Value, Variable, View, full, lanes, loop, simd, vectors
from tilewright.spec import Tensor, ceil_div

_BAD_ADAPTER = ADAPTER_FAULT.code
# Vectors that are summed at once, which hides the latency of an FMA.
_CHAINS = 8


@kernel
def _shrink(first: int, last: int, scratch: View, x: View, a: View, adapters: View, low: View) -> int:
    for task in range(first, last):
        row, rank = task // a.shape[1], task % a.shape[1]
        if adapters[row] < -1 or adapters[row] >= len(a):
            return _BAD_ADAPTER
        if adapters[row] >= 0:
            low[row, rank] = dot(a[adapters[row], rank], x[row])
    return 0


@simd
def _update_run(y: View, low: View, b: View, start: Value, length: Value) -> None:
    def update(places: list[Value], count: Value | None) -> None:
        sums = [Variable(full(0, "float32", lanes())) for _ in places]
        for rank in loop(0, b.shape[0]):
            for at, each in zip(places, sums, strict=True):
                each.value = fma(b[rank].load(at, count), low[rank], each.value)
        for at, each in zip(places, sums, strict=True):
            y.store(at, y.load(at, count) + each.value, count)

    length = smaller(length, RUN)
    whole = length & -_CHAINS * lanes()
    for at in loop(start, start + whole, _CHAINS * lanes()):
        update([at + chain * lanes() for chain in range(_CHAINS)], None)
    for at, count in vectors(length - whole):
        update([start + whole + at], count)


@kernel
def _expand(
    first: int, last: int, scratch: View, y: View, low: View, b: View, adapters: View, bias: View | None,
    residual: View | None, out: View, activation: str | None, gated: bool, scale: float,
) -> None:  # fmt: skip
    width = out.shape[1]
    runs = (width + RUN - 1) // RUN
    for task in range(first, last):
        row, start = task // runs, task % runs * RUN
        if 0 <= adapters[row] < len(b):
            for side in range(y.shape[1] // width):
                _update_run(y[row], low[row], b[adapters[row]], side * width + start, width - start)
        finish_run(y, bias, residual, out, row, start, activation, gated, scale)


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora: LoRA,
    adapters: Tensor,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Tensor | None,
    out_dtype: str,
) -> Tensor:
    result = empty(result_shape(x, weight, gated), out_dtype)
    x, out, residual, bias = as_rows(x), as_rows(result), as_rows(residual), operand(bias)
    a, b, adapters, slab = operand(lora.a), operand(lora.b), operand(adapters, len(x)), slab_rows(weight)
    for start in range(0, len(x), slab):
        rows = slice(start, start + slab)
        low = empty((len(x[rows]), a.shape[1]), "float32")
        _shrink(low.size, prepared(x[rows], norm, "float32"), a, adapters[rows], low, cost=x.shape[1])
        _expand(
            len(low) * ceil_div(out.shape[1], RUN), matmul(x[rows], weight, norm), low, b, adapters[rows], bias,
            None if residual is None else residual[rows], out[rows], activation, Static(gated), scale,
            cost=a.shape[1] * min(out.shape[1], RUN),
        )  # fmt: skip
    return result
