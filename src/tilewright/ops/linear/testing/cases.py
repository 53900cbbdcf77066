"""linear's cases and workloads. Each shape runs with one row, for the mat-vec, and with many, for the tiles."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilewright.ops._common.case import EVERY_BACKEND, KERNEL_FLOATS, Case, Layout, Workload, normal
from tilewright.ops.linear.testing import baselines
from tilewright.ops.norm.contract import Norm


def _arguments(
    rows: int, outputs: int, depth: int, dtype: str, *, fused: bool, gated: bool, layout: Layout = "contiguous"
) -> dict[str, Any]:
    lines = outputs * (2 if gated else 1)
    arguments = {
        "x": normal((1, rows, depth), dtype, layout=layout),
        "weight": normal((lines, depth), dtype, max(depth, 1) ** -0.5, layout),
    }
    fusions = {
        "bias": normal((lines,), dtype, layout=layout),
        "norm": Norm(normal((depth,), dtype, 0.3, layout), 1e-5, 1.0),
        "activation": "silu",
        "gated": gated,
        "residual": normal((1, rows, outputs), dtype, layout=layout),
    }
    return arguments | fusions if fused else arguments


def _pair(
    name: str,
    outputs: int,
    depth: int,
    dtype: str = "float32",
    *,
    fused: bool = True,
    gated: bool = False,
    layout: Layout = "contiguous",
    changes: dict[str, Any] | None = None,
    **settings: Any,
) -> Iterator[Case]:
    for rows in (1, 37):
        arguments = _arguments(rows, outputs, depth, dtype, fused=fused, gated=gated, layout=layout) | (changes or {})
        yield Case("linear", f"{name}, {rows} rows", arguments, gradients=rows > 1, precision=dtype, **settings)


def _few_rows(
    name: str, arguments: dict[str, Any], splits: int, changes: dict[str, Any] | None = None, **settings: Any
) -> Case:
    """With no gradient, which would send it to torch's matmul."""
    force = {"triton.few_rows.splits": splits}
    precision = arguments["x"].dtype
    name, arguments = f"a few rows, {name}", arguments | (changes or {})
    return Case("linear", name, arguments, backends=("triton",), force=force, precision=precision, **settings)


_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "transposed")
_ONLY_A_RESIDUAL = {"bias": None, "activation": None, "scale": 0.22}
_WIDE_RESULT = {"out_dtype": "float32"}
_GPU_MATVEC = {"webgpu.matvec.threads": 64, "webgpu.matvec.unroll": 2, "triton.matvec.lines": 4}

_CASES = [
    *(case for dtype in KERNEL_FLOATS for case in _pair(f"gated, {dtype}", 72, 640, dtype, gated=True, compiled=True)),
    *_pair("plain", 136, 64, "bfloat16", fused=False),
    *_pair("fused, odd sizes", 133, 77, "float16"),
    *_pair("gated, odd sizes", 67, 21, "bfloat16", gated=True),
    *_pair("one by one", 1, 1),
    *(case for layout in _LAYOUTS for case in _pair(layout, 24, 40, "float16", layout=layout)),
    *_pair("float32 result", 40, 96, "bfloat16", fused=False, changes=_WIDE_RESULT),
    *_pair("narrow weight", 40, 96, fused=False, changes={"weight": normal((40, 96), "bfloat16", 0.1)}),
    *_pair("a norm with no weight", 8, 32, changes={"norm": Norm(None)}),
    *_pair("a gate with no activation", 8, 32, gated=True, changes={"activation": None}),
    *_pair("a scale", 8, 32, "bfloat16", changes={"scale": 0.22}),
    *_pair("a scale alone", 8, 32, fused=False, changes={"scale": -3}),
    *(
        case
        for dtype in KERNEL_FLOATS
        for case in _pair(f"a residual alone, {dtype}", 24, 40, dtype, changes=_ONLY_A_RESIDUAL)
    ),
    *_pair("no depth", 8, 0),
    *_pair("no outputs", 0, 8),
    *_pair("a weight that spans bindings", 50, 136, "bfloat16", force={"webgpu.device.binding_bytes": 4096}),
    *_pair(
        "no subgroups, a folded grid", 300, 48, force={"webgpu.device.subgroups": False, "webgpu.device.grid_limit": 8}
    ),
    Case("linear", "no rows", _arguments(0, 8, 16, "float32", fused=True, gated=False), gradients=True),
    Case("linear", "a vector", {"x": normal((24,)), "weight": normal((10, 24))}),
    *(
        Case(
            "linear",
            f"two rows, depth {depth}, {quads} quads",
            _arguments(2, 22, depth, "bfloat16", fused=True, gated=False),
            force=_GPU_MATVEC | {"webgpu.matvec.quads": quads},
        )
        for depth, quads in ((2048, 1), (2600, 2))
    ),
    *(
        Case(
            "linear",
            f"tiles of {tall} rows",
            _arguments(150, 70, 50, "float32", fused=True, gated=tall == 128),
            force={"webgpu.gemm.tile_rows": tall},
        )
        for tall in (64, 128)
    ),
]
# Vulkan has one kernel for any count of rows, and a software driver takes seconds to compile each variant of it.
_IN_SOFTWARE = ("gated, odd sizes, 37 rows", "plain, 37 rows", "no outputs, 37 rows", "no rows")
CASES = [
    replace(case, backends=EVERY_BACKEND, slow=() if case.name in _IN_SOFTWARE else ("vulkan",)) for case in _CASES
]
CASES += [
    Case(
        "linear",
        "a few rows that share their loads",
        _arguments(5, 7, 77, "bfloat16", fused=True, gated=False),
        force={"webgpu.matvec.x_rows": 3},
        precision="bfloat16",
        backends=("webgpu",),
    ),
    *(
        Case(
            "linear",
            f"a depth in {splits} splits",
            _arguments(70, 67, 77, "bfloat16", fused=True, gated=gated) | {"scale": 0.5},
            force={"webgpu.gemm.splits": splits},
            precision="bfloat16",
            backends=("webgpu",),
        )
        # The last of four is empty.
        for splits, gated in ((2, False), (4, True))
    ),
    Case(
        "linear",
        "two rows, batches of loads that overshoot the depth",
        _arguments(2, 21, 2064, "bfloat16", fused=True, gated=True),
        force={"triton.matvec.lines": 16, "triton.matvec.unroll": 2},
        precision="bfloat16",
        backends=("triton",),
    ),
    _few_rows("gated", _arguments(32, 72, 256, "bfloat16", fused=True, gated=True), 1, compiled=True),
    _few_rows("split", _arguments(3, 72, 1024, "bfloat16", fused=True, gated=False), 2, compiled=True),
    _few_rows("split, gated, odd sizes", _arguments(37, 67, 301, "float16", fused=True, gated=True), 4, {"scale": 0.2}),
    _few_rows("padded", _arguments(5, 24, 40, "float16", fused=True, gated=False, layout="padded"), 1, {"norm": None}),
    _few_rows("float32 result", _arguments(64, 40, 96, "bfloat16", fused=False, gated=False), 1, _WIDE_RESULT),
]


def _workload(rows: int, outputs: int, depth: int) -> Workload:
    return Workload(
        "linear",
        f"linear, {rows}×{depth} → {outputs}",
        {"x": normal((rows, depth), "bfloat16"), "weight": normal((outputs, depth), "bfloat16", depth**-0.5)},
        moved_bytes=2 * (outputs * depth + rows * (outputs + depth)),
        flops=2 * rows * outputs * depth,
        peers={"eager": baselines.eager},
    )


WORKLOADS = [
    *(_workload(rows, *shape) for rows in (1, 32) for shape in ((16384, 2048), (2048, 8192))),
    _workload(2048, 8192, 2048),
]
