"""Keeps DistributedDataParallel from broadcasting and averaging a table's shards as if they were replicas.

DDP reads its list of parameters to ignore from the outermost module alone, which a table cannot reach. But it adopts
that module before it sends anything, and torch has a hook for a module that adopts another.
"""

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from tilewright.errors import UnsupportedError
from tilewright.nn.embedding import SparseEmbedding
from tilewright.nn.ranks import owners_of
from tilewright.nn.table import Table


def _exempt_tables(parent: torch.nn.Module, name: str, model: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    tables = [(path, each) for path, each in model.named_modules() if isinstance(each, Table | SparseEmbedding)]
    tables = [(path, each) for path, each in tables if f"{path}.weight" not in parent.parameters_to_ignore]
    if not tables:
        return
    replicas = sorted(dist.get_process_group_ranks(parent.process_group))
    exempt: set[torch.Tensor] = set()
    for path, table in tables:
        group = getattr(table, "group", None)
        owners = owners_of(group)
        if owners != replicas and table.weight.requires_grad:
            raise UnsupportedError(
                f"{type(table).__name__} {path!r} is held by ranks {owners}, but DistributedDataParallel runs on "
                f"{replicas}, so copies of it would drift apart; use ShardedEmbedding or NGramEmbedding, built "
                "after init_process_group and with `group` set to those ranks"
            )
        # A frozen table that is whole is a replica like any other.
        if group is not None or table.weight.requires_grad:
            exempt.update((table.weight, *table.buffers()))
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
