"""A field's whole configuration, from tiny-cuda-nn's JSON."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.errors import FileFormatError, UnsupportedError
from tilewright.fields.config_file import read_config
from tilewright.fields.network import Network, build_network, check_dims
from tilewright.fields.optimizer import Optimizer, build_optimizer
from tilewright.fields.schema import KINDS, Component, unknown

Source: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None

_NERF_SECTIONS = ("dir_encoding", "rgb_network", "distortion_map", "envmap")


class Config(NamedTuple):
    text: str  # as JSON, with no comments and no parent
    network: Network
    loss: str
    optimizer: Optimizer


def default_config(in_dims: int) -> dict[str, Any]:
    """A hash grid whose resolutions run from 16 to about 2,000, and two hidden layers of 64."""
    if in_dims > 4:
        raise ValueError(
            f"Field: the default hash grid takes 1 to 4 dimensions, got {in_dims}; pass a config whose encoding is a "
            "Composite, Frequency or OneBlob"
        )
    grid = {"n_levels": 16, "n_features_per_level": 2, "base_resolution": 16, "per_level_scale": 1.38}
    # The table learns at 1e-2. Matrices at that rate make a nearly converged loss spike sooner, and higher.
    rates = {"learning_rate": 1e-3, "non_matrix_learning_rate_factor": 10}
    adam = {"otype": "Adam", **rates, "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 1e-6}
    # A constant rate throws a close fit back by some 20 dB. The decay ends, so that a long run goes on learning.
    decay = {"decay_base": 0.5, "decay_start": 200, "decay_interval": 200, "decay_end": 800}
    return {
        "encoding": {"otype": "HashGrid", **grid, "log2_hashmap_size": 17 if in_dims <= 2 else 19},
        "network": {"otype": "FullyFusedMLP", "activation": "ReLU", "n_neurons": 64, "n_hidden_layers": 2},
        "loss": {"otype": "L2"},
        "optimizer": {"otype": "ExponentialDecay", **decay, "nested": adam},
    }


def build_config(in_dims: int, out_dims: int, source: Source) -> Config:
    check_dims("Field", in_dims=in_dims, out_dims=out_dims)
    in_dims, out_dims = int(in_dims), int(out_dims)
    if source is None or isinstance(source, Mapping):
        return _built(in_dims, out_dims, default_config(in_dims) if source is None else source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Field: config must be a dict, a path or None, got {type(source).__name__}")
    values = read_config(Path(source))
    try:
        return _built(in_dims, out_dims, values)
    except (ValueError, TypeError) as error:
        raise FileFormatError(source, str(error)) from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{os.fspath(source)}: {error}") from None


def _built(in_dims: int, out_dims: int, values: Mapping[str, Any]) -> Config:
    for key in values:
        if key in _NERF_SECTIONS:
            raise UnsupportedError(f"config: {key!r} is part of instant-ngp's NeRF, which a Field is not; remove it")
        if key == "parent":
            raise ValueError('config: "parent" is relative to a file, so pass the configuration as a path')
        if key not in KINDS:
            raise unknown("config", "key", key, KINDS)
    network = build_network(in_dims, out_dims, values.get("encoding", {}), values.get("network", {}))
    loss = Component("loss", values.get("loss", {})).otype.lower().replace("relative", "relative_")
    optimizer = build_optimizer(values.get("optimizer", {}))
    return Config(json.dumps(values, default=_plain), network, loss, optimizer)


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"config: a {type(value).__name__} has no JSON form")
