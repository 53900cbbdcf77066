"""Embedding tables whose gradient lists only the rows that were looked up."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tilewright.errors import UnsupportedError
from tilewright.nn.peers import digest_of
from tilewright.nn.tables import all_to_all, replicas, sharding
from tilewright.nn.tables.split import SplitModule, holders_of
from tilewright.ops._common.operands import common_backend, require_count, require_floats, require_indices
from tilewright.ops.sparse_optimizer import host_memory, staging
from tilewright.ops.sparse_optimizer.lookup import TORCH_ONLY_HOOKS, lookup, offloaded_lookup, without_blanks
from tilewright.runtime.triton.binding import needs_gradient


class Table(SplitModule):
    """A module whose `weight` gets a sparse gradient."""

    split_names = ("weight",)
    weight: torch.nn.Parameter
    padding_idx: int | None = None
    offload = False
    replicas = replicas.Replicas(None)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _watch_sparse_adam()
        return super().__new__(cls)

    def exempt_from(self, wrapper: str, ranks: list[int], group: dist.ProcessGroup | None) -> list[torch.Tensor]:
        if self.layout.group is not None:
            return [*super().exempt_from(wrapper, ranks, group), *self.buffers()]
        if not self.weight.requires_grad:
            # A dense replica like any other, unless that would bring it onto the GPU.
            return [self.weight] if self.offload else []
        if group is None:
            raise UnsupportedError(
                f"{type(self).__name__} needs a process group of the ranks {ranks} that {wrapper} runs on; "
                "use a sharded table, with `group` set to them"
            )
        if len(ranks) > 1:
            self.replicas = replicas.Replicas(group)
            replicas.join(self.weight, group)
        return [self.weight, *self.buffers()]

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight" and param is not None and hasattr(param, "device_mesh") and param.requires_grad:
            raise UnsupportedError(
                f"{type(self).__name__} has a sparse gradient, which a DTensor cannot take; leave its weight out of "
                "tensor parallelism, and under fully_shard tie no other module to it"
            )
        super().register_parameter(name, param)

    def _local_lookup(self, ids: torch.Tensor, padding_idx: int | None) -> torch.Tensor:
        return (offloaded_lookup if self.offload else lookup)(self._joined_weight(), ids, padding_idx)

    def _joined_weight(self) -> torch.Tensor:
        if self.replicas.group is not None and torch.is_grad_enabled():
            # The weight may be another by now, as after `to_empty`.
            replicas.join(self.weight, self.replicas.group)
        return self.weight

    def _allocate(
        self, shape: tuple[int, int], offload: bool, dtype: torch.dtype | None, device: torch.device | str | None
    ) -> None:
        like = torch.empty(0, dtype=dtype, device=device)
        require_floats(type(self).__name__, dtype=like)
        self.offload = bool(offload)
        self.weight = torch.nn.Parameter(host_memory.zeros(shape, like) if offload else like.new_empty(shape))

    def _check_ids(self, ids: torch.Tensor) -> None:
        if type(ids) is not torch.Tensor or ids.device != self.weight.device:
            common_backend(type(self).__name__, self.weight, ids)
        require_indices(type(self).__name__, ids=ids)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def keeping_rows_on_host(x: torch.Tensor) -> torch.Tensor:
            if x is not self.weight:
                return fn(x)
            like = fn(x.new_empty(0))
            if like.is_cpu and like.is_shared():
                raise UnsupportedError(f"the rows of an offloaded {type(self).__name__} cannot lie in shared memory")
            return host_memory.offloaded(x.detach(), like)

        return super()._apply(keeping_rows_on_host if self.offload else fn, recurse)

    def _parameters_changed(self) -> None:
        super()._parameters_changed()
        if self.offload and (block := host_memory.block_of(self.weight)):
            block.prefetched.clear()

    def _stored(self, parameter: torch.Tensor) -> torch.Tensor:
        return host_memory.on_host(parameter) if self.offload else parameter

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if not self.offload:
            return super()._load_from_state_dict(*args, **kwargs)
        # The host does the copying and casting. With `assign=True` the weight becomes another, which may be anywhere.
        weight, rows = self.weight, self.weight.data
        weight.data = host_memory.on_host(rows)
        try:
            super()._load_from_state_dict(*args, **kwargs)
        finally:
            weight.data = rows
        if self.weight is not weight:
            like = self.weight.new_empty(0, device=None if rows.is_meta else rows.device)
            self.weight.data = host_memory.offloaded(self.weight.data, like)
        return self._parameters_changed()

    def __getstate__(self) -> dict[str, Any]:
        if self.offload and self.weight.is_cuda:
            raise UnsupportedError(
                f"a copy or a pickle of an offloaded {type(self).__name__} would lie in GPU memory; use its state_dict"
            )
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.offload:
            self.weight.data = host_memory.offloaded(self.weight.data, self.weight.data)
        if self.replicas.group is not None and self.weight.requires_grad:
            # With no broadcast, since one rank alone may have made this copy.
            replicas.average_gradients(self.weight, self.replicas.group)


@functools.cache
def _watch_sparse_adam() -> None:
    """torch's SparseAdam would take a blank entry for a touch, and move that row by its momentum."""

    def drop_blanks(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if isinstance(optimizer, torch.optim.SparseAdam):
            for weight in holders_of(each for group in optimizer.param_groups for each in group["params"]):
                if weight.grad is not None and weight.grad.is_sparse:
                    weight.grad = without_blanks(weight.grad)

    TORCH_ONLY_HOOKS.append(drop_blanks)
    register_optimizer_step_pre_hook(drop_blanks)


class SparseEmbedding(Table):
    """`weight[ids]`, with a sparse `weight.grad` for the optimizers of `tw.optim`.

    Id -1 gives zeros, and `padding_idx` gives its row, which starts as zeros. Neither gets a gradient.
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        padding_idx: int | None = None,
        offload: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        require_count("SparseEmbedding", "rows", rows, least=0)
        require_count("SparseEmbedding", "dim", dim, least=1)
        self.padding_idx = padding_row("SparseEmbedding", padding_idx, rows)
        self._allocate((int(rows), int(dim)), offload, dtype, device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Standard normal, drawn in place in the table's own dtype."""
        with torch.no_grad():
            self.weight.normal_()
            if self.padding_idx is not None:
                self.weight[self.padding_idx].zero_()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        self._check_ids(ids)
        return self._local_lookup(ids, self.padding_idx)

    @torch._disable_dynamo
    def prefetch(self, ids: torch.Tensor) -> None:
        """With `offload`, start to bring the rows of a coming lookup to the GPU. It never changes a result."""
        self._check_ids(ids)
        staging.prefetch(self.weight, ids)

    def extra_repr(self) -> str:
        rows, dim = self.weight.shape
        return f"{rows}, {dim}" + ("" if self.padding_idx is None else f", padding_idx={self.padding_idx}")


class ShardableTable(Table):
    """`weight` holds rows `first_row` onwards of a table of `num_rows`, which `group` shares. None holds it whole."""

    def __init__(
        self,
        rows: int,
        dim: int,
        group: dist.ProcessGroup | None,
        offload: bool,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        require_count(name, "rows", rows, least=1)
        require_count(name, "dim", dim, least=1)
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"{name}: group must be a process group that this rank is in, got {type(group).__name__}")
        self.layout = sharding.Layout(int(rows), group)
        self._allocate((self.layout.local_rows, int(dim)), offload, dtype, device)
        self._serial = sharding.next_serial(self.layout, (name, int(dim)))

    @property
    def num_rows(self) -> int:
        return self.layout.rows

    @property
    def first_row(self) -> int:
        return self.layout.first_row

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self.layout.group

    def reset_parameters(self) -> None:
        """Standard normal. One `torch.manual_seed` gives one table, on any number of ranks."""
        self.layout.fill_normal(self.weight)
        if (padding := self._local_padding()) is not None:
            self.weight.detach()[padding] = 0

    def register_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Make `optimizer.state_dict()` give this table's per-row state as DTensors, as checkpoints need it."""
        if self.group is not None:
            sharding.register(optimizer, self.weight)

    @torch._disable_dynamo
    def prefetch(self, ids: torch.Tensor, /) -> None:
        """With `offload`, start to bring the rows of a coming lookup to the GPU. Every rank of a group calls this."""
        self._require(self._check_ids, ids)
        staging.prefetch(self.weight, ids if self.group is None else self._route(ids, False, "prefetch").asked)

    def _require(self, check: Callable[..., None], *arguments: Any) -> None:
        """Where `check` refuses the arguments of one rank's call, the other ranks raise too, in `_lookup`."""
        if self.group is None:
            check(*arguments)
            return
        try:
            check(*arguments)
        except (TypeError, ValueError):
            all_to_all.withdraw(self.layout, self.weight.device)
            raise

    def _lookup(self, ids: torch.Tensor, settings: object = None) -> torch.Tensor:
        """The rows of the whole table that `ids` name. The ranks must agree on `settings`."""
        if self.group is None:
            return self._local_lookup(ids, self.padding_idx)
        return self._sharded_lookup(ids, settings)

    # The sizes of the messages depend on the ids, which no compiled graph allows.
    # Unlike torch.compiler.disable, this does not import the compiler for those who never use it.
    @torch._disable_dynamo
    def _sharded_lookup(self, ids: torch.Tensor, settings: object) -> torch.Tensor:
        route = self._route(ids, needs_gradient(self.weight), settings)
        return all_to_all.Lookup.apply(self._local_lookup(route.asked, self._local_padding()), route)

    def _route(self, ids: torch.Tensor, is_trained: bool, settings: object = None) -> all_to_all.Route:
        """The ranks must agree on `is_trained`, or one's gradients would meet another's next header."""
        identity = self.num_rows, self.weight.shape[1], self.weight.dtype, self.padding_idx, settings, self._serial
        fingerprint, steps = digest_of((identity, is_trained)), sharding.steps_taken(self.weight)
        return all_to_all.plan(type(self).__name__, ids, self.layout, fingerprint, steps)

    def _local_padding(self) -> int | None:
        if self.padding_idx is None or not 0 <= self.padding_idx - self.first_row < len(self.weight):
            return None
        return self.padding_idx - self.first_row

    def extra_repr(self) -> str:
        shard = "" if self.group is None else f", rank {self.layout.rank} of {self.layout.ranks}"
        return f"{self.num_rows}, {self.weight.shape[1]}{shard}"


class ShardedEmbedding(ShardableTable):
    """A `SparseEmbedding` of which each rank of `group` holds one contiguous shard, and can look up any.

    `group=None` is the default group, or this process alone if there is none. Every rank must make every forward
    and backward call, if need be with no ids. Gradients are averaged over the ranks, as DistributedDataParallel does.
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        group: dist.ProcessGroup | None = None,
        padding_idx: int | None = None,
        offload: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        super().__init__(rows, dim, group, offload, dtype, device)
        self.padding_idx = padding_row("ShardedEmbedding", padding_idx, self.num_rows)
        self.reset_parameters()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """`(*ids.shape, dim)`. Id -1 gives zeros, and any other that is not a row raises IndexError on every rank."""
        self._require(self._check_ids, ids)
        return self._lookup(ids)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.padding_idx is None else f", padding_idx={self.padding_idx}")


def padding_row(module: str, padding_idx: int | None, rows: int) -> int | None:
    """The row that `padding_idx` names. As in `torch.nn.Embedding`, a negative one counts from the end."""
    if padding_idx is None:
        return None
    require_count(module, "padding_idx", padding_idx, least=-rows)
    if padding_idx >= rows:
        raise ValueError(f"{module}: padding_idx must be one of the {rows} rows, got {padding_idx}")
    return int(padding_idx) % rows
