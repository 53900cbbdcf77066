"""linear's cases and workloads. Each shape runs with one row, for the GEMV, and with many, for the GEMM."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops._common.case import EVERY_BACKEND, KERNEL_FLOATS, Case, Data, Layout, Workload, given, normal
from tilewright.ops._common.quantized_data import (
    COMMONEST,
    OTHER_CODECS,
    mixed_stack,
    mixed_weight,
    random_rows,
    random_weight,
    several_formats,
)
from tilewright.ops.linear.testing import baselines
from tilewright.ops.norm.contract import Norm
from tilewright.quant.formats import ALL_FORMATS
from tilewright.quant.weight import Quantized


def _arguments(
    rows: int, outputs: int, k: int, dtype: str, *, fused: bool, gated: bool, layout: Layout = "contiguous"
) -> dict[str, Any]:
    n = outputs * (2 if gated else 1)
    arguments = {
        "x": normal((1, rows, k), dtype, layout=layout),
        "weight": normal((n, k), dtype, max(k, 1) ** -0.5, layout),
    }
    fusions = {
        "bias": normal((n,), dtype, layout=layout),
        "norm": Norm(normal((k,), dtype, 0.3, layout), 1e-5, 1.0),
        "activation": "silu",
        "gated": gated,
        "residual": normal((1, rows, outputs), dtype, layout=layout),
    }
    return arguments | fusions if fused else arguments


def _pair(
    name: str,
    outputs: int,
    k: int,
    dtype: str = "float32",
    *,
    fused: bool = True,
    gated: bool = False,
    layout: Layout = "contiguous",
    changes: dict[str, Any] | None = None,
    **settings: Any,
) -> Iterator[Case]:
    for rows in (1, 37):
        arguments = _arguments(rows, outputs, k, dtype, fused=fused, gated=gated, layout=layout) | (changes or {})
        yield Case("linear", f"{name}, {rows} rows", arguments, gradients=rows > 1, precision=dtype, **settings)


def _skinny(
    name: str, arguments: dict[str, Any], split_k: int, changes: dict[str, Any] | None = None, **settings: Any
) -> Case:
    """With no gradient, which would send it to torch's matmul."""
    force = {"triton.skinny_gemm.split_k": split_k}
    precision = arguments["x"].dtype
    name, arguments = f"skinny GEMM, {name}", arguments | (changes or {})
    return Case("linear", name, arguments, backends=("triton",), force=force, precision=precision, **settings)


_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "transposed")
_ONLY_A_RESIDUAL = {"bias": None, "activation": None, "scale": 0.22}
_WIDE_RESULT = {"out_dtype": "float32"}
_GPU_GEMV = {"webgpu.gemv.threads": 64, "webgpu.gemv.unroll": 2, "triton.gemv.block_n": 4}

_CASES = [
    *(case for dtype in KERNEL_FLOATS for case in _pair(f"gated, {dtype}", 72, 640, dtype, gated=True, compiled=True)),
    *_pair("plain", 136, 64, "bfloat16", fused=False),
    *_pair("fused, odd sizes", 133, 77, "float16"),
    *_pair("gated, odd sizes", 67, 21, "bfloat16", gated=True),
    # With a small eps, the norm of one value is ±1, and its gradient is only rounding error.
    *_pair("one by one", 1, 1, changes={"norm": Norm(normal((1,), scale=0.3), 0.5, 1.0)}),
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
    *_pair("K of 0", 8, 0),
    *_pair("no outputs", 0, 8, all_zeros=True),
    *_pair("a weight that spans bindings", 50, 136, "bfloat16", force={"webgpu.device.binding_bytes": 4096}),
    *_pair(
        "no subgroups, a folded grid", 300, 48, force={"webgpu.device.subgroups": False, "webgpu.device.grid_limit": 8}
    ),
    Case("linear", "no rows", _arguments(0, 8, 16, "float32", fused=True, gated=False), gradients=True, all_zeros=True),
    Case("linear", "a vector", {"x": normal((24,)), "weight": normal((10, 24))}),
    *(
        Case(
            "linear",
            f"two rows, K {k}, {quads} quads",
            _arguments(2, 22, k, "bfloat16", fused=True, gated=False),
            force=_GPU_GEMV | {"webgpu.gemv.quads": quads},
        )
        for k, quads in ((2048, 1), (2600, 2))
    ),
    *(
        Case(
            "linear",
            f"tiles of {block_m} rows",
            _arguments(150, 70, 50, "float32", fused=True, gated=block_m == 128),
            force={"webgpu.gemm.block_m": block_m},
        )
        for block_m in (64, 128)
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
        force={"webgpu.gemv.block_m": 3},
        precision="bfloat16",
        backends=("webgpu",),
    ),
    *(
        Case(
            "linear",
            f"split-K of {split_k}",
            _arguments(70, 67, 77, "bfloat16", fused=True, gated=gated) | {"scale": 0.5},
            force={"webgpu.gemm.split_k": split_k},
            precision="bfloat16",
            backends=("webgpu",),
        )
        # The last of four is empty.
        for split_k, gated in ((2, False), (4, True))
    ),
    Case(
        "linear",
        "two rows, batches of loads that overshoot K",
        _arguments(2, 21, 2064, "bfloat16", fused=True, gated=True),
        force={"triton.gemv.block_n": 16, "triton.gemv.unroll": 2},
        precision="bfloat16",
        backends=("triton",),
    ),
    _skinny("gated", _arguments(32, 72, 256, "bfloat16", fused=True, gated=True), 1, compiled=True),
    _skinny("split-K", _arguments(3, 72, 1024, "bfloat16", fused=True, gated=False), 2, compiled=True),
    _skinny("split-K, gated, odd sizes", _arguments(37, 67, 301, "float16", fused=True, gated=True), 4, {"scale": 0.2}),
    _skinny("padded", _arguments(5, 24, 40, "float16", fused=True, gated=False, layout="padded"), 1, {"norm": None}),
    _skinny("float32 result", _arguments(64, 40, 96, "bfloat16", fused=False, gated=False), 1, _WIDE_RESULT),
]


def _quantized(
    name: str,
    rows: int,
    weight: Quantized,
    dtype: str = "bfloat16",
    *,
    fused: bool = False,
    gated: bool = False,
    layout: Layout = "contiguous",
    changes: dict[str, Any] | None = None,
    **settings: Any,
) -> Case:
    outputs, k = weight.shape[0] // (2 if gated else 1), weight.shape[1]
    arguments = _arguments(rows, outputs, k, dtype, fused=fused or gated, gated=gated, layout=layout)
    arguments |= {"weight": weight, "scale": 0.7} if fused or gated else {"weight": weight}
    return Case("linear", f"quantised, {name}, {rows} rows", arguments | (changes or {}), precision=dtype, **settings)


_ON_A_GPU = ("triton", "webgpu")
_ONLY_ON_CUDA: dict[str, Any] = {"backends": ("triton",), "slow": ("triton",)}
_SEVEN_FORMATS = several_formats(512)
_QKV = mixed_weight(768, q4_k=20, q6_k=7)
_ODD = random_weight("q5_0", (38, 96))
_ON_TRITON: dict[str, Any] = {"backends": ("triton",)}
_PORTABLE = {"triton.quantized_linear.hopper_rows": 0}
_FEW_AND_MANY: tuple[tuple[int, str, Layout], ...] = (
    (3, "bfloat16", "shifted"), (13, "bfloat16", "padded"), (8, "float16", "contiguous"), (150, "float16", "padded"),
)  # fmt: skip


def _fp8(name: str, rows: int, shape: tuple[int, int], gated: bool = False, **settings: Any) -> Case:
    """fp8 holds these inputs exactly, so the result is that of 16-bit activations."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        values = rng.integers(-7, 8, (rows, shape[1]))
        values[:, ::32] = 7
        return values / 2.0 ** (rng.integers(3, size=(rows, 1)) + np.arange(shape[1]) // 128 % 3)

    weight = replace(random_weight(name, shape), fp8_activations=True)
    changes = {"x": Data((1, rows, shape[1]), "bfloat16", draw), "norm": Norm(None)}
    name = f"{name} with fp8 activations"
    return _quantized(name, rows, weight, fused=True, gated=gated, changes=changes, **_ON_TRITON, **settings)


CASES += [
    _quantized("seven formats", 1, _SEVEN_FORMATS, "float32"),
    _quantized("seven formats", 33, several_formats(256), "float32", slow=("webgpu",)),
    *(_quantized("seven formats, fused", rows, _SEVEN_FORMATS, fused=True, slow=_ON_A_GPU) for rows in (2, 19)),
    *(_quantized(name, 1, several_formats(512, names), "float32") for name, names in OTHER_CODECS.items()),
    _quantized(
        "a table, e2m1 and a lattice", 19, several_formats(256, ("iq4_xs", "mxfp4", "iq3_xxs")), slow=("webgpu",)
    ),
    *(
        _quantized(
            "a dense gate and a packed up", rows, mixed_stack("bfloat16", "q4_0", (12, 96)), gated=True, **settings
        )
        for rows, settings in ((1, {"compiled": True}), (9, {"slow": ("webgpu",)}))
    ),
    _quantized("two formats, fused", 1, _QKV, fused=True),
    _quantized("two formats, fused", 37, _QKV, fused=True, slow=("webgpu",)),
    *(_quantized("gated q4_k", rows, random_weight("q4_k", (44, 1280)), gated=True, compiled=True) for rows in (1, 37)),
    _quantized("an odd count of groups", 2, _ODD, "float16", gated=True, layout="shifted", compiled=True),
    _quantized("an odd count of groups", 20, _ODD, gated=True, compiled=True, **_ON_TRITON),
    _quantized("gated q6_k", 4, random_weight("q6_k", (12, 256)), gated=True, compiled=True, **_ON_TRITON),
    _quantized("an odd count of groups", 9, _ODD, "float16", gated=True, layout="padded", slow=("webgpu",)),
    *(
        _quantized(f"gated {name}, a large K", rows, random_weight(name, (260, k)), gated=True, slow=_ON_A_GPU)
        for name, k in (("q8_0", 1184), ("q6_k", 14336))
        for rows in (1, 70)
    ),
    _quantized("one group", 1, random_weight("q4_0", (1, 32)), changes={"out_dtype": "float32"}),
    _quantized("a large x", 1, _QKV, changes={"x": normal((1, 768), "bfloat16", 1e9)}, slow=("webgpu",)),
    _quantized("a small x", 1, _QKV, changes={"x": normal((1, 768), "bfloat16", 1e-15)}, slow=("webgpu",)),
    _quantized("split-K", 17, _QKV, fused=True, force=_PORTABLE | {"triton.quantized_gemm.split_k": 4}),
    *(
        _quantized("gated q5_k", rows, random_weight("q5_k", (44, 768)), gated=True, force=_PORTABLE, **_ON_TRITON)
        for rows in (3, 16)
    ),
    *(
        _quantized(f"a norm and two formats, {dtype}", rows, _QKV, dtype, fused=True, layout=layout, **_ONLY_ON_CUDA)
        for rows, dtype, layout in _FEW_AND_MANY
    ),
    *(
        _quantized(f"gated {name}", rows, random_weight(name, (300, 4352)), gated=True, **_ONLY_ON_CUDA)
        for name, rows in (("mxfp4", 7), ("fp8_g128", 12), ("int4_g128_f16_zp", 130), ("q8_0", 30))
    ),
    *(
        _quantized(f"{what} x", 4, _QKV, changes={"x": normal((4, 768), "bfloat16", size)}, backends=("triton",))
        for what, size in (("a large", 1e9), ("a small", 1e-15))
    ),
    _quantized("two formats, no norm", 29, _QKV, fused=True, changes={"norm": None}, **_ONLY_ON_CUDA),
    _quantized("many outputs", 29, random_weight("q4_0", (13000, 384)), **_ONLY_ON_CUDA),
    _fp8("fp8", 37, (44, 416), gated=True, compiled=True),
    _fp8("fp8_g128", 37, (20, 672), compiled=True),
    _fp8("fp8", 40, (24, 672), force={"triton.fp8_gemm.split_k": 4, "triton.fp8_gemm.use_tma": True}),
    _fp8("fp8", 41, (28, 416), gated=True, force={"triton.fp8_gemm.is_transposed": True}),
    _fp8("fp8_g128", 40, (24, 672), gated=True, force={"triton.fp8_gemm.use_tma": True}),
    *(_fp8(name, 300, (600, 2080), gated=name != "fp8", slow=("triton",)) for name in ("fp8", "fp8_g128")),
    _quantized(
        "two formats, fused", 400, mixed_weight(64, q4_0=5, q5_1=3), fused=True, compiled=True, slow=("webgpu",)
    ),
    _quantized("no rows", 0, _QKV, fused=True),
    _quantized("no outputs", 1, random_weight("q8_0", (0, 32))),
    _quantized("a gradient", 3, _QKV, fused=True, gradients=True, backends=("triton",)),
    *(
        _quantized(f"a gradient, {dtype}", 3, _ODD, dtype, gated=True, gradients=True, **_ONLY_ON_CUDA)
        for dtype in ("float32", "float16")
    ),
]


def _in_a_decode(name: str, rows: int, weight: Quantized | tuple[int, int], sms: int = 64, **options: Any) -> Case:
    """With settled weights, which on Hopper have a kernel of their own. Few SMs make several passes."""
    settings: dict[str, Any] = _ONLY_ON_CUDA | {"force": {"triton.pdl.is_early": True, "triton.target.num_sms": sms}}
    if isinstance(weight, Quantized):
        return _quantized(f"in a decode, {name}", rows, weight, **options, **settings)
    arguments = _arguments(rows, *weight, "bfloat16", fused=True, gated=options.get("gated", False))
    name, arguments = f"in a decode, {name}, {rows} rows", arguments | options.get("changes", {})
    return Case("linear", name, arguments, precision="bfloat16", compiled=rows == 1, **settings)


_NO_NORM: dict[str, Any] = {"changes": {"norm": None}, "fused": True}
CASES += [
    _in_a_decode("gated q4_k", 1, random_weight("q4_k", (1100, 3840)), 2, gated=True),
    _in_a_decode("gated q4_k", 3, random_weight("q4_k", (1100, 3840)), 3, gated=True),
    _in_a_decode("two formats", 1, mixed_weight(2304, q5_k=1001, q6_k=75), fused=True),
    _in_a_decode("three formats", 4, mixed_weight(1280, q4_0=999, q8_0=40, mxfp4=9), 7, **_NO_NORM),
    _in_a_decode("a table and zero points", 1, mixed_weight(896, iq4_nl=600, int4_g128_f16_zp=500), **_NO_NORM),
    _in_a_decode("2 and 3 bits", 1, mixed_weight(1792, q2_k=600, q3_k=500), changes=_WIDE_RESULT),
    _in_a_decode("an odd count of groups", 2, random_weight("q5_1", (1030, 800)), 5, fused=True),
    *(
        _in_a_decode(
            f"{what} x", 1, random_weight("q8_0", (1024, 1024)), changes={"x": normal((1, 1024), "bfloat16", size)}
        )
        for what, size in (("a large", 1e9), ("a small", 1e-15))
    ),
    _in_a_decode("gated", 1, (1100, 1120), 3, gated=True),
    _in_a_decode("no norm", 4, (1027, 4096), changes={"norm": None}),
]


def _spread(shape: tuple[int, ...], powers: tuple[int, ...]) -> Data:
    """bfloat16 whose rows take turns at being of these sizes, as powers of 2."""
    sizes = 2.0 ** np.resize(powers, shape[-2])[:, None]
    return Data(shape, "bfloat16", lambda rng: rng.standard_normal(shape) * sizes)


def _scaled_rows(name: str, power: int) -> Quantized:
    return Quantized((random_rows(name, 20, 256, 2.0**power),), (20, 256), "bfloat16")


_TILING = "block_k", "subgroups_m", "subgroups_n"
# WebGPU multiplies these in float16. Each result's row is all of one size, so that the check sees every value.
_PAST_FLOAT16 = {"x": _spread((1, 19, 256), (0, 20, -30, 60))}
CASES += [
    *(
        Case("linear", f"past float16, weights of 2^{power}", _PAST_FLOAT16 | {"weight": _spread((20, 256), (power,))})
        for power in (-40, -16, 3, 30)
    ),
    Case(
        "linear",
        "past float16, an outlier that no weight takes",
        {
            "x": normal((19, 256), "bfloat16").with_value((..., 7), 1e6),
            "weight": normal((20, 256), "bfloat16", 0.02).with_value((..., 7), 0),
        },
    ),
    Case(
        "linear",
        "past float16, every product as large as can be",
        {"x": given(np.full((19, 256), 255), "bfloat16"), "weight": given(np.full((20, 256), 2), "bfloat16")},
    ),
    Case(
        "linear",
        "past float16, a gate and an up of different sizes",
        {"x": normal((19, 96), "bfloat16"), "weight": _spread((40, 96), (-30,) * 20 + (30,) * 20), "gated": True},
    ),
    *(
        _quantized(f"past float16, {name} of 2^{power}", 19, _scaled_rows(name, power), changes=_PAST_FLOAT16)
        for name, power in (("q4_k", 12), ("q8_0", -11), ("mxfp4", 40), ("fp8", -40))
    ),
    *(
        _quantized(f"{name}, 16 bits", 9, several_formats(256, names), "float16", backends=("webgpu",))
        for name, names in {"seven formats": COMMONEST, **OTHER_CODECS}.items()
    ),
    *(
        Case(
            "linear",
            f"float16 tiling {block_m, *tiling}, {kind}",
            _arguments(150, 70, 160, "bfloat16", fused=True, gated=True) | weight,
            force={"webgpu.gemm.block_m": block_m}
            | {f"webgpu.float16_gemm.{key}": value for key, value in zip(_TILING, tiling, strict=True)},
            precision="bfloat16",
            backends=("webgpu",),
        )
        for block_m, *tiling in ((64, 32, 2, 8), (32, 64, 1, 8))
        for kind, weight in (("dense", {}), ("quantised", {"weight": random_weight("q4_0", (140, 160))}))
    ),
]


def _workload(rows: int, outputs: int, k: int) -> Workload:
    return Workload(
        "linear",
        f"linear, {rows}×{k} → {outputs}",
        {"x": normal((rows, k), "bfloat16"), "weight": normal((outputs, k), "bfloat16", k**-0.5)},
        moved_bytes=2 * (outputs * k + rows * (outputs + k)),
        flops=2 * rows * outputs * k,
        baselines={"eager": baselines.eager},
    )


def _quantized_workload(name: str, rows: int, outputs: int, k: int, fp8_activations: bool = False) -> Workload:
    format = ALL_FORMATS[name]
    weight = replace(random_weight(name, (outputs, k)), fp8_activations=fp8_activations)
    row_bytes = k // format.block * format.file_bytes or 4 * format.planes(k).row_words
    return Workload(
        "linear",
        f"linear, {name}{' with fp8 activations' * fp8_activations}, {rows}×{k} → {outputs}",
        {"x": normal((rows, k), "bfloat16"), "weight": weight},
        moved_bytes=outputs * row_bytes + 2 * rows * (outputs + k),
        # The limit is for 16 bits, and fp8 tensor cores are twice as fast.
        flops=(1 if fp8_activations else 2) * rows * outputs * k,
        baselines={"eager": baselines.eager},
    )


WORKLOADS = [
    *(_workload(rows, *shape) for rows in (1, 32) for shape in ((16384, 2048), (2048, 8192))),
    _workload(2048, 8192, 2048),
    _workload(4096, 4096, 4096),
    *(_quantized_workload(name, 1, 28672, 4096) for name in ("q4_k", "q6_k", "q8_0", "mxfp4", "iq4_xs", "q2_k", "fp8")),
    _quantized_workload("q4_k", 1, 4096, 14336),
    *(_quantized_workload("q4_k", rows, 28672, 4096) for rows in (4, 16, 32, 64, 256, 2048)),
    *(_quantized_workload(name, rows, 4096, 14336) for name in ("q4_k", "q6_k") for rows in (4, 32)),
    *(_quantized_workload(name, rows, 28672, 4096, True) for name in ("fp8", "fp8_g128") for rows in (256, 2048)),
]
