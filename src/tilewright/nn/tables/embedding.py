"""Embedding tables whose gradient lists only the rows that were looked up."""

import functools
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tilewright.errors import UnsupportedError
from tilewright.nn.tables import all_to_all, sharding
from tilewright.ops._common.operands import common_backend, require_count, require_floats, require_indices
from tilewright.ops.sparse_optimizer.lookup import lookup, without_blanks

_tables: "weakref.WeakSet[Table]" = weakref.WeakSet()


class Table(torch.nn.Module):
    """A module whose `weight` gets a sparse gradient. Code that is given bare parameters finds it by `tables_of`."""

    weight: torch.nn.Parameter

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, because a copy or a pickle runs no __init__.
        table = super().__new__(cls)
        _tables.add(table)
        _watch_sparse_adam()
        return table

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight" and param is not None and hasattr(param, "device_mesh") and param.requires_grad:
            raise UnsupportedError(
                f"{type(self).__name__} has a sparse gradient, which FSDP and tensor parallelism cannot reduce; use "
                "ShardedEmbedding, or NGramEmbedding with `group`, and list its weight in fully_shard's ignored_params"
            )
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        # fully_shard goes behind register_parameter's back, unless a module overrides this.
        super().__setattr__(name, value)


def tables_of(parameters: Iterable[torch.Tensor]) -> dict[torch.Tensor, Table]:
    """Those of `parameters` that are a table's weight, each with its table."""
    known = {vars(table).get("_parameters", {}).get("weight"): table for table in list(_tables)}
    return {weight: known[weight] for weight in parameters if weight in known}


@functools.cache
def _watch_sparse_adam() -> None:
    """torch's SparseAdam would take a blank entry for a touch, and move that row by its momentum."""

    def drop_blanks(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if isinstance(optimizer, torch.optim.SparseAdam):
            for weight in tables_of(each for group in optimizer.param_groups for each in group["params"]):
                if weight.grad is not None and weight.grad.is_sparse:
                    weight.grad = without_blanks(weight.grad)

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
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        require_count("SparseEmbedding", "rows", rows, least=0)
        require_count("SparseEmbedding", "dim", dim, least=1)
        self.padding_idx = _padding_row("SparseEmbedding", padding_idx, rows)
        weight = torch.empty(rows, dim, dtype=dtype, device=device)
        require_floats("SparseEmbedding", dtype=weight)
        self.weight = torch.nn.Parameter(weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Standard normal, drawn in place in the table's own dtype."""
        with torch.no_grad():
            self.weight.normal_()
            if self.padding_idx is not None:
                self.weight[self.padding_idx].zero_()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        common_backend("SparseEmbedding", self.weight, ids)
        require_indices("SparseEmbedding", ids=ids)
        return lookup(self.weight, ids, self.padding_idx)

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
        self.padding_idx: int | None = None
        weight = torch.empty(self.layout.local_rows, dim, dtype=dtype, device=device)
        require_floats(name, dtype=weight)
        self.weight = torch.nn.Parameter(weight)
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
            return lookup(self.weight, ids, self.padding_idx)
        return self._sharded_lookup(ids, settings)

    # The sizes of the messages depend on the ids, which no compiled graph allows.
    # Unlike torch.compiler.disable, this does not import the compiler for those who never use it.
    @torch._disable_dynamo
    def _sharded_lookup(self, ids: torch.Tensor, settings: object) -> torch.Tensor:
        identity = self.num_rows, self.weight.shape[1], self.weight.dtype, self.padding_idx, settings, self._serial
        fingerprint, steps = zlib.crc32(repr(identity).encode()), sharding.steps_taken(self.weight)
        route = all_to_all.plan(type(self).__name__, ids, self.layout, fingerprint, steps)
        return all_to_all.Lookup.apply(lookup(self.weight, route.asked, self._local_padding()), route)

    def _local_padding(self) -> int | None:
        if self.padding_idx is None or not 0 <= self.padding_idx - self.first_row < len(self.weight):
            return None
        return self.padding_idx - self.first_row

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination[prefix + "weight"] = self.layout.as_dtensor(destination[prefix + "weight"])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key = prefix + "weight"
        if isinstance(state_dict.get(key), torch.Tensor):
            rows = self.layout.own_rows(f"{type(self).__name__}: {key}", state_dict[key], self.weight.shape[1:])
            state_dict = state_dict | {key: rows}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._weight_changed()

    def _weight_changed(self) -> None:
        """Called whenever `weight` may have moved or become another object."""
        if self.group is not None:
            self.layout.mark(self.weight)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if hasattr(param, "device_mesh"):
            self._refuse_takeover(name)
        super().register_parameter(name, param)
        if name == "weight" and param is not None:
            ShardableTable._weight_changed(self)

    def __delattr__(self, name: str) -> None:
        # The older FSDP and torch's parametrizations start by deleting the weight.
        self._refuse_takeover(name)
        super().__delattr__(name)

    def _refuse_takeover(self, name: str) -> None:
        if name == "weight" and self.layout.ranks > 1:
            raise UnsupportedError(
                f"{type(self).__name__} is already sharded, and FSDP, tensor parallelism or a parametrization would "
                "take each rank's rows for the whole weight; wrap the model in DistributedDataParallel"
            )

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._weight_changed()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._weight_changed()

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
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        super().__init__(rows, dim, group, dtype, device)
        self.padding_idx = _padding_row("ShardedEmbedding", padding_idx, self.num_rows)
        self.reset_parameters()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """`(*ids.shape, dim)`. Id -1 gives zeros, and any other that is not a row raises IndexError on every rank."""
        self._require(self._check, ids)
        return self._lookup(ids)

    def _check(self, ids: torch.Tensor) -> None:
        common_backend("ShardedEmbedding", self.weight, ids)
        require_indices("ShardedEmbedding", ids=ids)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.padding_idx is None else f", padding_idx={self.padding_idx}")


def _padding_row(module: str, padding_idx: int | None, rows: int) -> int | None:
    """The row that `padding_idx` names. As in `torch.nn.Embedding`, a negative one counts from the end."""
    if padding_idx is None:
        return None
    require_count(module, "padding_idx", padding_idx, least=-rows)
    if padding_idx >= rows:
        raise ValueError(f"{module}: padding_idx must be one of the {rows} rows, got {padding_idx}")
    return int(padding_idx) % rows
