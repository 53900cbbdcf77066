"""Which rank holds which rows of a table, and how its weight and optimizer state appear in a state_dict.

torch.distributed.checkpoint takes a plain tensor to be the same on every rank, and would keep one rank's alone. So
whatever has an entry for each row of a shard goes into a state_dict as a DTensor.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, Self
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tilewright.errors import UnsupportedError
from tilewright.ops.sparse_optimizer.host_memory import on_host
from tilewright.spec import ceil_div

# Rows are drawn in blocks of about this many elements. Changing it changes the table that a seed gives.
_BLOCK_ELEMENTS = 1 << 22

_built: WeakKeyDictionary[dist.ProcessGroup, Counter[Hashable]] = WeakKeyDictionary()
_trained: WeakKeyDictionary[torch.optim.Optimizer, set[torch.Tensor]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Layout:
    """Equal, contiguous shards, as `torch.chunk` and DTensor cut them: the last ranks get fewer rows, or none."""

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

    def mark(self, weight: Any) -> None:
        """Say that `weight` is a shard, to code that sees parameters and no modules: optimizers, clipping and DDP."""
        weight.shard_group, weight.shard_layout = self.group, self
        _watch_optimizers()

    def as_dtensor(self, local: torch.Tensor) -> torch.Tensor:
        """This rank's rows as part of a DTensor, with no copy."""
        if self.group is None:
            return local
        if len(local) != self.local_rows:
            raise UnsupportedError(
                f"a state of shape {tuple(local.shape)} does not have one entry for each of this rank's "
                f"{self.local_rows} rows, so it cannot be moved to other ranks"
            )
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        device_type = local.device.type if not local.is_meta else "cpu"
        whole = torch.empty((self.rows, *local.shape[1:]), device="meta")
        # torch's caches swap equal meshes, so the name keeps the guard on this one's tensors, and off all others.
        mesh: Any = DeviceMesh.from_group(self.group, device_type, mesh_dim_names=("tilewright_rows",))
        if self.ranks > 1:
            mesh.pickle_guard = _PickleGuard()
        return DTensor.from_local(local.detach(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def own_rows(self, name: str, saved: torch.Tensor, row_shape: tuple[int, ...]) -> torch.Tensor:
        """This rank's rows of `saved`, which is what `as_dtensor` gives or else a plain tensor with every row."""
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


class _PickleGuard:
    """Rides on a DTensor's mesh, which `clone`, `cpu` and casts pass on, and stops `torch.save` of one shard."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "this would save only one rank's rows of a sharded table, or its experts; call tw.nn.save_checkpoint on "
            "every rank, or gather with get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
        )


# dcp.async_save may hand each shard to a process of its own, which stores no pickle.
ForkingPickler.register(_PickleGuard, lambda _: (_PickleGuard, ()))


def next_serial(layout: Layout, kind: Hashable) -> int:
    """How many such tables this rank has built in the group. It tells apart tables that are otherwise alike."""
    if layout.group is None:
        return 0
    built = _built.setdefault(layout.group, Counter())
    built[layout.rows, kind] += 1
    return built[layout.rows, kind]


def owners_of(group: dist.ProcessGroup | None) -> list[int]:
    """The ranks that hold a table. With no group, this one alone."""
    return [dist.get_rank()] if group is None else sorted(dist.get_process_group_ranks(group))


class Ranks:
    """Those of `group`. None is the default group, or this process alone if there is none."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.is_alone = not (dist.is_available() and dist.is_initialized())
        self.is_first = self.is_alone or dist.get_rank(group) == 0

    def members(self) -> list[int]:
        return owners_of(self.group or dist.group.WORLD)

    def gathered(self, value: Any) -> list[Any]:
        if self.is_alone:
            return [value]
        values = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, group=self.group)
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            # Any other kind might not survive being sent.
            is_plain = type(error).__module__ in ("builtins", "tilewright.errors")
            self.gathered(error if is_plain else RuntimeError(f"{type(error).__name__}: {error}"))
            raise
        for rank, reported in enumerate(self.gathered(None)):
            if reported is not None:
                reported.add_note(f"This happened on rank {rank}.")
                raise reported


def register(optimizer: torch.optim.Optimizer, weight: Any) -> None:
    """Make `optimizer` count the steps of the shard `weight`, and give its per-row state as DTensors."""
    if optimizer not in _trained:
        # ZeroRedundancyOptimizer, which broadcasts each parameter from the one rank that updates it.
        if weight.shard_layout.ranks > 1 and hasattr(optimizer, "consolidate_state_dict"):
            raise UnsupportedError(
                f"{type(optimizer).__name__} would overwrite each rank's experts or rows with those of others; "
                "give them an optimizer of their own"
            )
        _trained[optimizer] = set()
        optimizer.register_state_dict_post_hook(_as_dtensors)
        optimizer.register_load_state_dict_pre_hook(_own_rows)
        optimizer.register_step_post_hook(_count_step)
    _trained[optimizer].add(weight)
    # A state_dict that was loaded before now left its DTensors as they were.
    state = optimizer.state.get(weight, {})
    for name, value in state.items():
        if hasattr(value, "device_mesh"):
            state[name] = weight.shard_layout.own_rows(name, value, value.shape[1:])


@functools.cache
def _watch_optimizers() -> None:
    """torch's own optimizers are given parameters, so a table first hears of one when it steps."""

    @torch._disable_dynamo
    def register_shards(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for weight in _parameters(optimizer):
            if hasattr(weight, "shard_layout"):
                register(optimizer, weight)

    register_optimizer_step_pre_hook(register_shards)


def _parameters(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def steps_taken(weight: torch.Tensor) -> int:
    return getattr(weight, "shard_steps", 0)


def _count_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for weight in _trained[optimizer]:
        weight.shard_steps = steps_taken(weight) + 1  # type: ignore[attr-defined]


def parameters_by_key(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[Any, Any]:
    """The optimizer's parameters, under the keys that their state has in `saved`."""
    keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
    # Unequal counts are for the optimizer to refuse.
    return dict(zip(keys, _parameters(optimizer), strict=False))


def shards_by_key(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[Any, tuple[torch.Tensor, Layout]]:
    shards, parameters = _trained.get(optimizer, set()), parameters_by_key(optimizer, saved)
    return {key: (weight, weight.shard_layout) for key, weight in parameters.items() if weight in shards}


def _as_dtensors(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    return _converted(optimizer, saved, lambda layout, _, local: layout.as_dtensor(on_host(local)))


def _own_rows(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    return _converted(optimizer, saved, lambda layout, name, whole: layout.own_rows(name, whole, whole.shape[1:]))


def _converted(
    optimizer: torch.optim.Optimizer,
    saved: dict[str, Any],
    convert: Callable[[Layout, str, torch.Tensor], torch.Tensor],
) -> dict[str, Any]:
    # The inner dicts are the optimizer's own, so they are replaced and not changed.
    states = dict(saved.get("state", {}))
    for key, (_, layout) in shards_by_key(optimizer, saved).items():
        for name, value in states.get(key, {}).items():
            if isinstance(value, torch.Tensor) and value.ndim:
                described = f"{type(optimizer).__name__}: {name} of table {key}"
                states[key] = states[key] | {name: convert(layout, described, value)}
    return saved | {"state": states}
