"""The norm's cases and workloads."""

from typing import Any

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Layout, Workload, normal
from tilewright.ops.norm.testing import baselines
from tilewright.spec import Shape


def _fused(shape: Shape, dtype: str = "float32", layout: Layout = "contiguous", **changes: Any) -> dict[str, Any]:
    rows = normal(shape, dtype, layout=layout)
    weight = normal(shape[-1:], dtype, layout=layout)
    arguments = {"x": rows, "weight": weight, "residual": rows, "post_residual": rows}
    return arguments | {"weight_offset": 1.0, "scale": 0.7, "return_sum": True} | changes


def _case(name: str, arguments: dict[str, Any], **settings: Any) -> Case:
    return Case("rms_norm", name, arguments, gradients=True, **settings)


_SEVERAL_BLOCKS = {
    "triton.norm.block_n": 64,
    "triton.norm_backward.block_n": 64,
    "webgpu.norm.threads": 8,
    "webgpu.norm.register_chunks": 0,
}
_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "expanded")
_HALF = normal((5, 72), "bfloat16")

CASES = [
    *(_case(f"every option, {dtype}", _fused((2, 9, 1152), dtype), compiled=True) for dtype in KERNEL_FLOATS),
    *(_case(f"width {width}", _fused((3, width), "bfloat16")) for width in (1, 2, 7, 129, 4096, 8200)),
    _case("width 131072", _fused((2, 131072), "float16"), compiled=True),
    *(_case(f"{layout} inputs", _fused((3, 4, 40), "float16", layout)) for layout in _LAYOUTS),
    _case("no weight", {"x": normal((5, 96))}),
    _case("no weight ignores the offset", {"x": normal((5, 96)), "weight_offset": 1.0}),
    _case("a single vector", {"x": normal((33,)), "weight": normal((33,))}),
    _case("the sum with no residual", {"x": _HALF, "return_sum": True}),
    _case("residual, sum not returned", {"x": _HALF, "residual": _HALF, "weight": normal((72,))}),
    _case("float32 residual and weight", _fused((5, 72), x=_HALF, post_residual=normal((5, 72), "float16"))),
    _case("bfloat16 residual", _fused((5, 72), residual=_HALF)),
    _case("squares past float16's range", {"x": normal((4, 256), "float16", scale=9000.0)}),
    _case("values far under eps", {"x": normal((4, 64), scale=1e-5), "eps": 1e-5}),
    _case("no eps, rows that do not fill a program", _fused((3, 16), eps=0.0)),
    _case("no rows", _fused((0, 3, 64)), all_zeros=True),
    _case("no columns", _fused((3, 0))),
    _case("more rows than programs", _fused((150, 520), "bfloat16")),
    _case("rows of several blocks", _fused((41, 203)), force=_SEVERAL_BLOCKS),
    _case("no subgroups", _fused((5, 1000), "float16"), force={"webgpu.device.subgroups": False}),
    _case("a folded grid", _fused((53, 24)), force={"webgpu.device.grid_limit": 5}),
    _case("arrays that span bindings", _fused((9, 200), "bfloat16"), force={"webgpu.device.binding_bytes": 2048}),
    _case("odd rows that span bindings", _fused((9, 201), "float16"), force={"webgpu.device.binding_bytes": 2048}),
]


def _add_and_norm(rows: int, width: int, *, backward: bool = False, wall_clock: bool = False) -> Workload:
    x = normal((rows, width), "bfloat16")
    return Workload(
        "rms_norm",
        f"add + norm, {rows}×{width}" + ", with backward" * backward + ", wall time" * wall_clock,
        {"x": x, "weight": normal((width,), "bfloat16"), "residual": x, "return_sum": True},
        moved_bytes=0 if wall_clock else rows * width * 2 * (8 if backward else 4),
        baselines={"eager": baselines.eager, "compiled": baselines.compiled, "Liger": baselines.liger},
        backward=backward,
        wall_clock=wall_clock,
    )


WORKLOADS = [
    _add_and_norm(32768, 4096),
    _add_and_norm(32768, 4096, backward=True),
    _add_and_norm(65536, 1152),
    _add_and_norm(65536, 1152, backward=True),
    _add_and_norm(1, 4096, wall_clock=True),
]
