"""The row ops' cases and workloads."""

from typing import Any

import numpy as np

from tilewright.ops.case import KERNEL_FLOATS, Case, Data, Layout, Workload, given, integers, normal
from tilewright.ops.rows import peers


def _gather(name: str, table: Data, idx: Data | None = None, **settings: Any) -> Case:
    idx = idx or integers((3, 7), -1, table.shape[0])
    return Case("gather_rows", name, {"table": table, "idx": idx}, **settings)


_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed", "expanded")
_TABLE = normal((9, 40), "float16")
_SMALL_BINDINGS = {"webgpu.device.binding_bytes": 2048}

CASES = [
    *(_gather(dtype, normal((11, 1536), dtype), compiled=True) for dtype in KERNEL_FLOATS),
    _gather("int32", integers((11, 12), -(2**31), 2**31)),
    *(_gather(f"width {width}", normal((5, width), "bfloat16")) for width in (1, 2, 7, 12, 129, 4100)),
    *(
        _gather(f"{layout} inputs", normal((9, 40), "float16", 1.0, layout), integers((3, 7), -1, 9, layout=layout))
        for layout in _LAYOUTS
    ),
    _gather("int64 indices", _TABLE, integers((600,), -1, 9, "int64", "strided"), compiled=True),
    _gather("a single index", _TABLE, given(8)),
    _gather("NaN in rows that are not asked for", _TABLE.with_value([0, 8], np.nan), given([-1, 3, -1, 7])),
    _gather("no indices", _TABLE, integers((2, 0), 0, 9)),
    _gather("no columns", normal((4, 0))),
    _gather("an empty table", normal((0, 8)), given([-1, -1])),
    _gather("rows in pieces", normal((9, 203)), force={"triton.gather.block": 64, "webgpu.gather.lanes": 8}),
    _gather("a folded grid", normal((9, 640)), force={"webgpu.device.grid_limit": 3}),
    _gather("arrays that span bindings", normal((19, 200), "bfloat16"), force=_SMALL_BINDINGS),
    _gather("odd rows that span bindings", normal((19, 201), "float16"), force=_SMALL_BINDINGS),
    *(_gather(f"index {bad}", _TABLE, given([0, bad, 8]), faults=True) for bad in (9, -2, 2**31 - 1, -(2**31))),
    _gather("an index into an empty table", normal((0, 8)), given([0]), faults=True),
    _gather("a bad index with no columns", normal((4, 0)), given([4]), faults=True),
]


def _lookup(count: int, rows: int, width: int) -> Workload:
    return Workload(
        "gather_rows",
        f"{count} of {rows}×{width}",
        {"table": normal((rows, width), "bfloat16"), "idx": integers((count,), 0, rows)},
        moved_bytes=count * (width * 2 * 2 + 4),
        peers={"eager": peers.embedding},
    )


WORKLOADS = [_lookup(32768, 128256, 2048), _lookup(262144, 2097152, 128)]
