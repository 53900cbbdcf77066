"""The MLP's cases and workloads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.ops._common.case import EVERY_BACKEND, Case, Data, Layout, Workload, given, normal
from tilewright.ops.activation.contract import ACTIVATIONS
from tilewright.ops.mlp import mlp, mlp_backward
from tilewright.ops.mlp.testing import baselines
from tilewright.spec import Tensor

# Rows are summed in any order.
_UNORDERED = ("output 1", "output 2", "dst", "the gradient of weights", "the gradient of biases")
# A software driver takes seconds to compile each network.
_SHADERS = ("webgpu", "vulkan")
_KERNELS = ("triton", *_SHADERS)


def _weights(sizes: Sequence[int], dtype: str, layout: Layout = "contiguous") -> list[Data]:
    return [normal((outputs, inputs), dtype, inputs**-0.5, layout) for inputs, outputs in pairwise(sizes)]


def _ternary(like: Data, size: float) -> Data:
    """-1, 0 or 1, times the power of two nearest `size`."""
    return replace(like, draw=lambda rng: rng.integers(-1, 2, like.shape) * 2.0 ** round(math.log2(size)))


def _pair(
    name: str,
    rows: tuple[int, ...],
    sizes: Sequence[int],
    dtype: str = "float16",
    *,
    weight_dtype: str | None = None,
    biased: bool = True,
    ternary: bool = False,
    layout: Layout = "contiguous",
    options: dict[str, Any] | None = None,
    backward: dict[str, Any] | None = None,
    backends: tuple[str, ...] = EVERY_BACKEND,
    **case: Any,
) -> list[Case]:
    """One network through both ops.

    Rounding flips some of a large network's ReLUs, which widens the tolerance of its gradients past their size.
    `ternary` inputs and weights keep the pre-activations exact.
    """
    arguments: dict[str, Any] = {
        "x": normal((*rows, sizes[0]), dtype, layout=layout),
        "weights": _weights(sizes, weight_dtype or dtype, layout),
        "biases": [normal((size,), weight_dtype or dtype, 0.3, layout) for size in sizes[1:]] if biased else None,
        **(options or {}),
    }
    if ternary:
        arguments["x"] = _ternary(arguments["x"], 1.0)
        arguments["weights"] = [_ternary(weight, 2 * weight.shape[1] ** -0.5) for weight in arguments["weights"]]
    forward = Case("mlp", name, arguments, precision=dtype, backends=backends, unordered=_UNORDERED, **case)
    arguments = arguments | {"grad_out": normal((*rows, sizes[-1]), dtype, layout=layout)} | (backward or {})
    return [replace(forward, gradients=True), replace(forward, op="mlp_backward", arguments=arguments, compiled=False)]


def _each_activation() -> list[Case]:
    """Two a network, since each variant is compiled."""
    return [
        case
        for hidden, last in zip(ACTIVATIONS[::2], (*ACTIVATIONS[1::2], None), strict=True)
        for case in _pair(
            f"{hidden} then {last}", (21,), (3, 7, 2),
            options={"activation": hidden, "output_activation": last}, slow=_SHADERS,
        )
    ]  # fmt: skip


def _by_row(like: Data, first: float, last: float) -> Data:
    """Rows that grow or shrink evenly, from one size to the other."""
    return replace(
        like, draw=lambda rng: rng.normal(size=like.shape) * np.geomspace(first, last, like.shape[0])[:, None]
    )


def _past_float16(name: str, rows: int, sizes: Sequence[int], **case: Any) -> list[Case]:
    """In bfloat16, with rows of many sizes: huge activations after the first layer, and tiny gradients."""
    weights = _weights(sizes, "bfloat16")
    weights[0], weights[-1] = normal(weights[0].shape, "bfloat16", 1e6), normal(weights[-1].shape, "bfloat16", 1e-9)
    options = {"x": _by_row(normal((rows, sizes[0]), "bfloat16"), 1e-8, 1e8), "weights": weights} | case.pop(
        "options", {}
    )
    grad_out = _by_row(normal((rows, sizes[-1]), "bfloat16"), 1e-2, 1e-16)
    # Vulkan multiplies in plain float16.
    backends = tuple(each for each in EVERY_BACKEND if each != "vulkan")
    forward, backward = _pair(
        name, (rows,), sizes, "bfloat16", options=options, backward={"grad_out": grad_out}, backends=backends, **case
    )
    # At these sizes softplus flips as a ReLU does. Where all rows' gradients are alike, one flip would excuse all.
    return [replace(forward, gradients=options.get("activation") != "softplus"), backward]


_SMOOTH = {"activation": "tanh"}
_SMALL = (5, 9, 3)
_SUMS = [normal((9, 5)), normal((3, 9))], [normal((9,)), normal((3,))]
# Unscaled, these overflow float16. Gradients that would underflow it are below any float16 tolerance.
_SCALED = {"grad_out": normal((33, 3), scale=1e9), "loss_scale": given([2.0**-28], "float32")}
_WITH_NAN = normal((5, 5), "float16").with_value((2, 1), float("nan"))

CASES = [
    *_each_activation(),
    *_pair("no multiple of a tile", (3, 47), (19, 37, 21, 5), compiled=True, slow=("webgpu",)),
    *_pair("one layer", (9,), (5, 3), biased=False, slow=_SHADERS),
    *_pair("float32", (70,), (5, 20, 3), "float32", options=_SMOOTH, slow=_SHADERS),
    *_pair("bfloat16", (70,), (5, 20, 3), "bfloat16", options=_SMOOTH, slow=_SHADERS),
    *_past_float16("past float16's range", 150, (16, 9, 16), biased=False),
    *_past_float16(
        "past float16's range, width 64",
        40_000,
        (32, 64, 64, 16),
        biased=False,
        options={"activation": None},
        slow=_KERNELS,
    ),
    *_past_float16(
        "past float16's range, with biases", 300, (19, 37, 21, 17), options={"activation": "softplus"}, slow=_KERNELS
    ),
    *_pair("float32 weights", (300,), _SMALL, weight_dtype="float32", backward={"dst": _SUMS}),
    *_pair("a loss scale", (33,), _SMALL, weight_dtype="float32", backward=_SCALED, slow=("webgpu",))[1:],
    *_pair("no input gradient", (33,), _SMALL, backward={"input_gradient": False}, slow=_SHADERS)[1:],
    *_pair("a float32 result", (33,), _SMALL, options={"out_dtype": "float32"}, slow=_SHADERS)[:1],
    *_pair("shifted", (33,), (8, 8, 8), layout="shifted", slow=_SHADERS),
    *(
        _pair(layout, (33,), _SMALL, layout=layout, options=_SMOOTH, slow=_SHADERS)[0]
        for layout in ("transposed", "padded", "expanded")
    ),
    *_pair("no rows", (0,), _SMALL, all_zeros=True),
    *_pair("one vector", (), _SMALL),
    *(
        replace(case, arguments={**case.arguments, "x": _WITH_NAN}, gradients=False)
        for case in _pair("NaN in one row", (5,), _SMALL)[:1]
    ),
    *_pair("one wide layer", (40,), (8, 132), options={"output_activation": "silu"}),
    *_pair("too wide to fuse", (40,), (6, 130, 9, 3), options=_SMOOTH, slow=_SHADERS),
    *_pair("wide ReLU layers", (2, 35), (6, 130, 131, 3), slow=_SHADERS),
    *_pair(
        "wide ReLU layers, float32 weights", (33,), (6, 130, 3), weight_dtype="float32", backward=_SCALED, slow=_SHADERS
    ),
    *_pair("wide, with no rows", (0,), (6, 130, 3), all_zeros=True, slow=_SHADERS),
    *_pair("too wide, with a loss scale", (33,), (6, 130, 3), options=_SMOOTH, backward=_SCALED, slow=_SHADERS)[1:],
    *_pair("eleven layers", (20,), (4, *[6] * 10, 2), options=_SMOOTH, slow=_SHADERS),
    *_pair("width 64", (1000,), (32, 64, 64, 64, 16), biased=False, ternary=True, slow=_KERNELS),
    *_pair("width 128", (70,), (32, 128, 128, 128, 16), biased=False, ternary=True, slow=_SHADERS),
    *_pair("width 128, nine layers", (300,), (100, *[128] * 8, 128), options=_SMOOTH, slow=_KERNELS),
    *_pair("128 at both ends", (300,), (128,) * 4, options=_SMOOTH, weight_dtype="float32", slow=_KERNELS),
    *_pair("width 128, five hidden layers", (33,), (32, *[128] * 5, 3), backward=_SCALED, slow=_KERNELS)[1:],
    *_pair("width 128, float32", (300,), (128, 128, 128, 3), "float32", options=_SMOOTH, slow=_KERNELS),
    *_pair("more tiles than SMs", (70001,), (32, 64, 64, 3), options=_SMOOTH, slow=_KERNELS),
    # Without the ptxas workaround, older Tritons get these wrong on Hopper.
    *_pair(
        "many descriptors",
        (1000,),
        (2, 48, 48, 32),
        weight_dtype="float32",
        biased=False,
        ternary=True,
        slow=_KERNELS,
        backward={"grad_out": normal((1000, 32)), "loss_scale": given([8.0], "float32")},
    )[1:],
    *_pair(
        "many descriptors, float32", (1000,), (64,) * 4, "float32", biased=False, slow=_KERNELS, backends=("triton",)
    ),
    *_pair(
        "more shared memory than estimated",
        (300,),
        (32, 100, 100, 100, 32),
        weight_dtype="float32",
        slow=_KERNELS,
        options=_SMOOTH,
        backward={"grad_out": normal((300, 32)), "loss_scale": given([8.0], "float32")},
    )[1:],
    *_pair("width 300", (1100,), (140, 300, 300, 131), options=_SMOOTH, slow=_KERNELS),
]


def _with_gradients(x: Tensor, weights: list[Tensor], grad_out: Tensor) -> object:
    return mlp(x, weights), mlp_backward(x, weights, None, grad_out, input_gradient=False)


def _workloads(width: int, rows: int = 1 << 20) -> list[Workload]:
    sizes = (32, width, width, width, 16)
    name = f"MLP {'-'.join(map(str, sizes))}, {rows:,} rows"
    arguments = {"x": normal((rows, sizes[0]), "float16"), "weights": _weights(sizes, "float16")}
    moved, flops = 2 * rows * (sizes[0] + sizes[-1]), 2 * rows * sum(a * b for a, b in pairwise(sizes))
    torch = {"torch": baselines.layer_by_layer}
    return [
        Workload("mlp", name, arguments, moved, flops, torch),
        Workload(
            "mlp", f"{name}, with weight gradients", arguments | {"grad_out": normal((rows, sizes[-1]), "float16")},
            2 * moved, 3 * flops, torch, call=_with_gradients,
        ),
    ]  # fmt: skip


WORKLOADS = [*_workloads(64), *_workloads(128)]
