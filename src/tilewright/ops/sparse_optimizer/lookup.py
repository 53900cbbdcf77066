"""An embedding lookup whose gradient is a sparse tensor, on every torch device.

Gradients accumulate by listing their entries one after another, so no sum is rounded. torch's own sparse addition will
not do. On a CPU it coalesces, and refuses 16-bit values. On a GPU it coalesces once there are more entries than
elements: in the table's dtype, and with a wait for the device.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from tilewright.ops._common.array_api import full_precision
from tilewright.ops.rows import gather_rows
from tilewright.ops.sparse_optimizer import staging, table_entries
from tilewright.runtime.fast_path import private
from tilewright.runtime.registry import backend_of
from tilewright.runtime.triton.binding import bind, is_traced, needs_gradient

# Row numbers, `(count,)`, and their values, `(count, width)`.
Entries = tuple[torch.Tensor, torch.Tensor]


def lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int | None = None) -> torch.Tensor:
    """`tw.gather_rows(weight, ids)`, whose backward pass appends one entry for each id to the sparse `weight.grad`.

    The entries of -1 and of `padding_idx` are blank (see `contract`). Nothing waits for the device.
    """
    run = torch.ops.tilewright.table_lookup.default if torch.compiler.is_compiling() else _lookup
    return run(weight, ids, -1 if padding_idx is None else padding_idx)


def _lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int) -> torch.Tensor:
    if not needs_gradient(weight):
        return _rows(weight, ids)
    return _apply_lookup(anchor_of(weight), weight.detach(), ids, ids, weight.shape[0], padding_idx)


@torch._disable_dynamo
def offloaded_lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int | None) -> torch.Tensor:
    """`lookup` for a table in host memory, from which each distinct row is read once."""
    rows, slots = staging.staged(weight, ids)
    if not needs_gradient(weight):
        return _rows(rows, slots)
    return _apply_lookup(anchor_of(weight), rows, slots, ids, len(weight), -1 if padding_idx is None else padding_idx)


class _Lookup(torch.autograd.Function):
    """Gives `source[slots]`, which are the rows `ids` of a table that has `rows`."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        source: torch.Tensor,
        slots: torch.Tensor,
        ids: torch.Tensor,
        rows: int,
        padding_idx: int,
    ) -> torch.Tensor:
        ctx.anchor, ctx.rows, ctx.padding_idx = anchor, rows, padding_idx
        ctx.save_for_backward(ids)
        return _rows(source, slots)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        if ids.ndim != 1:
            ids, gradients = ids.reshape(-1), gradients.reshape(-1, gradients.shape[-1])
        if ctx.rows == 0:
            # A blank entry would have no row to name.
            ids, gradients = ids[:0], gradients[:0]
        entries = _entries(ids, gradients, ctx.rows, ctx.padding_idx)
        return deposit(ctx.anchor, entries), None, None, None, None, None


def without_blanks(gradient: torch.Tensor) -> torch.Tensor:
    """For code that does not know them. This waits for the device."""
    values = gradient._values()
    is_real = ((values != 0) | ~values.signbit()).any(1)
    if is_real.all():
        return gradient
    return sparse_view(gradient._indices()[0, is_real], values[is_real], len(gradient))


def writable_rows(weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`gather_rows`, never as a view: autograd forbids writing into one that a custom function made."""
    found = gather_rows(weight, ids)
    return found if backend_of(weight) == "triton" or found._base is None else found.clone()


def _run_entries(
    ids: torch.Tensor, gradients: torch.Tensor, rows: int, padding_idx: int
) -> tuple[torch.Tensor, torch.Tensor]:
    indices, values = table_entries(ids, gradients, rows, padding_idx)
    return indices, values.contiguous()


def fake_entries(ids: torch.Tensor, gradients: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return ids.new_empty(ids.shape, dtype=torch.int64), gradients.new_empty((ids.shape[0], gradients.shape[1]))


def anchor_of(weight: torch.Tensor) -> torch.Tensor:
    """An empty tensor that stands for `weight` in the graph, shared by all of its lookups.

    A lookup takes it as an input, keeps it alive, and in its backward pass returns `deposit(anchor, entries)`.
    """
    edge: Any = torch.autograd.graph.get_gradient_edge(weight)
    key = "tilewright", edge.output_nr
    known = edge.node.metadata.get(key)
    if known is None and weight.is_leaf:
        # A hook on this node, unlike one on the tensor, is not run by `torch.autograd.grad`, and dies with the graph.
        edge.node.register_prehook(lambda gradients: _after_earlier(weight, gradients[0]))
    anchor = None if known is None else known()
    if anchor is None:
        anchor = _apply_collect(weight)
        edge.node.metadata[key] = weakref.ref(anchor)
    return anchor


def deposit(anchor: torch.Tensor, entries: Entries) -> torch.Tensor:
    collector: Any = anchor.grad_fn
    collector.pending.setdefault(torch._C._current_graph_task_id(), []).append(entries)
    # With a gradient, and not None, autograd makes the collector's stream wait for this one.
    return anchor.detach()


class _Collect(torch.autograd.Function):
    """Runs after every lookup of one backward pass. Passes may nest, so each has a list of its own."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        ctx.rows, ctx.pending = weight.shape[0], {}
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> torch.Tensor:
        return _as_sparse(ctx.pending.pop(torch._C._current_graph_task_id()), ctx.rows)


def _applier(function: Any) -> Callable[..., Any]:
    """`function.apply`, less its layer for torch's transforms while none is at work."""
    bare = private.bare_apply(function) if private.ENABLED else function.apply
    return lambda *args: (function.apply if is_traced() else bare)(*args)


_apply_lookup, _apply_collect = _applier(_Lookup), _applier(_Collect)


def _after_earlier(weight: torch.Tensor, later: torch.Tensor | None) -> tuple[torch.Tensor] | None:
    """Moves `weight.grad` to the front of the gradient that is about to be stored there."""
    earlier = weight.grad
    if earlier is None or later is None or not all(x.is_sparse and x.sparse_dim() == 1 for x in (earlier, later)):
        return None
    parts = [(x._indices()[0], x._values()) for x in (earlier, later)]
    joined = (_as_sparse(parts, len(weight)),) if earlier._nnz() else None
    weight.grad = None
    return joined


def _as_sparse(parts: list[Entries], rows: int) -> torch.Tensor:
    indices, values = parts[0]
    if len(parts) > 1:
        # A CPU's autocast refuses to join 16-bit arrays of the dtype that it does not use.
        with full_precision(values):
            indices, values = (torch.cat(each) for each in zip(*parts, strict=True))
    return (torch.ops.tilewright.sparse_copy.default if is_traced() else sparse_view)(indices, values, rows)


def sparse_view(indices: torch.Tensor, values: torch.Tensor, rows: int) -> torch.Tensor:
    # torch 2.11's public constructor warns of unchecked indices even when told not to check, which would wait.
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default(
        1, 1, (rows, values.shape[1]), indices[None], values,
        dtype=values.dtype, layout=torch.sparse_coo, device=values.device,
    )  # fmt: skip


def _sparse_copy(indices: torch.Tensor, values: torch.Tensor, rows: int) -> torch.Tensor:
    """Inductor does not know that a sparse tensor keeps its arguments, and could reuse their memory."""
    return sparse_view(indices.clone(), values.clone(), rows)


# Both hide the reference too from torch.compile, because its shapes depend on the ids.
_rows = bind("table_rows", writable_rows, fake=lambda weight, ids: weight.new_empty((*ids.shape, weight.shape[1])))
_entries = bind("table_gradient", _run_entries, fake=fake_entries)

# Dynamo refuses sparse tensors and autograd's nodes. It sees this op whole, and the stage after it traces through.
torch.library.define("tilewright::table_lookup", "(Tensor weight, Tensor ids, SymInt padding_idx) -> Tensor")
torch.library.impl("tilewright::table_lookup", "CompositeImplicitAutograd", _lookup)

torch.library.define("tilewright::sparse_copy", "(Tensor indices, Tensor values, SymInt rows) -> Tensor")
torch.library.impl("tilewright::sparse_copy", "CompositeExplicitAutograd", _sparse_copy)
torch.library.register_fake("tilewright::sparse_copy", _sparse_copy)
