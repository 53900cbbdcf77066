"""The row ops in plain array code."""

from tilewright.ops.plain import namespace
from tilewright.ops.rows import contract
from tilewright.spec import Tensor

__all__ = ["gather_rows"]


def gather_rows(table: Tensor, idx: Tensor) -> Tensor:
    contract.check_gather(table, idx)
    return gather(table, idx)


def gather(table: Tensor, idx: Tensor) -> Tensor:
    xp = namespace(table)
    rows, width = table.shape
    wanted = xp.reshape(idx, (-1,))
    contract.GATHER_FAULT.raise_if(xp.any((wanted < -1) | (wanted >= rows)))
    gathered = xp.zeros((wanted.shape[0], width), dtype=table.dtype, device=table.device)
    present = wanted >= 0
    gathered[present] = table[wanted[present]]
    return xp.reshape(gathered, (*idx.shape, width))
