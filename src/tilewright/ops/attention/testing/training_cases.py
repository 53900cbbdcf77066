"""Cases of attention's backward pass, and of its packed form."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, given
from tilewright.ops.attention.testing.case_inputs import NAN, SINKS, attention_case, packed, poisoned, qkv

_GPU_ONLY = {"slow": ("triton", "webgpu")}
# A software driver takes seconds to compile each variant of a shader.
_NEW_SHADER = {"slow": ("webgpu",)}
_ONE_SHARE = {"triton.attention_shares.shares": 1}
_COHORTS = {"triton.attention_dq.cohort_heads": 2, "triton.attention_dk.cohort_heads": 3}
_HOPPER_PATHS = {
    **{f"triton.attention{kernel}.descriptors": True for kernel in ("", "_dq", "_dk")},
    **{f"triton.attention{kernel}.held": 1 for kernel in ("", "_dq", "_dk")},
    **_ONE_SHARE,
    "triton.attention_dk.apart": True,
}


def backward_cases() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        settings = {"gradients": True, "backends": ("triton",)} | (settings or {})
        return attention_case(f"gradients, {name}", arrays, settings, **options)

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
    yield case("seven heads to a KV head", qkv(10, 20, heads=14), {"force": _ONE_SHARE}, causal=True)
    yield case("cohorts of items", qkv(2, 70, batch=3, heads=1, kv_heads=1), {"force": _COHORTS})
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
        yield case(f"no {name}", arrays)
    for layout in ("shifted", "padded", "strided", "swapped", "expanded"):
        arrays = qkv(5, 20, batch=2, heads=2, layout=layout)
        yield case(f"{layout} inputs", arrays, None if layout in ("swapped", "expanded") else _GPU_ONLY, causal=True)


def packed_cases() -> Iterator[Case]:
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
