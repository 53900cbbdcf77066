"""The mixers' cases and workloads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, Workload, given, map_data, normal
from tilewright.ops.mixers.contract import Conv, Decay, Sizes, States
from tilewright.ops.norm.contract import Norm
from tilewright.spec import NUMPY_DTYPES, Shape

Slots = Sequence[Sequence[int]]

_SMALL = Sizes(heads=2, value_heads=4, key_dim=16, value_dim=16)
_ODD = Sizes(heads=1, value_heads=3, key_dim=5, value_dim=7)
_QWEN, _GRANITE, _NEMOTRON = Sizes(16, 32, 128, 128), Sizes(1, 128, 128, 64), Sizes(8, 128, 128, 80)
_LFM2 = Sizes(1, 1, 1, 2048)


def _near_one(shape: Shape, dtype: str, layout: Layout) -> Data:
    """Of either sign. Products of normal values would leave most results too small to check."""
    return normal(shape, dtype, 0.4, layout).edited(lambda values: np.add(values, np.sign(values), out=values))


def _arguments(
    op: str,
    tokens: Shape,
    slots: Slots,
    offsets: Sequence[int] | None = None,
    *,
    size: Sizes = _SMALL,
    dtype: str = "bfloat16",
    state_dtype: str | None = None,
    taps: int = 4,
    pool: int = 7,
    layout: Layout = "contiguous",
    index_dtype: str = "int32",
    **changes: Any,
) -> dict[str, Any]:
    """LFM2's convolution has `size.values` channels. Padding holds NaN, and so does each state that nothing reads."""
    channels = size.values + 2 * size.keys * (op != "conv_mixer")
    gates = size.value_heads * (2 if op == "delta_mixer" else 1)
    width = 3 * channels if op == "conv_mixer" else channels + size.values + gates
    is_real = np.array(slots[1]) != -1
    unread = [slot for slot in range(pool) if slot not in np.array(slots[0])[is_real]]
    if offsets is None:
        is_padding = ~is_real
    else:
        is_padding = np.ones(tokens, bool)
        for index in np.flatnonzero(is_real).tolist():
            is_padding[offsets[index] : offsets[index + 1]] = False
    scan = normal((pool, *size[1:]), scale=0.3).with_value(unread, np.nan)
    arguments = {
        "projected": _near_one((*tokens, width), dtype, layout).with_value(is_padding, np.nan),
        "conv": Conv(
            normal((channels, taps), dtype, 0.5, layout),
            normal((channels,), dtype, 0.5, layout) if op == "mamba_mixer" else None,
        ),
        "states": States(
            normal((pool, taps - 1, channels), state_dtype or dtype).with_value(unread, np.nan),
            None if op == "conv_mixer" else scan,
            given(slots, index_dtype, layout),
        ),
        "offsets": None if offsets is None else given(offsets, index_dtype, layout),
    }
    if op != "conv_mixer":
        rate = Data((size.value_heads,), "float32", lambda rng: -rng.uniform(0.02, 1.0, size.value_heads), layout)
        arguments["decay"] = Decay(rate, normal((size.value_heads,), layout=layout))
        gain = normal((size.value_dim if op == "delta_mixer" else size.values,), dtype, 0.3, layout)
        arguments["norm"] = Norm(gain, 1e-5, 1.0)
    if op == "mamba_mixer":
        arguments["skip"] = normal((size.value_heads,), layout=layout)
    return arguments | changes


def _case(op: str, name: str, *call: Any, quick: bool = False, **options: Any) -> Case:
    """Only a `quick` one is tested with no GPU. `options` are those of `_arguments` and of `Case`."""
    settings = {key: options.pop(key) for key in ("compiled", "faults", "force") if key in options}
    # Between launches, a prefill's activations are rounded to the projection's dtype.
    precision = None if name.startswith("decode") else options.get("dtype", "bfloat16")
    slow = () if quick else ("triton", "webgpu")
    return Case(op, name, _arguments(op, *call, **options), precision=precision, slow=slow, **settings)


_TWO_ROWS = (2, 1), [[1, 0], [1, 2]]
# In place, from zeros, two from one slot, and padding that names a slot to read.
_DECODE = (5, 1), [[2, -1, 0, 0, 2], [2, 5, 1, 4, -1]]
_SHORT = (9,), [[0, 1, -1], [0, 2, 3]], [0, 1, 3, 8]
# Of 1, 0, 2, 0, 3 (padding) and 6 tokens, with tokens of no sequence on each side.
_PACKED = (15,), [[0, 1, 2, -1, -1, 1], [0, 3, 2, 5, -1, 6]], [1, 2, 2, 4, 4, 7, 13]
_LONG = (100,), [[0, 1, -1, 2], [0, 3, -1, 2]], [1, 2, 43, 46, 88]
_SMALL_BINDINGS = {"webgpu.device.binding_bytes": 8192}


def _cases_of(op: str) -> list[Case]:
    case, is_delta = partial(_case, op), op == "delta_mixer"

    def both(name: str, **options: Any) -> list[Case]:
        return [case(f"decode, {name}", *_TWO_ROWS, **options), case(name, *_SHORT, **options)]

    odd: dict[str, Any] = {"size": _ODD, "taps": 3, "layout": "shifted", "index_dtype": "int64"}
    return [
        case("decode, odd sizes", (1, 1), [[1], [1]], quick=op == "mamba_mixer", compiled=True, **odd),
        case("odd sizes", *_SHORT, **odd),
        *(case(f"decode, {dtype}", *_DECODE, dtype=dtype, quick=dtype == "bfloat16") for dtype in KERNEL_FLOATS),
        case("a packed step", *_PACKED, quick=True, compiled=True),
        case("a packed step, float32", *_PACKED, dtype="float32"),
        case("a padded chunk", (200,), [[3], [3]], [5, 200], dtype="float16"),
        case("a batch", (3, 6), [[0, -1, 2], [0, 1, -1]], dtype="float16"),
        case("a batch shorter than the taps", (2, 2), [[0, 1], [0, 2]]),
        case("no tokens", (2, 0), [[0, -1], [1, 2]]),
        case("no sequences", (3,), np.zeros((2, 0), int), [1]),
        # Among so many narrow rows, one cancels, and its norm would magnify bfloat16's rounding between launches.
        case("many sequences", (600,), [range(530)] * 2, range(20, 551), size=_ODD, pool=530, dtype="float32"),
        *both("padded, a float32 state", layout="padded", state_dtype="float32"),
        *both("strided, one tap", layout="strided", taps=1),
        *both("a pool that spans bindings", force=_SMALL_BINDINGS),
        case("decode, a slot past the pool", (2, 1), [[0, 1], [0, 7]], faults=True, quick=is_delta),
        case("decode, a slot of -2", (2, 1), [[0, -2], [0, 1]], faults=True),
        case("a slot past the pool", (4,), [[0, 7], [0, 1]], [0, 2, 4], faults=True, quick=op == "conv_mixer"),
        case("offsets that decrease", (4,), [[0, 1], [0, 1]], [0, 3, 2], faults=True, quick=op == "conv_mixer"),
        case("offsets past the end", (4,), [[0, 1], [0, 1]], [0, 2, 5], faults=True),
    ]


def _real_cases(op: str, name: str, size: Sizes, **options: Any) -> list[Case]:
    """In float16: most values of so wide a row are under the rounding of its largest to bfloat16."""
    options |= {"size": size, "pool": 4, "dtype": "float16"}
    return [
        _case(op, f"decode, {name}", (3, 1), [[0, 1, -1], [0, 2, -1]], **options),
        _case(op, name, (150,), [[0, 1, -1], [0, 2, 3]], [0, 1, 2, 141], **options),
    ]


CASES = [
    *(case for op in ("delta_mixer", "mamba_mixer", "conv_mixer") for case in _cases_of(op)),
    _case("delta_mixer", "decode, tiled heads", *_TWO_ROWS, tiled_heads=True, norm=Norm(None), quick=True),
    _case("delta_mixer", "tiled heads", *_SHORT, tiled_heads=True, norm=Norm(None)),
    _case("delta_mixer", "decode, the largest heads", *_TWO_ROWS, size=Sizes(1, 1, 256, 272)),
    _case("mamba_mixer", "decode, limits on the step", *_TWO_ROWS, step_limits=(0.4, 0.9), quick=True),
    _case("mamba_mixer", "limits on the step", *_SHORT, step_limits=(0.4, 0.9)),
    *(
        replace(
            _case(op, "tensor cores", *_LONG, size=Sizes(2, 4, 64, 16), quick=True, **options), backends=("webgpu",)
        )
        for op, options in (("delta_mixer", dict[str, Any](tiled_heads=True)), ("mamba_mixer", {}))
    ),
    *_real_cases("delta_mixer", "Qwen3.5", _QWEN),
    *_real_cases("mamba_mixer", "Granite 4", _GRANITE),
    *_real_cases("mamba_mixer", "Nemotron-H", _NEMOTRON),
    *_real_cases("conv_mixer", "LFM2", _LFM2, taps=3),
]


def _workload(op: str, name: str, size: Sizes, decodes: int, chunk: int = 0, taps: int = 4) -> Workload:
    count = decodes + bool(chunk)
    offsets = [*range(decodes + 1), decodes + chunk] if chunk else None
    tokens = (decodes + chunk,) if chunk else (decodes, 1)
    arguments = _arguments(op, tokens, [range(count)] * 2, offsets, size=size, pool=count, taps=taps)

    def bytes_in(value: Any) -> int:
        found: list[int] = []
        map_data(lambda data: found.append(math.prod(data.shape) * NUMPY_DTYPES[data.dtype].itemsize), value)
        return sum(found)

    moved = bytes_in(arguments) + bytes_in(arguments["states"]) + 2 * (decodes + chunk) * size.values
    parts = [f"{decodes} decoding"] * bool(decodes) + [f"prefill of {chunk}"] * bool(chunk)
    return Workload(op, ", ".join([name, *parts]), arguments, moved_bytes=moved)


WORKLOADS = [
    *(_workload("delta_mixer", "Qwen3.5", _QWEN, *work) for work in ((1, 0), (32, 0), (0, 2048), (64, 1984))),
    *(_workload("mamba_mixer", "Granite 4", _GRANITE, *work) for work in ((1, 0), (32, 0), (0, 2048))),
    *(_workload("conv_mixer", "LFM2", _LFM2, *work, taps=3) for work in ((1, 0), (0, 2048))),
]
