"""The inputs that attention's cases share."""

from typing import Any

from tilewright.ops.case import Case, Layout, given, normal

NAN, INF = float("nan"), float("inf")
SINKS = given([0.5, 6.0, -INF, -2.0], "float32")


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


def attention_case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, **options: Any) -> Case:
    return Case("attention", name, arrays | {"return_lse": True} | options, **(settings or {}))


def poisoned(arrays: dict[str, Any], *places: Any) -> dict[str, Any]:
    for place in places:
        arrays = arrays | {name: arrays[name].with_value(place, NAN) for name in "kv"}
    return arrays
