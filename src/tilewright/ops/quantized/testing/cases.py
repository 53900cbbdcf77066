"""Cases for each op that takes a quantised weight."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, Layout, Workload, given, integers, normal
from tilewright.ops._common.quantized_data import every_format, mixed_weight, random_weight
from tilewright.ops.norm.contract import Norm
from tilewright.quant.formats import FORMATS
from tilewright.quant.weight import Quantized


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
_EVERY_FORMAT = every_format(512)
_QKV = mixed_weight(768, q4_k=20, q6_k=7)
_ODD = random_weight("q5_0", (38, 96))

_LINEARS = [
    _linear("every format", 1, _EVERY_FORMAT, "float32"),
    _linear("every format", 33, every_format(256), "float32", slow=("webgpu",)),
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
    _linear("two formats, fused", 400, mixed_weight(64, q4_0=5, q5_1=3), fused=True, compiled=True, slow=("webgpu",)),
    _linear("no rows", 0, _QKV, fused=True),
    _linear("no outputs", 1, random_weight("q8_0", (0, 32))),
    _linear("a gradient", 3, _QKV, fused=True, gradients=True, backends=("triton",)),
    *(
        _linear(f"a gradient, {dtype}", 3, _ODD, dtype, gated=True, gradients=True, **_ONLY_ON_CUDA)
        for dtype in ("float32", "float16")
    ),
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

CASES = [*_LINEARS, *_GROUPS, *_LAYERS]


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
