"""Sampling's cases and workloads."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, Workload, given, integers, normal
from tilewright.ops.sampling.testing import baselines

_STATE = integers((4,), -(2**31), 2**31)
_FILTERS = {"top_k": 40, "top_p": 0.8, "min_p": 0.02}


def _greedy(name: str, logits: Data, **settings: Any) -> Case:
    return Case("sample", f"greedy, {name}", {"logits": logits}, **settings)


def _draw(name: str, logits: Data, options: dict[str, Any], state: Data = _STATE, **settings: Any) -> Case:
    return Case("sample", name, {"logits": logits, "state": state, "temperature": 0.8, **options}, **settings)


def _both(name: str, logits: Data, **settings: Any) -> list[Case]:
    return [_draw(f"filtered, {name}", logits, _FILTERS, **settings), _greedy(name, logits, **settings)]


def _non_finite(rows: np.ndarray) -> None:
    rows[0] = np.nan
    rows[1] = -np.inf
    rows[1, :5] = np.nan
    rows[2, ::2] = np.nan
    rows[3, :-3] = -np.inf
    rows[4, [1, 7, 20]] = np.nan, np.inf, np.inf


_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "expanded")
_LOGITS = normal((3, 200), "bfloat16")
_SPLIT = {
    "triton.sample.block": 64,
    "triton.sample.max_splits": 3,
    "webgpu.sample.threads": 32,
    "webgpu.sample.max_splits": 3,
}
_NO_SUBGROUPS = {**_SPLIT, "webgpu.device.subgroups": False}
_RADIX_SELECT = {"triton.top_k.max_k": 0}
_FEW_BUCKETS = {f"triton.top_k.{field}": 32 for field in ("buckets", "block_buckets", "block_filter", "resident")}
_LOW_CAPACITY = {**_FEW_BUCKETS, "triton.top_k.capacity": 32}
_FEW_RESIDENT = {"triton.top_k.resident": 32, "triton.top_k.capacity": 256}
_FEW_ROUNDS = {"triton.sample.block": 64, "triton.top_p.rounds": 2}
_ODD_DIGITS = {**_RADIX_SELECT, "triton.sample.radix_bits": 5, "webgpu.sample.radix_bits": 3}
_TIED = normal((2, 700), "float16").with_value((slice(None), [300, 301, 650]), 9)
_MANY_TIES = integers((2, 250), -1, 1, "bfloat16").with_value((slice(None), [5, 37]), 1)
_ODD_ENDS = normal((3, 75), "bfloat16").with_value(([0, 1, 2], [74, 0, 74]), 9)
_MASKED = normal((2, 600), "bfloat16").with_value((slice(None), slice(3, -2)), -1e9)
_ZEROS = given([[-1, -0.0, 0, -2], [-1, 0, -0.0, -2]], "float32")

# Greedy, also with filters to ignore, and then each way to draw. The last rows' top_k is past a forced `max_k`.
_MIXED = [
    [0, 0, 1, 0], [0, 30, 0.5, 0], [2, 0, 1, 0], [2, 1e9, 1, 0.4], [2, 0, 0.2, 0], [2, 3, 1, 0], [2, 8, 0.3, 0],
    [9, 9, 1, 0], [2, 12, 0.3, 0],
]  # fmt: skip
_EXTREME = [[1e-45, 0, 1, 0], [np.inf, 0, 1, 0], [-0.0, 0, 1, 0], [5, 0, 0, 0], [5, 0, 1, 1], [5, 1, 1, 1e-45]]
_LOW_MAX_K = {"triton.top_k.max_k": 8}
_TWO_SPLITS = {"triton.sample.block": 128, "triton.top_p.rounds": 1, "webgpu.sample.threads": 32}


def _rows(name: str, logits: Data, rows: Any, layout: Layout = "contiguous", **settings: Any) -> Case:
    state = integers((len(rows), 4), -(2**31), 2**31, layout=layout)
    arguments = {"logits": logits, "state": state, "settings": given(rows, "float32", layout)}
    return Case("sample_rows", name, arguments, **settings)


CASES = [
    *_both("bfloat16", normal((1, 2056), "bfloat16"), compiled=True),
    _draw("top_p in float32", normal((1, 2056)), {"top_p": 0.9}, compiled=True),
    _draw("top_k in float16", normal((3, 200), "float16"), {"top_k": 3}),
    _greedy("float32", normal((2, 4104)), compiled=True),
    _draw("temperature alone", _LOGITS, {}, compiled=True),
    _draw("top_k alone", _LOGITS, {"top_k": 3}, compiled=True),
    _draw("min_p alone", _LOGITS, {"min_p": 0.3}),
    _draw("top_k past the vocabulary", _LOGITS, {"top_k": 2**40}),
    _draw("top_p 0", _LOGITS, {"top_p": 0.0}),
    _draw("min_p 1", _LOGITS, {"min_p": 1.0}),
    *(_draw(f"temperature {value}", _LOGITS, {"temperature": value}) for value in (0.0, 1e-300, 1e300)),
    _draw("a counter that carries", _LOGITS, {}, given([1, 2, -1, 2**31 - 1])),
    _draw("a strided state", _LOGITS, {}, integers((4,), 0, 99, layout="strided")),
    _draw("a state for each row", _LOGITS, {}, integers((3, 4), -(2**31), 2**31)),
    _draw("transposed states", _LOGITS, {}, integers((3, 4), 0, 99, layout="transposed")),
    _draw("filtered, one token", normal((2, 1), "bfloat16"), _FILTERS),
    _greedy("one token", normal((2, 1), "bfloat16"), all_zeros=True),
    *(_greedy(f"{layout} logits", normal((2, 2, 40), "float16", 1.0, layout)) for layout in _LAYOUTS),
    _draw("padded logits", normal((2, 200), "bfloat16", 1.0, "padded"), {"top_p": 0.5}),
    *_both("one row with no axis", normal((200,), "bfloat16")),
    *_both("no rows", normal((2, 0, 50))),
    *(_greedy(f"NaN and infinities in {dtype}", normal((5, 45), dtype).edited(_non_finite)) for dtype in KERNEL_FLOATS),
    _draw("NaN and infinities", normal((5, 45), "float16").edited(_non_finite), {}),
    _draw("filtered, NaN and infinities", normal((5, 45), "bfloat16").edited(_non_finite), _FILTERS),
    _draw("logits that span float32", given([[-3e38, 3e38, 0, 3e38]] * 3, "float32"), {"temperature": 0.1}),
    _greedy("ties", _TIED, force=_SPLIT),
    _draw("candidates in several steps", normal((2, 601), "bfloat16"), _FILTERS | {"top_k": 5}, force=_FEW_BUCKETS),
    _draw("ties that add candidates", _MANY_TIES, {"top_k": 3, "top_p": 0.5}, force=_FEW_BUCKETS),
    _draw("ties that overflow the candidates", _MANY_TIES, {"top_k": 3, "top_p": 0.5}, force=_LOW_CAPACITY),
    _draw("ties that are read again in wider steps", _MANY_TIES, {"top_k": 3, "top_p": 0.5}, force=_FEW_RESIDENT),
    _draw("more rounds than launches", normal((2, 100), "float32", 0.1), {"top_p": 0.05}, force=_FEW_ROUNDS),
    _greedy("maxima at the ends of odd rows", _ODD_ENDS, force=_SPLIT),
    _draw("fewer tokens left than top_k", _MASKED, {"top_k": 9}, force=_FEW_BUCKETS),
    _draw("filtered, by radix select", normal((5, 45), "bfloat16").edited(_non_finite), _FILTERS, force=_RADIX_SELECT),
    _greedy("zeros of both signs", _ZEROS),
    _draw("several blocks in a split", normal((1, 601), "bfloat16"), {"top_p": 0.5}, force=_SPLIT),
    _draw("digits that do not divide the key", _LOGITS, {"top_k": 3}, force=_ODD_DIGITS, compiled=True),
    _draw("no subgroups", normal((1, 601), "bfloat16"), {"top_p": 0.5}, force=_NO_SUBGROUPS),
    _greedy("no subgroups", _TIED, force=_NO_SUBGROUPS),
    _draw("a folded grid", normal((5, 40)), {}, force={"webgpu.device.grid_limit": 2}),
    _draw("logits that span bindings", normal((2, 700)), {}, force={"webgpu.device.binding_bytes": 2048}),
    *(
        case
        for vocab in (256, 257, 1023)
        for case in _both(f"{vocab} tokens", normal((9, vocab)).with_value((0, -1), 9), backends=("cpu",))
    ),
    *_both("blocks of NaN and infinities", normal((5, 700)).edited(_non_finite), backends=("cpu",)),
    _rows("every method", normal((9, 200)), _MIXED, force={**_LOW_MAX_K, "webgpu.device.grid_limit": 4}),
    _rows("split rows", normal((3, 200)), _MIXED[::2][:3], force=_TWO_SPLITS),
    _rows("room for a large top_k", normal((2, 4112)), _MIXED[:7:6], compiled=True, slow=("webgpu",)),
    _rows("extreme settings", normal((6, 200)), _EXTREME),
    _rows("NaN and infinities", normal((5, 200)).edited(_non_finite), _MIXED[2:7]),
    _rows("transposed", normal((3, 200), layout="transposed"), _MIXED[1:7:2], "transposed"),
    _rows("no rows", normal((0, 200)), np.zeros((0, 4))),
]


def _step(name: str, rows: int, vocab: int, **options: float) -> Workload:
    return Workload(
        "sample",
        f"{name}, {rows}×{vocab}",
        {"logits": normal((rows, vocab), "float32", 3.0), "state": _STATE, **options},
        moved_bytes=rows * vocab * 4,
        baselines={"eager": baselines.nucleus if options else baselines.argmax},
    )


def _batch(name: str, rows: int, vocab: int, first: list[float]) -> Workload:
    """After the `first`, rows are greedy and temperature-only by turns."""
    settings = given([first, *np.resize([[0, 0, 1, 0], [0.8, 0, 1, 0]], (rows - 1, 4))], "float32")
    arguments = {"logits": normal((rows, vocab), "float32", 3.0), "state": integers((rows, 4), 0, 2**31)}
    return Workload("sample_rows", f"{name}, {rows}×{vocab}", {**arguments, "settings": settings}, rows * vocab * 4)


WORKLOADS = [
    *(_step("greedy", 1, vocab) for vocab in (128256, 262144)),
    *(
        _step("top-p", rows, vocab, temperature=0.8, top_p=0.9)
        for rows, vocab in ((1, 128256), (1, 262144), (32, 128256))
    ),
    _step("top-k and top-p", 1, 262144, temperature=0.8, top_k=64, top_p=0.9),
    *(_batch("no filter", rows, 128256, [0.8, 0, 1, 0]) for rows in (2, 256)),
    _batch("one row with top-p", 256, 128256, [0.8, 0, 0.9, 0]),
    _batch("one row with top-k", 32, 262144, [0.8, 64, 0.9, 0]),
]
