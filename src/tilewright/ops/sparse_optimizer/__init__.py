"""A row-sparse table's gradient, its norm and its update. `tw.nn` and `tw.optim` are their public face."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.sparse_optimizer import contract
from tilewright.ops.sparse_optimizer.contract import State, Update
from tilewright.spec import Tensor

__all__ = ["table_bags", "table_entries", "table_norm", "table_update"]


@fast_path
def table_bags(table: Tensor, ids: Tensor, bounds: Tensor, scales: Tensor | None = None) -> Tensor:
    """For each bag, the sum of `scales[i] * table[ids[i]]` for i from its bound to the next. Id -1 is skipped."""
    backend = common_backend("table_bags", table, ids, bounds, optional=(scales,))
    contract.check_bags(table, ids, bounds, scales)
    return kernels("sparse_optimizer", backend).bags(table, ids, bounds, scales)


@fast_path
def table_entries(
    ids: Tensor,
    gradients: Tensor,
    rows: int,
    padding_idx: int,
    bags: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradient of a lookup, as an int64 row and its values for each of the `(count,)` ids.

    The entry of an id that is out of range, or is `padding_idx`, is blank, and names the largest id that is neither.
    With `bags`, id i takes row `bags[i]` of `gradients`. With `scales`, its values are multiplied by `scales[i]`.
    """
    backend = common_backend("table_entries", gradients, ids, optional=(bags, scales))
    contract.check_gradients(ids, gradients, bags, scales)
    return kernels("sparse_optimizer", backend).entries(ids, gradients, rows, padding_idx, bags, scales)


@fast_path
def table_norm(ids: Tensor, values: Tensor, rows: int) -> Tensor:
    """The squared norm of a gradient, in which the entries of one row count as their sum."""
    backend = common_backend("table_norm", values, ids)
    contract.check_entries("table_norm", ids, values)
    return kernels("sparse_optimizer", backend).squared_norm(ids, values, rows)


@fast_path
def table_update(dst: Tensor, state: State, ids: Tensor, values: Tensor, settings: Update) -> None:
    """One step of an optimizer, in place, on the rows of the table `dst` that the gradient touches."""
    backend = common_backend("table_update", dst, ids, values)
    contract.check_update(dst, state, ids, values, settings)
    kernels("sparse_optimizer", backend).update(dst, state, ids, values, settings)
