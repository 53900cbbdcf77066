"""What NGramEmbedding and ShardedEmbedding share: a weight whose rows may be spread over ranks."""

import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist

from tilewright.nn import exchange, sharded_state
from tilewright.nn.shards import Layout
from tilewright.ops._common.operands import require_count, require_floats
from tilewright.ops.sparse_optimizer.lookup import lookup


class Table(torch.nn.Module):
    """`weight` holds rows `first_row` onwards of a table of `num_rows`, which `group` shares. None holds it whole."""

    weight: torch.nn.Parameter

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
        self.layout = Layout(int(rows), group)
        self.padding_idx: int | None = None
        weight = torch.empty(self.layout.local_rows, dim, dtype=dtype, device=device)
        require_floats(name, dtype=weight)
        self.weight = torch.nn.Parameter(weight)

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
            sharded_state.register(optimizer, self.weight, self.layout)

    def _require(self, check: Callable[..., None], *arguments: Any) -> None:
        """Where `check` refuses the arguments of one rank's call, the other ranks raise too, in `_lookup`."""
        if self.group is None:
            check(*arguments)
            return
        try:
            check(*arguments)
        except (TypeError, ValueError):
            exchange.withdraw(self.layout, self.weight.device)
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
        identity = self.num_rows, self.weight.shape[1], self.weight.dtype, self.padding_idx, settings
        fingerprint, steps = zlib.crc32(repr(identity).encode()), sharded_state.steps_taken(self.weight)
        route = exchange.plan(type(self).__name__, ids, self.layout, fingerprint, steps)
        return exchange.Delivery.apply(lookup(self.weight, route.asked, self._local_padding()), route)

    def _local_padding(self) -> int | None:
        if self.padding_idx is None or not 0 <= self.padding_idx - self.first_row < len(self.weight):
            return None
        return self.padding_idx - self.first_row

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination[prefix + "weight"] = self.layout.as_whole(destination[prefix + "weight"])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key = prefix + "weight"
        if isinstance(state_dict.get(key), torch.Tensor):
            rows = self.layout.own_rows(f"{type(self).__name__}: {key}", state_dict[key], self.weight.shape[1:])
            state_dict = state_dict | {key: rows}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._follow_weight()

    def _follow_weight(self) -> None:
        """Called whenever `weight` may have moved or become another object."""
        if self.group is not None:
            # It tells tw.optim.clip_grad_norm_ to sum over the ranks.
            self.weight.shard_group = self.group  # type: ignore[attr-defined]

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and param is not None:
            Table._follow_weight(self)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._follow_weight()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_weight()

    def extra_repr(self) -> str:
        shard = "" if self.group is None else f", rank {self.layout.rank} of {self.layout.ranks}"
        return f"{self.num_rows}, {self.weight.shape[1]}{shard}"
