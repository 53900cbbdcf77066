"""gather_rows' cases with a quantised table."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, Data, given, integers
from tilewright.ops._common.quantized_data import every_format, random_weight
from tilewright.quant.weight import Quantized


def _gather(name: str, table: Quantized, idx: Data, **settings: Any) -> Case:
    return Case("gather_rows", f"quantised, {name}", {"table": table, "idx": idx}, **settings)


_EVERY_FORMAT = every_format(512)
_TABLE = random_weight("q6_k", (9, 768))
QUANTIZED_GATHERS = [
    _gather("every format", _EVERY_FORMAT, given(np.arange(_EVERY_FORMAT.shape[0] - 1, -2, -1))),
    _gather("q6_k", _TABLE, integers((3, 7), -1, 9), compiled=True),
    _gather(
        "strided int64 indices", random_weight("q5_1", (9, 96), "float16"), integers((9,), -1, 9, "int64", "strided")
    ),
    _gather("no indices", _TABLE, integers((2, 0), 0, 9)),
    *(_gather(f"index {bad}", _TABLE, given([0, bad, 8]), faults=True) for bad in (9, -2)),
]
