"""Keeps DistributedDataParallel from broadcasting and averaging tables and shards as if they were dense replicas.

DDP reads its list of parameters to ignore from the outermost module alone, which an inner one cannot reach. But it
adopts that module before it sends anything, and torch has a hook for a module that adopts another.
"""

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from tilewright.errors import UnsupportedError
from tilewright.nn.tables.sharding import Layout
from tilewright.nn.tables.split import holders_of


def _exempt_shards(parent: torch.nn.Module, name: str, model: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    # torch's `replicate` gives DDP a bare list of parameters.
    managed = [each for key, each in model.named_parameters() if not {key, f".{key}"} & parent.parameters_to_ignore]
    group, exempt = parent.process_group, set[torch.Tensor]()
    for module in dict.fromkeys(holders_of(managed).values()):
        exempt.update(module.exempt_from("DistributedDataParallel", sorted(dist.get_process_group_ranks(group)), group))
    if not exempt:
        return
    # This keeps the wrapper from being pickled: on loading, it would ignore tables that no longer average themselves.
    vars(parent)["_tilewright_ranks"] = Layout(0, group if group.size() > 1 else None)
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    for key, tensor in named:
        if tensor in exempt:
            # DDP spells the name of the outermost module's own parameter both ways.
            parent.parameters_to_ignore.update((key, f".{key}"))
    parent._module_parameters = [each for each in parent._module_parameters if each not in exempt]
    if not any(each.requires_grad for each in parent._module_parameters):
        raise UnsupportedError(
            "DistributedDataParallel has nothing to do for a model that trains only tables and shards, "
            "which average their own gradients; with sharded tables, use the model as it is"
        )


register_module_module_registration_hook(_exempt_shards)
