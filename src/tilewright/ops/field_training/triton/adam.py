"""m += (1 − β₁)(g − m);  v += (1 − β₂)(g² − v);  w −= rate · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · (decay + m / (√v + ε))

A thread takes a vector of four entries. It reads their gradients, and touches the rest of their state only if one of
them changes, so a table that few samples reached costs little. Masks cover whole vectors, which keeps accesses 16 bytes
wide, unless the count is RAGGED. 1 − βᵗ comes from a series in t · ln β, where subtraction would cancel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.field_training import contract
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_GRADIENT_LIMIT = tl.constexpr(contract.GRADIENT_LIMIT)
_LAST_STEP = tl.constexpr(contract.LAST_STEP)


class Config(NamedTuple):
    vectors: int
    num_warps: int


@launch_rule("triton.adam")
def config() -> Config:
    return Config(vectors=128, num_warps=4)


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    series = -x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(x > -0.25, series, 1.0 - tl.exp(x))


@triton.jit
def _clipped(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    if bound is not None:
        x = tl.where(x > bound, bound, tl.where(x < -bound, -bound, x))
    return x


@triton.jit(do_not_specialize=["count", "matrix_count", "start", "stop", "sparse_start"])
def adam_update(
    parameters: tl.tensor,
    gradients: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    steps: tl.tensor,
    rate_factor: tl.tensor,
    count: tl.tensor,
    matrix_count: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    sparse_start: tl.tensor,
    matrix_rate: float,
    table_rate: float,
    blend1: float,
    blend2: float,
    log_beta1: float,
    log_beta2: float,
    epsilon: float,
    l2_reg: float,
    relative: float,
    absolute: float,
    bound: tl.tensor,
    table_l2_reg: float,
    gradient_bound: tl.tensor,
    VECTORS: tl.constexpr,
    RAGGED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    vectors = 4 * (tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None])
    offs = vectors + tl.arange(0, 4)[None, :]
    mask = (offs if RAGGED else vectors) < count
    gradient = tl.load(gradients + offs, mask=mask, other=0.0)
    in_matrix = offs < matrix_count
    live = (gradient != 0) | (in_matrix if sparse_start is None else offs < sparse_start)
    touched = mask & (tl.max(live.to(tl.int32), axis=1, keep_dims=True) != 0)
    changes = live & (offs >= start) & (offs < stop) & (tl.abs(gradient) < _GRADIENT_LIMIT)
    weight = tl.load(parameters + offs, mask=touched, other=0.0)
    first = tl.load(first_moments + offs, mask=touched, other=0.0)
    second = tl.load(second_moments + offs, mask=touched, other=0.0)
    step = tl.load(steps + offs, mask=touched, other=0)

    gradient = tl.where(changes, gradient, 0.0) + tl.where(in_matrix, l2_reg, table_l2_reg) * weight
    gradient = _clipped(gradient, gradient_bound)
    new_first = first + blend1 * (gradient - first)
    new_second = second + blend2 * (gradient * gradient - second)
    new_step = tl.minimum(step + 1, _LAST_STEP)
    t = new_step.to(tl.float32)
    rate = tl.where(in_matrix, matrix_rate, table_rate)
    if rate_factor is not None:
        rate *= tl.load(rate_factor).to(tl.float32)
    rate *= tl.sqrt(_one_minus_exp(t * log_beta2)) / _one_minus_exp(t * log_beta1)
    decay = relative * weight + tl.where(weight > 0, absolute, tl.where(weight < 0, -absolute, 0.0))
    moved = _clipped(weight - rate * (decay + new_first / (tl.sqrt(new_second) + epsilon)), bound)

    tl.store(parameters + offs, tl.where(changes, moved, weight), mask=touched)
    tl.store(first_moments + offs, tl.where(changes, new_first, first), mask=touched)
    tl.store(second_moments + offs, tl.where(changes, new_second, second), mask=touched)
    tl.store(steps + offs, tl.where(changes, new_step, step), mask=touched)
    tl.store(gradients + offs, 0.0, mask=touched)


def launch_adam(
    parameters: torch.Tensor,
    gradients: torch.Tensor,
    first_moments: torch.Tensor,
    second_moments: torch.Tensor,
    steps: torch.Tensor,
    rate_factor: torch.Tensor | None,
    ranges: list[int],
    coefficients: list[float],
) -> None:
    refuse_float64("adam_step", parameters)
    state = contract.AdamState(parameters, gradients, first_moments, second_moments, steps)
    contract.require_own_memory(state, rate_factor)
    packed = [array.contiguous() for array in state]
    count, (vectors, num_warps) = parameters.numel(), config()
    matrix_count, start, stop, sparse_start = ranges
    *always_used, bound, table_l2_reg, gradient_bound = coefficients
    # An option that is off is passed as None, which compiles it out.
    launch(
        adam_update, ceil_div(count, 4 * vectors), *packed, rate_factor, count,
        matrix_count, start, stop, None if sparse_start == matrix_count else sparse_start,
        *always_used, bound or None, table_l2_reg, gradient_bound or None,
        VECTORS=vectors, RAGGED=count % 4 != 0, num_warps=num_warps, **with_pdl(parameters.device),
    )  # fmt: skip
    for array, updated in zip(state, packed, strict=True):
        if updated is not array:
            array.copy_(updated)
