"""The components of a tiny-cuda-nn configuration, with their keys and defaults, and the reading of one component."""

import difflib
import math
import warnings
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.ops.field_training.contract import Adam

Choice = TypeVar("Choice")


class Kind(NamedTuple):
    default: str
    # Each otype's keys, with their defaults. None means that the key has none, or that other keys decide it.
    otypes: dict[str, dict[str, Any]]
    # tiny-cuda-nn or instant-ngp has these otypes, and we do not.
    lacking: tuple[str, ...] = ()


_PLACE = {"n_dims_to_encode": None, "dims_to_encode_begin": None}
_GRID = _PLACE | {
    "type": None, "n_levels": None, "n_features": None, "n_grid_features": None, "n_features_per_level": 2,
    "log2_hashmap_size": 19, "base_resolution": 16, "per_level_scale": None, "interpolation": "Linear",
    "hash": "CoherentPrime", "stochastic_interpolation": False, "fixed_point_pos": False,
}  # fmt: skip
_RADIANCE_CACHE = _PLACE | {"n_frequencies": 12, "n_bins": 4}
_MLP = {
    "n_neurons": 128, "n_hidden_layers": 5, "activation": "ReLU", "output_activation": "None",
    "feedback_alignment": False, "n_input_dims": None, "n_output_dims": None,
}  # fmt: skip
_ADAM = Adam._field_defaults | {"adabound": False}
_DECAY = {"decay_base": 0.1, "decay_start": 10_000, "decay_interval": 10_000, "decay_end": 10_000_000, "nested": {}}

KINDS = {
    "encoding": Kind(
        "OneBlob",
        {
            **dict.fromkeys(("HashGrid", "DenseGrid", "TiledGrid", "Grid"), _GRID),
            **dict.fromkeys(("Frequency", "TriangleWave"), _PLACE | {"n_frequencies": 12}),
            "OneBlob": _PLACE | {"n_bins": 16},
            "SphericalHarmonics": _PLACE | {"degree": 4},
            "Identity": _PLACE | {"scale": 1.0, "offset": 0.0},
            "Empty": _PLACE,
            "Composite": _PLACE | {"nested": None, "reduction": "Concatenation"},
            **dict.fromkeys(("NRC", "OneBlobFrequency"), _RADIANCE_CACHE),
        },
        ("Takikawa",),
    ),
    "network": Kind(
        "MLP", dict.fromkeys(("FullyFusedMLP", "CutlassMLP", "MegakernelMLP", "MLP"), _MLP), ("CutlassResNet", "ResNet")
    ),
    "loss": Kind(
        "RelativeL2",
        {otype: {} for otype in ("L1", "L2", "RelativeL1", "RelativeL2", "MAPE", "SMAPE")},
        ("RelativeL2Luminance", "CrossEntropy", "Variance"),
    ),
    "optimizer": Kind(
        "Adam",
        {"Adam": _ADAM, "ExponentialDecay": _DECAY, "Ema": {"decay": 0.99, "full_precision": False, "nested": {}}},
        ("SGD", "Novograd", "Shampoo", "Average", "Batched", "Lookahead", "Composite"),
    ),
}


def spelling_of(name: object, names: Collection[str]) -> str | None:
    """tiny-cuda-nn compares names without regard to case."""
    return next((known for known in names if known.lower() == str(name).lower()), None)


def unknown(where: str, what: str, name: object, names: Collection[str]) -> ValueError:
    return ValueError(f"{where}: unknown {what} {_with_hint(name, names)}; choose from {', '.join(names)}")


def _with_hint(name: object, names: Collection[str]) -> str:
    lowered = {known.lower(): known for known in names}
    close = difflib.get_close_matches(str(name).lower(), lowered, n=1, cutoff=0.7)
    ends = [known for known in names if known.endswith(f"_{name}")]
    return f"{name!r} (did you mean {lowered[close[0]] if close else ends[0]!r}?)" if close or ends else repr(name)


class Component:
    """One JSON object with an "otype". Its keys are checked at once, and each value as it is read.

    An unknown key is an error, unless there is an `ignored` list. Then it is passed over, as tiny-cuda-nn does, and the
    list gets a note of it.
    """

    def __init__(self, kind: str, values: object, where: str | None = None, ignored: list[str] | None = None) -> None:
        self.where = where = where or kind
        if not isinstance(values, Mapping):
            raise TypeError(f'{where} must be an object such as {{"otype": "{KINDS[kind].default}"}}, got {values!r}')
        default, otypes, lacking = KINDS[kind]
        asked = values.get("otype", default)
        if spelling_of(asked, lacking):
            raise UnsupportedError(f"{where}: the otype {asked!r} is not implemented; choose from {', '.join(otypes)}")
        if (otype := spelling_of(asked, otypes)) is None:
            raise unknown(where, "otype", asked, otypes)
        self.otype, self.ignored = otype, ignored
        self._values = {**otypes[otype], **values}
        keys = ["otype", *otypes[otype]]
        strays = [key for key in values if key not in keys]
        if strays and ignored is not None:
            ignored.append(f"{where}: {otype} ignores {', '.join(_with_hint(key, keys) for key in strays)}")
        elif strays:
            # Published encodings often keep the keys of an otype that they once had. A grid's "scale" is a slip.
            others = set().union(*otypes.values()) if kind == "encoding" else set()
            for key in strays:
                if key not in others or any(known.endswith(f"_{key}") for known in keys):
                    raise unknown(where, f"{otype} key", key, keys)
            listed = ", ".join(map(repr, strays))
            if "otype" not in values:
                raise ValueError(f'{where}: "otype" is missing, and the default, {otype}, has no use for {listed}')
            warnings.warn(f"{where}: {otype} has no use for {listed}; its keys are {', '.join(keys)}", stacklevel=2)

    def overruled(self, key: str, *agreeing: int) -> None:
        """For a key that the caller's arguments decide, whatever the configuration says."""
        if self.has(key) and self[key] not in agreeing:
            conflict = f"{self.where}: {key} is {self[key]}, but the arguments make it {agreeing[0]}"
            if self.ignored is None:
                raise ValueError(f"{conflict}; remove that key")
            self.ignored.append(conflict)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def has(self, key: str) -> bool:
        return self._values[key] is not None

    def count(self, key: str, least: int, most: int) -> int:
        value = self._real(key, "a whole number")
        if self.ignored is not None and least < value < most and value % 1:
            self.ignored.append(f"{self.where}: {key} is cut from {value} to {int(value)}")
            return int(value)
        if not (isinstance(value, Integral) or float(value).is_integer()) or not least <= value <= most:
            raise ValueError(f"{self.where}: {key} must be a whole number from {least} to {most:,}, got {value}")
        return int(value)

    def number(self, key: str, least: float = -math.inf, below: float = math.inf) -> float:
        value = self._real(key, "a number")
        if not (least <= value < below and abs(value) <= float(np.finfo(np.float32).max)):
            bounds = [f"at least {least:g}"] * (least > -math.inf) + [f"below {below:g}"] * (below < math.inf)
            raise ValueError(f"{self.where}: {key} must be {' and '.join(['finite', *bounds])}, got {value}")
        return float(value)

    def flag(self, key: str) -> bool:
        if not isinstance(self[key], bool | np.bool_):
            raise TypeError(f"{self.where}: {key} must be true or false, got {self[key]!r}")
        return bool(self[key])

    def choice(self, key: str, meanings: Mapping[str, Choice], lacking: tuple[str, ...] = ()) -> Choice:
        if spelling_of(self[key], lacking):
            choices = ", ".join(meanings)
            raise UnsupportedError(f"{self.where}: the {key} {self[key]!r} is not implemented; choose from {choices}")
        if (name := spelling_of(self[key], meanings)) is None:
            raise unknown(self.where, key, self[key], meanings)
        return meanings[name]

    def require_off(self, *keys: str) -> None:
        for key in keys:
            if self[key]:
                raise UnsupportedError(f"{self.where}: {key} is not implemented; remove that key")

    def _real(self, key: str, expected: str) -> Any:
        if isinstance(self[key], bool) or not isinstance(self[key], Real):
            raise TypeError(f"{self.where}: {key} must be {expected}, got {self[key]!r}")
        return self[key]
