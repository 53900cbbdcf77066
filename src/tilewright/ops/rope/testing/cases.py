"""The cases and workloads of `rope`, `write_kv`, `rope_and_cache` and `rope_and_attend`."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, Workload, given, integers, normal
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rope.contract import Fusions, Scoring
from tilewright.ops.rope.testing import baselines
from tilewright.spec import Shape

Arguments = dict[str, Any]


def frequencies(pairs: int, layout: Layout = "contiguous") -> Data:
    return replace(given(500000.0 ** -(np.arange(pairs) / max(pairs, 1)), "float32", layout), differentiable=False)


def distinct(shape: Shape, limit: int, dtype: str = "int32", layout: Layout = "contiguous") -> Data:
    """Indices in `-1 <= index < limit`, with none repeated."""
    return Data(shape, dtype, lambda rng: rng.choice(limit + 1, shape, replace=False) - 1, layout)


def _rope(shape: Shape, pairs: int, dtype: str = "float32", layout: Layout = "contiguous", **changes: Any) -> Arguments:
    return {
        "x": normal(shape, dtype, layout=layout),
        "positions": integers(shape[:2], -1, 131072, layout=layout),
        "inv_freq": frequencies(pairs, layout),
    } | changes


def _slots(shape: Shape, dtype: str, layout: Layout, page_size: int | None) -> Arguments:
    """Caches for k and v of `shape`, and where each token goes."""
    batch, length, *head = shape
    capacity = batch * length + 3
    layout = "contiguous" if layout == "expanded" else layout
    cache = normal((batch, capacity, *head), dtype, layout=layout)
    arguments = {"positions": distinct((batch, length), capacity, layout=layout)}
    if page_size is not None:
        pages = -(-capacity // page_size)
        cache = normal((batch * pages + 1, page_size, *head), dtype, layout=layout)
        arguments["block_table"] = distinct((batch, pages), batch * pages + 1, layout=layout)
    return arguments | {"k_cache": cache, "v_cache": cache}


def _write(
    shape: Shape, dtype: str = "float32", layout: Layout = "contiguous", page_size: int | None = None, **changes: Any
) -> Arguments:
    heads = normal(shape, dtype, layout=layout)
    return {"k": heads, "v": heads} | _slots(shape, dtype, layout, page_size) | changes


def fused(
    shape: Shape,
    pairs: int,
    dtype: str = "float32",
    layout: Layout = "contiguous",
    page_size: int | None = None,
    **changes: Any,
) -> Arguments:
    """`shape` is (batch, length, heads, kv_heads, dim)."""
    batch, length, heads, kv_heads, dim = shape
    weight = normal((dim,), dtype, layout=layout)
    arguments = {
        "qkv": normal(
            (batch, length, (heads + (1 if changes.get("k_eq_v") else 2) * kv_heads) * dim), dtype, layout=layout
        ),
        "inv_freq": frequencies(pairs, layout),
        "q_norm": Norm(weight, 1e-6, 1.0),
        "k_norm": Norm(weight, 0.25),
    }
    return arguments | _slots((batch, length, kv_heads, dim), dtype, layout, page_size) | changes


def _by_slot(arguments: Arguments, slots: Data | None = None) -> Arguments:
    """The same paged call, with slots in place of its table, and positions that address nothing."""
    shape, (pool, page_size) = arguments["positions"].shape, arguments["k_cache"].shape[:2]
    slots = slots or distinct(shape, pool * page_size, layout=arguments["positions"].layout)
    return arguments | {"block_table": None, "slots": slots, "positions": integers(shape, -9, 131072)}


def _rope_case(name: str, arguments: Arguments, **settings: Any) -> Case:
    return Case("rope", name, arguments, gradients=True, **settings)


def _write_case(name: str, arguments: Arguments, **settings: Any) -> Case:
    return Case("write_kv", name, arguments, **settings)


def _fused_case(name: str, arguments: Arguments, **settings: Any) -> Case:
    return Case("rope_and_cache", name, arguments, **settings)


_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "swapped", "expanded")
_STYLES = {"halves": False, "interleaved": True}
_DIMS_AND_PAIRS = ((1, 0), (2, 1), (7, 3), (24, 4), (40, 8), (80, 40), (96, 12), (256, 32), (2048, 1024))
_NO_NORMS: Arguments = {"q_norm": None, "k_norm": None}
_SMALL = (2, 3, 2, 16)
_SMALL_FUSED = (2, 3, 4, 2, 16)
_RAGGED = {"triton.rope.block_h": 3, "triton.rope.block_m": 4, "webgpu.rope.block_h": 4}
_SMALL_BINDINGS = {"webgpu.device.binding_bytes": 2048}
_INT64: Arguments = {"positions": distinct((2, 3), 9, "int64"), "block_table": distinct((2, 3), 7, "int64")}
_BAD_SLOTS: dict[str, Arguments] = {
    **{f"position {bad}": {"positions": given([0, bad, 2])} for bad in (9, -2, 2**31 - 1)},
    "a position past the table": {"page_size": 4, "positions": given([0, 12, 2])},
    **{
        f"page {bad}": {"page_size": 4, "positions": given([0, 5, 9]), "block_table": given([[0, 1, 2], [3, bad, 5]])}
        for bad in (7, -2, 2**30)
    },
}
_EDGE_SLOTS = given([[27, -1, 0], [4, 3, -1]], "int64")
_NO_SLOTS = normal((2, 0, 2, 16))

CASES = [
    *(_rope_case(dtype, _rope((2, 19, 4, 64), 32, dtype), compiled=dtype == "bfloat16") for dtype in KERNEL_FLOATS),
    *(
        _rope_case(
            f"{style}, {pairs} pairs of {dim}",
            _rope((1, 3, 3, dim), pairs, "float16", interleaved=interleaved, scale=1.3),
            compiled=dim == 96 and interleaved,
        )
        for style, interleaved in _STYLES.items()
        for dim, pairs in _DIMS_AND_PAIRS
    ),
    *(_rope_case(f"{layout} inputs", _rope(_SMALL, 8, "bfloat16", layout)) for layout in _LAYOUTS),
    _rope_case("shared int64 positions", _rope(_SMALL, 8, positions=integers((3,), 0, 99, "int64", "strided"))),
    _rope_case("far positions", _rope((1, 5, 1, 64), 32, positions=given([0, 131071, 2**24 + 1, 10**8, -70000]))),
    _rope_case("a norm", _rope(_SMALL, 6, "bfloat16", norm=Norm(normal((16,), "bfloat16"), 0.25, 1.0))),
    Case(
        "rope",
        "a norm, no gradients",
        _rope((2, 19, 4, 256), 128, "bfloat16", norm=Norm(normal((256,)))),
        compiled=True,
    ),
    _rope_case("a norm, no tokens", _rope((2, 0, 2, 16), 8, norm=Norm(None))),
    _rope_case("ragged tiles", _rope((3, 3, 9, 16), 8), force=_RAGGED),
    _rope_case("no tokens", _rope((2, 0, 2, 16), 8)),
    _rope_case("no heads", _rope((2, 3, 0, 16), 8)),
    _rope_case("no channels", _rope((2, 3, 2, 0), 0)),
    *(_write_case(dtype, _write((2, 19, 4, 64), dtype), compiled=dtype == "bfloat16") for dtype in KERNEL_FLOATS),
    *(_write_case(f"dim {dim}", _write((2, 3, 3, dim), "float16")) for dim in (1, 7, 24, 2048)),
    *(_write_case(f"{layout} inputs", _write(_SMALL, "float16", layout, page_size=2)) for layout in _LAYOUTS),
    _write_case("paged, int64", _write(_SMALL, page_size=4, **_INT64), compiled=True),
    _write_case(
        "mixed dtypes and layouts",
        _write(_SMALL, v=normal(_SMALL, "float16", 1.0, "swapped"), k_cache=normal((2, 9, 2, 16), "bfloat16")),
    ),
    _write_case("shared positions, one skipped", _write(_SMALL, positions=given([8, -1, 0]))),
    _write_case(
        "NaN in a skipped token",
        _write(_SMALL, k=normal(_SMALL).with_value((slice(None), 1), np.nan), positions=given([3, -1, 4])),
    ),
    _write_case(
        "a ring, an unmapped page and a bad one unused",
        _write(_SMALL, page_size=4, positions=given([7, 8, 9]), block_table=given([[0, 1, 0], [99, -1, 6]])),
    ),
    _write_case("slots alone", _by_slot(_write(_SMALL, page_size=4), _EDGE_SLOTS) | {"positions": None}),
    _write_case("strided slots, ragged tiles", _by_slot(_write((3, 3, 9, 16), "float16", "strided", 5)), force=_RAGGED),
    _write_case("ragged tiles", _write((3, 3, 9, 16)), force=_RAGGED),
    _write_case("no tokens", _write((2, 0, 2, 16))),
    _write_case("no slots", _write(_SMALL, k_cache=_NO_SLOTS, v_cache=_NO_SLOTS, positions=given([-1] * 3))),
    *(_write_case(name, _write(_SMALL, **bad), faults=True) for name, bad in _BAD_SLOTS.items()),
    _write_case("pages of no slots", _write(_SMALL, page_size=4, k_cache=_NO_SLOTS, v_cache=_NO_SLOTS), faults=True),
    *(
        _fused_case(f"prefill, {dtype}", fused((2, 17, 8, 4, 128), 64, dtype), compiled=dtype == "bfloat16")
        for dtype in KERNEL_FLOATS
    ),
    _fused_case("decode, paged", fused((2, 1, 4, 2, 128), 64, "bfloat16", page_size=2), compiled=True),
    _fused_case(
        "decode, no norms", fused((1, 1, 9, 3, 64), 32, "float16", positions=given([2]), **_NO_NORMS), compiled=True
    ),
    *(
        _fused_case(
            f"{style}, {pairs} pairs of {dim}",
            fused((1, 3, 2, 1, dim), pairs, "float16", interleaved=interleaved, scale=0.8),
            compiled=dim == 40 and interleaved,
        )
        for style, interleaved in _STYLES.items()
        for dim, pairs in _DIMS_AND_PAIRS
    ),
    *(_fused_case(f"{layout} inputs", fused(_SMALL_FUSED, 8, "bfloat16", layout, 2)) for layout in _LAYOUTS),
    _fused_case("only a q norm, with no weight", fused(_SMALL_FUSED, 8, q_norm=Norm(None, 0.5, 1.0), k_norm=None)),
    _fused_case("only a k norm", fused(_SMALL_FUSED, 8, "float16", q_norm=None, k_norm=Norm(normal((16,)), 0))),
    _fused_case("only a v norm", fused(_SMALL_FUSED, 6, **_NO_NORMS, v_norm=Norm(normal((16,)), 0.5, 1.0))),
    _fused_case("k_eq_v, no norms", fused((2, 3, 3, 2, 7), 3, "float16", "shifted", k_eq_v=True, **_NO_NORMS)),
    *(
        _fused_case(
            f"k_eq_v, three norms, {length} tokens",
            fused((1, length, 4, 2, 512), 256, "bfloat16", page_size=16, k_eq_v=True, v_norm=Norm(None)),
            compiled=True,
        )
        for length in (1, 35)
    ),
    _fused_case("float32 into 16-bit caches", fused(_SMALL_FUSED, 8, "float16", qkv=normal((2, 3, 128)))),
    _fused_case("bfloat16 into float32 caches", fused(_SMALL_FUSED, 8, qkv=normal((2, 3, 128), "bfloat16"))),
    _fused_case("int64 indices", fused(_SMALL_FUSED, 8, page_size=4, **_INT64)),
    _fused_case("a skipped token", fused(_SMALL_FUSED, 8, positions=given([8, -1, 0]))),
    _fused_case("slots", _by_slot(fused((1, 37, 4, 2, 128), 64, "bfloat16", page_size=16)), compiled=True),
    _fused_case("skipped slots", _by_slot(fused(_SMALL_FUSED, 8, page_size=4), _EDGE_SLOTS)),
    *(
        Case(op, f"slot {bad}", _by_slot(arguments, _EDGE_SLOTS.with_value((1, 1), bad)), faults=True)
        for op, arguments in (
            ("write_kv", _write(_SMALL, page_size=4)),
            ("rope_and_cache", fused(_SMALL_FUSED, 8, page_size=4)),
        )
        for bad in (28, -2, 2**31 - 1)
    ),
    _fused_case("ragged tiles", fused((3, 3, 9, 3, 16), 8), force=_RAGGED),
    _fused_case("a folded grid", fused((1, 23, 2, 1, 16), 8), force={"webgpu.device.grid_limit": 3}),
    _fused_case("arrays that span bindings", fused((2, 5, 4, 2, 32), 16, "float16"), force=_SMALL_BINDINGS),
    _fused_case("odd heads that span bindings", fused((2, 5, 4, 2, 31), 15, "float16"), force=_SMALL_BINDINGS),
    _fused_case("no sequences", fused((0, 3, 4, 2, 16), 8)),
    *(_fused_case(name, fused(_SMALL_FUSED, 8, **bad), faults=True) for name, bad in _BAD_SLOTS.items()),
]


def _step(
    name: str,
    shape: Shape,
    lengths: list[int],
    pages: int = 4,
    dtype: str = "bfloat16",
    *,
    new: list[int] | None = None,
    page_size: int = 64,
    pairs: int | None = None,
    fusions: Fusions = Fusions(),  # noqa: B008
    scoring: Scoring = Scoring(),  # noqa: B008
    changes: Arguments | None = None,
    **settings: Any,
) -> Case:
    """`shape` is (length, heads, kv_heads, dim). Each sequence has so many `new` tokens, after its padding."""
    (length, heads, kv_heads, dim), batch = shape, len(lengths)
    ends, before = np.array(lengths)[:, None], np.arange(length, 0, -1)
    cache = normal((batch * pages, page_size, kv_heads, dim), dtype)
    arguments = {
        "qkv": normal((batch, length, (heads + (1 if fusions.k_eq_v else 2) * kv_heads) * dim), dtype),
        "positions": given(np.where(before <= np.array(new or [length])[:, None], ends - before, -1)),
        "inv_freq": frequencies(pairs or dim // 2),
        "k_cache": cache,
        "v_cache": cache,
        "block_table": given(np.arange(batch * pages)[::-1].reshape(batch, pages)),
        "kv_len": given(lengths),
        "fusions": fusions,
        "scoring": scoring,
    }
    # Only Hopper has a kernel of its own, and for one token, WebGPU.
    settings = {"backends": ("triton", "webgpu") if length == 1 else ("triton",), "slow": ("triton",)} | settings
    return Case("rope_and_attend", name, arguments | (changes or {}), precision=dtype, **settings)


def _head_norm(dim: int) -> Norm:
    return Norm(normal((dim,), "bfloat16", 0.3), 1e-6, 1.0)


_EARLY = {"triton.pdl.is_early": True}
_DECODE, _DRAFT, _ONE = (1, 8, 2, 128), (4, 6, 2, 64), (1, 6, 2, 64)
_UNWRITTEN = (
    normal((4, 64, 2, 64), "bfloat16").with_value((slice(0, 3),), np.nan).with_value((3, slice(36, None)), np.nan)
)
_OUT_OF_PLACE: dict[str, Arguments] = {
    "kv_len past the table": {"kv_len": given([257])},
    "a negative kv_len": {"kv_len": given([-1])},
    "a position past the table": {"positions": given([[96, 97, 98, 256]])},
    "a bad page in the past": {"block_table": given([[4, 1, 2, 3]])},
    "a bad page for the new tokens": {"block_table": given([[0, -2, 2, 3]])},
}
CASES += [
    _step(
        "a small step", (2, 4, 2, 64), [9, 1], 2, new=[2, 1], page_size=8,
        backends=("cpu", "triton", "webgpu"), slow=(), compiled=True,
    ),
    _step("decodes, one of them padding", _DECODE, [256, 1, 0, 131], new=[1, 1, 0, 1], force=_EARLY),
    _step("padded drafts", _DRAFT, [4, 2, 66, 255], new=[4, 2, 3, 1], force=_EARLY),
    _step("splits", _DECODE, [1000, 129, 5], 16, force=_EARLY),
    _step("drafts in splits, float16", (8, 5, 1, 64), [515, 130], 9, "float16", new=[8, 5]),
    _step(
        "every option", (3, 4, 2, 128), [120, 40, 3], 7, page_size=24, pairs=40,
        fusions=Fusions(_head_norm(128), _head_norm(128), _head_norm(128), k_eq_v=True, scale=1.2),
        scoring=Scoring(window=70, softcap=5.0, scale=0.1, sinks=normal((4,))),
    ),
    _step(
        "a window in splits, sinks, and a page given back", (2, 16, 2, 128), [700], 12,
        fusions=Fusions(_head_norm(128), _head_norm(128)), scoring=Scoring(300, sinks=normal((16,), "bfloat16", 3.0)),
        changes={"block_table": given([[-1, 99, 2, 3, 4, 5, 6, -1, 8, 9, 10, -1]], "int64")}, force=_EARLY,
    ),
    _step("NaN in unwritten slots", _DRAFT, [40], changes={"k_cache": _UNWRITTEN, "v_cache": _UNWRITTEN}),
    _step(
        "NaN in the last token", _DRAFT, [40],
        changes={"qkv": normal((1, 4, 640), "bfloat16").with_value((0, 3), np.nan)},
    ),
    _step("one token, no merge", (1, 8, 2, 64), [200, 64, 65], compiled=True),
    _step(
        "one token, every option", (1, 4, 2, 96), [120, 40, 1], 7, "float16", page_size=24, pairs=40,
        fusions=Fusions(_head_norm(96), _head_norm(96), _head_norm(96), k_eq_v=True, scale=1.2),
        scoring=Scoring(window=70, softcap=5.0, scale=0.1, sinks=normal((4,))),
    ),
    *(
        _step(
            f"one token, a window in splits, and pages given back, {dtype}", (1, 2, 1, 256), [700], 12, dtype,
            fusions=Fusions(k_norm=Norm(None)), scoring=Scoring(300, sinks=normal((2,), "float32", 3.0)),
            changes={"block_table": given([[-1, 99, 2, 3, 4, 5, 6, -1, 8, 9, 10, -1]])}, backends=backends,
        )
        # Hopper's kernel takes no float32, and on an H200 the separate ones put one value 14% past this tolerance.
        for dtype, backends in (("bfloat16", ("triton", "webgpu")), ("float32", ("webgpu",)))
    ),
    _step("one token, NaN in unwritten slots", _ONE, [37], changes={"k_cache": _UNWRITTEN, "v_cache": _UNWRITTEN}),
    _step(
        "one token, NaN with no page", _ONE, [65],
        changes={"qkv": normal((1, 1, 640), "bfloat16").with_value((0, 0, slice(384, None)), np.nan)}
        | {"block_table": given([[0, -1, 2, 3]])},
    ),
    *(
        _step(f"one token, {name}", _ONE, [100], changes=changes, faults=True)
        for name, changes in (_OUT_OF_PLACE | {"a position past the table": {"positions": given([[256]])}}).items()
    ),
    _step("too many keys for one launch", _DECODE, [20000], 320, backends=("triton",)),
    *(_step(name, _DRAFT, [100], changes=changes, faults=True) for name, changes in _OUT_OF_PLACE.items()),
]  # fmt: skip


def _layer(length: int, heads: int, kv_heads: int, dim: int) -> Workload:
    qkv = normal((1, length, (heads + 2 * kv_heads) * dim), "bfloat16")
    cache = normal((1, max(length, 2048), kv_heads, dim), "bfloat16")
    positions = given(np.arange(cache.shape[1])[-length:])
    return Workload(
        "rope_and_cache",
        f"{length} tokens, {heads}+{kv_heads}+{kv_heads} heads of {dim}",
        {"qkv": qkv, "positions": positions, "inv_freq": frequencies(dim // 2), "k_cache": cache, "v_cache": cache},
        moved_bytes=length * qkv.shape[2] * 2 * 2,
        baselines={"eager": baselines.eager, "compiled": baselines.compiled},
    )


WORKLOADS = [_layer(1, 32, 8, 64), _layer(2048, 32, 8, 64), _layer(16384, 32, 8, 128)]
