"""Chooses implementations for one model. The choice lives in its config, which other models may share."""

import copy
from typing import Any

from torch import nn

from tilewright.hf.interfaces import NAME, register

_RECORD = "_tilewright_configs"


class _Record:
    def __init__(self) -> None:
        # Each config of the model's own, with the one that it was copied from.
        self.copies: list[tuple[Any, Any]] = []
        self.choices: list[tuple[Any, str, str | None]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A patched model may be unpickled in a process that has patched none."""
        register()
        vars(self).update(state)


def choose(model: nn.Module, user: Any, kind: str) -> None:
    """Make `user`, a module of `model`, take our implementation of `kind`: "attn" or "experts"."""
    attribute = f"_{kind}_implementation_internal"
    if getattr(user.config, attribute) == NAME:
        return
    if _RECORD not in vars(model):
        vars(model)[_RECORD] = _own_configs(model)
    vars(model)[_RECORD].choices.append((user.config, attribute, getattr(user.config, attribute)))
    setattr(user.config, attribute, NAME)


def restore(model: nn.Module) -> None:
    record = vars(model).pop(_RECORD, None)
    if record is None:
        return
    chosen = {id(config) for config, _, _ in record.choices}
    # A layer that was copied meanwhile took a copy of its config, with our choice in it.
    later = [config for key, config in _configs(model).items() if key not in chosen]
    for config, attribute, before in record.choices:
        for each in config, *(other for other in later if type(other) is type(config)):
            if getattr(each, attribute) == NAME:
                setattr(each, attribute, before)
    # A config that was changed meanwhile, as by resizing the vocabulary, must stay the model's own.
    if all(vars(own) == vars(shared) for own, shared in record.copies):
        _replace(model, {id(own): shared for own, shared in record.copies})


def _configs(model: nn.Module) -> dict[int, Any]:
    return {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}


def _own_configs(model: nn.Module) -> _Record:
    record, memo = _Record(), dict[int, Any]()
    # One memo keeps a text config the same object in its model and in the config around it.
    record.copies = [(copy.deepcopy(config, memo), config) for config in _configs(model).values()]
    _replace(model, {id(config): own for own, config in record.copies})
    return record


def _replace(model: nn.Module, replacements: dict[int, Any]) -> None:
    for attributes in map(vars, model.modules()):
        if id(attributes.get("config")) in replacements:
            attributes["config"] = replacements[id(attributes["config"])]
