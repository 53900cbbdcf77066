"""A field's whole configuration, from tiny-cuda-nn's JSON: a dict, or a file with comments and a "parent"."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.errors import FileFormatError, UnsupportedError
from tilewright.fields.network import Network, build_network, check_dims
from tilewright.fields.schema import KINDS, Component, spelling_of, unknown
from tilewright.ops.field_training.contract import Adam
from tilewright.reading import read_start
from tilewright.spec import format_bytes

Source: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None

_NERF_SECTIONS = ("dir_encoding", "rgb_network", "distortion_map", "envmap")
MAX_BYTES = 1_000_000
_MAX_PARENTS = 16
# Strings are matched too, so that what looks like a comment or a comma inside one stays. An unclosed string or comment
# matches to its end, which keeps the search linear.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|/\*.*?\*/)|/\*.*", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[\]}}])")
_MAX_STEP = 2**32 - 1


class Decay(NamedTuple):
    """The rate is multiplied by `base` at step `start`, and then every `interval` steps up to `end`."""

    base: float
    start: int
    interval: int
    end: int

    def factor(self, steps_done: int) -> float:
        last = min(steps_done, self.end)
        return 1.0 if last < self.start else self.base ** ((last - self.start) // self.interval + 1)


class Optimizer(NamedTuple):
    adam: Adam
    decay: Decay | None
    average_decay: float | None

    def rate_factor(self, steps_done: int) -> float:
        return 1.0 if self.decay is None else self.decay.factor(steps_done)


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
    optimizer = _optimizer(values.get("optimizer", {}))
    return Config(json.dumps(values, default=_plain), network, loss, optimizer)


def _optimizer(config: object) -> Optimizer:
    component = Component("optimizer", config)
    wrappers: dict[str, Component] = {}
    while component.otype != "Adam":
        if wrappers.setdefault(component.otype, component) is not component:
            raise UnsupportedError(f"{component.where}: a second {component.otype} is not implemented; remove one")
        component = Component("optimizer", component["nested"], f"{component.where}.nested")
    decay, average = wrappers.get("ExponentialDecay"), wrappers.get("Ema")
    if average is not None:
        # Either value is met, since the average is always float32.
        average.flag("full_precision")
    return Optimizer(
        _adam(component),
        None if decay is None else _decay(decay),
        None if average is None else average.number("decay", 0, below=1),
    )


def _adam(component: Component) -> Adam:
    component.require_off("adabound")
    flags = {key: component.flag(key) for key in Adam._fields if key.endswith("_params")}
    betas = {key: component.number(key, 0, below=1) for key in ("beta1", "beta2")}
    others = {key: component.number(key, 0) for key in Adam._fields if key not in flags and key not in betas}
    return Adam(**flags, **betas, **others)  # type: ignore[arg-type]


def _decay(component: Component) -> Decay:
    base = component.number("decay_base", 0)
    if base > 1:
        raise ValueError(f"{component.where}: decay_base must be at most 1, got {base}")
    start, end = (component.count(key, 0, _MAX_STEP) for key in ("decay_start", "decay_end"))
    return Decay(base, start, component.count("decay_interval", 1, _MAX_STEP), end)


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"config: a {type(value).__name__} has no JSON form")


def read_config(path: Path, _depth: int = 0) -> dict[str, Any]:
    data = read_start(path, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise FileFormatError(path, f"this is past the limit of {format_bytes(MAX_BYTES)} for a configuration")
    try:
        # Every name is ASCII, so a byte of some other code page is either in a comment or reported as a wrong name.
        config = parse_config(data.decode(json.detect_encoding(data), errors="replace"))
    except ValueError as error:
        raise FileFormatError(path, str(error)) from None
    if "parent" not in config:
        return config
    parent = config.pop("parent")
    if not isinstance(parent, str):
        raise FileFormatError(path, f'"parent" must be the name of a file, got {parent!r}')
    if _depth == _MAX_PARENTS:
        raise FileFormatError(path, f'its chain of "parent" files is a loop, or longer than {_MAX_PARENTS}')
    return _merged(read_config(path.parent / parent, _depth + 1), config, None)


def parse_config(text: str) -> dict[str, Any]:
    """Takes // and /* */ comments, and the trailing commas that tiny-cuda-nn's documentation has."""
    text = re.sub(r"\r\n?", "\n", text)
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(_blanked, text)
    try:
        config = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"this is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"expected a JSON object, found {type(config).__name__}")
    return config


def _blanked(match: re.Match[str]) -> str:
    """Spaces in its place keep the line and column of a later error true."""
    return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value and values[key] is not value:
            raise ValueError(f"the key {key!r} is given twice, as {values[key]!r} and {value!r}")
    return values


def _merged(parent: dict[str, Any], child: dict[str, Any], kind: str | None) -> dict[str, Any]:
    """A JSON merge patch, except that a child with another otype inherits only the keys that it can use."""
    merged = dict(parent)
    if kind in KINDS and (otype := spelling_of(child.get("otype"), KINDS[kind].otypes)):
        others = set().union(*KINDS[kind].otypes.values()) - KINDS[kind].otypes[otype].keys()
        merged = {key: value for key, value in parent.items() if key not in others}
    for key, value in child.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value, kind or key)
        else:
            merged[key] = value
    return merged
