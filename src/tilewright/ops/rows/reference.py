"""The row ops in plain array code."""

from tilewright.ops._common.array_api import arange, cast, namespace, working_dtype
from tilewright.ops.rows import contract
from tilewright.quant.weight import Quantized, Rows, dense
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor, dtype_of

__all__ = ["gather_rows", "scatter_add_rows", "scatter_copy_rows"]


def gather_rows(table: Tensor, idx: Tensor) -> Tensor:
    contract.check_gather(table, idx)
    return gather(table, idx)


def scatter_add_rows(
    src: Tensor, idx: Tensor, dst: Tensor, row_map: Tensor | None = None, *, atomic: bool = False
) -> Tensor:
    contract.check_add(src, idx, dst, row_map)
    scatter_add(src, idx, dst, row_map, bool(atomic))
    return dst


def scatter_copy_rows(src: Tensor, idx: Tensor, dst: Tensor, *, unique: bool = False) -> Tensor:
    contract.check_copy(src, idx, dst)
    scatter_copy(src, idx, dst, bool(unique))
    return dst


def gather(table: Tensor, idx: Tensor) -> Tensor:
    if isinstance(table, Quantized) and len(table.parts) == 1:
        # A table may be too large to decode. A row of zero words, which -1 gives, decodes to zeros.
        (part,), width = table.parts, table.shape[1]
        rows = gather(part.row_major(), idx.reshape(-1))
        picked = Quantized((Rows(rows, part.format),), (len(rows), width), table.dtype)
        return dense(picked, table.dtype).reshape(*idx.shape, width)
    table = dense(table, table.dtype)
    xp = namespace(table)
    count, width = table.shape
    indices = xp.reshape(idx, (-1,))
    contract.GATHER_FAULT.raise_if(xp.any((indices < -1) | (indices >= count)))
    gathered = xp.zeros((indices.shape[0], width), dtype=table.dtype, device=table.device)
    present = indices >= 0
    gathered[present] = table[indices[present]]
    return xp.reshape(gathered, (*idx.shape, width))


def scatter_add(src: Tensor, idx: Tensor, dst: Tensor, row_map: Tensor | None, atomic: bool) -> None:
    contract.require_own_memory("scatter_add_rows", dst, src=src, idx=idx, row_map=row_map)
    wide = working_dtype(src, dst)
    rows, sums = coalesced(cast(src, wide), idx, dst.shape[0], row_map)
    dst[rows] = cast(cast(dst[rows], wide) + sums, dtype_of(dst))


def scatter_copy(src: Tensor, idx: Tensor, dst: Tensor, unique: bool) -> None:
    contract.require_own_memory("scatter_copy_rows", dst, src=src, idx=idx)
    xp = namespace(src)
    targets = _targets(idx, dst.shape[0], None, contract.COPY_FAULT)
    keys, order = _sorted(targets)
    is_last = xp.searchsorted(keys, keys, side="right") - 1 == arange(keys.shape[0], keys)
    dst[keys[is_last]] = xp.reshape(src, (targets.shape[0], dst.shape[1]))[order[is_last]]


def coalesced(
    src: Tensor, idx: Tensor, rows: int, row_map: Tensor | None = None, fault: Fault = contract.ADD_FAULT
) -> tuple[Tensor, Tensor]:
    """The distinct rows that `idx` names, ascending, and the sum of each one's source rows, in src's dtype."""
    xp = namespace(src)
    targets = _targets(idx, rows, row_map, fault)
    keys, order = _sorted(targets)
    sums = xp.reshape(src, (targets.shape[0], src.shape[-1]))[order]
    positions = arange(keys.shape[0], keys)
    rank = positions - xp.searchsorted(keys, keys)
    remaining = xp.searchsorted(keys, keys, side="right") - positions
    # Pairwise within each segment of equal keys: no pass writes a row twice, so the order is fixed on any device.
    step, adding = 1, positions
    while (adding := adding[(rank[adding] % (2 * step) == 0) & (remaining[adding] > step)]).shape[0]:
        sums[adding] = sums[adding] + sums[adding + step]
        step *= 2
    return keys[rank == 0], sums[rank == 0]


def _targets(idx: Tensor, rows: int, row_map: Tensor | None, fault: Fault) -> Tensor:
    """The row that each index names, or -1."""
    xp = namespace(idx)
    targets = xp.astype(xp.reshape(idx, (-1,)), xp.int64, copy=True)
    if row_map is not None:
        fault.raise_if(xp.any((targets < -1) | (targets >= row_map.shape[0])))
        mapped = targets >= 0
        targets[mapped] = cast(row_map[targets[mapped]], "int64")
    fault.raise_if(xp.any((targets < -1) | (targets >= rows)))
    return targets


def _sorted(targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets other than -1 in stable order, and where each came from."""
    order = namespace(targets).argsort(targets, stable=True)
    order = order[targets[order] >= 0]
    return targets[order], order
