"""Saves a model and its optimizers from any number of ranks, and loads them on any other.

Everything stored is a tensor: `model.<key>`, `optimizers.<index>.state.<parameter>.<name>`, and `manifest`, which
holds the bytes that `torch.save` gives for all the rest.
"""

import copy
import io
import os
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from tilewright.errors import FileFormatError
from tilewright.nn.tables.embedding import Table
from tilewright.nn.tables.ngram import KEY_PREFIX, NGramEmbedding
from tilewright.nn.tables.sharding import Ranks, owners_of, parameters_by_key, register, shards_by_key
from tilewright.nn.tables.split import SplitModule

if TYPE_CHECKING:
    from tilewright.nn.tables.dcp_storage import Stored

# Version 2 adds a checksum of each chunk to the index.
VERSION = 2
Optimizers = torch.optim.Optimizer | Iterable[torch.optim.Optimizer]


def save_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Write the folder `path`. The checkpoint that was there stays whole until the new one is.

    Every rank of `group` calls this. `extra` is plain data and tensors, such as a step and a scheduler's state_dict,
    and the first rank's is kept.
    """
    # Importing torch.distributed.checkpoint takes longer than all the rest of tw.nn.
    from tilewright.nn.tables.dcp_storage import write

    ranks = Ranks(group)
    tensors: dict[str, torch.Tensor] = {}

    def without_tensors(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
        tensors.update({prefix + key: value for key, value in state.items() if isinstance(value, torch.Tensor)})
        return {key: value for key, value in state.items() if not isinstance(value, torch.Tensor)}

    with ranks.failing_together():
        model, listed = _prepared(model, optimizers)
        _require_one_copy(model, ranks)
        manifest = {"version": VERSION, "extra": extra, "model": without_tensors("model.", model.state_dict())}
        manifest["optimizers"], manifest["trained"] = [], [_trained_names(model, each) for each in listed]
        for index, optimizer in enumerate(listed):
            saved = optimizer.state_dict()
            states = {key: without_tensors(_state_prefix(index, key), each) for key, each in saved["state"].items()}
            manifest["optimizers"].append((type(optimizer).__name__, saved | {"state": states}))
        if ranks.is_first:
            tensors["manifest"] = _encoded(manifest)
    write(Path(path), tensors, ranks)


def load_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizers: Optimizers = (),
    *,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Fill `model` and `optimizers` from what `save_checkpoint` wrote, and return its `extra`.

    Every rank of `group` calls this. With no optimizers it loads the model alone. A checkpoint that is damaged or
    does not fit raises FileFormatError before anything is overwritten, and none can make this run code.
    """
    from tilewright.nn.tables.dcp_storage import opened

    ranks = Ranks(group)
    with opened(Path(path), ranks) as stored:
        return _load(stored, model, optimizers, ranks)


def _load(stored: "Stored", model: torch.nn.Module, optimizers: Optimizers, ranks: Ranks) -> Any:
    path = stored.folder
    with ranks.failing_together():
        model, listed = _prepared(model, optimizers)
        manifest = _manifest(stored)
        model_state = _model_targets(stored, model, manifest["model"])
        targets = {f"model.{key}": value for key, value in model_state.items() if key not in manifest["model"]}
        kinds, saved_kinds = [type(each).__name__ for each in listed], [kind for kind, _ in manifest["optimizers"]]
        if listed and kinds != saved_kinds:
            raise FileFormatError(path, f"it has the optimizers {saved_kinds}, not {kinds}")
        for index, optimizer in enumerate(listed):
            targets |= _optimizer_targets(stored, index, optimizer, manifest["optimizers"][index][1])
            names, saved_names = _trained_names(model, optimizer), manifest["trained"][index]
            if names != saved_names:
                raise FileFormatError(path, f"its {kinds[index]} trains {saved_names}, and this one {names}")
        stored.check(targets)
    # A second block, so that no rank overwrites anything unless all found the checkpoint sound.
    with ranks.failing_together():
        try:
            stored.read_into(targets)
        except FileFormatError as error:
            raise FileFormatError(path, f"{error.cause}; the model and optimizers are partly overwritten") from error
        model.load_state_dict(model_state)
        for optimizer, (_, saved) in zip(listed, manifest["optimizers"], strict=False):
            optimizer.load_state_dict(saved)
    return manifest["extra"]


def _prepared(model: torch.nn.Module, optimizers: Optimizers) -> tuple[torch.nn.Module, list[torch.optim.Optimizer]]:
    """The model less the wrappers of DDP and torch.compile, which would put their names in every key."""
    while isinstance(model, torch.nn.parallel.DistributedDataParallel) or "_orig_mod" in dict(model.named_children()):
        model = next(model.children())
    listed = [optimizers] if isinstance(optimizers, torch.optim.Optimizer) else list(optimizers)
    for module in model.modules():
        # After a forward pass with no backward, fully_shard leaves gathered copies in place of its parameters.
        if hasattr(module, "_get_fsdp_state"):
            module.reshard()  # type: ignore[operator]
    own = set(model.parameters())
    for optimizer in listed:
        for weight in (weight for each in optimizer.param_groups for weight in each["params"]):
            if hasattr(weight, "shard_group"):
                if weight not in own:
                    raise ValueError(f"{type(optimizer).__name__} trains a sharded table that is no part of the model")
                register(optimizer, weight)
    return model, listed


def _require_one_copy(model: torch.nn.Module, ranks: Ranks) -> None:
    """torch takes whatever two ranks save under one key for copies, and keeps only one."""
    for name, module in () if ranks.is_alone else model.named_modules():
        for key, weight in module.named_parameters(name, recurse=False):
            if hasattr(weight, "shard_group") and not isinstance(module, SplitModule):
                raise ValueError(f"save_checkpoint: {key} is tied to a sharded table, and has one rank's rows alone")
        if isinstance(module, SplitModule):
            group, is_trained_table = module.layout.group, isinstance(module, Table) and module.weight.requires_grad
            if group is None and isinstance(module, Table):
                group = module.replicas.group
            if (group is not None or is_trained_table) and owners_of(group) != ranks.members():
                raise ValueError(
                    f"save_checkpoint: {type(module).__name__} {name!r} is held by ranks {owners_of(group)}, "
                    f"so group must be those ranks, and not {ranks.members()}"
                )


def _trained_names(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> list[str | None]:
    """An optimizer's state goes by position, so these say whose it is."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names.get(parameter) for group in optimizer.param_groups for parameter in group["params"]]


def _with_python_numbers(value: Any) -> Any:
    """A schedule that calls NumPy leaves its scalars in the optimizer, and `weights_only` refuses those."""
    if type(value) is dict:
        return {key: _with_python_numbers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_python_numbers, value))
    return value.item() if isinstance(value, np.generic) else value


def _state_prefix(index: int, key: object) -> str:
    return f"optimizers.{index}.state.{key}."


def _encoded(manifest: dict[str, Any]) -> torch.Tensor:
    buffer = io.BytesIO()
    try:
        torch.save(_with_python_numbers(manifest), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError) as error:
        raise TypeError(
            "save_checkpoint: extra and the state dicts may hold only what torch.load(weights_only=True) reads: "
            "tensors, Python's numbers and strings, and lists, tuples and dicts of those"
        ) from error
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _manifest(stored: "Stored") -> dict[str, Any]:
    data = stored.read("manifest").numpy().tobytes()
    try:
        manifest = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        version = manifest["version"]
    # A damaged pickle can raise nearly anything.
    except Exception:
        raise FileFormatError(stored.folder, "its manifest is damaged, or holds more than plain data") from None
    if version not in range(1, VERSION + 1):
        raise FileFormatError(stored.folder, f"it has format version {version}, and this release reads 1 to {VERSION}")
    return manifest


def _model_targets(stored: "Stored", model: torch.nn.Module, plain: dict[str, Any]) -> dict[str, Any]:
    """The state_dict to load, once its tensors, which are the model's own, have been filled."""
    for name, module in model.named_modules():
        prefix = f"model.{name}." if name else "model."
        if isinstance(module, NGramEmbedding) and prefix + "weight" in stored.keys(prefix):
            records = {key: stored.read(key) for key in stored.keys(prefix + KEY_PREFIX)}
            if mismatch := module.hash_mismatch(records, prefix):
                raise FileFormatError(stored.folder, mismatch)
    state = model.state_dict()
    saved = {key.removeprefix("model.") for key in stored.keys("model.")} | plain.keys()
    for keys, cause in ((state.keys() - saved, "it lacks"), (saved - state.keys(), "the model has no place for")):
        if keys:
            raise FileFormatError(stored.folder, f"{cause} {', '.join(sorted(keys))}")
    state.update(plain)
    return state


def _optimizer_targets(
    stored: "Stored", index: int, optimizer: torch.optim.Optimizer, saved: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Put tensors to be filled into `saved`, and return them. They are the optimizer's own, where it has any yet."""
    current = optimizer.state_dict()
    own_groups = copy.deepcopy(current["param_groups"])
    try:
        # A dry run with its own state, so that the optimizer can refuse while nothing is lost yet.
        optimizer.load_state_dict(current | {"param_groups": saved["param_groups"]})
    except ValueError as error:
        raise FileFormatError(stored.folder, str(error)) from None
    optimizer.load_state_dict(current | {"param_groups": own_groups})

    shards, parameters, targets = shards_by_key(optimizer, saved), parameters_by_key(optimizer, saved), {}
    for key, state in saved["state"].items():
        prefix = _state_prefix(index, key)
        for full_name in stored.keys(prefix):
            name, like = full_name.removeprefix(prefix), stored.like(full_name)
            target = current["state"].get(key, {}).get(name)
            if target is None and key in shards and like.ndim:
                weight, layout = shards[key]
                target = layout.as_dtensor(weight.new_empty((len(weight), *like.shape[1:]), dtype=like.dtype))
            elif target is None and hasattr(parameters[key], "device_mesh") and like.ndim:
                target = torch.empty_like(parameters[key], dtype=like.dtype)
            state[name] = targets[full_name] = torch.empty_like(like, device="cpu") if target is None else target
    return targets
