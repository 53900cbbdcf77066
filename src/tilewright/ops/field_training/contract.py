"""What the loss and Adam accept, and the numbers that every back end derives from their settings."""

import math
from typing import NamedTuple

from tilewright.ops._common.operands import require_axes, require_count, require_floats, require_number, require_shape
from tilewright.ops._common.overlap import require_separate
from tilewright.spec import Tensor, dtype_of


class Loss(NamedTuple):
    """|p − t|ⁿ / (floor + of_prediction · |p|ⁿ + of_target · |t|ⁿ), where n is 2 if `squared`, and otherwise 1."""

    squared: bool
    floor: float = 1.0
    of_prediction: float = 0.0
    of_target: float = 0.0


LOSSES = {
    "l1": Loss(False),
    "l2": Loss(True),
    "relative_l1": Loss(False, 0.01, 1.0),
    "relative_l2": Loss(True, 0.01, 1.0),
    "mape": Loss(False, 0.01, 0.0, 1.0),
    "smape": Loss(False, 0.01, 0.5, 0.5),
}

# A scaled gradient is below 2**SCALED_BITS, which leaves float16 ten bits of room for growth through the layers.
SCALED_BITS = 6
# The scale and its inverse are both normal float32 numbers.
LARGEST_SCALE_BITS = 126
# Step counts stop here, long after the bias correction has reached 1.
LAST_STEP = 1 << 30
# The square of a gradient this large would make its second moment infinite for good.
GRADIENT_LIMIT = 2.0**63


class AdamState(NamedTuple):
    """Flat arrays of one length: `steps` is int32, and the others are float32."""

    parameters: Tensor
    gradients: Tensor
    first_moments: Tensor
    second_moments: Tensor
    steps: Tensor


class Adam(NamedTuple):
    learning_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    l2_reg: float = 1e-8
    relative_decay: float = 0.0
    absolute_decay: float = 0.0
    clipping_magnitude: float = 0.0
    non_matrix_learning_rate_factor: float = 1.0
    optimize_matrix_params: bool = True
    optimize_non_matrix_params: bool = True
    skip_zero_grad_non_matrix_params: bool = True
    non_matrix_l2_reg: float = 0.0
    gradient_clipping_magnitude: float = 0.0


class Coefficients(NamedTuple):
    """What a kernel needs of the settings. 1 − β and ln β are taken here, since float32 would lose their digits."""

    matrix_rate: float
    table_rate: float
    blend1: float
    blend2: float
    log_beta1: float
    log_beta2: float
    epsilon: float
    l2_reg: float
    relative_decay: float
    absolute_decay: float
    bound: float
    table_l2_reg: float
    gradient_bound: float


class Ranges(NamedTuple):
    """The entries that may change are `start <= index < stop`. From `sparse_start` on, a gradient of 0 is skipped."""

    matrix_count: int
    start: int
    stop: int
    sparse_start: int


def coefficients(settings: Adam) -> Coefficients:
    rate, betas = float(settings.learning_rate), (settings.beta1, settings.beta2)
    blend1, blend2 = (1.0 - beta for beta in betas)
    log_beta1, log_beta2 = (math.log(max(beta, 1e-30)) for beta in betas)
    return Coefficients(
        rate, rate * settings.non_matrix_learning_rate_factor, blend1, blend2, log_beta1, log_beta2,
        max(float(settings.epsilon), 1e-30),  # an entry that has had no gradient yet must not give 0 / 0
        float(settings.l2_reg), float(settings.relative_decay), float(settings.absolute_decay),
        float(settings.clipping_magnitude), float(settings.non_matrix_l2_reg),
        float(settings.gradient_clipping_magnitude),
    )  # fmt: skip


def ranges(count: int, matrix_count: int, settings: Adam) -> Ranges:
    return Ranges(
        matrix_count,
        start=0 if settings.optimize_matrix_params else matrix_count,
        stop=count if settings.optimize_non_matrix_params else matrix_count,
        sparse_start=matrix_count if settings.skip_zero_grad_non_matrix_params else count,
    )


def check_loss(prediction: Tensor, target: Tensor, kind: str) -> None:
    if not isinstance(kind, str) or kind not in LOSSES:
        raise ValueError(f"field_loss: unknown loss {kind!r}; choose from {', '.join(LOSSES)}")
    require_floats("field_loss", prediction=prediction, target=target)
    require_shape("field_loss", prediction.shape, target=target)


def check_scale(grad: Tensor) -> None:
    require_floats("loss_scale_for", grad=grad)


def check_settings(op: str, settings: Adam) -> None:
    if not isinstance(settings, Adam):
        raise TypeError(f"{op}: settings must be an Adam, got {type(settings).__name__}")
    for name, value in zip(Adam._fields, settings, strict=True):
        if name.endswith("_params"):
            if not isinstance(value, bool):
                raise TypeError(f"{op}: {name} must be true or false, got {value!r}")
            continue
        require_number(op, name, value, least=0.0, most=3e38)
        if name.startswith("beta") and value >= 1:
            raise ValueError(f"{op}: {name} must be below 1, got {value}")


def check_adam(state: AdamState, matrix_count: int, settings: Adam, rate_factor: Tensor | None) -> None:
    op = "adam_step"
    if not isinstance(state, AdamState):
        raise TypeError(f"{op}: state must be an AdamState, got {type(state).__name__}")
    require_axes(op, "entries", parameters=state.parameters)
    require_shape(op, state.parameters.shape, **state._asdict())
    wide = "float64" if dtype_of(state.parameters) == "float64" else "float32"
    for name, array in zip(AdamState._fields, state, strict=True):
        if dtype_of(array) != (expected := "int32" if name == "steps" else wide):
            raise TypeError(f"{op}: {name} must be {expected}, got {dtype_of(array)}")
    require_count(op, "matrix_count", matrix_count, least=0)
    if matrix_count > state.parameters.shape[0]:
        raise ValueError(f"{op}: matrix_count is {matrix_count}, but there are {state.parameters.shape[0]} entries")
    check_settings(op, settings)
    require_floats(op, rate_factor=rate_factor)
    require_shape(op, (), rate_factor=rate_factor)


def require_own_memory(state: AdamState, rate_factor: Tensor | None) -> None:
    """For launchers, which torch.compile does not trace."""
    require_separate("adam_step", state._asdict(), {"rate_factor": rate_factor})
