"""What `linear_cross_entropy` accepts."""

from tilewright.ops._common.operands import (
    require_axes,
    require_count,
    require_floats,
    require_indices,
    require_number,
    require_shape,
)
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

OP = "linear_cross_entropy"
REDUCTIONS = ("mean", "sum", "none")
BAD_LABEL = Fault(f"{OP}: a label is out of range: each must be a row of the weight, ignore_index or -1")


def check(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    softcap: float | None,
    logit_scale: float,
    reduction: str,
) -> tuple[int, float | None, float, str]:
    """Returns the options as the plain types that back ends take."""
    require_floats(OP, x=x, weight=weight, bias=bias)
    require_indices(OP, labels=labels)
    require_axes(OP, "..., width", x=x)
    require_axes(OP, "vocabulary, width", weight=weight)
    if weight.shape[0] == 0:
        raise ValueError(f"{OP}: weight must have at least one row, got shape {tuple(weight.shape)}")
    require_shape(OP, (weight.shape[0], x.shape[-1]), weight=weight)
    require_shape(OP, (weight.shape[0],), bias=bias)
    require_shape(OP, x.shape[:-1], labels=labels)
    require_count(OP, "ignore_index", ignore_index, least=-(2**31))
    if ignore_index >= 2**31:
        raise ValueError(f"{OP}: ignore_index must be less than {2**31}, got {ignore_index}")
    if softcap is not None:
        require_number(OP, "softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"{OP}: softcap must be positive, or None for no cap, got {softcap}")
    require_number(OP, "logit_scale", logit_scale)
    if reduction not in REDUCTIONS:
        raise ValueError(f"{OP}: unknown reduction {reduction!r}; choose from {', '.join(REDUCTIONS)}")
    return int(ignore_index), None if softcap is None else float(softcap), float(logit_scale), reduction


def is_counted(labels: Tensor, ignore_index: int) -> Tensor:
    return (labels != ignore_index) & (labels != -1)
