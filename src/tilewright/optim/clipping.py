"""Clips dense and sparse gradients by their joint norm."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from tilewright.ops._common.operands import require_number
from tilewright.ops._common.overlap import end_address, overlaps
from tilewright.ops.sparse_optimizer import table_norm

# torch's CPU norm keeps a few running sums, which drift by percents over a large gradient.
_CPU_PIECE = 1 << 14


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float) -> torch.Tensor:
    """Scale the gradients so that their joint 2-norm is at most `max_norm`, and return the norm that they had.

    A row that a sparse gradient lists twice counts once, with its sum. There is no host sync.

    A parameter with a process group in its attribute `shard_group` is one rank's part, and so is a sharded DTensor:
    its squares are summed over those ranks, so each must make this call. Any other is taken to be the same on all.
    """
    if max_norm != math.inf:
        require_number("clip_grad_norm_", "max_norm", max_norm, least=0)
    listed = list(dict.fromkeys([parameters] if isinstance(parameters, torch.Tensor) else parameters))
    by_groups: dict[tuple[Any, ...], list[torch.Tensor]] = {}
    for parameter in listed:
        if not isinstance(parameter, torch.Tensor):
            raise TypeError(f"clip_grad_norm_: parameters must be tensors, got {type(parameter).__name__}")
        by_groups.setdefault(_groups_of(parameter), []).append(parameter)
    if not listed:
        return torch.zeros(())

    gradients, squares = {each: _local_gradient(each) for each in listed if each.grad is not None}, []
    for groups, members in by_groups.items():
        own = [gradients[each] for each in members if each in gradients]
        # fully_shard may keep its gradients on the CPU, where the mesh's back end cannot reach them.
        mesh = getattr(members[0], "device_mesh", None)
        square = _squared_norm(own, members[0].device if mesh is None else torch.device(mesh.device_type))
        for group in groups:
            torch.distributed.all_reduce(square, group=group)
        squares.append(square)
    norm = torch.stack([each.to(squares[0].device) for each in squares]).sum().sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for (device, _), alike in _by_kind(_separate_values(gradients)).items():
        torch._foreach_mul_(alike, scale.to(device))
    return norm


def _groups_of(parameter: Any) -> tuple[Any, ...]:
    """The process groups over which it is split."""
    if hasattr(parameter, "device_mesh"):
        places = enumerate(parameter.placements)
        return tuple(parameter.device_mesh.get_group(axis) for axis, place in places if not place.is_replicate())
    group = getattr(parameter, "shard_group", None)
    return () if group is None else (group,)


def _local_gradient(parameter: Any) -> torch.Tensor:
    if not hasattr(parameter.grad, "device_mesh"):
        return parameter.grad
    if parameter.grad.placements != parameter.placements:
        # Such as partial sums, whose squares do not add up.
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return parameter.grad.to_local()


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def _separate_values(gradients: dict[Any, torch.Tensor]) -> list[torch.Tensor]:
    """Those of each parameter's local gradient, to scale in place. One that overlaps another first gets its own memory.

    Autograd can leave one buffer in several gradients, such as those of two sparse `torch.nn.Embedding` that are added.
    """
    owners, values, kept = list(gradients), list(map(_values, gradients.values())), list[tuple[int, torch.Tensor]]()
    for start, index in sorted((each.data_ptr(), index) for index, each in enumerate(values)):
        kept = [(end, each) for end, each in kept if end > start]
        if any(overlaps(values[index], each) for _, each in kept):
            owners[index].grad = owners[index].grad.clone()
            values[index] = _values(_local_gradient(owners[index]))
        else:
            kept.append((end_address(values[index]), values[index]))
    return values


def _squared_norm(gradients: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    squares = [torch.zeros((), dtype=torch.float32, device=device)]
    for gradient in gradients:
        if gradient.is_sparse:
            squares.append(_sparse_squared_norm(gradient).to(device))
    for (place, dtype), alike in _by_kind([each for each in gradients if not each.is_sparse]).items():
        if place.type == "cpu":
            alike = [piece for each in alike for piece in each.reshape(-1).split(_CPU_PIECE)]
        norms = torch._foreach_norm(alike, 2, dtype=torch.promote_types(dtype, torch.float32))
        squares.append(torch.stack(norms).square().sum().to(device))
    return torch.stack(squares).sum().float()


def _sparse_squared_norm(gradient: torch.Tensor) -> torch.Tensor:
    """Any COO tensor is a table, with a row for each place on its sparse axes."""
    axes, indices, values = gradient.sparse_dim(), gradient._indices(), gradient._values()
    ids = indices[0]
    for axis in range(1, axes):
        ids = ids * gradient.shape[axis] + indices[axis]
    rows, width = math.prod(gradient.shape[:axes]), math.prod(gradient.shape[axes:])
    return table_norm(ids, values.reshape(len(ids), width), rows)


def _by_kind(tensors: list[torch.Tensor]) -> dict[tuple[torch.device, torch.dtype], list[torch.Tensor]]:
    """torch takes a list in one launch only if it has one device and one dtype."""
    kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return kinds
