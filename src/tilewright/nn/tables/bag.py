"""Sums or means of bags of a table's rows, in one fused lookup."""

from typing import Any

import torch
import torch.distributed as dist

from tilewright.nn.tables import all_to_all
from tilewright.nn.tables.embedding import ShardableTable, padding_row
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend, require_floats, require_indices, require_shape
from tilewright.ops.rows import gather_rows
from tilewright.ops.sparse_optimizer import lookup, staging, table_bags, table_entries
from tilewright.runtime.triton.binding import needs_gradient

_NAME = "SparseEmbeddingBag"


class SparseEmbeddingBag(ShardableTable):
    """`torch.nn.EmbeddingBag`, with a sparse `weight.grad` for the optimizers of `tw.optim`.

    Id -1 and `padding_idx` are left out of their bag, and a mean divides by the count of the others.
    `group` shards the table as `ShardedEmbedding` does; None keeps it whole.
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        mode: str = "sum",
        group: dist.ProcessGroup | None = None,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        offload: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f"{_NAME}: mode must be 'sum' or 'mean', got {mode!r}")
        super().__init__(rows, dim, group, offload, dtype, device)
        self.mode, self.include_last_offset = mode, bool(include_last_offset)
        self.padding_idx = padding_row(_NAME, padding_idx, self.num_rows)
        self.reset_parameters()

    @torch._disable_dynamo
    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`(bags, dim)`, from `(bags, length)` ids, or from `(count,)` ids and the `offsets` at which bags start."""
        self._require(self._check, input, offsets, per_sample_weights)
        ids, bounds = self._kept(input), self._bounds(input, offsets)
        scales = self._scales(ids, bounds, per_sample_weights)
        if self.group is not None:
            route = self._route(ids, needs_gradient(self.weight))
            asked = self._local_lookup(route.asked, None)
            rows = all_to_all.send_rows(asked.detach(), route)
            return _Pool.apply(asked, scales, rows, route.slots, bounds, route.slots, route)
        weight = self._joined_weight()
        rows, slots = staging.staged(weight, ids) if self.offload else (weight.detach(), ids)
        return _Pool.apply(weight if needs_gradient(weight) else None, scales, rows, slots, bounds, ids, None)

    def _check(self, ids: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None) -> None:
        common_backend(_NAME, self.weight, ids, optional=(offsets, weights))
        require_indices(_NAME, input=ids)
        if ids.ndim != (2 if offsets is None else 1):
            raise ValueError(
                f"{_NAME}: input must be (bags, length) with no offsets, or (count,) with them, got {tuple(ids.shape)}"
            )
        if weights is not None:
            require_floats(_NAME, per_sample_weights=weights)
            require_shape(_NAME, ids.shape, per_sample_weights=weights)
        if offsets is None:
            return
        require_indices(_NAME, offsets=offsets)
        if offsets.ndim != 1 or len(offsets) < self.include_last_offset + bool(len(ids)):
            raise ValueError(f"{_NAME}: offsets of shape {tuple(offsets.shape)} do not put {len(ids)} ids into bags")
        # The kernel checks these too, but the other ranks would not hear of it.
        if self.group is not None:
            bounds = self._bounds(ids, offsets)
            if (bounds[0] != 0) | (bounds[-1] != len(ids)) | (bounds.diff() < 0).any():
                raise ValueError(f"{_NAME}: offsets must rise from 0, and end within the {len(ids)} ids")

    def _kept(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids.reshape(-1)
        return ids if self.padding_idx is None else ids.masked_fill(ids == self.padding_idx, -1)

    def _bounds(self, ids: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
        if offsets is None:
            count, length = ids.shape
            return (
                torch.arange(0, count * length + 1, length, device=ids.device) if length else ids.new_zeros(count + 1)
            )
        bounds = offsets.long().contiguous()
        return bounds if self.include_last_offset else torch.nn.functional.pad(bounds, (0, 1), value=len(ids))

    def _scales(self, ids: torch.Tensor, bounds: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor | None:
        """Each id's factor in its bag's sum."""
        wide = torch.promote_types(self.weight.dtype, torch.float32)
        scales = None if weights is None else weights.reshape(-1).to(wide)
        if self.mode == "sum":
            return scales
        kept_before = torch.nn.functional.pad((ids != -1).cumsum(0), (1, 0))
        counts = kept_before[bounds.clamp(0, len(ids))].diff().clamp(min=1).to(wide)[_bags_of(bounds, len(ids))]
        return counts.reciprocal() if scales is None else scales / counts

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _bags_of(bounds: torch.Tensor, count: int) -> torch.Tensor:
    """Each id's bag. It is one of them even if `bounds` is out of order."""
    return torch.searchsorted(bounds[1:-1], torch.arange(count, device=bounds.device), right=True)


@fast_path
def _entries(
    ids: torch.Tensor, grad: torch.Tensor, rows: int, bounds: torch.Tensor, scales: torch.Tensor | None
) -> lookup.Entries:
    return table_entries(ids, grad, rows, -1, _bags_of(bounds, len(ids)), scales)


class _Pool(torch.autograd.Function):
    """Sums `rows[slots]`. These are the rows `ids` of `table`, or with a `route`, what other ranks' `table` sent."""

    @staticmethod
    def forward(
        ctx: Any,
        table: torch.Tensor | None,
        scales: torch.Tensor | None,
        rows: torch.Tensor,
        slots: torch.Tensor,
        bounds: torch.Tensor,
        ids: torch.Tensor,
        route: all_to_all.Route | None,
    ) -> torch.Tensor:
        ctx.route, ctx.table_rows = route, len(rows)
        if route is None and table is not None:
            ctx.collector, ctx.table_rows = lookup.Collector.enlisting(ctx, table), len(table)
        ctx.save_for_backward(scales, bounds, ids, *((rows, slots) if ctx.needs_input_grad[1] else ()))
        return table_bags(rows, slots, bounds, scales)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        scales, bounds, ids, *looked_up = ctx.saved_tensors
        table_grad, scales_grad = None, None
        if ctx.needs_input_grad[0]:
            entries = _entries(ids, grad, ctx.table_rows, bounds, scales)
            if ctx.route is None:
                table_grad = ctx.collector.deposit(ctx, entries)
            else:
                table_grad = all_to_all.return_gradients(entries[1], ctx.route)
        if ctx.needs_input_grad[1]:
            scales_grad = (
                gather_rows(*looked_up).to(scales.dtype) * gather_rows(grad, _bags_of(bounds, len(ids)))
            ).sum(1)
        return table_grad, scales_grad, *[None] * 5
