"""Cases and workloads of attention and its merges."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.ops.attention import peers
from tilewright.ops.case import KERNEL_FLOATS, Case, Data, Layout, Workload, given, normal

_NAN, _INF = float("nan"), float("inf")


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
    yield case("sinks", pair, sinks=given([0.5, 6.0, -_INF, -2.0], "float32"), kv_len=given([0, 150]), splits=3)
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


def _merges(name: str, outs: Data, lses: Data | None = None, **settings: Any) -> Iterator[Case]:
    lses = lses or normal(outs.shape[:-1], scale=3.0, layout=outs.layout)
    sums = normal(lses.shape).edited(lambda values: np.abs(values, out=values))
    yield Case("merge_attention", name, {"outs": outs, "lses": lses}, **settings)
    yield Case("merge_partials", name, {"accs": outs, "maxes": lses, "sums": sums}, **settings)


_SPOILED = normal((3, 4, 8)).with_value(np.s_[1], _NAN).with_value(np.s_[:, 2], _NAN)

CASES = [
    *_for_both_kernels(3),
    *_for_both_kernels(70),
    _case("one query", _arrays(1, 1000, 64, "bfloat16", batch=2, heads=8), kv_len=given([1000, 129]), causal=True),
    _case("a square of several tiles", _arrays(330, 330), causal=True, splits=1),
    _case("descriptors", _arrays(70, 400, 48, batch=2), {"force": {"triton.attention.descriptors": True}}, causal=True),
    _case("no queries", _arrays(0, 8)),
    _case("no batch", _arrays(4, 8, batch=0)),
    *(case for dtype in KERNEL_FLOATS for case in _merges(dtype, normal((5, 2, 3, 72), dtype), compiled=True)),
    *_merges("many parts", normal((301, 2, 17))),
    *_merges("many rows", normal((3, 1100, 8), "float16"), compiled=True),
    *_merges("one wide vector", normal((2, 1300)), given([4.0, 5.0], "float32")),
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
    ),
]


def _workload(batch: int, q_len: int, kv: int, heads: int, kv_heads: int, dim: int) -> Workload:
    arrays = _arrays(q_len, kv, dim, "bfloat16", batch=batch, heads=heads, kv_heads=kv_heads)
    is_prefill = q_len > 1
    kind = f"causal prefill, {q_len} tokens" if is_prefill else f"decode attention, {batch}×{kv} keys"
    return Workload(
        "attention",
        f"{kind}, {heads}/{kv_heads} heads of {dim}",
        arrays | {"causal": is_prefill},
        moved_bytes=4 * batch * dim * (kv * kv_heads + q_len * heads),
        flops=(2 if is_prefill else 4) * batch * q_len * kv * heads * dim,
        peers={"SDPA flash": peers.sdpa("FLASH_ATTENTION"), "cuDNN": peers.sdpa("CUDNN_ATTENTION")},
    )


WORKLOADS = [
    _workload(1, 1, 32768, 32, 8, 128),
    _workload(1, 1, 32768, 8, 4, 256),
    _workload(32, 1, 4096, 32, 8, 128),
    _workload(1, 8192, 8192, 32, 8, 128),
    _workload(1, 8192, 8192, 16, 8, 256),
]
