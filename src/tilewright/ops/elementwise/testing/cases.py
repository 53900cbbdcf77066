"""Cases for `copy`, `add`, `scaled` and `take_columns`."""

from dataclasses import replace
from itertools import product

from tilewright.ops._common.case import EVERY_BACKEND, KERNEL_FLOATS, Case, Data, given, integers, normal


def _shuffled(width: int) -> Data:
    return given([5 * column % width for column in range(width)])


_CASES = [
    *(
        Case("copy", f"{source} to {target}", {"src": normal((3, 347), source), "dst": normal((3, 347), target)})
        for source, target in product(KERNEL_FLOATS, repeat=2)
    ),
    Case("copy", "whole units", {"src": normal((2048,), "float16"), "dst": normal((2048,), "bfloat16")}),
    Case("copy", "int32", {"src": integers((5,), -(2**31), 2**31), "dst": integers((5,), 0, 9, layout="shifted")}),
    Case("copy", "into an odd start", {"src": normal((8,), "float16"), "dst": normal((8,), "float16", 1.0, "shifted")}),
    Case("copy", "nothing", {"src": normal((0, 4)), "dst": normal((0, 4))}),
    *(
        Case("add", f"{a} and {b}", {"a": normal((5, 260), a), "b": normal((5, 260), b)}, gradients=True)
        for a, b in product(KERNEL_FLOATS, repeat=2)
    ),
    Case("add", "a row to each row", {"a": normal((2, 3, 7), "float16"), "b": normal((7,), "float16")}),
    Case("add", "scalars", {"a": normal(()), "b": normal(())}),
    Case("add", "int32", {"a": integers((9,), -(2**30), 2**30), "b": integers((), 0, 2**30)}),
    Case("add", "nothing", {"a": normal((3, 0)), "b": normal((0,))}),
    *(Case("scaled", dtype, {"x": normal((3, 347), dtype), "factor": 0.22}, gradients=True) for dtype in KERNEL_FLOATS),
    Case("scaled", "nothing", {"x": normal((0, 4)), "factor": 2}),
]
_LONGS, _WITH_TORCH = integers((9,), -(2**61), 2**61, "int64"), ("cpu", "triton")
CASES = [
    *(replace(case, backends=EVERY_BACKEND) for case in _CASES),
    *(
        Case(op, f"{dtype}, a block and a part", arguments, backends=("triton",), compiled=dtype == "bfloat16")
        for dtype in KERNEL_FLOATS
        for x in [normal((3, 347), dtype)]
        for op, arguments in (("add", {"a": x, "b": x}), ("scaled", {"x": x, "factor": -0.22}))
    ),
    Case("add", "int64", {"a": _LONGS, "b": _LONGS}, backends=_WITH_TORCH),
    Case("copy", "int64", {"src": _LONGS, "dst": _LONGS}, backends=_WITH_TORCH),
    *(
        Case("take_columns", f"{dtype}, {width} wide", {"x": normal((2, 3, width), dtype), "order": _shuffled(width)})
        for dtype, width in (("float32", 288), ("bfloat16", 288), ("float16", 13))
    ),
]
