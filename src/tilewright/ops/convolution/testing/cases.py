"""The convolution's cases and workloads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Layout, Workload, given, normal
from tilewright.ops.convolution.testing import baselines
from tilewright.spec import Shape


def _arguments(
    shape: Shape,
    dtype: str = "bfloat16",
    offsets: Sequence[int] | None = None,
    *,
    taps: int = 4,
    layout: Layout = "contiguous",
    **changes: Any,
) -> dict[str, Any]:
    """With every option. Tokens of no sequence hold NaN."""
    x, channels = normal(shape, dtype, layout=layout), shape[-1]
    if offsets is not None:
        x = x.with_value(slice(offsets[0]), np.nan).with_value(slice(offsets[-1], None), np.nan)
    sequences = shape[0] if offsets is None else len(offsets) - 1
    return {
        "x": x,
        "weight": normal((channels, taps), dtype, taps**-0.5, layout),
        "bias": normal((channels,), dtype, layout=layout),
        "activation": "silu",
        "initial_state": normal((sequences, taps - 1, channels), dtype, layout=layout),
        "return_state": True,
        "offsets": None if offsets is None else given(offsets, "int64" if layout == "strided" else "int32", layout),
    } | changes


def _case(name: str, arguments: dict[str, Any], **settings: Any) -> Case:
    return Case("causal_conv", name, arguments, gradients=not settings.get("faults"), **settings)


# Of 1, 0, 2, 3, 4 and 7 tokens.
_OFFSETS = [2, 3, 3, 5, 8, 12, 19]
_PLAIN: dict[str, Any] = {"bias": None, "activation": None, "initial_state": None, "return_state": False}
_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "expanded")
_SMALL_TILES = {"triton.conv.block_t": 8, "triton.conv.block_c": 8}
_GPU_ONLY = ("triton", "webgpu")

CASES = [
    _case("packed", _arguments((21, 24), offsets=_OFFSETS), compiled=True),
    *(_case(f"every option, {dtype}", _arguments((2, 21, 24), dtype)) for dtype in KERNEL_FLOATS),
    _case("no option", _arguments((1, 140, 24), **_PLAIN)),
    _case("packed, no option", _arguments((21, 24), "float32", _OFFSETS, **_PLAIN), slow=("webgpu",)),
    _case("a final state from none", _arguments((2, 2, 24), initial_state=None)),
    _case("an initial state alone", _arguments((2, 5, 24), return_state=False, activation=None), slow=("webgpu",)),
    _case(
        "an activation that is not 0 at 0",
        _arguments((9, 24), offsets=[1, 3, 7], activation="sigmoid"),
        slow=("webgpu",),
    ),
    _case("one token", _arguments((3, 1, 24))),
    _case("mixed dtypes", _arguments((1, 9, 24), "float32", x=normal((1, 9, 24), "bfloat16")), slow=("webgpu",)),
    *(_case(f"{taps} taps", _arguments((2, 9, 7), "float32", taps=taps), slow=_GPU_ONLY) for taps in (1, 2)),
    _case("9 taps", _arguments((1, 10, 7), "float32", taps=9)),
    _case(
        "more taps than a tile has tokens",
        _arguments((30, 9), "float32", [0, 3, 29], taps=11),
        force=_SMALL_TILES,
        slow=_GPU_ONLY,
    ),
    _case("packed, several blocks of channels", _arguments((21, 531), offsets=_OFFSETS), backends=("cpu",)),
    _case("several blocks of channels", _arguments((1, 5, 264)), slow=_GPU_ONLY),
    *(
        _case(f"{layout} inputs", _arguments((2, 5, 24), "float16", layout=layout), slow=("webgpu",))
        for layout in _LAYOUTS
    ),
    _case("strided offsets", _arguments((9, 24), offsets=[0, 2, 9], layout="strided")),
    _case("no tokens", _arguments((2, 0, 24))),
    _case("no rows", _arguments((0, 5, 24)), all_zeros=True),
    _case("no channels", _arguments((2, 5, 0))),
    Case("causal_conv", "no sequences", _arguments((5, 24), offsets=[2]), all_zeros=True),
    _case("arrays that span bindings", _arguments((2, 21, 40)), force={"webgpu.device.binding_bytes": 2048}),
    _case("many sequences", _arguments((1300, 24), offsets=range(3, 1290, 2)), slow=("triton",)),
    _case("128 taps", _arguments((2, 300, 72), taps=128), slow=_GPU_ONLY),
    _case("a real size", _arguments((1500, 2048), offsets=[0, 700, 701, 1490]), slow=_GPU_ONLY),
    *(
        _case(f"offsets {name}", _arguments((9, 24), offsets=[0, 4, 9]) | {"offsets": given(offsets)}, faults=True)
        for name, offsets in {"that decrease": [0, 6, 4], "below 0": [-1, 4, 9], "past the end": [0, 4, 10]}.items()
    ),
]


def _workload(batch: int, length: int, channels: int, *, backward: bool = False) -> Workload:
    return Workload(
        "causal_conv",
        f"causal conv, {batch}×{length}×{channels}" + ", with backward" * backward,
        _arguments((batch, length, channels), initial_state=None, return_state=False),
        moved_bytes=batch * length * channels * 2 * (5 if backward else 2),
        baselines={"eager": baselines.eager, "compiled": baselines.compiled},
        backward=backward,
    )


WORKLOADS = [_workload(2, 4096, 8192), _workload(2, 4096, 8192, backward=True)]
