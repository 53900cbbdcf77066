"""A table's gradient and its update in plain array code. docs/optimizers.md has the formulas."""

import math

import numpy as np

from tilewright.ops._common.array_api import arange, cast, namespace, widened
from tilewright.ops.rows import reference as rows_reference
from tilewright.ops.sparse_optimizer import contract
from tilewright.ops.sparse_optimizer.contract import COLUMN_STEP, SMALLEST_NORMAL_FLOAT16, WORD, State, Update, mix
from tilewright.spec import Tensor, dtype_of

__all__ = ["table_bags", "table_entries", "table_norm", "table_update"]


def table_bags(table: Tensor, ids: Tensor, bounds: Tensor, scales: Tensor | None = None) -> Tensor:
    contract.check_bags(table, ids, bounds, scales)
    return bags(table, ids, bounds, scales)


def table_entries(
    ids: Tensor,
    gradients: Tensor,
    rows: int,
    padding_idx: int,
    bags: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    contract.check_gradients(ids, gradients, bags, scales)
    return entries(ids, gradients, rows, padding_idx, bags, scales)


def table_norm(ids: Tensor, values: Tensor, rows: int) -> Tensor:
    contract.check_entries("table_norm", ids, values)
    return squared_norm(ids, values, rows)


def table_update(dst: Tensor, state: State, ids: Tensor, values: Tensor, settings: Update) -> None:
    contract.check_update(dst, state, ids, values, settings)
    update(dst, state, ids, values, settings)


def bags(table: Tensor, ids: Tensor, bounds: Tensor, scales: Tensor | None) -> Tensor:
    xp, count, num_bags = namespace(table), ids.shape[0], bounds.shape[0] - 1
    ids, bounds = cast(ids, "int64"), cast(bounds, "int64")
    is_ordered = bounds[0] == 0 and bounds[-1] == count and xp.all(bounds[1:] >= bounds[:-1])
    contract.BAG_FAULT.raise_if(not is_ordered or xp.any((ids < -1) | (ids >= table.shape[0])))
    is_kept = ids >= 0
    values = widened(table[ids[is_kept]])[0]
    if scales is not None:
        values = values * scales[is_kept][:, None]
    owners = xp.searchsorted(bounds, arange(count, ids)[is_kept], side="right") - 1
    filled, sums = rows_reference.coalesced(values, owners, num_bags)
    pooled = xp.zeros((num_bags, table.shape[1]), dtype=table.dtype, device=table.device)
    pooled[filled] = cast(sums, dtype_of(table))
    return pooled


def entries(
    ids: Tensor, gradients: Tensor, rows: int, padding_idx: int, bags: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    xp = namespace(gradients)
    if bags is not None:
        gradients = gradients[cast(bags, "int64")]
    if scales is not None:
        gradients = cast(widened(gradients)[0] * scales[:, None], dtype_of(gradients))
    ids = cast(ids, "int64")
    is_kept = (ids >= 0) & (ids < rows) & (ids != padding_idx)
    placeholder = xp.max(ids[is_kept]) if xp.any(is_kept) else max(padding_idx, 0)
    # Adding 0 turns -0.0 into 0.0, so that no real entry is blank.
    values = xp.where(is_kept[:, None], gradients + 0.0, -0.0)
    return xp.where(is_kept, ids, placeholder), cast(values, dtype_of(gradients))


def coalesced(ids: Tensor, values: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The touched rows, and each one's summed gradient."""
    xp = namespace(values)
    contract.ROW_FAULT.raise_if(xp.any((ids < 0) | (ids >= rows)))
    is_real = ~xp.all((values == 0) & xp.signbit(values), axis=1)
    return rows_reference.coalesced(widened(values)[0], xp.where(is_real, ids, -1), rows)


def squared_norm(ids: Tensor, values: Tensor, rows: int) -> Tensor:
    _, sums = coalesced(ids, values, rows)
    return namespace(sums).sum(sums * sums)


def update(weight: Tensor, state: State, ids: Tensor, values: Tensor, settings: Update) -> None:
    rows, gradient = coalesced(ids, values, weight.shape[0])
    state["step"][...] = step = int(state["step"]) + 1
    decay, change = _METHODS[settings.method](state, rows, gradient, step, settings._replace(lr=float(settings.lr)))
    moved = widened(weight[rows])[0] * decay - change
    if weight.dtype.itemsize == 2:
        noise = rounding_noise(settings.noise_key, step, rows + settings.first_row, weight.shape[1])
        moved = round_stochastically(cast(moved, "float32"), noise, dtype_of(weight))
    weight[rows] = cast(moved, dtype_of(weight))


def _adamw(state: State, rows: Tensor, g: Tensor, step: int, s: Update) -> tuple[Tensor, Tensor]:
    first, second = state["exp_avg"][rows], state["exp_avg_sq"][rows]
    first = first + (g - first) * (1 - s.beta1)
    second = second + (g * g - second) * (1 - s.beta2)
    state["exp_avg"][rows], state["exp_avg_sq"][rows] = cast(first, "float32"), cast(second, "float32")
    rate = s.lr * math.sqrt(1 - s.beta2**step) / (1 - s.beta1**step)
    return 1 - s.lr * s.weight_decay, rate * (first / (namespace(g).sqrt(second) + s.eps))


def _rowwise_adam(state: State, rows: Tensor, g: Tensor, step: int, s: Update) -> tuple[Tensor, Tensor]:
    xp = namespace(g)
    total = float(state["log_decay"]) + float(state["log_decay_rest"])
    total += math.log(max(1 - s.lr * s.weight_decay, contract.LEAST_DECAY))
    state["log_decay"][...] = float(np.float32(total))
    state["log_decay_rest"][...] = total - float(state["log_decay"])
    decay = xp.exp(state["log_decay"] - state["last_log_decay"][rows])
    gap = cast(step - state["last_step"][rows], "float32")
    second = state["exp_avg_sq"][rows] * xp.exp(gap * contract.log_of(s.beta2)) + (1 - s.beta2) * xp.mean(g * g, axis=1)
    state["exp_avg_sq"][rows] = cast(second, "float32")
    state["last_step"][rows], state["last_log_decay"][rows] = step, state["log_decay"]
    return decay[:, None], g * (s.lr / (xp.sqrt(second * (1 / (1 - s.beta2**step))) + s.eps))[:, None]


def _adagrad(state: State, rows: Tensor, g: Tensor, step: int, s: Update) -> tuple[Tensor, Tensor]:
    xp = namespace(g)
    total = state["sum"][rows] + xp.mean(g * g, axis=1)
    state["sum"][rows] = cast(total, "float32")
    return 1.0, g * (s.lr / (xp.sqrt(total) + s.eps))[:, None]


_METHODS = {"SparseAdamW": _adamw, "RowwiseAdam": _rowwise_adam, "RowwiseAdagrad": _adagrad}


def rounding_noise(key: int, step: int, rows: Tensor, width: int) -> Tensor:
    """16 random bits for each column of the given rows of the whole table."""
    row_keys = mix(mix(mix(key ^ mix(step & WORD)) ^ (rows & WORD)) ^ (rows >> 32))
    return cast(mix((row_keys[:, None] + arange(width, rows) * COLUMN_STEP) & WORD) >> 16, "int32")


def round_stochastically(x: Tensor, noise: Tensor, dtype: str) -> Tensor:
    """float32 `x`, moved to one of its two neighbours in `dtype`, with the odds that leave its mean unchanged."""
    xp = namespace(x)
    dropped = 16 if dtype == "bfloat16" else 13
    size = xp.abs(x)
    # float16's subnormals are spaced as its first normal numbers are, so they are rounded among those.
    lift = cast(size < SMALLEST_NORMAL_FLOAT16, "float32") * SMALLEST_NORMAL_FLOAT16 if dtype == "float16" else 0.0
    bits = ((size + lift).view(xp.int32) + (noise >> (16 - dropped))) & -(1 << dropped)
    return xp.where(xp.isnan(x), x, xp.copysign(bits.view(xp.float32) - lift, x))
