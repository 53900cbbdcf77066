"""The fused loss's cases and workloads."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Layout, Workload, given, integers, normal
from tilewright.ops._common.quantized_data import mixed_weight, random_weight
from tilewright.ops.cross_entropy.contract import OP
from tilewright.ops.cross_entropy.testing import baselines
from tilewright.spec import Shape


def _layer(
    rows: Shape, vocabulary: int, dtype: str = "float32", layout: Layout = "contiguous", width: int = 24, **changes: Any
) -> dict[str, Any]:
    return {
        "x": normal((*rows, width), dtype, layout=layout),
        "weight": normal((vocabulary, width), dtype, 0.4, layout),
        "labels": integers(rows, 0, vocabulary, "int64", layout),
    } | changes


def _every_option(dtype: str, reduction: str, layout: Layout = "contiguous") -> dict[str, Any]:
    labels = given([[4, -100, 76], [0, -1, 33]], "int64", layout)
    options = {"labels": labels, "softcap": 3.0, "logit_scale": 0.7, "reduction": reduction}
    return _layer((2, 3), 77, dtype, layout, bias=normal((77,), dtype, layout=layout)) | options


def _case(name: str, arguments: dict[str, Any], **settings: Any) -> Case:
    # dlogits are rounded to the operands' dtype for the GEMMs.
    settings = {"gradients": True, "precision": arguments["x"].dtype} | settings
    return Case(OP, name, arguments, backends=("cpu", "triton"), **settings)


_SMALL_CHUNKS = {"triton.cross_entropy.block": 32, "triton.cross_entropy_chunks.rows": 4}
_LAYOUTS: tuple[Layout, ...] = ("shifted", "padded", "strided", "transposed")
_SKIPPED_NAN = {"x": normal((3, 24)).with_value(1, np.nan), "labels": given([5, -100, 8])}
_FUSED = {"triton.cross_entropy_gemm.enabled": True}
_SMALL_TILES = _FUSED | {f"triton.cross_entropy_gemm.{name}": 64 for name in ("block_m", "block_n")}
_SMALL_TILES |= {"triton.cross_entropy_gemm.group_m": 2}


def _in_the_gemm() -> list[Case]:
    """The softmax as the GEMM's epilogue."""
    options = _every_option("bfloat16", "none") | {"bias": None, "softcap": None}
    large = normal((5, 24), "bfloat16", 40.0)
    skipped = {"x": normal((3, 24), "bfloat16").with_value(1, np.nan), "labels": given([5, 2, 8]), "ignore_index": 2}
    return [
        _case("in the GEMM, every option", options, force=_FUSED, compiled=True),
        _case("in the GEMM, no gradients", options, force=_FUSED, gradients=False),
        _case(
            "in the GEMM, many tiles", _layer((150,), 203, "bfloat16", width=72, reduction="sum"), force=_SMALL_TILES
        ),
        _case("in the GEMM, losses of hundreds", _layer((5,), 512, "bfloat16", x=large), force=_FUSED),
        _case("in the GEMM, NaN in a skipped row", _layer((3,), 9, "bfloat16") | skipped, force=_FUSED),
        *(
            _case(
                f"in the GEMM, label {label}",
                _layer((2,), 9, "bfloat16", labels=given([3, label], "int64")),
                force=_FUSED,
                gradients=False,
                faults=True,
            )
            for label in (9, 2**32 + 1)
        ),
    ]


CASES = [
    *_in_the_gemm(),
    _case("every option, bfloat16", _every_option("bfloat16", "mean"), compiled=True),
    *(_case(f"every option, {dtype}, sum", _every_option(dtype, "sum")) for dtype in KERNEL_FLOATS[:2]),
    *(_case(f"unreduced, {dtype}", _every_option(dtype, "none")) for dtype in KERNEL_FLOATS),
    *(_case(f"in chunks, {how}", _every_option("float32", how), force=_SMALL_CHUNKS) for how in ("mean", "none")),
    *(_case(f"{layout} inputs", _every_option("float16", "none", layout)) for layout in _LAYOUTS),
    _case("expanded inputs", _layer((3,), 9, layout="expanded", weight=normal((9, 24)), reduction="none")),
    _case("a vocabulary of several blocks", _layer((2,), 20011, "bfloat16"), compiled=True),
    *(
        _case(
            f"a packed weight in slabs, {how}",
            _layer((5,), 21, dtype, width=32, weight=random_weight("q8_0", (21, 32)), reduction=how),
            force={"slabs.max_bytes": 512, "slabs.row_alignment": 1},
        )
        for dtype, how in (("bfloat16", "mean"), ("float16", "sum"), ("float32", "none"))
    ),
    _case("a packed weight", _layer((3,), 9, width=32, weight=random_weight("q4_0", (9, 32))), compiled=True),
    _case("a weight of two formats", _layer((3,), 9, width=32, weight=mixed_weight(32, q8_0=4, q4_0=5))),
    _case("a vocabulary of one", _layer((3,), 1), all_zeros=True),
    _case("a single vector", _layer((), 9)),
    _case("a float32 weight", _layer((3,), 40, "bfloat16", weight=normal((40, 24)))),
    _case("ignore_index is a token", _layer((3,), 9, labels=given([2, 0, 2]), ignore_index=2)),
    _case("NaN in a skipped row", _layer((3,), 9) | _SKIPPED_NAN),
    _case("every row skipped", _layer((2,), 9, labels=given([-100, -1])), all_zeros=True),
    _case("logits past float16's range", _layer((3,), 40, "float16", x=normal((3, 24), "float16", 15000.0))),
    _case(
        "a block of tokens ruled out by the bias",
        _layer((2,), 70, bias=normal((70,)).with_value(slice(32), -np.inf), labels=given([40, 69])),
        force=_SMALL_CHUNKS,
    ),
    *(_case(f"no rows, {how}", _layer((0, 3), 9, reduction=how), all_zeros=True) for how in ("mean", "none")),
    _case("no columns", _layer((3,), 9, "float16", width=0)),
    *(
        _case(f"label {label}", _layer((2,), 9, labels=given([3, label], "int64")), gradients=False, faults=True)
        for label in (9, -2, 2**32 + 1)
    ),
]

WORKLOADS = [
    Workload(
        OP,
        "linear + cross-entropy, 8,192×2,048 to 128,256, with backward",
        _layer((8192,), 128256, "bfloat16", width=2048, weight=normal((128256, 2048), "bfloat16", 0.02)),
        flops=6 * 8192 * 2048 * 128256,
        baselines={"eager": baselines.eager, "Liger": baselines.liger},
        backward=True,
    )
]
