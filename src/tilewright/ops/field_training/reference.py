"""The loss and Adam in plain array code."""

import math

import numpy as np

from tilewright.ops._common.array_api import cast, namespace, widened
from tilewright.ops.field_training import contract
from tilewright.ops.field_training.contract import Adam, AdamState
from tilewright.spec import Tensor, dtype_of

__all__ = ["adam_step", "field_loss", "loss_scale_for"]


def field_loss(prediction: Tensor, target: Tensor, kind: str) -> tuple[Tensor, Tensor, Tensor]:
    contract.check_loss(prediction, target, kind)
    return loss(prediction, target, kind)


def loss_scale_for(grad: Tensor) -> Tensor:
    contract.check_scale(grad)
    return scale_for(grad)


def adam_step(state: AdamState, matrix_count: int, settings: Adam, rate_factor: Tensor | None = None) -> None:
    contract.check_adam(state, matrix_count, settings, rate_factor)
    adam(state, int(matrix_count), settings, rate_factor)


@np.errstate(over="ignore", invalid="ignore")
def loss(prediction: Tensor, target: Tensor, kind: str) -> tuple[Tensor, Tensor, Tensor]:
    xp, form = namespace(prediction), contract.LOSSES[kind]
    prediction, target = widened(prediction, target)
    power = xp.square if form.squared else xp.abs
    divisor = form.floor
    for factor, operand in ((form.of_prediction, prediction), (form.of_target, target)):
        divisor = divisor + factor * power(operand) if factor else divisor
    weight = 1.0 / max(math.prod(prediction.shape), 1) / divisor
    difference = prediction - target
    slope = 2 * difference if form.squared else xp.where(xp.isnan(difference), difference, xp.sign(difference))
    grad = cast(slope * weight, dtype_of(prediction))
    return cast(xp.sum(power(difference) * weight), dtype_of(prediction)), grad, scale_for(grad)


def scale_for(grad: Tensor) -> Tensor:
    xp = namespace(grad)
    sizes = xp.abs(xp.reshape(widened(grad)[0], (-1,)))
    zero = xp.zeros((1,), dtype=sizes.dtype, device=sizes.device)
    largest = xp.max(xp.concat([zero, xp.where(xp.isfinite(sizes), sizes, zero)]), keepdims=True)
    _, exponent = largest.frexp() if hasattr(largest, "frexp") else np.frexp(largest)
    bits = cast(xp.clip(contract.SCALED_BITS - exponent, max=contract.LARGEST_SCALE_BITS), dtype_of(sizes))
    return xp.where(largest > 0, 2.0**bits, zero + 1)


@np.errstate(over="ignore", invalid="ignore")
def adam(state: AdamState, matrix_count: int, settings: Adam, rate_factor: Tensor | None) -> None:
    contract.require_own_memory(state, rate_factor)
    xp, k = namespace(state.parameters), contract.coefficients(settings)
    _, start, stop, sparse_start = contract.ranges(state.parameters.shape[0], matrix_count, settings)
    wanted = state.gradients != 0
    wanted[:sparse_start] = True
    at = xp.nonzero(wanted[start:stop])[0] + start
    at = at[xp.abs(state.gradients[at]) < contract.GRADIENT_LIMIT]
    weight, gradient, first, second, step = (array[at] for array in state)
    in_matrix = cast(at < matrix_count, dtype_of(weight))

    gradient = gradient + (in_matrix * k.l2_reg + (1 - in_matrix) * k.table_l2_reg) * weight
    if k.gradient_bound:
        gradient = xp.clip(gradient, -k.gradient_bound, k.gradient_bound)
    first = first + k.blend1 * (gradient - first)
    second = second + k.blend2 * (gradient * gradient - second)
    step = xp.clip(step + 1, max=contract.LAST_STEP)
    time = cast(step, dtype_of(weight))
    rate = in_matrix * k.matrix_rate + (1 - in_matrix) * k.table_rate
    if rate_factor is not None:
        rate = rate * cast(rate_factor, dtype_of(weight))
    rate = rate * xp.sqrt(-xp.expm1(time * k.log_beta2)) / -xp.expm1(time * k.log_beta1)
    decay = k.relative_decay * weight + k.absolute_decay * xp.sign(weight)
    weight = weight - rate * (decay + first / (xp.sqrt(second) + k.epsilon))

    state.parameters[at] = xp.clip(weight, -k.bound, k.bound) if k.bound else weight
    state.first_moments[at], state.second_moments[at], state.steps[at] = first, second, step
    state.gradients[...] = 0
