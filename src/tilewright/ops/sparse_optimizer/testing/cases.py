"""The cases of a table's gradient and update. tests/optim holds the formulas to torch's own optimizers."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, Data, Layout, given, integers, normal
from tilewright.ops.sparse_optimizer.contract import Method, State, Update

_ROWS = 12
_SMALL_CHUNKS = {"triton.segments.chunk": 2}
_LARGE: dict[str, Any] = {"backends": ("triton",), "slow": ("triton",)}
_SKIPPED = given([4, -1, 7, 3, 4, _ROWS, 3, 0])


def _case(op: str, name: str, arguments: dict[str, Any], **case: Any) -> Case:
    return Case(op, name, arguments, **{"backends": ("cpu", "triton"), **case})


def _entries(name: str, ids: Data, width: int, dtype: str, layout: Layout = "contiguous", **case: Any) -> Case:
    gradients = normal((*ids.shape, width), dtype, layout=layout)
    return _case("table_entries", name, {"ids": ids, "gradients": gradients, "rows": _ROWS, "padding_idx": 3}, **case)


def _bags(name: str, ids: Data, bounds: list[int], width: int, dtype: str, is_scaled: bool, **case: Any) -> Case:
    arguments = {"table": normal((_ROWS, width), dtype), "ids": ids, "bounds": given(bounds, "int64")}
    return _case("table_bags", name, arguments | {"scales": normal(ids.shape) if is_scaled else None}, **case)


def _bag_entries(name: str, dtype: str, scales: Data | None) -> Case:
    arguments = {"ids": _SKIPPED, "gradients": normal((3, 40), dtype), "rows": _ROWS, "padding_idx": 3}
    return _case(
        "table_entries", name, arguments | {"bags": given([0, 0, 0, 2, 2, 2, 2, 2], "int64"), "scales": scales}
    )


def _gradient(count: int, width: int, dtype: str, layout: Layout = "contiguous") -> dict[str, Data]:
    """Half of the entries name one row, and the second is blank."""
    ids = integers((count,), 0, _ROWS, "int64").with_value(slice(None, None, 2), 5)
    return {"ids": ids, "values": normal((count, width), dtype, layout=layout).with_value(slice(1, 2), -0.0)}


def _norm(name: str, gradient: dict[str, Data], **case: Any) -> Case:
    return _case("table_norm", name, gradient | {"rows": _ROWS}, **case)


def _state(method: Method, width: int) -> State:
    """As after nine steps."""

    def squares(*shape: int) -> Data:
        return normal(shape).edited(lambda values: np.copyto(values, 0.1 + values**2))

    step = {"step": given(9, "int64")}
    if method == "SparseAdamW":
        return step | {"exp_avg": normal((_ROWS, width)), "exp_avg_sq": squares(_ROWS, width)}
    if method == "RowwiseAdagrad":
        return step | {"sum": squares(_ROWS)}
    return step | {
        "exp_avg_sq": squares(_ROWS),
        "last_step": integers((_ROWS,), 0, 10),
        "last_log_decay": given(np.linspace(-0.3, 0, _ROWS), "float32"),
        "log_decay": given(-0.3, "float32"),
        "log_decay_rest": given(0.0, "float32"),
    }


def _update(name: str, settings: Update, gradient: dict[str, Data], **case: Any) -> Case:
    values = gradient["values"]
    dst = normal((_ROWS, values.shape[1]), values.dtype, layout=values.layout)
    arguments = {"dst": dst, "state": _state(settings.method, dst.shape[1]), **gradient, "settings": settings}
    return _case("table_update", f"{settings.method}, {name}", arguments, **case)


_ADAMW = Update("SparseAdamW", 0.125, 1e-8, 0.75, 0.875, 0.25, noise_key=77, first_row=2**33)
_ADAM = _ADAMW._replace(method="RowwiseAdam", beta1=0.0)
_ADAGRAD = Update("RowwiseAdagrad", given(0.125, "float32"), 1e-8)
_PAST_THE_END = _gradient(3, 5, "float32") | {"ids": given([1, 2, _ROWS], "int64")}

CASES = [
    _bags("scaled", integers((21,), -1, _ROWS), [0, 2, 2, 21], 264, "bfloat16", True, compiled=True),
    _bags("plain sums", integers((40,), -1, _ROWS, "int64"), [0, 39, 40, 40], 5, "float32", False),
    _bags("no ids", given([]), [0, 0], 5, "float16", False, all_zeros=True),
    _bags("an id past the end", given([1, _ROWS]), [0, 1, 2], 5, "float32", False, faults=True),
    _bags("falling bounds", given([1, 2]), [0, 2, 1, 2], 5, "float32", False, faults=True),
    _bags("ids in no bag", given([1, 2, 3]), [0, 1, 2], 5, "float32", False, faults=True),
    _bag_entries("of bags", "float32", None),
    _bag_entries("of scaled bags", "bfloat16", normal((8,))),
    _entries("skipped ids", _SKIPPED, 40, "bfloat16", compiled=True),
    _entries("transposed", _SKIPPED, 5, "float32", "transposed"),
    _entries("every id skipped", given([-1, 3], "int64"), 5, "float16"),
    _entries("no ids", given([]), 5, "float32"),
    _entries("many ids", integers((70_001,), -1, _ROWS), 3, "float16", **_LARGE),
    _norm("a hot row", _gradient(9, 40, "bfloat16"), force=_SMALL_CHUNKS, compiled=True),
    _norm("no entries", _gradient(0, 5, "float32"), all_zeros=True),
    _norm("wide rows", _gradient(2100, 1100, "float32"), **_LARGE),
    _norm("a row past the end", _PAST_THE_END, faults=True),
    _update("bfloat16", _ADAMW, _gradient(4, 264, "bfloat16"), compiled=True),
    _update("transposed", _ADAMW, _gradient(9, 5, "float32", "transposed"), force=_SMALL_CHUNKS),
    _update(
        "rows of several blocks",
        _ADAM,
        _gradient(4, 37, "float16"),
        force={"triton.rowwise.block_n": 16},
        compiled=True,
    ),
    _update("a rate on the device", _ADAGRAD, _gradient(9, 5, "float32")),
    _update("no entries", _ADAM, _gradient(0, 5, "float32")),
    _update("a row past the end", _ADAGRAD, _PAST_THE_END, faults=True),
    *(
        _update(f"a hot row of width {width}", settings, _gradient(2100, width, "bfloat16"), **_LARGE)
        for settings, width in ((_ADAMW, 768), (_ADAM, 4100))
    ),
]
