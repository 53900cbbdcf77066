"""Cases and workloads of attention and its merges."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.ops.attention.workloads import WORKLOADS
from tilewright.ops.case import KERNEL_FLOATS, Case, Data, Layout, given, normal

__all__ = ["CASES", "WORKLOADS"]

_NAN, _INF = float("nan"), float("inf")
_SINKS = given([0.5, 6.0, -_INF, -2.0], "float32")
_TRITON_GRADIENTS = {"gradients": True, "backends": ("triton",)}
_ONE_SHARE = {"triton.attention_shares.shares": 1}
_COHORTS = {"triton.attention_dq.cohort_heads": 2, "triton.attention_dk.cohort_heads": 3}
_HOPPER_PATHS = {
    **{f"triton.attention{kernel}.descriptors": True for kernel in ("", "_dq", "_dk")},
    **_ONE_SHARE,
    "triton.attention_dk.apart": True,
}


def _arrays(
    q_len: int,
    kv: int,
    dim: int = 32,
    dtype: str = "float16",
    *,
    batch: int = 1,
    heads: int = 4,
    kv_heads: int = 2,
    layout: Layout = "contiguous",
) -> dict[str, Any]:
    keys = normal((batch, kv, kv_heads, dim), dtype, layout=layout)
    return {"q": normal((batch, q_len, heads, dim), dtype, layout=layout), "k": keys, "v": keys}


def _case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, **options: Any) -> Case:
    return Case("attention", name, arrays | {"return_lse": True} | options, **(settings or {}))


def _poisoned(arrays: dict[str, Any], *places: Any) -> dict[str, Any]:
    for place in places:
        arrays = arrays | {name: arrays[name].with_value(place, _NAN) for name in "kv"}
    return arrays


def _for_both_kernels(q_len: int) -> Iterator[Case]:
    """Few queries go to the decoding tiles, and many to the prefill tiles."""

    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        return _case(f"{name}, {q_len} queries", arrays, settings, **options)

    plain, pair = _arrays(q_len, 200), _arrays(q_len, 200, batch=2)
    for dtype in KERNEL_FLOATS:
        yield case(dtype, _arrays(q_len, 300, 64, dtype), {"compiled": dtype != "float16"}, causal=True)
    for dim in (1, 24, 77, 128, 256, 512):
        arrays = _arrays(q_len, 90, dim, "bfloat16", heads=2, kv_heads=1)
        yield case(f"head size {dim}", arrays, {"compiled": dim in (128, 256)}, causal=True)
    yield case("not causal", pair)
    yield case("seven heads to a KV head", _arrays(q_len, 70, heads=7, kv_heads=1), causal=True)
    yield case("a head to a KV head", _arrays(q_len, 70, heads=3, kv_heads=3), causal=True)
    for window in (1, 37, 10**12):
        yield case(f"window {window}", plain, causal=True, window=window)
    yield case("a window of several tiles", _arrays(q_len, 600), causal=True, window=400, splits=2)
    yield case("soft cap", plain, softcap=1.5, causal=True)
    yield case("a negative scale", plain, scale=-0.3)
    yield case("scale 0", plain, scale=0.0, causal=True)
    yield case("large scores", plain, scale=8.0, causal=True)
    yield case("sinks", pair, sinks=_SINKS, kv_len=given([0, 150]), splits=3)
    for splits in (1, 3, 10**6):
        ranges = {"kv_start": given([5, 70]), "kv_len": given([131, 200], "int64")}
        unread = _poisoned(pair, np.s_[0, :5], np.s_[0, 131:], np.s_[1, :70])
        yield case(f"NaN outside the range, {splits} splits", unread, causal=True, splits=splits, **ranges)
    yield case("NaN behind the window", _poisoned(plain, np.s_[0, : 200 - q_len - 19]), causal=True, window=20)
    yield case("NaN that only the last query sees", _poisoned(plain, np.s_[0, -1]), causal=True, splits=1)
    yield case("NaN in one key alone", plain | {"k": plain["k"].with_value(np.s_[0, 9, 1], _NAN)}, splits=2)
    yield case("no valid key", pair, kv_start=given([90, 0]), kv_len=given([40, 0]))
    yield case("fewer keys than queries", _arrays(q_len, 2), causal=True)
    yield case("no keys", _arrays(q_len, 0))
    for layout in ("shifted", "padded", "strided", "swapped", "expanded"):
        yield case(f"{layout} inputs", _arrays(q_len, 140, batch=2, layout=layout), causal=True)

    pool = normal((9, 24, 2, 32), "float16").with_value(np.s_[8], _NAN)
    paged = pair | {"k": pool, "v": pool, "kv_len": given([100, 120])}
    table = given([[3, 1, 4, 1, 5, 8], [7, -1, 0, 2, 6, 99]])
    yield case("pages", paged, {"compiled": q_len < 8}, block_table=table, causal=True, window=90, softcap=9.0)
    yield case("a page past the pool", paged, {"faults": True}, block_table=table.with_value((1, 2), 9))
    yield case("kv_len past the cache", pair, {"faults": True}, kv_len=given([200, 201]))
    yield case("a negative kv_start", pair, {"faults": True}, kv_start=given([0, -2]))
    small_device = {
        "webgpu.device.subgroups": False,
        "webgpu.device.binding_bytes": 16384,
        "webgpu.device.grid_limit": 9,
    }
    yield case("a small device", pair, {"force": small_device}, causal=True, splits=2)


def _backward_cases() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        return _case(f"gradients, {name}", arrays, _TRITON_GRADIENTS | (settings or {}), **options)

    def lone(q_len: int, kv: int, dim: int = 32, dtype: str = "float16") -> dict[str, Any]:
        return _arrays(q_len, kv, dim, dtype, heads=2, kv_heads=1)

    pair = _arrays(70, 140, batch=2, heads=2, kv_heads=1)
    yield case("float32", lone(20, 40, 64, "float32"), {"compiled": True}, causal=True)
    for dim in (1, 77, 128, 256, 512):
        yield case(f"head size {dim}", lone(35, 40, dim, "bfloat16"), {"compiled": dim in (128, 256)}, causal=True)
    yield case("slices of a wide head", lone(9, 20, 300, "float32"), causal=True)
    yield case("not causal", _arrays(70, 70))
    yield case("one query", lone(1, 70), causal=True)
    yield case("a square of several tiles", lone(200, 200), {"force": _HOPPER_PATHS}, causal=True, splits=2)
    yield case("seven heads to a KV head", _arrays(20, 70, heads=7, kv_heads=1), {"force": _ONE_SHARE}, causal=True)
    yield case("a head to a KV head, five items", _arrays(5, 70, batch=5, heads=1, kv_heads=1), {"force": _COHORTS})
    yield case("window 1", lone(70, 70), causal=True, window=1)
    yield case("a window of several tiles", lone(260, 270), causal=True, window=135)
    yield case("the widest window", lone(20, 70), causal=True, window=10**12)
    yield case("soft cap", lone(70, 80), softcap=1.5, causal=True)
    yield case("a negative scale", lone(20, 70), scale=-0.3)
    yield case("scale 0", lone(70, 70), scale=0.0, causal=True)
    yield case("large scores", lone(70, 70), scale=8.0, causal=True)
    yield case("sinks", _arrays(9, 70, batch=2), sinks=_SINKS, kv_len=given([0, 50]), splits=3)
    unread = _poisoned(pair, np.s_[0, :5], np.s_[0, 131:], np.s_[1, :90])
    unread["q"] = unread["q"].with_value(np.s_[1, :20], _NAN)
    ranges = {"kv_start": given([5, 90]), "kv_len": given([131, 140], "int64")}
    yield case("NaN outside the range", unread, causal=True, **ranges)
    yield case("NaN behind the window", _poisoned(lone(70, 140), np.s_[0, :51]), causal=True, window=20)
    yield case("no valid key", pair, kv_start=given([90, 0]), kv_len=given([40, 0]))
    yield case("fewer keys than queries", lone(70, 2), causal=True)
    for name, arrays in ("keys", lone(4, 0)), ("queries", lone(0, 8)), ("heads", _arrays(4, 8, heads=0)):
        yield case(f"no {name}", arrays)
    for layout in ("shifted", "padded", "strided", "swapped", "expanded"):
        yield case(f"{layout} inputs", _arrays(5, 20, batch=2, layout=layout), causal=True)


def _packed(
    q_offsets: list[int], kv_offsets: list[int], totals: tuple[int, int] | None = None, **shape: Any
) -> dict[str, Any]:
    arrays = _arrays(*(totals or (q_offsets[-1], kv_offsets[-1])), **({"heads": 2, "kv_heads": 1} | shape))
    arrays = {name: normal(x.shape[1:], x.dtype, layout=x.layout) for name, x in arrays.items()}
    bounds = {"max_q_len": 10**12, "max_kv_len": 10**12}
    return arrays | {"q_offsets": given(q_offsets), "kv_offsets": given(kv_offsets)} | bounds


def _packed_cases() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        arguments = arrays | {"return_lse": True} | options
        return Case("attention_packed", name, arguments, **({"gradients": True} | (settings or {})))

    square, uneven = [0, 70, 70, 71, 105], ([0, 3, 3, 40, 45, 49], [0, 70, 75, 145, 145, 147])
    yield case("causal", _packed(square, square, dim=64, dtype="bfloat16"), {"compiled": True}, causal=True)
    yield case("tight bounds", _packed(*uneven), max_q_len=37, max_kv_len=70, kv_offsets=given(uneven[1], "int64"))
    yield case("window and soft cap", _packed(*uneven), {"force": _HOPPER_PATHS}, causal=True, window=9, softcap=2.0)
    decoding = _packed([0, 1, 2, 3], [0, 200, 201, 230])
    yield case("a query to a sequence", decoding, causal=True, max_q_len=1)
    unread = _poisoned(_packed([2, 5, 9], [3, 5, 20], (12, 90), heads=4, kv_heads=2), np.s_[:3], np.s_[20:])
    unread["q"] = unread["q"].with_value(np.s_[:2], _NAN).with_value(np.s_[9:], _NAN)
    yield case("NaN in rows of no sequence, with sinks", unread, causal=True, sinks=_SINKS)
    sparse = [0] * 1030 + [4] * 9 + [11] * 20
    yield case("a thousand empty sequences", _packed(sparse, sparse), causal=True, max_q_len=8)
    many = list(range(37))
    yield case("more blocks than programs", _packed(many, many, heads=1))
    yield case(
        "strided inputs", _packed([0, 5, 9], [0, 2, 9], layout="strided"), q_offsets=given([0, 5, 9], layout="strided")
    )
    yield case("no sequences", _packed([0], [0], (3, 3)))
    yield case("no rows", _packed([0, 0], [0, 0]))
    for name, changes in {
        "query offsets that fall": {"q_offsets": given([0, 6, 4, 9])},
        "key offsets that fall": {"kv_offsets": given([0, 9, 2, 2])},
        "a negative offset": {"kv_offsets": given([-1, 2, 4, 9])},
        "offsets that overrun the queries": {"q_offsets": given([0, 2, 4, 10])},
        "offsets that overrun the keys": {"kv_offsets": given([0, 2, 2**31 - 1, 2**31 - 1])},
        "offsets whose difference wraps": {"q_offsets": given([0, 2**31 - 1, -(2**31), 9])},
        "a sequence past max_q_len": {"max_q_len": 4},
        "a sequence past max_kv_len": {"max_kv_len": 4},
    }.items():
        yield case(name, _packed([0, 2, 4, 9], [0, 2, 4, 9]) | changes, {"faults": True, "gradients": False})


def _merges(name: str, outs: Data, lses: Data | None = None, **settings: Any) -> Iterator[Case]:
    lses = lses or normal(outs.shape[:-1], scale=3.0, layout=outs.layout)
    settings = {"gradients": True} | settings
    sums = normal(lses.shape).edited(lambda values: np.abs(values, out=values))
    yield Case("merge_attention", name, {"outs": outs, "lses": lses}, **settings)
    yield Case("merge_partials", name, {"accs": outs, "maxes": lses, "sums": sums}, **settings)


_SPOILED = normal((3, 4, 8)).with_value(np.s_[1], _NAN).with_value(np.s_[:, 2], _NAN)

CASES = [
    *_backward_cases(),
    *_packed_cases(),
    *_for_both_kernels(3),
    *_for_both_kernels(70),
    _case("one query", _arrays(1, 1000, 64, "bfloat16", batch=2, heads=8), kv_len=given([1000, 129]), causal=True),
    _case("a square of several tiles", _arrays(330, 330), causal=True, splits=1),
    _case("descriptors", _arrays(70, 400, 48, batch=2), {"force": {"triton.attention.descriptors": True}}, causal=True),
    _case("no queries", _arrays(0, 8)),
    _case("no batch", _arrays(4, 8, batch=0)),
    *(case for dtype in KERNEL_FLOATS for case in _merges(dtype, normal((5, 2, 3, 72), dtype), compiled=True)),
    *_merges("many parts", normal((301, 2, 17)), gradients=False),
    *_merges("many rows", normal((3, 1100, 8), "float16"), compiled=True),
    *_merges("one wide vector", normal((2, 1300)), given([4.0, 5.0], "float32"), gradients=False),
    *_merges("wide rows", normal((2, 3, 2100), "float16")),
    *_merges("no parts", normal((0, 3, 8))),
    *_merges("no rows", normal((2, 0, 8))),
    *_merges("transposed", normal((4, 3, 16), "float16", layout="transposed")),
    *_merges("far apart", normal((3, 8)), given([-2000.0, 3000.0, 2999.0], "float32")),
    *_merges("NaN in empty parts", _SPOILED, normal((3, 4)).with_value(np.s_[1], -_INF).with_value(np.s_[:, 2], -_INF)),
    Case(
        "merge_partials",
        "NaN in parts whose sum is 0",
        {
            "accs": _SPOILED,
            "maxes": normal((3, 4)).with_value(np.s_[1], _NAN).with_value(np.s_[0, 2], _INF),
            "sums": given([[1, 2, 0, 4], [0, 0, 0, 0], [4, 3, 0, 1]], "float32"),
        },
        gradients=True,
    ),
]
