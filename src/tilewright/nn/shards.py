"""Which rank holds which rows of a table, and how those rows appear in a state_dict."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist

from tilewright.spec import ceil_div

# Rows are drawn in blocks of about this many elements. Changing it changes the table that a seed gives.
_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Layout:
    """Runs of equal length, as `torch.chunk` and DTensor cut them: the last ranks may get fewer rows, or none."""

    rows: int
    group: dist.ProcessGroup | None

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # A process group cannot be copied, and a copy of a model needs none of its own.
        return self

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def rows_per_rank(self) -> int:
        return ceil_div(self.rows, self.ranks)

    @property
    def first_row(self) -> int:
        return min(self.rank * self.rows_per_rank, self.rows)

    @property
    def local_rows(self) -> int:
        return min(self.rows_per_rank, self.rows - self.first_row)

    def as_whole(self, local: torch.Tensor) -> torch.Tensor:
        """This rank's rows as part of a DTensor, with no copy. A checkpoint takes any other tensor for a replica."""
        if self.group is None:
            return local
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        device_type = local.device.type if not local.is_meta else "cpu"
        whole = torch.empty((self.rows, *local.shape[1:]), device="meta")
        mesh = DeviceMesh.from_group(self.group, device_type)
        return DTensor.from_local(local.detach(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def own_rows(self, name: str, saved: torch.Tensor, row_shape: tuple[int, ...]) -> torch.Tensor:
        """This rank's rows of `saved`, which is what `as_whole` gives or else a plain tensor with every row."""
        expected = (self.rows, *row_shape)
        if saved.shape != expected:
            raise ValueError(f"{name} has shape {tuple(saved.shape)} in the checkpoint and {expected} here")
        if not hasattr(saved, "device_mesh"):
            return saved if self.ranks == 1 else saved[self.first_row : self.first_row + self.local_rows]
        from torch.distributed.tensor import DTensor, Shard

        assert isinstance(saved, DTensor)
        place = saved.placements, saved.device_mesh.size(), list(saved.device_mesh.get_coordinate() or ())
        if place != ((Shard(0),), self.ranks, [self.rank]):
            raise ValueError(
                f"{name} is not the shard of rank {self.rank} of {self.ranks}; "
                "tw.nn.save_checkpoint and load_checkpoint move a table to other ranks"
            )
        return saved.to_local()

    @torch.no_grad()
    def fill_normal(self, local: torch.Tensor) -> None:
        """Draw this rank's rows so that, for one `torch.manual_seed`, the table is the same on any number of ranks.

        It takes one number from torch's generator, so whatever is built next does not depend on the ranks either.
        """
        seed = int(torch.randint(2**62, (), device="cpu"))
        if local.is_meta or not local.numel():
            return
        generator = torch.Generator(local.device)
        first, end, width = self.first_row, self.first_row + len(local), local.shape[1]
        step = ceil_div(_BLOCK_ELEMENTS, width)
        for start in range(first // step * step, end, step):
            generator.manual_seed(seed + start // step)
            block = local.new_empty((min(step, self.rows - start), width)).normal_(generator=generator)
            low, high = max(start, first), min(start + step, end)
            local[low - first : high - first] = block[low - start : high - start]
