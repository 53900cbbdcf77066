"""The cases and workloads of the loss and of Adam."""

from typing import Any

import numpy as np

from tilewright.ops._common.case import EVERY_BACKEND, Case, Data, Layout, Workload, given, integers, normal
from tilewright.ops.field_training.contract import LAST_STEP, LOSSES, Adam, AdamState

_ON_GPU = ("triton", "webgpu", "vulkan")
_NAN, _INF = float("nan"), float("inf")


def _loss(name: str, prediction: Data, target: Data, kind: str = "l2", **case: Any) -> Case:
    arguments = {"prediction": prediction, "target": target, "kind": kind}
    return Case("field_loss", name, arguments, backends=EVERY_BACKEND, **case)


def _scale(name: str, grad: Data, **case: Any) -> Case:
    return Case("loss_scale_for", name, {"grad": grad}, backends=EVERY_BACKEND, **case)


def _state(count: int, layout: Layout = "contiguous", *, size: float = 1.0, most_steps: int = 3000) -> AdamState:
    """With gradients of about `size`. Step counts of every magnitude, for each branch of the bias correction."""
    return AdamState(
        normal((count,), layout=layout),
        normal((count,), scale=size, layout=layout),
        normal((count,), scale=size, layout=layout),
        normal((count,), layout=layout).edited(lambda values: np.copyto(values, size**2 * (0.1 + values**2))),
        Data((count,), "int32", lambda rng: most_steps ** rng.random(count, np.float32) - 1, layout),
    )


def _adam(
    name: str, state: AdamState, matrix_count: int, settings: Adam, factor: Data | None = None, **case: Any
) -> Case:
    arguments = {"state": state, "matrix_count": matrix_count, "settings": settings, "rate_factor": factor}
    return Case("adam_step", name, arguments, backends=EVERY_BACKEND, **case)


def _with_gaps(state: AdamState) -> AdamState:
    """Zero gradients, singly and in runs, on both sides of entry 50."""
    return state._replace(gradients=state.gradients.with_value(slice(None, None, 3), 0).with_value(slice(40, 70), 0))


_HIGH_LR = Adam(learning_rate=0.05)
_EVERY_TERM = Adam(0.05, 0.8, 0.99, 1e-3, 0.1, 0.2, 0.3, 1.5, 0.5)
_SMALL = _with_gaps(_state(100))
_NON_FINITE = _SMALL._replace(
    gradients=_SMALL.gradients.with_value([1, 2, 80, 81, 82], [_NAN, _INF, _NAN, -_INF, 1e20])
)
_ZEROS = given(np.zeros(100), "float32")

CASES = [
    *(_loss(kind, normal((701, 3)), normal((701, 3)), kind, compiled=kind == "l2") for kind in LOSSES),
    _loss("wide accesses", normal((40, 4)), normal((40, 4)), "smape"),
    _loss("16 bits", normal((33, 3), "float16"), normal((33, 3), "bfloat16"), "relative_l2"),
    _loss("bfloat16", normal((33, 3), "bfloat16"), normal((33, 3), "float16"), slow=_ON_GPU[1:]),
    _loss("strided", normal((33, 3), layout="transposed"), normal((33, 3), layout="shifted")),
    _loss("an exact fit", given([1.0, -2.0, 0.0], "float32"), given([1.0, -2.0, 0.0], "float32"), "l1"),
    _loss("NaN", normal((7,)).with_value(2, _NAN), normal((7,)), "mape"),
    _loss("infinity", normal((7,)).with_value(2, _INF), normal((7,))),
    _loss("no rows", normal((0, 3)), normal((0, 3))),
    _loss("more blocks than partial sums", normal((400_001, 3)), normal((400_001, 3)), slow=_ON_GPU),
    _scale("small", normal((1501,), scale=1e-9), compiled=True),
    _scale("large", normal((5,), scale=1e37)),
    *(_scale(dtype, normal((33,), dtype, 1e-3), slow=_ON_GPU[1:]) for dtype in ("float16", "bfloat16")),
    _scale("a power of two", given([0.25, -0.5, 0.0], "float32")),
    _scale("zeros", given([0.0, -0.0, 0.0], "float32")),
    _scale("too small to scale fully", given([0.0, 2e-38, 0.0], "float32")),
    _scale("not finite", given([_NAN, 3.0, -_INF], "float32")),
    _scale("no rows", normal((0, 3))),
    _adam("several blocks", _with_gaps(_state(2200)), 50, _HIGH_LR, given(0.5, "float32"), compiled=True),
    _adam("every term", _with_gaps(_state(1103)), 50, _EVERY_TERM),
    _adam("shifted", _with_gaps(_state(100, "shifted")), 50, _HIGH_LR),
    _adam("strided", _with_gaps(_state(100, "strided")), 50, _HIGH_LR),
    _adam("tiny gradients", _state(100, size=1e-14), 0, _HIGH_LR._replace(epsilon=1e-15)),
    _adam("no momentum", _SMALL, 50, _HIGH_LR._replace(beta1=0.0)),
    _adam("a frozen network", _SMALL, 50, _HIGH_LR._replace(optimize_matrix_params=False)),
    _adam("a frozen table", _SMALL, 50, _HIGH_LR._replace(optimize_non_matrix_params=False)),
    _adam("clipped gradients", _NON_FINITE, 50, _HIGH_LR._replace(l2_reg=0.5, gradient_clipping_magnitude=0.3)),
    _adam("a table with L2", _SMALL, 50, _HIGH_LR._replace(non_matrix_l2_reg=0.5)),
    _adam("no skipping", _SMALL, 50, _HIGH_LR._replace(skip_zero_grad_non_matrix_params=False, non_matrix_l2_reg=0.5)),
    _adam("gradients that are not finite", _NON_FINITE, 50, _HIGH_LR),
    _adam("the last step", _SMALL._replace(steps=integers((100,), LAST_STEP - 1, LAST_STEP + 1)), 50, _HIGH_LR),
    _adam(
        "no gradient yet, and no epsilon",
        _SMALL._replace(gradients=_ZEROS, first_moments=_ZEROS, second_moments=_ZEROS), 50, Adam(epsilon=0, l2_reg=0),
    ),
    _adam("no entries", _state(0), 0, _HIGH_LR),
]  # fmt: skip

_ENTRIES = 11_400_000

# A step clears the gradients, and then skips a table's entries. So this times them all as the network's.
WORKLOADS = [
    Workload(
        "adam_step",
        f"Adam, {_ENTRIES:,} entries",
        {"state": _state(_ENTRIES), "matrix_count": _ENTRIES, "settings": Adam()},
        40 * _ENTRIES,
    )
]
