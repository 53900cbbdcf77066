"""Cases of attention and its merges."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, given, normal
from tilewright.ops.attention.testing.case_inputs import INF, NAN, SINKS, attention_case, poisoned, qkv
from tilewright.ops.attention.testing.team_cases import team_cases
from tilewright.ops.attention.testing.training_cases import backward_cases, packed_cases
from tilewright.ops.attention.testing.workloads import WORKLOADS

__all__ = ["CASES", "WORKLOADS"]


def _for_both_kernels(q_len: int) -> Iterator[Case]:
    """Few queries go to the decoding tiles, and many to the prefill tiles."""

    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        return attention_case(f"{name}, {q_len} queries", arrays, settings, **options)

    plain, pair = qkv(q_len, 200), qkv(q_len, 200, batch=2)
    for dtype in KERNEL_FLOATS:
        # For decoding, a head of 128 in 16 bits has the same tiles, and more channels.
        is_compiled = dtype == "float32" or (dtype == "bfloat16" and q_len > 8)
        yield case(dtype, qkv(q_len, 300, 64, dtype), {"compiled": is_compiled}, causal=True)
    for dim in (1, 24, 77, 128, 256, 512):
        arrays = qkv(q_len, 90, dim, "bfloat16", heads=2, kv_heads=1)
        yield case(f"head size {dim}", arrays, {"compiled": dim in (128 if q_len < 8 else 77, 256)}, causal=True)
    yield case("not causal", pair)
    yield case("seven heads to a KV head", qkv(q_len, 70, heads=7, kv_heads=1), causal=True)
    yield case("a head to a KV head", qkv(q_len, 70, heads=3, kv_heads=3), causal=True)
    for window in (1, 37, 10**12):
        yield case(f"window {window}", plain, causal=True, window=window)
    yield case("a window of several tiles", qkv(q_len, 600), causal=True, window=400, splits=2)
    yield case("soft cap", plain, softcap=1.5, causal=True)
    yield case("a negative scale", plain, scale=-0.3)
    yield case("scale 0", plain, scale=0.0, causal=True)
    yield case("large scores", plain, scale=8.0, causal=True)
    yield case("sinks", pair, sinks=SINKS, kv_len=given([0, 150]), splits=3)
    for splits in (1, 3, 10**6):
        ranges = {"kv_start": given([5, 70]), "kv_len": given([131, 200], "int64")}
        unread = poisoned(pair, np.s_[0, :5], np.s_[0, 131:], np.s_[1, :70])
        yield case(f"NaN outside the range, {splits} splits", unread, causal=True, splits=splits, **ranges)
    yield case("NaN behind the window", poisoned(plain, np.s_[0, : 200 - q_len - 19]), causal=True, window=20)
    yield case("NaN that only the last query sees", poisoned(plain, np.s_[0, -1]), causal=True, splits=1)
    yield case("NaN in one key alone", plain | {"k": plain["k"].with_value(np.s_[0, 9, 1], NAN)}, splits=2)
    yield case("no valid key", pair, kv_start=given([90, 0]), kv_len=given([40, 0]))
    right_padded = poisoned(pair, np.s_[0, :5], np.s_[0, 131:], np.s_[1, 90:])
    ranges = {"kv_start": given([5, 0]), "kv_len": given([131, 90]), "q_start": given([129, 100], "int64")}
    yield case("queries past the last key", right_padded, {"compiled": q_len > 8}, causal=True, splits=1, **ranges)
    yield case("a window that leaves the last key", right_padded, causal=True, window=12, splits=2, **ranges)
    early = poisoned(pair, np.s_[0, q_len:], np.s_[1, 99 + q_len :])
    yield case("queries before the last key", early, causal=True, q_start=given([0, 99]))
    yield case("q_start past the cache", pair, {"faults": True}, causal=True, q_start=given([0, 201]))
    yield case("fewer keys than queries", qkv(q_len, 2), causal=True)
    yield case("no keys", qkv(q_len, 0))
    for layout in ("shifted", "padded", "strided", "swapped", "expanded"):
        yield case(f"{layout} inputs", qkv(q_len, 140, batch=2, layout=layout), causal=True, splits=1)

    pool = normal((9, 24, 2, 32), "float16").with_value(np.s_[8], NAN)
    paged = pair | {"k": pool, "v": pool, "kv_len": given([100, 120])}
    table = given([[3, 1, 4, 1, 5, 8], [7, -1, 0, 2, 6, 99]])
    yield case("pages", paged, {"compiled": q_len < 8}, block_table=table, causal=True, window=90, softcap=9.0)
    for page in (1, 7, 128):
        pool = normal((4, page, 2, 32), "float16")
        filled = plain | {"k": pool, "v": pool, "kv_start": given([2]), "kv_len": given([3 * page + 1])}
        pages = {"block_table": given([[2, 0, 3, 1]], "int64")}
        yield case(f"pages of {page}", filled | pages, {"slow": ("webgpu", *["triton"] * (q_len > 8))}, splits=2)
    yield case("a page past the pool", paged, {"faults": True}, block_table=table.with_value((1, 2), 9))
    yield case("kv_len past the cache", pair, {"faults": True}, kv_len=given([200, 201]))
    yield case("a negative kv_start", pair, {"faults": True}, kv_start=given([0, -2]))
    small_device = {
        "webgpu.device.subgroups": False,
        "webgpu.device.binding_bytes": 16384,
        "webgpu.device.grid_limit": 9,
    }
    yield case("a small device", pair, {"force": small_device}, causal=True, splits=2)


def _webgpu_decodes() -> Iterator[Case]:
    """The rows of one query mask alike. A GPU takes a short cache a row at a time, and a long one four at a time."""
    arrays = poisoned(qkv(1, 150, 24, "float16", heads=8), np.s_[0, :3], np.s_[0, 141:])
    for rows in (1, 4):
        force = {"webgpu.attention.rows": rows, "webgpu.attention.threads": 32}
        settings = {"force": force, "backends": ("webgpu",), "slow": ("webgpu",) * (rows == 4)}
        ranges = {"kv_start": given([3]), "kv_len": given([141])}
        yield attention_case(f"one query, {rows} rows to a workgroup", arrays, settings, causal=True, **ranges)
    for q_len in (1, 2):
        arrays = poisoned(qkv(q_len, 2100, 72, "bfloat16", heads=6), np.s_[0, 2090:])
        settings = {"backends": ("webgpu",), "slow": ("webgpu",)}
        yield attention_case(f"a long cache, {q_len} queries", arrays, settings, causal=True, kv_len=given([2090]))


def _merges(name: str, outs: Data, lses: Data | None = None, **settings: Any) -> Iterator[Case]:
    lses = lses or normal(outs.shape[:-1], scale=3.0, layout=outs.layout)
    settings = {"gradients": True} | settings
    sums = normal(lses.shape).edited(lambda values: np.abs(values, out=values))
    yield Case("merge_attention", name, {"outs": outs, "lses": lses}, **settings)
    yield Case("merge_partials", name, {"accs": outs, "maxes": lses, "sums": sums}, **settings)


_SPOILED = normal((3, 4, 8)).with_value(np.s_[1], NAN).with_value(np.s_[:, 2], NAN)

CASES = [
    *backward_cases(),
    *packed_cases(),
    *team_cases(),
    *_for_both_kernels(3),
    *_for_both_kernels(70),
    attention_case("one query", qkv(1, 1000, 64, "bfloat16", batch=2, heads=8), kv_len=given([1000, 129]), causal=True),
    *_webgpu_decodes(),
    attention_case("a square of several tiles", qkv(330, 330), causal=True, splits=1),
    attention_case(
        "descriptors", qkv(70, 400, 48, batch=2), {"force": {"triton.attention.descriptors": True}}, causal=True
    ),
    attention_case("no queries", qkv(0, 8)),
    attention_case("no batch", qkv(4, 8, batch=0)),
    *(case for dtype in KERNEL_FLOATS for case in _merges(dtype, normal((5, 2, 3, 72), dtype), compiled=True)),
    *_merges("many parts", normal((301, 2, 17)), gradients=False),
    *_merges("many rows", normal((3, 1100, 8), "float16"), compiled=True),
    # The reference's error sets the tolerance, and over one row's two gradients that is a matter of luck.
    *_merges("one wide vector", normal((2, 1300)), given([4.0, 5.0], "float32"), gradients=False),
    *_merges("wide rows", normal((2, 3, 2100), "float16")),
    *_merges("no parts", normal((0, 3, 8))),
    *_merges("no rows", normal((2, 0, 8))),
    *_merges("transposed", normal((4, 3, 16), "float16", layout="transposed")),
    *_merges("far apart", normal((3, 8)), given([-2000.0, 3000.0, 2999.0], "float32")),
    *_merges("NaN in empty parts", _SPOILED, normal((3, 4)).with_value(np.s_[1], -INF).with_value(np.s_[:, 2], -INF)),
    Case(
        "merge_partials",
        "NaN in parts whose sum is 0",
        {
            "accs": _SPOILED,
            "maxes": normal((3, 4)).with_value(np.s_[1], NAN).with_value(np.s_[0, 2], INF),
            "sums": given([[1, 2, 0, 4], [0, 0, 0, 0], [4, 3, 0, 1]], "float32"),
        },
        gradients=True,
    ),
]
