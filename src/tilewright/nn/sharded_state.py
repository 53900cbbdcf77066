"""Makes an optimizer's state_dict say that a shard's per-row state is part of a whole, and counts its steps.

torch.distributed.checkpoint takes a plain tensor to be the same on every rank, and would keep one rank's alone.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tilewright.nn.shards import Layout

_shards: WeakKeyDictionary[torch.optim.Optimizer, dict[torch.Tensor, Layout]] = WeakKeyDictionary()


def register(optimizer: torch.optim.Optimizer, weight: torch.Tensor, layout: Layout) -> None:
    if optimizer not in _shards:
        _shards[optimizer] = {}
        optimizer.register_state_dict_post_hook(_as_whole)
        optimizer.register_load_state_dict_pre_hook(_own_rows)
        optimizer.register_step_post_hook(_count_step)
    _shards[optimizer][weight] = layout


def steps_taken(weight: torch.Tensor) -> int:
    return getattr(weight, "shard_steps", 0)


def _count_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for weight in _shards[optimizer]:
        weight.shard_steps = steps_taken(weight) + 1  # type: ignore[attr-defined]


def shards_by_key(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[Any, tuple[torch.Tensor, Layout]]:
    """The optimizer's sharded weights, under the keys that their state has in `saved`."""
    layouts = _shards.get(optimizer, {})
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
    # Unequal counts are for the optimizer to refuse.
    return {key: (weight, layouts[weight]) for key, weight in zip(keys, weights, strict=False) if weight in layouts}


def _as_whole(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    return _converted(optimizer, saved, lambda layout, _, local: layout.as_whole(local))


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
