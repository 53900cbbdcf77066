"""An embedding table whose rows are spread over the ranks of a process group."""

import torch
import torch.distributed as dist

from tilewright.nn.embedding import padding_row
from tilewright.nn.table import Table
from tilewright.ops._common.operands import common_backend, require_indices


class ShardedEmbedding(Table):
    """A `SparseEmbedding` of which each rank of `group` holds one run of rows, and can look up any.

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
        self.padding_idx = padding_row("ShardedEmbedding", padding_idx, self.num_rows)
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
