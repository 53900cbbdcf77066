"""A module with parameters that are split over ranks by their first axis: a table's rows, or a layer's experts."""

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, ClassVar, Self
from weakref import WeakSet

import torch
import torch.distributed as dist

from tilewright.errors import UnsupportedError
from tilewright.nn.tables import sharding

_modules: "WeakSet[SplitModule]" = WeakSet()


class SplitModule(torch.nn.Module):
    """Each parameter in `split_names` holds this rank's part of `layout`. Set `layout` before them.

    With a group, DDP and `fully_shard` leave those parameters alone, so the module must average their gradients over
    the ranks itself. `tw.optim.clip_grad_norm_` sums over them, and state dicts give them, and any optimizer's state
    for them, as DTensors. Other parameters and buffers are replicas, as in any module.
    """

    split_names: ClassVar[tuple[str, ...]] = ()
    layout = sharding.Layout(0, None)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, because a copy or a pickle runs no __init__.
        module = super().__new__(cls)
        _modules.add(module)
        return module

    def split_parameters(self) -> dict[str, torch.Tensor]:
        own = vars(self).get("_parameters", {})
        return {name: own[name] for name in self.split_names if own.get(name) is not None}

    def exempt_from(self, wrapper: str, ranks: list[int], group: dist.ProcessGroup | None) -> list[torch.Tensor]:
        """What a data-parallel `wrapper` on `ranks` must leave alone. `group` is theirs, if they have one."""
        if self.layout.group is None:
            return []
        owners, parameters = sharding.owners_of(self.layout.group), list(self.split_parameters().values())
        if owners != ranks and any(each.requires_grad for each in parameters):
            raise UnsupportedError(
                f"{type(self).__name__} is held by ranks {owners}, but {wrapper} runs on {ranks}, so copies of it "
                "would drift apart; build it with `group` set to those ranks"
            )
        return parameters

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """`fully_shard` has no hook, but asks each module here for what it should take over.

        Should a release of torch ask in another way, `register_parameter` refuses the takeover.
        """
        named = super().named_parameters(*args, **kwargs)
        if torch.compiler.is_compiling() or (mesh := _mesh_of_fully_shard(caller := sys._getframe(1))) is None:
            return named
        if set(self.split_parameters().values()) <= set(caller.f_locals.get("ignored_params") or ()):
            return named
        # fully_shard moves what it manages to its device.
        self._apply(lambda x: x if x.is_meta else x.to(mesh.device_type), recurse=False)
        ranks = sorted(mesh.mesh.flatten().tolist())
        exempt = set(self.exempt_from("fully_shard", ranks, _group_of(mesh)))
        return ((name, each) for name, each in named if each not in exempt)

    def _parameters_changed(self) -> None:
        """Called whenever a parameter may have moved or become another object."""
        if self.layout.group is not None:
            for parameter in self.split_parameters().values():
                self.layout.mark(parameter)

    def _stored(self, parameter: torch.Tensor) -> torch.Tensor:
        """This rank's part as a state_dict holds it."""
        return parameter

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self.split_parameters():
            destination[prefix + name] = self.layout.as_dtensor(self._stored(destination[prefix + name]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, parameter in self.split_parameters().items():
            key = prefix + name
            # With no group, a DTensor is for a parameter that fully_shard manages.
            if isinstance(state_dict.get(key), torch.Tensor) and self.layout.rows and not _is_dtensor(parameter):
                rows = self.layout.own_rows(f"{type(self).__name__}: {key}", state_dict[key], parameter.shape[1:])
                state_dict = state_dict | {key: rows}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._parameters_changed()

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if _is_dtensor(param):
            self._refuse_takeover(name)
        super().register_parameter(name, param)
        SplitModule._parameters_changed(self)

    def __setattr__(self, name: str, value: Any) -> None:
        # fully_shard goes behind register_parameter's back, unless a module overrides this.
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        # The older FSDP and torch's parametrizations start by deleting the parameter.
        self._refuse_takeover(name)
        super().__delattr__(name)

    def _refuse_takeover(self, name: str) -> None:
        if name in self.split_names and self.layout.ranks > 1:
            raise UnsupportedError(
                f"{type(self).__name__} is already sharded, and the older FSDP, tensor parallelism or a "
                f"parametrization would take each rank's part for the whole {name}; use fully_shard or "
                "DistributedDataParallel"
            )

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._parameters_changed()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._parameters_changed()


def holders_of(parameters: Iterable[torch.Tensor]) -> dict[torch.Tensor, SplitModule]:
    """Those of `parameters` that a module lists in `split_names`, each with that module."""
    known = {each: module for module in list(_modules) for each in module.split_parameters().values()}
    return {each: known[each] for each in parameters if each in known}


def _is_dtensor(x: object) -> bool:
    return hasattr(x, "device_mesh")


def _mesh_of_fully_shard(caller: FrameType | None) -> Any:
    """None unless `caller` is `fully_shard`, listing a module's parameters."""
    if caller is None or caller.f_code.co_name != "_get_managed_states":
        return None
    while caller is not None and caller.f_globals["__name__"].startswith("torch.distributed."):
        if (mesh := caller.f_locals.get("mesh")) is not None:
            return mesh
        caller = caller.f_back
    return None


def _group_of(mesh: Any) -> dist.ProcessGroup | None:
    if mesh.ndim == 1:
        return mesh.get_group()
    return dist.group.WORLD if mesh.size() == dist.get_world_size() else None
