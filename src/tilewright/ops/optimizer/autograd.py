"""A lookup whose derivative is a sparse tensor, on every torch device."""

from typing import Any

import torch

from tilewright.ops.optimizer import kernels_for
from tilewright.ops.rows import gather_rows
from tilewright.runtime.triton.binding import bind


def lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int | None = None) -> torch.Tensor:
    """`tw.gather_rows(weight, ids)`, whose backward pass adds a `sparse_gradient` to `weight.grad`."""
    found = _lookup(weight, ids, -1 if padding_idx is None else padding_idx)
    accumulate_by_listing(weight, found)
    return found


def sparse_gradient(
    ids: torch.Tensor, gradients: torch.Tensor, rows: int, padding_idx: int | None = None
) -> torch.Tensor:
    """The gradient of a table of `rows` rows, from those of the rows that `ids` looked up: `(*ids.shape, width)`.

    It is an uncoalesced COO tensor in memory of its own, with one entry for each id. The entries of -1 and of
    `padding_idx` are blank (see `contract`), whatever `gradients` holds there. Nothing waits for the device.
    """
    width = gradients.shape[-1]
    ids, gradients = ids.reshape(-1), gradients.reshape(-1, width)
    if rows == 0:
        ids, gradients = ids[:0], gradients[:0]
    indices, values = _entries(ids, gradients, rows, -1 if padding_idx is None else padding_idx)
    if values.is_cpu:
        # A CPU adds two sparse tensors in their own dtype, unless one's values are strided: then it lists both.
        values = torch.stack((values, values), dim=2)[:, :, 0]
    return _as_sparse(indices[None], values, (rows, width))


def accumulate_by_listing(weight: torch.Tensor, output: torch.Tensor) -> None:
    """Make the backward pass through `output` append to `weight.grad`, and never sum.

    torch sums a sparse gradient that has more entries than elements: in 16 bits, and waiting for the device.
    """
    if torch.compiler.is_compiling() or not (output.requires_grad and weight.requires_grad and weight.is_leaf):
        return
    # A hook on this node, unlike one on the tensor, is not run by `torch.autograd.grad`, and dies with the graph.
    accumulator: Any = torch.autograd.graph.get_gradient_edge(weight).node
    if "tilewright" in accumulator.metadata:
        return

    def append(gradients: tuple[torch.Tensor | None]) -> tuple[torch.Tensor] | None:
        earlier, (later,) = weight.grad, gradients
        if earlier is None or later is None or not (earlier.is_sparse and later.is_sparse):
            return None
        weight.grad = None
        if earlier._nnz() == 0:
            return None
        indices = torch.cat((earlier._indices(), later._indices()), dim=1)
        return (_as_sparse(indices, torch.cat((earlier._values(), later._values())), weight.shape),)

    accumulator.metadata["tilewright"] = accumulator.register_prehook(append)


def _as_sparse(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, device=values.device, check_invariants=False)


def _run_entries(
    ids: torch.Tensor, gradients: torch.Tensor, rows: int, padding_idx: int
) -> tuple[torch.Tensor, torch.Tensor]:
    indices, values = kernels_for(gradients).gradient_entries(ids, gradients, rows, padding_idx)
    return indices, values.contiguous()


def _fake_entries(ids: torch.Tensor, gradients: torch.Tensor, *_: int) -> tuple[torch.Tensor, torch.Tensor]:
    return ids.new_empty(ids.shape, dtype=torch.int64), gradients.new_empty(gradients.shape)


def _run_lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int) -> torch.Tensor:
    found = gather_rows(weight, ids)
    # autograd forbids writing into a view that a custom function made.
    return found if found._base is None else found.clone()


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    weight, ids, ctx.padding_idx = inputs
    ctx.rows = weight.shape[0]
    ctx.save_for_backward(ids)


def _backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return sparse_gradient(ctx.saved_tensors[0], gradients, ctx.rows, ctx.padding_idx), None, None


_entries = bind("table_gradient", _run_entries, fake=_fake_entries)
_lookup = bind(
    "table_lookup",
    _run_lookup,
    fake=lambda weight, ids, _: weight.new_empty((*ids.shape, weight.shape[1])),
    save=_save,
    backward=_backward,
)
