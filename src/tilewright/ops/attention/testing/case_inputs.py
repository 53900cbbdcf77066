"""The inputs that attention's cases share."""

from typing import Any

from tilewright.ops._common.case import Case, Layout, given, normal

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


def packed(
    q_offsets: list[int], kv_offsets: list[int], totals: tuple[int, int] | None = None, **shape: Any
) -> dict[str, Any]:
    queries, keys = totals or (q_offsets[-1], kv_offsets[-1])
    arrays = qkv(queries, keys, heads=shape.pop("heads", 2), kv_heads=1, **shape)
    arrays = {name: normal(x.shape[1:], x.dtype, layout=x.layout) for name, x in arrays.items()}
    bounds = {"max_q_len": 10**12, "max_kv_len": 10**12}
    return arrays | {"q_offsets": given(q_offsets), "kv_offsets": given(kv_offsets)} | bounds


def attention_case(name: str, arrays: dict[str, Any], settings: dict[str, Any] | None = None, **options: Any) -> Case:
    return Case("attention", name, arrays | {"return_lse": True} | options, **(settings or {}))


def poisoned(arrays: dict[str, Any], *places: Any) -> dict[str, Any]:
    for place in places:
        arrays = arrays | {name: arrays[name].with_value(place, NAN) for name in "kv"}
    return arrays
