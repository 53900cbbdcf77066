"""Cases for each op that takes a quantised weight."""

import math
from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, Data, Layout, Workload, given, integers, normal
from tilewright.ops.norm.contract import Norm
from tilewright.quant.formats import FORMATS, GROUP
from tilewright.quant.packing import Fields, pack
from tilewright.quant.weight import Quantized, Rows
from tilewright.spec import Shape


def random_rows(name: str, rows: int, width: int) -> Rows:
    """Any codes and steps, with scales that keep a product's results near 1."""
    format = FORMATS[name]

    def draw(rng: np.random.Generator) -> np.ndarray:
        codes = rng.integers(0, 2**format.bits, (rows, width), np.uint8)
        steps = rng.integers(0, 64 if format.has_floor else 256, (rows, 2 * width // GROUP), np.uint8)
        size = 2 ** (2 - format.bits) / math.sqrt(width) / (40 if format.has_steps else 1)
        scales = size * rng.uniform(-1, 1, (rows, width // format.block, 1))
        scales = np.concatenate([scales, scales * 2 ** (format.bits - 1)], axis=-1) if format.has_floor else scales
        return pack(Fields(codes, steps if format.has_steps else None, scales.astype(np.float16)), format)

    return Rows(Data((rows, format.planes(width).row_words), "int32", draw), format)


def random_weight(name: str, shape: Shape, dtype: str = "bfloat16") -> Quantized:
    return Quantized((random_rows(name, math.prod(shape[:-1]), shape[-1]),), shape, dtype)


def _joined(width: int, dtype: str = "bfloat16", **rows: int) -> Quantized:
    parts = tuple(random_rows(name, count, width) for name, count in rows.items())
    return Quantized(parts, (sum(rows.values()), width), dtype)


def _linear(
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
    lines, depth = weight.shape
    arguments = {"x": normal((1, rows, depth), dtype, layout=layout), "weight": weight}
    if fused or gated:
        arguments |= {
            "bias": normal((lines,), dtype, layout=layout),
            "norm": Norm(normal((depth,), dtype, 0.3, layout), 1e-5, 1.0),
            "activation": "silu",
            "gated": gated,
            "scale": 0.7,
            "residual": normal((1, rows, lines // 2 if gated else lines), dtype, layout=layout),
        }
    return Case("linear", f"quantised, {name}, {rows} rows", arguments | (changes or {}), precision=dtype, **settings)


_ON_A_GPU = ("triton", "webgpu")
_ONLY_ON_CUDA: dict[str, Any] = {"backends": ("triton",), "slow": ("triton",)}
_SIZES = {name: 3 + index for index, name in enumerate(FORMATS)}
_EVERY_FORMAT = _joined(512, "float32", **_SIZES)
_QKV = _joined(768, q4_k=20, q6_k=7)
_ODD = random_weight("q5_0", (38, 96))

_LINEARS = [
    _linear("every format", 1, _EVERY_FORMAT, "float32"),
    _linear("every format", 33, _joined(256, "float32", **_SIZES), "float32", slow=("webgpu",)),
    *(_linear("every format, fused", rows, _EVERY_FORMAT, fused=True, slow=_ON_A_GPU) for rows in (2, 19)),
    _linear("two formats, fused", 1, _QKV, fused=True),
    _linear("two formats, fused", 37, _QKV, fused=True, slow=("webgpu",)),
    *(_linear("gated q4_k", rows, random_weight("q4_k", (44, 1280)), gated=True, compiled=True) for rows in (1, 37)),
    _linear("an odd count of groups", 2, _ODD, "float16", gated=True, layout="shifted"),
    _linear("an odd count of groups", 9, _ODD, "float16", gated=True, layout="padded", slow=("webgpu",)),
    *(
        _linear(f"gated {name}, deep", rows, random_weight(name, (260, depth)), gated=True, slow=_ON_A_GPU)
        for name, depth in (("q8_0", 1184), ("q6_k", 14336))
        for rows in (1, 70)
    ),
    _linear("one group", 1, random_weight("q4_0", (1, 32)), changes={"out_dtype": "float32"}),
    _linear("a large x", 1, _QKV, changes={"x": normal((1, 768), "bfloat16", 1e9)}, slow=("webgpu",)),
    _linear("a small x", 1, _QKV, changes={"x": normal((1, 768), "bfloat16", 1e-15)}, slow=("webgpu",)),
    _linear("split along the depth", 5, _QKV, fused=True, force={"triton.quantized_tiles.splits": 4}),
    _linear("two formats, fused", 400, _joined(64, q4_0=5, q5_1=3), fused=True, slow=("webgpu",)),
    _linear("no rows", 0, _QKV, fused=True),
    _linear("no outputs", 1, random_weight("q8_0", (0, 32))),
    _linear("a gradient", 3, _QKV, fused=True, gradients=True, backends=("triton",)),
    *(
        _linear(f"a gradient, {dtype}", 3, _ODD, dtype, gated=True, gradients=True, **_ONLY_ON_CUDA)
        for dtype in ("float32", "float16")
    ),
]


def _gather(name: str, table: Quantized, idx: Data, **settings: Any) -> Case:
    return Case("gather_rows", f"quantised, {name}", {"table": table, "idx": idx}, **settings)


_TABLE = random_weight("q6_k", (9, 768))
_GATHERS = [
    _gather("every format", _EVERY_FORMAT, given(np.arange(_EVERY_FORMAT.shape[0] - 1, -2, -1))),
    _gather("q6_k", _TABLE, integers((3, 7), -1, 9), compiled=True),
    _gather(
        "strided int64 indices", random_weight("q5_1", (9, 96), "float16"), integers((9,), -1, 9, "int64", "strided")
    ),
    _gather("no indices", _TABLE, integers((2, 0), 0, 9)),
    *(_gather(f"index {bad}", _TABLE, given([0, bad, 8]), faults=True) for bad in (9, -2)),
]


def _grouped(name: str, weight: Quantized, offsets: list[int], dtype: str = "bfloat16", **settings: Any) -> Case:
    arguments = {"x": normal((45, weight.shape[-1]), dtype), "weight": weight, "offsets": given(offsets)}
    return Case("grouped_linear", f"quantised, {name}", arguments, precision=dtype, **settings)


def _in_slabs(slab_bytes: int, force: dict[str, Any] | None = None) -> dict[str, Any]:
    settings = {"triton.quantized_experts.expands": True, "triton.quantized_experts.slab_bytes": slab_bytes}
    return {"force": settings | (force or {}), "backends": ("triton",)}


_STACK = random_weight("q4_k", (3, 20, 256))
_STREAMED = {"triton.moe_streamed.enabled": True}
_GROUPS = [
    _grouped("q4_k", _STACK, [2, 39, 39, 42], compiled=True),
    _grouped("q5_1", random_weight("q5_1", (2, 70, 96)), [0, 1, 45], "float32", slow=_ON_A_GPU),
    _grouped("float16", _STACK, [0, 9, 9, 45], "float16", slow=_ON_A_GPU),
    _grouped("a gradient", _STACK, [0, 9, 9, 45], gradients=True, **_ONLY_ON_CUDA),
    _grouped("offsets that decrease", _STACK, [0, 9, 8, 45], faults=True),
    _grouped("in slabs", random_weight("q8_0", (3, 8, 32)), [2, 9, 30, 42], **_in_slabs(1024, _STREAMED)),
    _grouped("in slabs, offsets that decrease", _STACK, [0, 9, 8, 45], faults=True, slow=_ON_A_GPU, **_in_slabs(1)),
]


def _moe(
    name: str,
    tokens: int,
    formats: tuple[str | None, str | None],
    hidden: int = 256,
    inner: int = 96,
    changes: dict[str, Any] | None = None,
    dtype: str = "bfloat16",
    **settings: Any,
) -> Case:
    """A format of None is a dense stack."""
    gate_up, down = (
        random_weight(format, shape) if format else normal(shape, "bfloat16", shape[-1] ** -0.5)
        for format, shape in zip(formats, ((4, 2 * inner, hidden), (4, hidden, inner)), strict=True)
    )
    arguments = {
        "x": normal((tokens, hidden), dtype),
        "gate_up": gate_up,
        "down": down,
        "experts": integers((tokens, 3), 0, 4).with_value(np.s_[:1, 1], -1),
        "weights": normal((tokens, 3)),
        "residual": normal((tokens, hidden), dtype),
        "scale": 0.7,
    }
    return Case("moe", f"quantised, {name}, {tokens} tokens", arguments | (changes or {}), precision=dtype, **settings)


_LAYERS = [
    *(_moe("two formats", tokens, ("q4_k", "q5_0"), compiled=tokens == 1) for tokens in (1, 11)),
    *(_moe("q8_0 and q6_k", tokens, ("q8_0", "q6_k"), 160, 512, slow=_ON_A_GPU) for tokens in (2, 90)),
    *(_moe("no residual", tokens, ("q4_0", "q5_1"), 64, 32, {"residual": None}, slow=_ON_A_GPU) for tokens in (2, 11)),
    _moe("a dense down", 1, ("q5_k", None), inner=20),
    _moe("a dense down", 11, ("q5_k", None), inner=20, slow=_ON_A_GPU),
    _moe("a dense gate_up", 1, (None, "q8_0"), 40, 32, slow=("webgpu",)),
    _moe("a dense gate_up", 11, (None, "q8_0"), 40, 32, slow=("webgpu",)),
    *(
        _moe(dtype, tokens, ("q4_k", "q5_0"), dtype=dtype, slow=_ON_A_GPU)
        for dtype, tokens in (("float16", 1), ("float32", 11))
    ),
    _moe("in slabs", 5, ("q4_0", "q5_1"), 32, 32, **_in_slabs(8192)),
    _moe("in slabs, float32", 90, ("q4_k", "q5_0"), dtype="float32", slow=_ON_A_GPU, **_in_slabs(1)),
    _moe("a gradient", 11, ("q4_k", "q5_0"), gradients=True, **_ONLY_ON_CUDA),
    _moe("no tokens", 0, ("q4_k", "q5_0")),
    _moe("expert 4", 1, ("q4_k", "q5_0"), changes={"experts": given([[0, 4, 1]])}, faults=True),
]

CASES = [*_LINEARS, *_GATHERS, *_GROUPS, *_LAYERS]


def _workload(name: str, rows: int, outputs: int, depth: int) -> Workload:
    format = FORMATS[name]
    return Workload(
        "linear",
        f"linear, {name}, {rows}×{depth} → {outputs}",
        {"x": normal((rows, depth), "bfloat16"), "weight": random_weight(name, (outputs, depth))},
        moved_bytes=outputs * depth // format.block * format.file_bytes + 2 * rows * (outputs + depth),
        flops=2 * rows * outputs * depth,
    )


WORKLOADS = [
    *(_workload(name, 1, 28672, 4096) for name in ("q4_k", "q6_k", "q8_0")),
    _workload("q4_k", 1, 4096, 14336),
    *(_workload("q4_k", rows, 28672, 4096) for rows in (32, 2048)),
]
