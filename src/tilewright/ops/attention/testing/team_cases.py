"""Cases for Hopper's prefill kernel, which takes heads of 65 to 256 in 16 bits. No interpreter can run it.

Each variant takes many seconds to compile, so one has every option, and most cases differ only in sizes and data.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, given
from tilewright.ops.attention.testing.case_inputs import INF, NAN, attention_case, packed, poisoned, qkv

_ON_GPU: dict[str, Any] = {"slow": ("triton",), "backends": ("triton",)}
# Each program then takes many blocks in turn.
_TWO_SMS = {"force": {"triton.target.num_sms": 2}}


def _with_every_option() -> Iterator[Case]:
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
        return attention_case(f"teams, {name}", arrays, _ON_GPU | (settings or {}), **ranges, **options)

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


def _with_few_options() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, /, **options: Any) -> Case:
        return attention_case(f"teams, {name}", arrays, _ON_GPU | (settings or {}), **options)

    odd = qkv(330, 400, 77, "bfloat16", heads=2, kv_heads=1)
    yield case("an odd head", odd, {"compiled": True} | _TWO_SMS, causal=True)
    yield case("scale 0", odd, causal=True, scale=0.0)
    yield case("large scores", odd, causal=True, scale=8.0)
    yield case("NaN in one value alone", odd | {"v": odd["v"].with_value(np.s_[0, 300, 0, 5], NAN)}, causal=True)
    yield case("NaN in one key alone", odd | {"k": odd["k"].with_value(np.s_[0, 300], NAN)}, causal=True)
    yield case("left to the plain kernel", odd, {"force": {"triton.attention_teams.enabled": False}}, causal=True)
    for kv in (20, 330):
        yield case(f"not causal, {kv} keys", qkv(200, kv, 256, batch=2, heads=2, layout="swapped"), _TWO_SMS)


def _packed_batches() -> Iterator[Case]:
    def case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None) -> Case:
        return Case("attention_packed", f"teams, {name}", arrays | {"causal": True}, **_ON_GPU, **(settings or {}))

    shape: dict[str, Any] = {"dim": 128, "dtype": "bfloat16", "heads": 1}
    uneven = packed([2, 5, 5, 300, 431], [3, 40, 47, 400, 400], (440, 500), **shape)
    yield case("NaN in rows of no sequence", poisoned(uneven, np.s_[:3], np.s_[400:]), _TWO_SMS)
    for sequences in (30, 31, 200):
        offsets = [length * (length + 1) // 9 for length in range(sequences + 1)]
        yield case(f"{sequences} sequences", packed(offsets, offsets, **shape))
    yield case("offsets that fall", uneven | {"q_offsets": given([2, 300, 5, 300, 431])}, {"faults": True})


def team_cases() -> list[Case]:
    return [*_with_every_option(), *_with_few_options(), *_packed_batches()]
