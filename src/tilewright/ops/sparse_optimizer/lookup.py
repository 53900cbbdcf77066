"""A lookup whose derivative is a sparse tensor, on every torch device."""

from typing import Any

import torch

from tilewright.ops.rows import gather_rows
from tilewright.ops.sparse_optimizer import accumulation, table_entries
from tilewright.runtime.registry import backend_of
from tilewright.runtime.triton.binding import bind, needs_gradient


def lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int | None = None) -> torch.Tensor:
    """`tw.gather_rows(weight, ids)`, whose backward pass appends one entry for each id to the sparse `weight.grad`.

    The entries of -1 and of `padding_idx` are blank (see `contract`). Nothing waits for the device.
    """
    run = torch.ops.tilewright.table_lookup.default if torch.compiler.is_compiling() else _lookup
    return run(weight, ids, -1 if padding_idx is None else padding_idx)


def _lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int) -> torch.Tensor:
    if not needs_gradient(weight):
        return _rows(weight, ids)
    return _Lookup.apply(accumulation.anchor_of(weight), weight.detach(), ids, padding_idx)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, weight: torch.Tensor, ids: torch.Tensor, padding_idx: int
    ) -> torch.Tensor:
        ctx.anchor, ctx.rows, ctx.padding_idx = anchor, weight.shape[0], padding_idx
        ctx.save_for_backward(ids)
        return _rows(weight, ids)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        ids, gradients = ctx.saved_tensors[0].reshape(-1), gradients.reshape(-1, gradients.shape[-1])
        if ctx.rows == 0:
            # A blank entry would have no row to name.
            ids, gradients = ids[:0], gradients[:0]
        entries = _entries(ids, gradients, ctx.rows, ctx.padding_idx)
        return accumulation.deposit(ctx.anchor, entries), None, None, None


def writable_rows(weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`gather_rows`, never as a view: autograd forbids writing into one that a custom function made."""
    found = gather_rows(weight, ids)
    return found if backend_of(weight) == "triton" or found._base is None else found.clone()


def _run_entries(
    ids: torch.Tensor, gradients: torch.Tensor, rows: int, padding_idx: int
) -> tuple[torch.Tensor, torch.Tensor]:
    indices, values = table_entries(ids, gradients, rows, padding_idx)
    return indices, values.contiguous()


def fake_entries(ids: torch.Tensor, gradients: torch.Tensor, *_: int) -> tuple[torch.Tensor, torch.Tensor]:
    return ids.new_empty(ids.shape, dtype=torch.int64), gradients.new_empty(gradients.shape)


# Both hide the reference too from torch.compile, because its shapes depend on the ids.
_rows = bind("table_rows", writable_rows, fake=lambda weight, ids: weight.new_empty((*ids.shape, weight.shape[1])))
_entries = bind("table_gradient", _run_entries, fake=fake_entries)

# Dynamo refuses sparse tensors and autograd's nodes. It sees this op whole, and the stage after it traces through.
torch.library.define("tilewright::table_lookup", "(Tensor weight, Tensor ids, SymInt padding_idx) -> Tensor")
torch.library.impl("tilewright::table_lookup", "CompositeImplicitAutograd", _lookup)
