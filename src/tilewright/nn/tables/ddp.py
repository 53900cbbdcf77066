"""Keeps DistributedDataParallel from broadcasting and averaging a table's shards as if they were replicas.

DDP reads its list of parameters to ignore from the outermost module alone, which a table cannot reach. But it adopts
that module before it sends anything, and torch has a hook for a module that adopts another.
"""

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from tilewright.errors import UnsupportedError
from tilewright.nn.tables.embedding import tables_of
from tilewright.nn.tables.sharding import owners_of


def _exempt_tables(parent: torch.nn.Module, name: str, model: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    # torch's `replicate` gives DDP a bare list of parameters.
    names: dict[torch.Tensor, str] = {
        each: key for key, each in model.named_parameters() if not {key, f".{key}"} & parent.parameters_to_ignore
    }
    tables = tables_of(names)
    if not tables:
        return
    replicas = sorted(dist.get_process_group_ranks(parent.process_group))
    exempt: set[torch.Tensor] = set()
    for weight, table in tables.items():
        group = getattr(table, "group", None)
        owners = owners_of(group)
        if owners != replicas and weight.requires_grad:
            raise UnsupportedError(
                f"{type(table).__name__} {names[weight].removesuffix('.weight')!r} is held by ranks {owners}, but "
                f"DistributedDataParallel runs on {replicas}, so copies of it would drift apart; use ShardedEmbedding "
                "or NGramEmbedding, built after init_process_group and with `group` set to those ranks"
            )
        # A frozen table that is whole is a replica like any other.
        if group is not None or weight.requires_grad:
            exempt.update((weight, *table.buffers()))
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    for key, tensor in named:
        if tensor in exempt:
            # DDP spells the name of the outermost module's own parameter both ways.
            parent.parameters_to_ignore.update((key, f".{key}"))
    parent._module_parameters = [each for each in parent._module_parameters if each not in exempt]
    if not any(each.requires_grad for each in parent._module_parameters):
        raise UnsupportedError(
            "DistributedDataParallel has nothing to do for a model that trains only tables, "
            "which average their own gradients; use the model as it is"
        )


register_module_module_registration_hook(_exempt_tables)
