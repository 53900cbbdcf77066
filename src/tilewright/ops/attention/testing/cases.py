"""The cases of attention, forward and backward, and of its merges."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, given, normal
from tilewright.ops.attention.testing.workloads import WORKLOADS
from tilewright.spec import FP8

NAN, INF = float("nan"), float("inf")
SINKS = given([0.5, 6.0, -INF, -2.0], "float32")
_GPU_ONLY: dict[str, Any] = {"slow": ("triton", "webgpu")}
# A software driver takes seconds to compile each variant of a shader.
_NEW_SHADER: dict[str, Any] = {"slow": ("webgpu",)}
_ONE_SPLIT = {"triton.attention_backward.splits": 1}
_SWIZZLED = {"triton.attention_dq.swizzle_heads": 2, "triton.attention_dkdv.swizzle_heads": 3}
_HOPPER_PATHS = {
    **{f"triton.attention{kernel}.use_tma": True for kernel in ("", "_dq", "_dkdv")},
    **{f"triton.attention{kernel}.reg_tiles": 1 for kernel in ("", "_dq", "_dkdv")},
    **_ONE_SPLIT,
    "triton.attention_dkdv.separate_dv": True,
}
# Each program then takes many blocks in turn.
_TWO_SMS: dict[str, Any] = {"force": {"triton.target.num_sms": 2}}
__all__ = ["CASES", "WORKLOADS"]
_WITH_NANS = normal((3, 4, 8)).with_value(np.s_[1], NAN).with_value(np.s_[:, 2], NAN)


def qkv(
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


def packed(
    q_offsets: list[int], kv_offsets: list[int], totals: tuple[int, int] | None = None, **shape: Any
) -> dict[str, Any]:
    queries, keys = totals or (q_offsets[-1], kv_offsets[-1])
    arrays = qkv(queries, keys, heads=shape.pop("heads", 2), kv_heads=1, **shape)
    arrays = {name: normal(x.shape[1:], x.dtype, layout=x.layout) for name, x in arrays.items()}
    bounds = {"max_q_len": 10**12, "max_kv_len": 10**12}
    return arrays | {"q_offsets": given(q_offsets), "kv_offsets": given(kv_offsets)} | bounds


def _case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, **options: Any) -> Case:
    return Case("attention", name, arrays | {"return_lse": True} | options, **(settings or {}))


def poisoned(arrays: dict[str, Any], *places: Any) -> dict[str, Any]:
    for place in places:
        arrays = arrays | {name: arrays[name].with_value(place, NAN) for name in "kv"}
    return arrays


def _backward_cases() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        settings = {"gradients": True, "backends": ("triton",)} | (settings or {})
        return _case(f"gradients, {name}", arrays, settings, **options)

    def lone(q_len: int, kv: int, dim: int = 32, dtype: str = "float16", heads: int = 2) -> dict[str, Any]:
        return qkv(q_len, kv, dim, dtype, heads=heads, kv_heads=1)

    yield case("float32", lone(12, 30, 64, "float32"), {"compiled": True}, causal=True)
    for dim in (1, 77, 128, 256, 512):
        settings = {"compiled": dim in (128, 256)} | ({} if dim == 77 else _GPU_ONLY)
        yield case(f"head size {dim}", lone(30, 64, dim, "bfloat16"), settings, causal=True)
    yield case("slices of a wide head", lone(9, 16, 300, heads=1), causal=True)
    yield case("the widest float32 head", lone(40, 50, 512, "float32"), _GPU_ONLY, causal=True)
    yield case("not causal, a negative scale", lone(70, 70, heads=1), scale=-0.3)
    yield case("one query", lone(1, 70), _GPU_ONLY, causal=True)
    yield case("a square of several tiles", lone(140, 140), {"force": _HOPPER_PATHS}, causal=True, splits=2)
    yield case("seven heads to a KV head", qkv(10, 20, heads=14), {"force": _ONE_SPLIT}, causal=True)
    yield case("a swizzled batch", qkv(2, 70, batch=3, heads=1, kv_heads=1), {"force": _SWIZZLED})
    yield case("window 1", lone(70, 70), _GPU_ONLY, causal=True, window=1)
    yield case("a window of several tiles", lone(200, 210, heads=1), causal=True, window=135)
    yield case("the widest window", lone(20, 60, heads=1), causal=True, window=10**12)
    yield case("soft cap", lone(64, 64, heads=1), softcap=1.5, causal=True)
    yield case("scale 0", lone(64, 64, heads=1), scale=0.0, causal=True)
    yield case("large scores", lone(64, 64, heads=1), scale=8.0, causal=True)
    yield case("sinks", qkv(9, 20, batch=2, kv_heads=1), sinks=SINKS, kv_len=given([0, 15]))
    unread = poisoned(qkv(70, 110, batch=2, heads=1, kv_heads=1), np.s_[0, :5], np.s_[0, 101:], np.s_[1, :70])
    unread["q"] = unread["q"].with_value(np.s_[1, :30], NAN)
    ranges = {"kv_start": given([5, 70]), "kv_len": given([101, 110], "int64")}
    yield case("NaN outside the range", unread, causal=True, **ranges)
    yield case("NaN behind the window", poisoned(lone(64, 120, heads=1), np.s_[0, :37]), causal=True, window=20)
    right_padded = poisoned(qkv(140, 150, batch=2, heads=1, kv_heads=1), np.s_[0, :5], np.s_[0, 70:], np.s_[1, 140:])
    ranges = {"kv_start": given([5, 0]), "kv_len": given([70, 150]), "q_start": given([10, 0])}
    yield case("queries past the last key", right_padded, {"compiled": True}, causal=True, **ranges)
    yield case("a window that leaves the last key", right_padded, causal=True, window=20, **ranges)
    yield case("no valid key", lone(4, 20), kv_start=given([9]), kv_len=given([4]))
    yield case("fewer keys than queries", lone(20, 2), causal=True)
    for name, arrays in ("keys", lone(4, 0)), ("queries", lone(0, 8)), ("heads", qkv(4, 8, heads=0)):
        yield case(f"no {name}", arrays, {"all_zeros": name != "keys"})
    for layout in ("shifted", "padded", "strided", "swapped", "expanded"):
        arrays = qkv(5, 20, batch=2, heads=2, layout=layout)
        yield case(f"{layout} inputs", arrays, None if layout in ("swapped", "expanded") else _GPU_ONLY, causal=True)


def _packed_cases() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        settings = {"gradients": True} | (settings or {})
        return Case("attention_packed", name, arrays | {"return_lse": True} | options, **settings)

    square, uneven = [0, 9, 9, 20], ([0, 3, 3, 67, 72], [0, 2, 7, 77, 77])
    arrays = packed(square, square, dim=128, dtype="bfloat16", heads=1)
    yield case("causal", arrays, {"compiled": True} | _NEW_SHADER, causal=True)
    tight = {"max_q_len": 64, "max_kv_len": 70, "kv_offsets": given(uneven[1], "int64")}
    yield case("tight bounds", packed(*uneven) | tight, _GPU_ONLY)
    options = {"causal": True, "window": 9, "softcap": 2.0}
    yield case("window and soft cap", packed(*uneven, heads=1), {"force": _HOPPER_PATHS} | _NEW_SHADER, **options)
    yield case("a query to a sequence", packed([0, 1, 2], [0, 200, 201]), _GPU_ONLY, causal=True, max_q_len=1)
    unread = poisoned(packed([2, 5, 9], [3, 5, 20], (12, 30), heads=4), np.s_[:3], np.s_[20:])
    unread["q"] = unread["q"].with_value(np.s_[:2], NAN).with_value(np.s_[9:], NAN)
    yield case("NaN in rows of no sequence, with sinks", unread, causal=True, sinks=SINKS, max_q_len=4)
    sparse = [0] * 1030 + [4] * 9 + [8] * 20
    yield case("a thousand empty sequences", packed(sparse, sparse))
    many, few_programs = list(range(5)), {"force": {"triton.attention_schedule.programs": 3}}
    yield case("more blocks than programs", packed(many, many), few_programs)
    strided = packed([0, 5, 8], [0, 2, 8], dtype="float32", layout="strided") | {
        "q_offsets": given([0, 5, 8], layout="strided")
    }
    yield case("strided inputs, float32", strided)
    yield case("no sequences", packed([0], [0], (3, 3)))
    yield case("no rows", packed([0, 0], [0, 0]))
    mistakes: dict[str, dict[str, Any]] = {
        "query offsets that fall": {"q_offsets": given([0, 6, 4, 8])},
        "key offsets that fall": {"kv_offsets": given([0, 8, 2, 2])},
        "a negative offset": {"kv_offsets": given([-1, 2, 4, 8])},
        "offsets that overrun the queries": {"q_offsets": given([0, 2, 4, 9])},
        "offsets that overrun the keys": {"kv_offsets": given([0, 2, 2**31 - 1, 2**31 - 1])},
        "offsets whose difference wraps": {"q_offsets": given([0, 2**31 - 1, -(2**31), 8])},
        "a sequence past max_q_len": {"max_q_len": 3},
        "a sequence past max_kv_len": {"max_kv_len": 3},
    }
    for name, changes in mistakes.items():
        yield case(name, packed([0, 2, 4, 8], [0, 2, 4, 8]) | changes, {"faults": True, "gradients": False})


def paged(
    lengths: list[int], page: int, dim: int = 32, dtype: str = "float16", kv_heads: int = 1, starts: Any = 0
) -> dict[str, Any]:
    """Shuffled pages, as a cache leaves them: NaN in every slot past a length, and -1 for pages wholly out of use."""
    width = max(lengths) // page + 2
    keys = np.arange(width * page).reshape(width, page)
    is_filled = keys < np.reshape(lengths, (-1, 1, 1))
    is_used = is_filled[..., 0] & (keys[:, -1] >= np.reshape(starts, (-1, 1)))
    table = np.full(is_used.shape, -1)
    table[is_used] = np.random.default_rng(0).permutation(is_used.sum() + 1)[1:]
    is_stale = np.ones((is_used.sum() + 1, page), bool)
    is_stale[table[is_used]] = ~is_filled[is_used]
    pool = normal((*is_stale.shape, kv_heads, dim), dtype).with_value(is_stale, NAN)
    return {"k": pool, "v": pool, "block_table": given(table)}


def step(
    queries: list[int], lengths: list[int], page: int, heads: int = 2, window: int | None = None, **shape: Any
) -> dict[str, Any]:
    """A packed, paged batch, with three rows of padding that hold NaN."""
    arrays = paged(lengths, page, starts=0 if window is None else np.subtract(lengths, queries) - window + 1, **shape)
    q = normal((sum(queries) + 3, heads, arrays["k"].shape[3]), arrays["k"].dtype).with_value(np.s_[-3:], NAN)
    offsets = {"q_offsets": given(np.cumsum([0, *queries])), "kv_offsets": given(np.cumsum([0, *lengths]))}
    return arrays | offsets | {"q": q, "max_q_len": 10**12, "max_kv_len": 10**12, "causal": True, "window": window}


def _packed_pages() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        return Case("attention_packed", f"pages, {name}", arrays | {"return_lse": True} | options, **(settings or {}))

    mixed = [1, 40, 0, 1, 1, 3, 0], [150, 170, 9, 1, 64, 2, 0]
    usual = step(*mixed, 64, heads=4, kv_heads=2)
    yield case("decodes beside chunks", usual, {"compiled": True})
    yield case("no splits", usual, {"force": {"triton.target.num_sms": 1, "webgpu.attention.full_wave": 1}})
    yield case("many splits", usual, {"force": {"triton.target.num_sms": 64, "webgpu.attention.full_wave": 256}})
    yield case("a window, a soft cap and sinks", step(*mixed, 16, heads=4, window=20), softcap=2.0, sinks=SINKS)
    odd = step([2, 1, 0, 1], [30, 0, 4, 11], 7, heads=18, dim=20, dtype="float32")
    wide = {"q_offsets": given([1, 2, 4, 4, 5], "int64"), "kv_offsets": given([90, 120, 120, 124, 135], "int64")}
    wide["q"] = normal(odd["q"].shape, "float32")
    yield case("odd sizes, late offsets, not causal", odd | wide, _NEW_SHADER, causal=False)
    yield case("only decodes", step([1, 1, 0], [70, 5, 0], 16), _NEW_SHADER, max_q_len=1)
    yield case("many sequences", step([1, 0, 0, 2] * 9, [3, 0, 5, 4] * 9, 16), _NEW_SHADER)
    small = step([1, 9], [40, 40], 16)
    yield case("skipped pages", small, block_table=small["block_table"].with_value(np.s_[:, 1], -1))
    yield case("a bad page that is not needed", small, block_table=small["block_table"].with_value(np.s_[:, 3], 99))
    yield case(
        "no sequences",
        small | packed([0], [0]) | {name: small[name] for name in "qkv"},
        block_table=given(np.zeros((0, 4))),
    )
    yield case("no rows", small, q=normal((0, 2, 32), "float16"), q_offsets=given([0, 0, 0]))
    mistakes: dict[str, dict[str, Any]] = {
        "a decode's page past the pool": {"block_table": small["block_table"].with_value((0, 1), 7)},
        "a chunk's negative page": {"block_table": small["block_table"].with_value((1, 2), -2)},
        "a sequence past its table": {"kv_offsets": given([0, 65, 105])},
        "query offsets that overrun": {"q_offsets": given([13, 14, 14])},
        "key offsets that fall": {"kv_offsets": given([0, 40, 39])},
    }
    for name, changes in mistakes.items():
        yield case(name, small | changes, {"faults": True})


_TRITON_ON_GPU: dict[str, Any] = {"slow": ("triton",), "backends": ("triton",)}


def _hopper_with_every_option() -> Iterator[Case]:
    """hopper.py takes 16-bit heads of 65 to 256. Each variant is slow to compile, so these all share one."""

    def case(
        name: str,
        arrays: dict[str, Any],
        starts: list[int],
        lengths: list[int],
        settings: dict[str, Any] | None = None,
        **options: Any,
    ) -> Case:
        ranges = {"kv_start": given(starts), "kv_len": given(lengths), "sinks": given([0.5, 6.0, -INF], "float32")}
        options = {"causal": True, "window": 10**6, "softcap": 4.0, "scale": -0.1} | options
        return _case(f"Hopper, {name}", arrays, _TRITON_ON_GPU | (settings or {}), **ranges, **options)

    def pair(q_len: int, kv: int) -> dict[str, Any]:
        return qkv(q_len, kv, 104, batch=2, heads=3, kv_heads=1)

    unread = poisoned(pair(150, 900), np.s_[0, :5], np.s_[0, 831:], np.s_[1, :770], np.s_[1, 850:])
    for splits in (1, 3, 10**6):
        yield case(f"NaN outside the range, {splits} splits", unread, [5, 770], [831, 850], splits=splits)
    yield case("many blocks to a program", unread, [5, 770], [831, 850], _TWO_SMS)
    for window in (1, 37, 400):
        behind = poisoned(pair(90, 700), np.s_[:, : 700 - 90 - window + 1])
        yield case(f"window {window}", behind, [0, 0], [700, 700], window=window)
    yield case("NaN that only the last query sees", poisoned(pair(70, 300), np.s_[0, -1]), [0, 0], [300, 300])
    right_padded = poisoned(pair(500, 600), np.s_[0, :5], np.s_[0, 331:], np.s_[1, 500:])
    for window, splits in (10**6, 1), (10**6, 3), (150, 1), (1, 2):
        name, options = f"queries past the last key, window {window}, {splits} splits", {"window": window}
        settings = _TWO_SMS | {"compiled": window == 150}
        yield case(name, right_padded, [5, 0], [331, 600], settings, q_start=given([100, 0]), splits=splits, **options)
    yield case("a few keys before the queries", pair(200, 200), [0, 0], [3, 0], q_start=given([0, 200]))
    yield case("no valid key", pair(6, 200), [90, 0], [40, 0])
    yield case("fewer keys than queries", pair(200, 2), [0, 0], [2, 1])
    yield case("kv_len past the cache", pair(6, 200), [0, 0], [200, 201], {"faults": True})


def _hopper_with_few_options() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        return _case(f"Hopper, {name}", arrays, _TRITON_ON_GPU | (settings or {}), **options)

    odd = qkv(330, 400, 77, "bfloat16", heads=2, kv_heads=1)
    yield case("an odd head", odd, {"compiled": True} | _TWO_SMS, causal=True)
    yield case("scale 0", odd, causal=True, scale=0.0)
    yield case("large scores", odd, causal=True, scale=8.0)
    yield case("NaN in one value alone", odd | {"v": odd["v"].with_value(np.s_[0, 300, 0, 5], NAN)}, causal=True)
    yield case("NaN in one key alone", odd | {"k": odd["k"].with_value(np.s_[0, 300], NAN)}, causal=True)
    yield case("left to the plain kernel", odd, {"force": {"triton.attention_hopper.enabled": False}}, causal=True)
    for kv in (20, 330):
        yield case(f"not causal, {kv} keys", qkv(200, kv, 256, batch=2, heads=2, layout="swapped"), _TWO_SMS)


def _hopper_gradients(dim: int) -> Iterator[Case]:
    """hopper_backward.py has one kind of consumer for heads up to 128, and one for the rest."""

    def case(name: str, arrays: dict[str, Any], sms: int = 132, compiled: bool = False, **options: Any) -> Case:
        force = {"triton.attention_hopper_backward.is_worthwhile": True, "triton.target.num_sms": sms}
        settings = _TRITON_ON_GPU | {"gradients": True, "force": force, "compiled": compiled}
        return _case(f"Hopper, gradients, heads of {dim}, {name}", arrays, settings, **options)

    def ranged(q_len: int, kv: int, starts: list[int], lengths: list[int], positions: list[int]) -> dict[str, Any]:
        ranges = {"kv_start": given(starts), "kv_len": given(lengths), "q_start": given(positions)}
        options = {"causal": True, "softcap": 4.0, "scale": -0.1, "sinks": given([0.5, 6.0, -INF], "float32")}
        return qkv(q_len, kv, dim, batch=2, heads=3, kv_heads=1) | ranges | options

    padded = ranged(500, 600, [135, 0], [331, 600], [100, 0])
    for window in 1, 150, 10**12:
        yield case(f"padding, window {window}", padded, window=window)
    yield case("one program", padded, sms=1, compiled=True, window=150)
    yield case("NaN in the padding", poisoned(padded, np.s_[0, :135], np.s_[0, 331:]), sms=2, window=150)
    yield case("keys behind the window", ranged(90, 700, [0, 0], [700, 700], [610, 513]), sms=3, window=37)
    yield case("no valid key, and one", ranged(70, 200, [90, 0], [40, 1], [0, 0]), window=99)
    plain = qkv(330, 400, dim - 3, "bfloat16", batch=3, heads=3, kv_heads=3, layout="swapped")
    yield case("not causal", plain, sms=5)
    yield case("causal", plain, sms=5, causal=True)
    yield case("NaN in one key", plain | {"k": plain["k"].with_value(np.s_[0, 300, 1], NAN)}, causal=True)
    few_keys = qkv(200, 70, dim - 3, "bfloat16", heads=3, kv_heads=3)
    yield case("fewer keys than queries", few_keys, causal=True)
    yield case(
        "NaN in a query with no key", few_keys | {"q": few_keys["q"].with_value(np.s_[0, 129], NAN)}, causal=True
    )


def _hopper_packed() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None) -> Case:
        return Case(
            "attention_packed", f"Hopper, {name}", arrays | {"causal": True}, **_TRITON_ON_GPU, **(settings or {})
        )

    shape: dict[str, Any] = {"dim": 128, "dtype": "bfloat16", "heads": 1}
    uneven = packed([2, 5, 5, 300, 431], [3, 40, 47, 400, 400], (440, 500), **shape)
    yield case("NaN in rows of no sequence", poisoned(uneven, np.s_[:3], np.s_[400:]), _TWO_SMS)
    for sequences in (30, 31, 200):
        offsets = [length * (length + 1) // 9 for length in range(sequences + 1)]
        yield case(f"{sequences} sequences", packed(offsets, offsets, **shape))
    yield case("offsets that fall", uneven | {"q_offsets": given([2, 300, 5, 300, 431])}, {"faults": True})


def _paged_chunks(prefix: str, dim: int, settings: dict[str, Any]) -> Iterator[Case]:
    """Pages of whole tiles, which the pipelined loops take."""

    def case(name: str, arrays: dict[str, Any], more: dict[str, Any] | None = None, /, **options: Any) -> Case:
        return _case(f"{prefix}, {name}", arrays, settings | (more or {}), **{"causal": True} | options)

    def chunk(q_len: int, lengths: list[int], page: int = 64, starts: Any = 0) -> dict[str, Any]:
        q = normal((len(lengths), q_len, 2, dim), "float16")
        return paged(lengths, page, dim, starts=starts) | {"q": q, "kv_len": given(lengths)}

    usual = chunk(70, [300, 193, 3])
    yield case("stale slots", usual, {"compiled": True}, splits=1)
    yield case("splits", usual, {"force": {"triton.attention.use_tma": True}}, splits=3)
    yield case("pages of two tiles", chunk(70, [270, 129], 128), _TWO_SMS)
    windowed = chunk(40, [330, 256], starts=[330 - 40 - 99, 256 - 40 - 99])
    yield case("a window", windowed, window=100)
    for name, page in ("skipped", -1), ("bad", 2**30):
        gaps = usual["block_table"].with_value((0, 3), page).with_value((1, 0), page)
        yield case(f"{name} pages", usual, {"faults": page > 0}, block_table=gaps, splits=1)
    late = chunk(20, [200])
    late = poisoned(late, np.s_[late["block_table"].values(np.random.default_rng(0))[0, 0], :5]) | {
        "kv_start": given([5])
    }
    yield case("NaN before the first key", late)
    yield case("NaN before the first key, not causal", late, causal=False)


def _hopper_packed_pages() -> Iterator[Case]:
    mixed = [1, 200, 0, 1, 70, 3], [700, 333, 9, 64, 900, 2]
    for dim, window in (128, None), (256, 150):
        arrays = step(*mixed, 64, heads=4, window=window, dim=dim, dtype="bfloat16", kv_heads=2)
        name = f"Hopper, pages, heads of {dim}"
        yield Case("attention_packed", name, arrays, compiled=dim == 256, **_TRITON_ON_GPU)
        yield Case("attention_packed", f"{name}, many blocks to a program", arrays, **_TRITON_ON_GPU, **_TWO_SMS)


def _for_both_kernels(q_len: int) -> Iterator[Case]:
    """Few queries go to the decoding tiles, and many to the prefill tiles."""

    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        return _case(f"{name}, {q_len} queries", arrays, settings, **options)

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
    pooled = pair | {"k": pool, "v": pool, "kv_len": given([100, 120])}
    table = given([[3, 1, 4, 1, 5, 8], [7, -1, 0, 2, 6, 99]])
    yield case("pages", pooled, {"compiled": q_len < 8}, block_table=table, causal=True, window=90, softcap=9.0)
    for page in (1, 7, 128):
        pool = normal((4, page, 2, 32), "float16")
        filled = plain | {"k": pool, "v": pool, "kv_start": given([2]), "kv_len": given([3 * page + 1])}
        pages = {"block_table": given([[2, 0, 3, 1]], "int64")}
        yield case(f"pages of {page}", filled | pages, {"slow": ("webgpu", *["triton"] * (q_len > 8))}, splits=2)
    yield case("a page past the pool", pooled, {"faults": True}, block_table=table.with_value((1, 2), 9))
    yield case("kv_len past the cache", pair, {"faults": True}, kv_len=given([200, 201]))
    yield case("a negative kv_start", pair, {"faults": True}, kv_start=given([0, -2]))
    small_device = {
        "webgpu.device.subgroups": False,
        "webgpu.device.binding_bytes": 32768,
        "webgpu.device.grid_limit": 9,
    }
    yield case("a small device", pair, {"force": small_device}, causal=True, splits=2)


def with_values_of(arrays: dict[str, Any], v_dim: int) -> dict[str, Any]:
    """The same keys, beside values of another size that are NaN in the same slots."""
    k = arrays["k"]
    is_stale = np.isnan(k.values(np.random.default_rng(0)).astype(np.float32)[..., 0])
    return arrays | {"v": normal((*k.shape[:-1], v_dim), k.dtype, layout=k.layout).with_value(is_stale, NAN)}


def _values_of_another_size() -> Iterator[Case]:
    def lone(q_len: int, kv: int, dim: int, v_dim: int, dtype: str = "bfloat16") -> dict[str, Any]:
        return with_values_of(qkv(q_len, kv, dim, dtype, heads=2, kv_heads=1), v_dim)

    for dim, v_dim in (192, 128), (20, 77), (64, 256), (128, 64), (512, 24), (40, 300):
        name, is_quick = f"keys of {dim} and values of {v_dim}", dim in (192, 20)
        settings = ({"compiled": True} | _NEW_SHADER if dim == 192 else {}) if is_quick else _GPU_ONLY
        yield _case(f"{name}, decode", lone(2, 150, dim, v_dim), {} if dim == 20 else _GPU_ONLY, causal=True, splits=2)
        arrays = lone(*((70, 90) if is_quick else (300, 420)), dim, v_dim)
        yield _case(f"{name}, gradients", arrays, settings | {"gradients": True}, causal=True)
        arrays = with_values_of(step([1, 40, 0, 1], [150, 70, 9, 1], 64, dim=dim, dtype="bfloat16"), v_dim)
        yield Case("attention_packed", f"pages, {name}", arrays, **_GPU_ONLY)
    name, gradients = "values of another size", dict[str, Any](gradients=True) | _NEW_SHADER
    yield _case(f"{name}, slices of a wide head", lone(9, 16, 24, 300, "float32"), gradients, causal=True)
    arrays = with_values_of(poisoned(qkv(70, 200, 192, "bfloat16"), np.s_[0, -1]), 128)
    yield _case(f"{name}, NaN that only the last query sees", arrays, _GPU_ONLY, causal=True)
    arrays = with_values_of(packed([0, 3, 3, 27], [0, 2, 7, 37], dim=48), 16)
    yield Case("attention_packed", name, arrays | {"causal": True}, **gradients)
    # On Hopper, an older ptxas loses one of this variant's descriptors.
    arrays = with_values_of(packed([0, 200, 270], [0, 200, 270], dim=40, dtype="float32", heads=1), 24)
    yield Case("attention_packed", f"{name}, float32", arrays | {"causal": True}, **gradients | _GPU_ONLY)
    yield _case(f"{name}, no queries", lone(0, 8, 32, 16))


def _real_heads() -> Iterator[Case]:
    """A lone decode over a long cache has many splits, and a batch has few."""
    for model, heads, kv_heads, dim, window in (
        ("Gemma 4", 16, 1, 512, None),
        ("Qwen 3.5", 16, 2, 256, None),
        ("gpt-oss", 64, 8, 64, None),
        ("gpt-oss's window", 64, 8, 64, 128),
    ):
        options = {"causal": True, "window": window, "sinks": normal((heads,), scale=3.0) if dim == 64 else None}
        for name, q_len, lengths in ("a long decode", 1, [8000]), ("decodes", 1, [500, 1, 70]), ("a chunk", 150, [900]):
            arrays = paged(lengths, 64, dim, "bfloat16", kv_heads) | {"kv_len": given(lengths)}
            arrays["q"] = normal((len(lengths), q_len, heads, dim), "bfloat16")
            yield _case(f"the heads of {model}, {name}", arrays, _GPU_ONLY, **options)


def _cpu_blocks() -> Iterator[Case]:
    """A sequence of a few tokens goes as decodes, and a longer one in blocks of 12 to 64 rows."""
    settings: dict[str, Any] = {"backends": ("cpu",)}
    queries = [*range(12), 21, 22, 43]
    lengths = [count + before for count, before in zip(queries, [0, 31, 62, 125, 29] * 3, strict=True)]
    for page, window in (64, None), (48, 33):
        arrays = step(queries, lengths, page, heads=6, window=window, dim=88, dtype="bfloat16", kv_heads=2)
        yield Case("attention_packed", f"every short chunk, pages of {page}", arrays, **settings)
    yield _case("a token of several blocks", qkv(1, 300, heads=70, kv_heads=1), settings, causal=True)
    for q_len in (1, 70):
        arrays = qkv(q_len, 200, batch=2)
        arrays["v"] = arrays["v"].with_value(np.s_[0, 3, 0, 5], INF).with_value(np.s_[1, 190, 1, 7], -INF)
        yield _case(f"infinite values, {q_len} queries", arrays, settings, causal=True)


def _webgpu_decodes() -> Iterator[Case]:
    """The rows of one query mask alike. A GPU takes a short cache a row at a time, and a long one four at a time."""
    arrays = poisoned(qkv(1, 150, 24, "float16", heads=8), np.s_[0, :3], np.s_[0, 141:])
    for rows in (1, 4):
        force = {"webgpu.attention.rows": rows, "webgpu.attention.threads": 32}
        settings = {"force": force, "backends": ("webgpu",), "slow": ("webgpu",) * (rows == 4)}
        ranges = {"kv_start": given([3]), "kv_len": given([141])}
        yield _case(f"one query, {rows} rows to a workgroup", arrays, settings, causal=True, **ranges)
    for page in (16, 8):
        force = {"webgpu.attention.threads": 32}
        arrays = paged([150, 40], page, starts=[100, 0]) | {"q": normal((2, 1, 4, 32), "float16")}
        settings = {"force": force, "backends": ("webgpu",)}
        name = f"one query, pages of {page} in tiles of 16"
        yield _case(name, arrays, settings, causal=True, window=50, kv_len=given([150, 40]))
    lengths = [150, 40, 1, 64, 97]
    arrays = paged(lengths, 64, dim=64, kv_heads=8) | {"q": normal((5, 1, 32, 64), "float16")}
    settings = {"force": {"webgpu.device.is_gpu": True}, "backends": ("webgpu",)}
    yield _case("a batch of short decodes", arrays, settings, causal=True, kv_len=given(lengths))
    for q_len in (1, 2):
        arrays = poisoned(qkv(q_len, 2100, 72, "bfloat16", heads=6), np.s_[0, 2090:])
        settings = {"backends": ("webgpu",), "slow": ("webgpu",)}
        yield _case(f"a long cache, {q_len} queries", arrays, settings, causal=True, kv_len=given([2090]))


def _webgpu_tensor_cores() -> Iterator[Case]:
    """They take 16-bit heads of 64 to 256. Each variant is slow to compile, so most of these share one."""
    settings: dict[str, Any] = {"backends": ("webgpu",)}

    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] = settings, **options: Any) -> Case:
        return _case(f"tensor cores, {name}", arrays, settings, **{"causal": True, "splits": 1} | options)

    def times(arrays: dict[str, Any], name: str, factors: Any) -> dict[str, Any]:
        """A factor for all, or one for each token."""
        return arrays | {
            name: arrays[name].edited(lambda x: np.copyto(x, x * np.reshape(factors, (-1, 1, 1)), "unsafe"))
        }

    plain, is_late = qkv(70, 300, 64, "bfloat16"), np.arange(300) >= 280
    yield case("a window", poisoned(plain, np.s_[0, :131]), window=100)
    yield case("fewer keys than queries", qkv(70, 41, 64, "bfloat16"))
    yield case("row maxima that keep growing", times(plain, "k", np.linspace(1, 40, 300)), scale=-0.2)
    yield case("NaN that only the last query sees", poisoned(plain, np.s_[0, -1]))
    for splits in (1, 3):
        yield case(f"late values past float16, {splits} splits", times(plain, "v", 1 + 1e30 * is_late), splits=splits)
    yield case("values below float16", times(plain, "v", 1e-7))
    yield case("early values below float16", times(plain, "v", 1e-7 + is_late))
    for large, small in "qk", "kq":
        yield case(f"{large} past float16", times(times(plain, large, 2.0**20), small, 2.0**-20))
    yield case("keys below float16, and a large scale", times(plain, "k", 2.0**-22), scale=2.0**19)
    sink = {
        "q": plain["q"].with_value(np.s_[..., 0], 8.0),
        "v": times(plain, "v", 4096.0)["v"].with_value(np.s_[0, 0], 0),
    }
    yield case("probabilities below float16", sink | {"k": plain["k"].with_value(np.s_[0, 0, :, 0], 20.0)})

    mixed = with_values_of(step([1, 40, 0, 19], [150, 170, 9, 19], 16, heads=4, window=100, dim=72), 40)
    mixed |= {name: replace(mixed[name], dtype=FP8) for name in "kv"}
    mixed |= {"softcap": 4.0, "sinks": SINKS, "return_lse": True}
    for name, page in ("fp8 pages", None), ("a skipped page", -1), ("a bad page", 99):
        table = {} if page is None else {"block_table": mixed["block_table"].with_value((1, 5), page)}
        yield Case("attention_packed", f"tensor cores, {name}", mixed | table, faults=page == 99, **settings)

    settings = settings | _NEW_SHADER
    unread = poisoned(qkv(140, 400, 96, batch=2, layout="shifted"), np.s_[0, :5], np.s_[0, 331:], np.s_[1, :70])
    ranges = {"kv_start": given([5, 70]), "kv_len": given([331, 400]), "q_start": given([250, 0])}
    yield case("ranges of shifted inputs", unread, settings, **ranges)
    yield case("not causal", qkv(140, 333, 128, batch=2, heads=7, kv_heads=1), settings, causal=False, splits=2)
    for dim in (128, 256):
        growing = times(qkv(200, 900, dim, "bfloat16"), "k", np.linspace(1, 40, 900))
        yield case(f"row maxima that keep growing, heads of {dim}", growing, settings)


def _fp8_caches() -> Iterator[Case]:
    def fp8(arrays: dict[str, Any]) -> dict[str, Any]:
        return arrays | {name: replace(arrays[name], dtype=FP8) for name in "kv"}

    def pages(q_len: int, lengths: list[int], page: int, dim: int, dtype: str) -> dict[str, Any]:
        q = normal((len(lengths), q_len, 4, dim), dtype)
        return fp8(paged(lengths, page, dim, dtype)) | {"q": q, "kv_len": given(lengths), "causal": True}

    decode = pages(1, [200, 65], 64, 128, "bfloat16")
    yield _case("fp8, a decode", decode, splits=1)
    yield _case("fp8, a split decode", decode, _NEW_SHADER, splits=3)
    yield _case("fp8, a chunk", pages(40, [170], 64, 64, "float16"), _NEW_SHADER)
    yield _case("fp8, a window over small pages", pages(9, [90], 16, 20, "float32"), _NEW_SHADER, window=30)
    yield _case("fp8, wide heads", pages(40, [300], 64, 256, "bfloat16"), _GPU_ONLY)
    dense = fp8(qkv(20, 90, 17, heads=2, kv_heads=1))
    spoilt = {"k": dense["k"].with_value(np.s_[0, 88, 0, 3], NAN), "v": dense["v"].with_value(np.s_[0, 85], NAN)}
    yield _case("fp8, no pages, an odd size, NaN under a soft cap", dense | spoilt, causal=True, softcap=2.0)
    mixed = fp8(step([1, 40, 0, 1], [150, 170, 9, 1], 64, heads=4, dim=128, dtype="bfloat16"))
    yield Case("attention_packed", "fp8, decodes beside a chunk", mixed, compiled=True, **_NEW_SHADER)


def _merges(name: str, outs: Data, lses: Data | None = None, **settings: Any) -> Iterator[Case]:
    lses = lses or normal(outs.shape[:-1], scale=3.0, layout=outs.layout)
    settings = {"gradients": True} | settings
    sums = normal(lses.shape).edited(lambda values: np.copyto(values, 1 + np.abs(values)))
    yield Case("merge_attention", name, {"outs": outs, "lses": lses}, **settings)
    yield Case("merge_partials", name, {"accs": outs, "maxes": lses, "sums": sums}, **settings)


CASES = [
    *_backward_cases(),
    *_packed_cases(),
    *_packed_pages(),
    *_fp8_caches(),
    *_hopper_with_every_option(),
    *_hopper_with_few_options(),
    *_hopper_gradients(56),
    *_hopper_gradients(104),
    *_hopper_gradients(200),
    *_hopper_packed(),
    *_hopper_packed_pages(),
    *_paged_chunks("Hopper, pages", 128, _TRITON_ON_GPU),
    *_paged_chunks("a paged chunk", 32, {}),
    *_for_both_kernels(3),
    *_for_both_kernels(70),
    _case("one query", qkv(1, 1000, 64, "bfloat16", batch=2, heads=8), kv_len=given([1000, 129]), causal=True),
    *_values_of_another_size(),
    *_real_heads(),
    *_cpu_blocks(),
    *_webgpu_decodes(),
    *_webgpu_tensor_cores(),
    _case("a square of several tiles", qkv(330, 330), causal=True, splits=1),
    _case("TMA", qkv(70, 400, 48, batch=2), {"force": {"triton.attention.use_tma": True}}, causal=True),
    _case("no queries", qkv(0, 8)),
    _case("no batch", qkv(4, 8, batch=0)),
    *(case for dtype in KERNEL_FLOATS for case in _merges(dtype, normal((5, 2, 3, 72), dtype), compiled=True)),
    *_merges("many parts", normal((301, 2, 17)), gradients=False),
    *_merges("a step of many parts", normal((70, 3, 40)), gradients=False),
    *_merges("many rows", normal((3, 1100, 8), "float16"), compiled=True),
    # The reference's error sets the tolerance, and over one row's two gradients that is a matter of luck.
    *_merges("one wide vector", normal((2, 1300)), given([4.0, 5.0], "float32"), gradients=False),
    *_merges("wide rows", normal((2, 3, 2100), "float16")),
    *_merges("no parts", normal((0, 3, 8))),
    *_merges("no rows", normal((2, 0, 8))),
    *_merges("transposed", normal((4, 3, 16), "float16", layout="transposed")),
    *_merges("far apart", normal((3, 8)), given([-2000.0, 3000.0, 2999.0], "float32")),
    *_merges("NaN in empty parts", _WITH_NANS, normal((3, 4)).with_value(np.s_[1], -INF).with_value(np.s_[:, 2], -INF)),
    Case(
        "merge_partials",
        "NaN in parts whose sum is 0",
        {
            "accs": _WITH_NANS,
            "maxes": normal((3, 4)).with_value(np.s_[1], NAN).with_value(np.s_[0, 2], INF),
            "sums": given([[1, 2, 0, 4], [0, 0, 0, 0], [4, 3, 0, 1]], "float32"),
        },
        gradients=True,
    ),
]
