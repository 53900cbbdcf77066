"""The cases of the layer's steps: routing, the sort, the grouped product and the combine."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops._common.case import KERNEL_FLOATS, Case, Data, Layout, given, integers, normal
from tilewright.ops.moe.contract import SCORES
from tilewright.ops.moe.testing.case_inputs import (
    DESCRIBED,
    FOLDED,
    LAYOUTS,
    NO_SUBGROUPS,
    SMALL_BINDINGS,
    SMALL_GRADIENT_TILES,
    permutation,
    small_tiles,
)
from tilewright.spec import Shape


def _route(name: str, logits: Data, top_k: int, *, compiled: bool = False, force: Any = (), **options: Any) -> Case:
    arguments = {"logits": logits, "top_k": top_k} | options
    return Case("moe_route", name, arguments, dict(force), gradients=True, compiled=compiled)


def _bias(num_experts: int) -> Data:
    return replace(normal((num_experts,), scale=0.2), differentiable=False)


_FAR = given([[-200.0, -201.0, -300.0, -199.5], [30.0, 40.0, 20.0, 50.0], [900.0, 0.0, -900.0, 1.0]], "float32")
_SPECIAL = given(
    [[np.nan] * 4, [1.0, np.nan, 3.0, 2.0], [-np.inf, 0.5, -np.inf, -np.inf], [-0.0, 0.0, -1.0, 0.0]], "float32"
)

_ROUTE_CASES = [
    _route("128 experts", normal((2, 11, 128), "bfloat16", 2.0), 8, compiled=True),
    _route("one token", normal((32,), "float16"), 8, score="sigmoid", bias=_bias(32), compiled=True),
    *(
        _route(
            f"{score}{', renormalised' * renormalize}{', biased' * biased}",
            normal((19, 13), scale=2.0),
            3,
            score=score,
            renormalize=renormalize,
            bias=_bias(13) if biased else None,
        )
        for score in SCORES
        for renormalize in (False, True)
        for biased in (False, True)
    ),
    *(_route(f"{score}, far from 0", _FAR, 2, score=score) for score in SCORES),
    *(
        Case("moe_route", f"{score}, NaN, infinities and zeros", {"logits": _SPECIAL, "top_k": 3, "score": score})
        for score in SCORES
    ),
    _route("ties", integers((18, 40), 0, 3, "float32"), 6, renormalize=False),
    _route("512 experts", normal((3, 512)), 10, renormalize=False),
    _route("every expert", normal((3, 5)), 5),
    _route("one expert", normal((3, 1)), 1),
    *(_route(f"{layout} logits", normal((3, 2, 6), "float16", layout=layout), 2) for layout in LAYOUTS),
    _route("no tokens", normal((0, 8)), 2),
    _route("no subgroups, a folded grid", normal((23, 70)), 4, renormalize=False, force=NO_SUBGROUPS | FOLDED),
]


def _dispatch(name: str, experts: Data, num_experts: int, **settings: Any) -> Case:
    return Case("moe_dispatch", name, {"experts": experts, "num_experts": num_experts}, **settings)


_DISPATCH_CASES = [
    _dispatch("many routes, some dropped", integers((1100, 8), -1, 6), 6, compiled=True),
    _dispatch("int64, leading axes", integers((3, 7, 3), -1, 5, "int64"), 5, compiled=True),
    _dispatch("more experts than routes", integers((20, 2), 0, 70).with_value((0, 0), 69), 70),
    _dispatch("all on one expert", integers((70, 2), 2, 3), 4, force={"triton.moe_dispatch.block": 32}),
    _dispatch("all dropped", integers((5, 2), -1, 0), 3),
    *(_dispatch(f"{layout} experts", integers((9, 4), -1, 3, layout=layout), 3) for layout in LAYOUTS),
    _dispatch("no tokens", integers((0, 2), 0, 1), 3),
    _dispatch("no subgroups, a folded grid", integers((99, 3), -1, 11), 11, force=NO_SUBGROUPS | FOLDED),
    *(_dispatch(f"expert {bad}", given([[0, 1], [bad, 2]]), 3, faults=True) for bad in (-2, 3, 2**31 - 1)),
]


def _grouped(
    name: str,
    offsets: Data | list[int],
    sizes: Shape,
    dtype: str = "float32",
    layout: Layout = "contiguous",
    *,
    x: Data | None = None,
    gradients: bool = True,
    **settings: Any,
) -> Case:
    rows, outs, ins = sizes
    offsets = offsets if isinstance(offsets, Data) else given(offsets, layout="strided")
    weight = normal((offsets.shape[0] - 1, outs, ins), dtype, max(ins, 1) ** -0.5, layout)
    arguments = {"x": x or normal((rows, ins), dtype, layout=layout), "weight": weight, "offsets": offsets}
    return Case("grouped_linear", name, arguments, gradients=gradients, **settings)


_UNOWNED_NAN = normal((20, 12)).with_value(np.r_[:3, 15:20], np.nan)

_GROUPED_CASES = [
    *(_grouped(dtype, [0, 140, 140, 215], (215, 256, 128), dtype, compiled=True) for dtype in KERNEL_FLOATS[1:]),
    _grouped("several of the largest tiles", [0, 0, 150], (150, 640, 256), "bfloat16", compiled=True),
    _grouped("float32 weights", [0, 150], (150, 128, 256), x=normal((150, 256), "bfloat16"), compiled=True),
    _grouped("float32, odd sizes", [0, 5, 5, 75], (75, 67, 35), compiled=True),
    _grouped(
        "small tiles",
        [0, 33, 33, 90],
        (93, 24, 20),
        force=small_tiles("product", "input_gradient") | SMALL_GRADIENT_TILES,
    ),
    _grouped(
        "descriptors, NaN in rows that no expert owns",
        [3, 22, 22, 27],
        (30, 40, 24),
        "float16",
        x=normal((30, 24), "float16").with_value(np.r_[:3, 27:30], np.nan),
        force=DESCRIBED,
        backends=("triton",),
    ),
    _grouped("NaN in rows that no expert owns", [3, 9, 15], (20, 10, 12), x=_UNOWNED_NAN),
    _grouped(
        "few rows, NaN in those that no expert owns",
        [1, 1, 3, 3, 4, 4],
        (5, 7, 21),
        "bfloat16",
        x=normal((5, 21), "bfloat16").with_value([0, 4], np.nan),
        gradients=False,
        force={"triton.moe_few_rows.block": 16, "triton.moe_few_rows.lines": 4},
        backends=("triton",),
        compiled=True,
    ),
    _grouped("no expert has rows", [0, 0, 0], (4, 8, 8)),
    _grouped("512 experts", [0] * 200 + [3] * 312 + [7], (7, 8, 8), layout="transposed", gradients=False),
    _grouped("int64 offsets", given([0, 2, 9], "int64"), (9, 8, 8)),
    _grouped("float32 rows, bfloat16 weights", [0, 4, 9], (9, 16, 24), "bfloat16", x=normal((9, 24))),
    *(_grouped(f"{layout} inputs", [0, 4, 9], (9, 16, 24), "float16", layout) for layout in LAYOUTS),
    _grouped("no rows", [0, 0, 0], (0, 8, 8)),
    _grouped("no outputs", [0, 1, 3], (3, 0, 8)),
    _grouped("no inputs", [0, 1, 3], (3, 8, 0)),
    _grouped("small bindings, a folded grid", [0, 9, 20, 40], (40, 24, 32), force=SMALL_BINDINGS | FOLDED),
    *(
        _grouped(f"offsets {offsets}", offsets, (6, 8, 8), faults=True)
        for offsets in ([0, 4, 7], [0, 5, 3], [-1, 2, 6], [0, 2**31 - 1, 6])
    ),
    *(
        _grouped(f"few rows, offsets {offsets}", offsets, (2, 8, 8), gradients=False, faults=True, backends=("triton",))
        for offsets in ([0, 1, 3], [0, 2, 1], [-1, 1, 2])
    ),
]


def _combine(name: str, rows: Data, slots: Data, weights: Data | None = None, **settings: Any) -> Case:
    arguments = {"rows": rows, "slots": slots, "weights": weights or normal(slots.shape, layout=slots.layout)}
    return Case("moe_combine", name, arguments, gradients=True, **settings)


_COMBINE_CASES = [
    *(
        _combine(dtype, normal((24, 2048), dtype), permutation((3, 8)), compiled=dtype == "bfloat16")
        for dtype in KERNEL_FLOATS
    ),
    *(_combine(f"width {width}", normal((6, width), "float16"), permutation((3, 2))) for width in (0, 1, 7, 4100)),
    _combine(
        "NaN in dropped rows and weights",
        normal((5, 24)).with_value([0, 4], np.nan),
        given([[1, -1], [-1, -1], [3, 2]]),
        normal((3, 2)).with_value(([0, 1, 1], [1, 0, 1]), np.nan),
    ),
    _combine("rows used many times", normal((4, 16)), integers((2, 3, 11), -1, 4, "int64"), compiled=True),
    _combine("bfloat16 weights", normal((6, 16), "bfloat16"), permutation((3, 2)), normal((3, 2), "bfloat16")),
    *(
        _combine(f"{layout} inputs", normal((6, 16), "float16", layout=layout), permutation((3, 2), layout=layout))
        for layout in LAYOUTS
    ),
    _combine("no tokens", normal((2, 8)), permutation((0, 2))),
    _combine("no rows", normal((0, 8)), given([[-1, -1]])),
    _combine("no routes", normal((2, 8)), permutation((3, 0))),
    _combine(
        "small bindings, a folded grid",
        normal((12, 200)),
        integers((70, 2), -1, 12),
        force=SMALL_BINDINGS | FOLDED,
    ),
    *(_combine(f"slot {bad}", normal((4, 8)), given([[0, bad]]), faults=True) for bad in (-2, 4, 2**31 - 1)),
]


STEP_CASES = [*_ROUTE_CASES, *_DISPATCH_CASES, *_GROUPED_CASES, *_COMBINE_CASES]
