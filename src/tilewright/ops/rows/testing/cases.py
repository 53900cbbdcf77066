"""The row ops' cases and workloads."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, Workload, given, integers, normal
from tilewright.ops._common.quantized_data import COMMONEST, random_weight, several_formats
from tilewright.ops.rows.testing import baselines
from tilewright.quant.weight import Quantized


def _gather(name: str, table: Data, idx: Data | None = None, **settings: Any) -> Case:
    idx = idx or integers((3, 7), -1, table.shape[0])
    return Case("gather_rows", name, {"table": table, "idx": idx}, **settings)


_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "expanded")
_TABLE = normal((9, 40), "float16")
_LONGS = integers((9, 12), -(2**62), 2**62, "int64")
_SMALL_BINDINGS = {"webgpu.device.binding_bytes": 2048}

_GATHERS = [
    *(_gather(dtype, normal((11, 1536), dtype), compiled=True) for dtype in KERNEL_FLOATS),
    _gather("int32", integers((11, 12), -(2**31), 2**31)),
    *(_gather(f"width {width}", normal((5, width), "bfloat16")) for width in (1, 2, 7, 12, 129, 4100)),
    *(
        _gather(f"{layout} inputs", normal((9, 40), "float16", 1.0, layout), integers((3, 7), -1, 9, layout=layout))
        for layout in _LAYOUTS
    ),
    _gather("int64", _LONGS, backends=("cpu", "triton"), compiled=True),
    _gather("int64 indices", _TABLE, integers((600,), -1, 9, "int64", "strided"), compiled=True),
    _gather("a single index", _TABLE, given(8)),
    _gather("NaN in rows that are not asked for", _TABLE.with_value([0, 8], np.nan), given([-1, 3, -1, 7])),
    _gather("no indices", _TABLE, integers((2, 0), 0, 9)),
    _gather("no columns", normal((4, 0))),
    _gather("an empty table", normal((0, 8)), given([-1, -1]), all_zeros=True),
    _gather("rows of several blocks", normal((9, 203)), force={"triton.gather.block_n": 64, "webgpu.gather.lanes": 8}),
    _gather("a folded grid", normal((9, 640)), force={"webgpu.device.grid_limit": 3}),
    _gather("arrays that span bindings", normal((19, 200), "bfloat16"), force=_SMALL_BINDINGS),
    _gather("odd rows that span bindings", normal((19, 201), "float16"), force=_SMALL_BINDINGS),
    *(_gather(f"index {bad}", _TABLE, given([0, bad, 8]), faults=True) for bad in (9, -2, 2**31 - 1, -(2**31))),
    _gather("an index into an empty table", normal((0, 8)), given([0]), faults=True),
    _gather("a bad index with no columns", normal((4, 0)), given([4]), faults=True),
]


def _quantized(name: str, table: Quantized, idx: Data, **settings: Any) -> Case:
    return Case("gather_rows", f"quantised, {name}", {"table": table, "idx": idx}, **settings)


_MIXED = several_formats(512, (*COMMONEST, "iq2_s", "float16"))
_Q6_K = random_weight("q6_k", (9, 768))
_QUANTIZED_GATHERS = [
    _quantized("nine formats", _MIXED, given(np.arange(_MIXED.shape[0] - 1, -2, -1))),
    _quantized("q6_k", _Q6_K, integers((3, 7), -1, 9), compiled=True),
    _quantized(
        "strided int64 indices", random_weight("q5_1", (9, 96), "float16"), integers((9,), -1, 9, "int64", "strided")
    ),
    _quantized("no indices", _Q6_K, integers((2, 0), 0, 9)),
    *(_quantized(f"index {bad}", _Q6_K, given([0, bad, 8]), faults=True) for bad in (9, -2)),
]


def zipf(count: int, rows: int, dtype: str = "int32") -> Data:
    """Indices with p ∝ 1 / rank. The ranks are spread over the table at random, as hashed ids are."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        weights = 1 / np.arange(1, rows + 1)
        return rng.permutation(rows)[rng.choice(rows, count, p=weights / weights.sum())]

    return Data((count,), dtype, draw)


def distinct(count: int, rows: int, dtype: str = "int32") -> Data:
    return Data((count,), dtype, lambda rng: rng.permutation(rows)[:count])


def _some_of(rows: int, layout: Layout = "contiguous") -> Data:
    """A repeat, a skip, two neighbours and both ends. Few, because Triton's interpreter runs a program for each."""
    return given([[1, -1, 0], [1, rows - 1, 1]], layout=layout)


def _scatter(op: str, name: str, dst: Data, idx: Data | None, src: Data | None, **settings: Any) -> Case:
    """By default the source is like dst in dtype and layout."""
    idx = idx or _some_of(dst.shape[0])
    shape = (*idx.shape, dst.shape[1])
    src = src or normal(shape, dst.dtype, 1.0, dst.layout)
    options: dict[str, Any] = {
        option: settings.pop(option) for option in ("row_map", "atomic", "unique") if option in settings
    }
    return Case(op, name, {"src": src, "idx": idx, "dst": dst, **options}, **settings)


def _add(name: str, dst: Data, idx: Data | None = None, src: Data | None = None, **settings: Any) -> Case:
    return _scatter("scatter_add_rows", name, dst, idx, src, **settings)


def _atomic(name: str, dst: Data, src_dtype: str, **settings: Any) -> Case:
    """On small whole numbers, whose sum is the same in any order."""
    src = integers((2, 7, dst.shape[1]), -8, 9, src_dtype, dst.layout)
    dst = integers(dst.shape, -8, 9, dst.dtype, dst.layout)
    return _add(
        f"atomic, {name}", dst, integers((2, 7), -1, dst.shape[0]), src, atomic=True, force=_AS_MANY, **settings
    )


def _copy(name: str, dst: Data, idx: Data | None = None, src: Data | None = None, **settings: Any) -> Case:
    return _scatter("scatter_copy_rows", name, dst, idx, src, **settings)


def _both(name: str, dst: Data, idx: Data | None = None, src: Data | None = None, **settings: Any) -> list[Case]:
    return [_add(name, dst, idx, src, **settings), _copy(name, dst, idx, src, **settings)]


_WRITABLE_LAYOUTS = [layout for layout in _LAYOUTS if layout != "expanded"]
# Triton then takes the kernels for many indices.
_AS_MANY = {"triton.scatter_few.max_indices": 1}
_CARRIED = _AS_MANY | {"triton.scatter_narrow.max_indices": 0}
_RADIX_SORT = _CARRIED | {"triton.merge_sort.max_indices": 0}
_SHORT_MERGES = _AS_MANY | {"triton.merge_sort.max_list": 32, "triton.merge_sort.ways": 2}
_SHORT_CHUNKS = _CARRIED | {"triton.segments.chunk": 4, "webgpu.segments.chunk": 4, "webgpu.segments.block": 8}
_SHORT_STEPS = {
    "triton.scatter_few.unroll": 4,
    "triton.scatter_few.small_indices": 16,
    "triton.scatter_few.block_n": 128,
}
_SLICED = {"triton.scatter_few.max_segment": 2, "triton.scatter_few.slice_n": 8}
_ROW_MAP = given([8, -1, 0, 8, 3, 1, 2, 2, 7, 5, 0])
_SEVERAL_BLOCKS = {"triton.scatter_add.block_n": 64, "triton.carries.block_n": 128, "webgpu.scatter_add.lanes": 8}

_SCATTERS = [
    *(case for dtype in KERNEL_FLOATS for case in _both(dtype, normal((9, 768), dtype), compiled=True)),
    *(case for width in (1, 7, 12) for case in _both(f"width {width}", normal((9, width), "bfloat16"))),
    *_both("width 4100", normal((4, 4100), "bfloat16"), given([3, 0, 3])),
    *(
        case
        for layout in _WRITABLE_LAYOUTS
        for case in _both(f"{layout} arrays", replace(_TABLE, layout=layout), _some_of(9, layout))
    ),
    *_both("expanded indices", _TABLE, given([4] * 3, layout="expanded")),
    *_both("an expanded source", _TABLE, given([1, 4, 1]), normal((3, 40), "float16", layout="expanded")),
    *_both("int64 indices", _TABLE, integers((300,), -1, 9, "int64", "strided"), force=_AS_MANY, compiled=True),
    *_both("a single index", _TABLE, given(8)),
    *_both("NaN in skipped rows", _TABLE, given([-1, 3, -1, 3]), normal((4, 40), "float16").with_value([0, 2], np.nan)),
    *_both("no indices", _TABLE, integers((2, 0), 0, 9)),
    *_both("no columns", normal((4, 0))),
    *_both("an empty table", normal((0, 8)), given([-1, -1])),
    *_both("a folded grid", normal((9, 640)), integers((2, 7), -1, 9), force={"webgpu.device.grid_limit": 3}),
    *_both("odd rows that span bindings", normal((9, 133), "float16"), integers((2, 7), -1, 9), force=_SMALL_BINDINGS),
    *(case for bad in (9, -2, -(2**31)) for case in _both(f"index {bad}", _TABLE, given([0, bad, 8]), faults=True)),
    *_both("a bad index with no columns", normal((4, 0)), given([4]), faults=True),
    _add("float32 into bfloat16", normal((9, 40), "bfloat16"), None, normal((2, 3, 40))),
    _add("float16 into float32", normal((9, 40)), None, normal((2, 3, 40), "float16")),
    _add("hot rows", normal((9, 64), "float16"), zipf(150, 9), force=_SHORT_CHUNKS),
    _add("hot rows of several blocks", normal((3, 203), "float16"), zipf(50, 3), force=_SHORT_CHUNKS | _SEVERAL_BLOCKS),
    _add("a row past a group of chunks", normal((2, 8), "float16"), zipf(1700, 2), force=_RADIX_SORT, compiled=True),
    _add("a wide hot row", normal((2, 768), "float16"), given([1] * 33), force=_AS_MANY, compiled=True),
    _add("few hot rows", normal((3, 203), "float16"), zipf(23, 3), force=_SHORT_STEPS),
    _add("narrow hot rows", normal((3, 19), "float16"), zipf(80, 3).with_value([3, 40], -1), force=_SHORT_MERGES),
    _add("a row in slices", normal((2, 35), "bfloat16", layout="strided"), given([1] * 5 + [0]), force=_SLICED),
    *(
        case
        for rows in (255, 256, 65537)
        for case in _both(
            f"{rows} rows",
            normal((rows, 2)),
            zipf(300, rows).with_value(1, -1).with_value(9, rows - 1),
            backends=("cpu",),
        )
    ),
    *_both("wide strided rows", normal((3, 2050), layout="strided"), zipf(20, 3), backends=("cpu",)),
    _add("row_map", _TABLE, given([0, 3, -1, 1, 6, 7, 10, 2, 9, 0]), row_map=_ROW_MAP, compiled=True),
    _add("a strided int64 row_map", _TABLE, row_map=integers((9,), -1, 9, "int64", "strided")),
    _add("a bad entry of row_map that is not used", _TABLE, given([0, 2]), row_map=given([1, 99, 1])),
    _add("an index past row_map", _TABLE, given([0, 3]), row_map=given([1, 2, 3]), faults=True),
    _add("index -2 into row_map", _TABLE, given([0, -2]), row_map=given([1, 2, 3]), faults=True),
    *(_add(f"row_map entry {bad}", _TABLE, given([0, 1]), row_map=given([1, bad]), faults=True) for bad in (9, -2)),
    *(_atomic(dtype, normal((9, 768), dtype), dtype, compiled=True) for dtype in KERNEL_FLOATS),
    _atomic("float32 into odd float16 rows", normal((9, 7), "float16", layout="shifted"), "float32", compiled=True),
    *(_atomic(f"width {width}", normal((8, width), "float16"), "float16", compiled=True) for width in (1, 131)),
    _atomic("transposed arrays", replace(_TABLE, layout="transposed"), "bfloat16"),
    _atomic("row_map", _TABLE, "float16", row_map=_ROW_MAP),
    _add("atomic, index 9", _TABLE, given([0, 9]), atomic=True, faults=True, force=_AS_MANY),
    _copy("int32", integers((9, 12), -(2**31), 2**31), None, integers((2, 3, 12), -(2**31), 2**31)),
    _copy("int64", _LONGS, None, integers((2, 3, 12), -(2**62), 2**62, "int64"), backends=("cpu", "triton")),
    _copy("unique", normal((19, 768), "float16"), distinct(17, 19), unique=True, compiled=True),
    _copy("unique odd rows", normal((19, 3), "float16"), distinct(17, 19).with_value([2, 5], -1), unique=True),
    _copy("unique, index 9", _TABLE, given([0, 9]), unique=True, faults=True),
    _copy(
        "last writers that span bindings", normal((700, 1), "float16"), zipf(300, 700), force=_SMALL_BINDINGS | _AS_MANY
    ),
]

_BOTH_WAYS = ("bfloat16", "width 7", "padded arrays", "transposed arrays", "NaN in skipped rows", "row_map", "index 9")

CASES = [
    *_GATHERS,
    *_QUANTIZED_GATHERS,
    *_SCATTERS,
    *(
        replace(case, name=f"{case.name}, as many", force=_AS_MANY, backends=("triton",))
        for case in _SCATTERS
        if case.name in _BOTH_WAYS
    ),
]


def _lookup(count: int, rows: int, width: int) -> Workload:
    return Workload(
        "gather_rows",
        f"gather, {count} of {rows}×{width}",
        {"table": normal((rows, width), "bfloat16"), "idx": integers((count,), 0, rows)},
        moved_bytes=count * (width * 2 * 2 + 4),
        baselines={"eager": baselines.embedding},
    )


_COUNT, _ROWS, _WIDTH = 98304, 393216, 768


def _timed_scatter(op: str, name: str, idx: Data, rows_moved: int, others: dict[str, Any], **options: bool) -> Workload:
    return Workload(
        op,
        f"{op.removesuffix('_rows').replace('_', '-')}, {_COUNT}×{_WIDTH} into {_ROWS}, {name}",
        {"src": normal((_COUNT, _WIDTH), "float16"), "idx": idx, "dst": normal((_ROWS, _WIDTH), "float16"), **options},
        moved_bytes=rows_moved * _WIDTH * 2 + _COUNT * 8,
        baselines=others,
    )


def _timed_adds(name: str, idx: Data, chances: np.ndarray) -> list[Workload]:
    # Each row of dst that is named is read once and written once. This is how many of them to expect.
    rows_moved = _COUNT + 2 * round(np.sum(1 - (1 - chances / chances.sum()) ** _COUNT))
    atomic = {"index_add_": baselines.index_add}
    exact = atomic | {"deterministic": baselines.deterministic_index_add}
    return [
        _timed_scatter("scatter_add_rows", name, idx, rows_moved, exact),
        _timed_scatter("scatter_add_rows", f"{name}, atomic", idx, rows_moved, atomic, atomic=True),
    ]


def _timed_copy(name: str, *, unique: bool) -> Workload:
    idx = distinct(_COUNT, _ROWS, "int64")
    return _timed_scatter(
        "scatter_copy_rows", name, idx, 2 * _COUNT, {"index_copy_": baselines.index_copy}, unique=unique
    )


WORKLOADS = [
    _lookup(32768, 128256, 2048),
    _lookup(262144, 2097152, 128),
    *_timed_adds("uniform", integers((_COUNT,), 0, _ROWS, "int64"), np.ones(_ROWS)),
    *_timed_adds("Zipf", zipf(_COUNT, _ROWS, "int64"), 1 / np.arange(1, _ROWS + 1)),
    _timed_copy("distinct, unique", unique=True),
    _timed_copy("distinct", unique=False),
]
