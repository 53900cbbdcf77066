"""The stored form of an optimizer: torch's `state_dict`, with labels that say what it fits."""

import copy
from typing import Any

import torch

VERSION = 1
# They live in each group, because tools that rewrite a state dict keep only "state" and "param_groups".
_LABELS = ("optimizer", "format_version", "shapes")
_SETTINGS = ("lr", "betas", "beta2", "eps", "weight_decay", "seed")


def label(saved: dict[str, Any], method: str, shapes: list[list[int]]) -> None:
    """`shapes` are those of the whole tables, so the labels are the same on every shard."""
    remaining = iter(shapes)
    for group in saved["param_groups"]:
        group.update(optimizer=method, format_version=VERSION, shapes=[next(remaining) for _ in group["params"]])


def checked_states(
    saved: dict[str, Any],
    method: str,
    groups: list[dict[str, Any]],
    shapes: list[list[int]],
    states: list[dict[str, torch.Tensor]],
) -> list[dict[str, torch.Tensor]]:
    """The saved state of each table. Raises ValueError unless all of it fits the other arguments."""

    def refusal(cause: str) -> ValueError:
        return ValueError(f"{method}.load_state_dict: {cause}")

    saved_groups = saved.get("param_groups")
    if "state" not in saved or not saved_groups or any(key not in each for each in saved_groups for key in _LABELS):
        raise refusal(f"this is not the state of a {method}: it lacks {', '.join(_LABELS)}")
    for group in saved_groups:
        if group["format_version"] > VERSION:
            raise refusal(f"the state has format version {group['format_version']}, and this release reads {VERSION}")
        if group["optimizer"] != method:
            raise refusal(f"the state was saved by {group['optimizer']}")
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise refusal(f"the state's groups have {saved_sizes} tables, but this optimizer's have {sizes}")
    for group, saved_group in zip(groups, saved_groups, strict=True):
        if missing := [key for key in _SETTINGS if key in group and key not in saved_group]:
            raise refusal(f"the state lacks the setting {missing[0]}")

    saved_shapes = [shape for group in saved_groups for shape in group["shapes"]]
    loaded = [saved["state"].get(key, {}) for group in saved_groups for key in group["params"]]
    for index, (shape, saved_shape, state, source) in enumerate(zip(shapes, saved_shapes, states, loaded, strict=True)):
        if list(saved_shape) != shape:
            raise refusal(f"table {index} has shape {tuple(shape)}, but was saved with shape {tuple(saved_shape)}")
        for name, tensor in state.items():
            if not isinstance(source.get(name), torch.Tensor):
                raise refusal(f"table {index} lacks {name}")
            if source[name].shape != tensor.shape:
                found = tuple(source[name].shape)
                raise refusal(f"{name} of table {index} must have shape {tuple(tensor.shape)}, got {found}")
    return loaded


def load_settings(group: dict[str, Any], saved: dict[str, Any]) -> None:
    """A tensor, such as the learning rate that a captured graph reads, is filled and not replaced."""
    for key, value in saved.items():
        if key == "lr" and isinstance(group[key], torch.Tensor):
            group[key].fill_(float(value))
        elif key != "params" and key not in _LABELS:
            group[key] = copy.deepcopy(value)
