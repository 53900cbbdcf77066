"""The cases of the mixture-of-experts layer, and with them those of its steps."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import Case, given, integers, normal
from tilewright.ops.moe.testing.case_inputs import (
    DESCRIBED,
    FOLDED,
    LAYOUTS,
    NO_SUBGROUPS,
    SMALL_BINDINGS,
    SMALL_GRADIENT_TILES,
    layer_arguments,
    small_tiles,
)
from tilewright.ops.moe.testing.step_cases import STEP_CASES
from tilewright.ops.moe.testing.workloads import WORKLOADS

__all__ = ["CASES", "WORKLOADS"]

_SORTED = {"triton.moe.few_tokens": 0, "webgpu.moe.few_tokens": 0}
_UNSORTED = {"triton.moe.few_tokens": 99, "webgpu.moe.few_tokens": 99}


def _trained(name: str, arguments: dict[str, Any], force: Any = (), **settings: Any) -> Case:
    """Gradients take the sorted path on Triton, however few the tokens."""
    return Case("moe", name, arguments, {"webgpu.moe.few_tokens": 0, **dict(force)}, gradients=True, **settings)


def _both_paths(name: str, arguments: dict[str, Any], force: Any = (), **settings: Any) -> list[Case]:
    unsorted = Case("moe", f"{name}, unsorted", arguments, _UNSORTED | dict(force), **settings)
    return [_trained(name, arguments, force, **settings), unsorted]


def _with_residual(arguments: dict[str, Any], dtype: str | None = None) -> dict[str, Any]:
    x = arguments["x"]
    return arguments | {"residual": normal(x.shape, dtype or x.dtype, layout=x.layout), "scale": 0.22}


_SMALL = (3, 24, 16)
_THREE_TOKENS = integers((3, 2), 0, 3)


def _dropped_with_nan() -> dict[str, Any]:
    arguments = layer_arguments(given([[2, -1], [-1, -1], [1, 2]]), _SMALL)
    unread = {"x": 1, "gate_up": 0, "down": 0, "weights": ([0, 1, 1], [1, 0, 1])}
    return arguments | {name: arguments[name].with_value(where, np.nan) for name, where in unread.items()}


_LAYER_CASES = [
    _trained("full tiles", layer_arguments(integers((150, 2), 0, 2), (2, 256, 256), "bfloat16"), compiled=True),
    Case("moe", "one token", layer_arguments(integers((1, 8), 0, 2), (2, 1024, 32), "bfloat16"), compiled=True),
    _trained("low tiles", layer_arguments(integers((20, 2), 0, 2), (2, 128, 128), "float16"), compiled=True),
    Case("moe", "sorted, no gradients", layer_arguments(integers((2, 9, 2), -1, 3), _SMALL, "float16"), _SORTED),
    _trained(
        "small tiles",
        layer_arguments(integers((35, 2), -1, 2), (2, 20, 18)),
        small_tiles("gate_up", "product", "gated_gradient", "input_gradient")
        | SMALL_GRADIENT_TILES
        | {"triton.moe_gate_backward.block": 8},
    ),
    _trained(
        "descriptors",
        layer_arguments(integers((17, 2), -1, 2), (2, 48, 24), "bfloat16"),
        DESCRIBED,
        backends=("triton",),
    ),
    Case(
        "moe",
        "rows in pieces",
        layer_arguments(integers((2, 3), 0, 3), (3, 72, 40)),
        _UNSORTED
        | {"triton.moe_few_gate_up.block": 32, "triton.moe_few_down.block": 16}
        | {"webgpu.moe_few_gate_up.threads": 4, "webgpu.moe_few_down.threads": 4},
    ),
    *_both_paths("odd sizes", _with_residual(layer_arguments(integers((2, 2, 3), -1, 4), (4, 37, 11), "float16"))),
    *_both_paths(
        "float32 residual",
        _with_residual(layer_arguments(_THREE_TOKENS, _SMALL, "bfloat16"), "float32"),
        precision="bfloat16",
    ),
    *_both_paths(
        "float32 tokens, bfloat16 experts", layer_arguments(_THREE_TOKENS, _SMALL, "bfloat16") | {"x": normal((3, 24))}
    ),
    *_both_paths("gelu_tanh", layer_arguments(_THREE_TOKENS, _SMALL) | {"activation": "gelu_tanh"}),
    *_both_paths("NaN wherever nothing is routed", _dropped_with_nan()),
    *_both_paths("an expert named twice, int64", layer_arguments(given([[1, 1], [0, 1]], "int64"), _SMALL)),
    *_both_paths("a single vector", layer_arguments(given([2, 0]), _SMALL)),
    _trained("all on one expert", layer_arguments(integers((140, 1), 1, 2), _SMALL, "bfloat16")),
    Case("moe", "512 experts", layer_arguments(given([[511, 0], [300, 511]]), (512, 8, 8)), _SORTED),
    Case("moe", "512 experts, unsorted", layer_arguments(given([[511, 0], [300, 511]]), (512, 8, 8))),
    *(
        case
        for layout in LAYOUTS
        for case in _both_paths(
            f"{layout} inputs",
            _with_residual(layer_arguments(integers((3, 2), 0, 2, layout=layout), (2, 24, 16), "float16", layout)),
        )
    ),
    *_both_paths("no tokens", layer_arguments(integers((0, 2), 0, 3), _SMALL)),
    *_both_paths("no routes", _with_residual(layer_arguments(integers((3, 0), 0, 3), _SMALL))),
    *_both_paths("no inner width", _with_residual(layer_arguments(_THREE_TOKENS, (3, 24, 0)))),
    *_both_paths(
        "small bindings, no subgroups, a folded grid",
        layer_arguments(_THREE_TOKENS, _SMALL),
        SMALL_BINDINGS | NO_SUBGROUPS | FOLDED,
    ),
    *(
        case
        for bad in (-2, 3)
        for case in _both_paths(f"expert {bad}", layer_arguments(given([[0, bad]]), _SMALL), faults=True)
    ),
]

CASES = [*STEP_CASES, *_LAYER_CASES]
