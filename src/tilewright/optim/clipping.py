"""Clips dense and sparse gradients by their joint norm."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from tilewright.ops._common.operands import require_number
from tilewright.ops.sparse_optimizer import table_norm


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float) -> torch.Tensor:
    """Scale the gradients so that their joint 2-norm is at most `max_norm`, and return the norm that they had.

    A row that a sparse gradient lists twice counts once, with its sum. There is no host sync.

    A parameter with a process group in its attribute `shard_group` is one rank's part of a table: its squares are
    summed over that group, so each of those ranks must make this call. Any other is taken to be the same on all.
    """
    if max_norm != math.inf:
        require_number("clip_grad_norm_", "max_norm", max_norm, least=0)
    listed = list(dict.fromkeys([parameters] if isinstance(parameters, torch.Tensor) else parameters))
    by_group: dict[Any, list[torch.Tensor]] = {}
    for parameter in listed:
        if not isinstance(parameter, torch.Tensor):
            raise TypeError(f"clip_grad_norm_: parameters must be tensors, got {type(parameter).__name__}")
        by_group.setdefault(getattr(parameter, "shard_group", None), []).append(parameter)
    if not listed:
        return torch.zeros(())

    squares = []
    for group, members in by_group.items():
        square = _squared_norm([each.grad for each in members if each.grad is not None], members[0].device)
        if group is not None:
            torch.distributed.all_reduce(square, group=group)
        squares.append(square.to(listed[0].device))
    norm = torch.stack(squares).sum().sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    values = [each.grad._values() if each.grad.is_sparse else each.grad for each in listed if each.grad is not None]
    for (device, _), alike in _by_kind(values).items():
        torch._foreach_mul_(alike, scale.to(device))
    return norm


def _squared_norm(gradients: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    squares = [torch.zeros((), dtype=torch.float32, device=device)]
    for gradient in gradients:
        if gradient.is_sparse:
            squares.append(_sparse_squared_norm(gradient).to(device))
    for (_, dtype), alike in _by_kind([each for each in gradients if not each.is_sparse]).items():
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
