"""An embedding lookup whose gradient is a sparse tensor, on every torch device.

Gradients accumulate by listing their entries one after another, so no sum is rounded. torch's own sparse addition will
not do. On a CPU it coalesces, and refuses 16-bit values. On a GPU it coalesces once there are more entries than
elements: in the table's dtype, and with a wait for the device.
"""

import threading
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
# Global step hooks that adapt a gradient for torch's own optimizers. `tw.optim` need not run them.
TORCH_ONLY_HOOKS: list[Callable[..., None]] = []


def lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int | None = None) -> torch.Tensor:
    """`tw.gather_rows(weight, ids)`, whose backward pass appends one entry for each id to the sparse `weight.grad`.

    The entries of -1 and of `padding_idx` are blank (see `contract`). Nothing waits for the device.
    """
    run = torch.ops.tilewright.table_lookup.default if torch.compiler.is_compiling() else _lookup
    return run(weight, ids, -1 if padding_idx is None else padding_idx)


def _lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int) -> torch.Tensor:
    if not needs_gradient(weight):
        return _rows(weight, ids)
    return _apply_lookup(weight, weight.detach(), ids, ids, padding_idx)


@torch._disable_dynamo
def offloaded_lookup(weight: torch.Tensor, ids: torch.Tensor, padding_idx: int | None) -> torch.Tensor:
    """`lookup` for a table in host memory, from which each distinct row is read once."""
    rows, slots = staging.staged(weight, ids)
    if not needs_gradient(weight):
        return _rows(rows, slots)
    return _apply_lookup(weight, rows, slots, ids, -1 if padding_idx is None else padding_idx)


class _Lookup(torch.autograd.Function):
    """Gives `source[slots]`, which are the rows `ids` of `weight`."""

    @staticmethod
    def forward(
        ctx: Any, weight: torch.Tensor, source: torch.Tensor, slots: torch.Tensor, ids: torch.Tensor, padding_idx: int
    ) -> torch.Tensor:
        ctx.collector, ctx.padding_idx = Collector.enlisting(ctx, weight), padding_idx
        ctx.save_for_backward(ids)
        return _rows(source, slots)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (ids,), collector = ctx.saved_tensors, ctx.collector
        if ids.ndim != 1:
            ids, gradients = ids.reshape(-1), gradients.reshape(-1, gradients.shape[-1])
        if collector.rows == 0:
            # A blank entry would have no row to name.
            ids, gradients = ids[:0], gradients[:0]
        return collector.deposit(ctx, _entries(ids, gradients, collector.rows, ctx.padding_idx)), None, None, None, None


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


class Collector:
    """Joins the entries of a weight's lookups. In each backward pass, the last of them to run returns them all."""

    _making = threading.Lock()

    def __init__(self) -> None:
        self.rows = 0
        self.lookups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Passes may nest, so each has its own count of lookups, and the entries of those that have run.
        self.passes: dict[int, tuple[int, list[tuple[Entries, torch.cuda.Stream | None]]]] = {}

    @staticmethod
    def enlisting(ctx: Any, weight: torch.Tensor) -> "Collector":
        """For the forward pass of a function of `weight`, its first input. Its backward pass must return `deposit`."""
        node, output = ctx.next_functions[0]
        with Collector._making:
            if (collector := node.metadata.get(("tilewright", output))) is None:
                collector = node.metadata["tilewright", output] = Collector()
                if weight.is_leaf:
                    # Unlike hooks on the tensor, these are not run by `torch.autograd.grad`, and die with the graph.
                    accumulation = _Accumulation(weight)
                    node.register_prehook(accumulation.begin)
                    node.register_hook(accumulation.end)
        collector.rows, collector.lookups[id(ctx)] = weight.shape[0], ctx
        return collector

    def deposit(self, ctx: Any, entries: Entries) -> torch.Tensor | None:
        if (task := torch._C._current_graph_task_id()) not in self.passes:
            others = [node for each in self.lookups.valuerefs() if (node := each()) is not None and node is not ctx]
            if not (count := sum(map(torch._C._will_engine_execute_node, others))):
                return _as_sparse([entries], self.rows)
            self.passes[task] = count + 1, []
            _by_the_end_of_the_pass(self.passes.pop, task, None)
        count, parts = self.passes[task]
        stream = torch.cuda.current_stream(entries[1].device) if entries[1].is_cuda else None
        parts.append((entries, stream))
        if len(parts) < count:
            return None
        del self.passes[task]
        # Autograd orders streams only for the gradients that it is given.
        for (indices, values), source in parts:
            if stream is not None and source is not None and source != stream:
                stream.wait_stream(source)
                indices.record_stream(stream)
                values.record_stream(stream)
        return _as_sparse([each for each, _ in parts], self.rows)


class _Accumulation:
    """One thread at a time takes `weight.grad` away and has autograd store the joined one, or entries would be lost."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight, self._lock = weight, threading.Lock()
        self._holder: tuple[int, weakref.finalize] | None = None

    def begin(self, gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor] | None:
        if not self._is_mine():
            self._lock.acquire()
            self._holder = threading.get_ident(), _by_the_end_of_the_pass(self._lock.release)
        return _after_earlier(self._weight, gradients[0])

    def end(self, *_: object) -> None:
        if self._holder and self._is_mine():
            self._holder[1]()

    def _is_mine(self) -> bool:
        holder = self._holder
        return holder is not None and holder[0] == threading.get_ident() and holder[1].alive


def _by_the_end_of_the_pass(action: Callable[..., object], *args: object) -> weakref.finalize:
    """The result does it sooner. A pass that raises runs none of its callbacks, but does drop them."""

    def token() -> None:
        pass

    torch.autograd.Variable._execution_engine.queue_callback(token)
    return weakref.finalize(token, action, *args)


def _applier(function: Any) -> Callable[..., Any]:
    """`function.apply`, less its layer for torch's transforms while none is at work."""
    bare = private.bare_apply(function) if private.ENABLED else function.apply
    return lambda *args: (function.apply if is_traced() else bare)(*args)


_apply_lookup = _applier(_Lookup)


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
