"""Turns an "encoding" configuration into the parts that `encode` runs, with tiny-cuda-nn's padding.

A grid is padded with zeros and all else with ones, which give a network with no biases a constant input. Spherical
harmonics have their padding in front. In a composite, a part is padded until the grid after it is aligned to its
features, and the last part takes the padding of the whole.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.fields.schema import Component
from tilewright.ops.encoding.contract import MAX_BINS, MAX_DEGREE, MAX_FREQUENCIES, MAX_LEVELS, check_encoding
from tilewright.ops.encoding.levels import FINEST, scale_to
from tilewright.ops.encoding.parts import Encoding, Grid, Harmonics, Identity, Padding, Part, Waves, width_of

MAX_WIDTH = 4096
_MAX_NESTING = 8
_STORAGES: dict[str, Any] = {"Hash": "hash", "Dense": "dense", "Tiled": "tiled"}
_INTERPOLATIONS: dict[str, Any] = {"Linear": "linear", "Smoothstep": "smoothstep", "Nearest": "nearest"}
_HASHES: dict[str, Any] = {"CoherentPrime": "coherent_prime", "Prime": "prime", "ReversedPrime": "reversed_prime"}


class _Block(NamedTuple):
    """An encoding that may yet be padded: it would go in at `gap`, an index into `parts`."""

    parts: Encoding
    gap: int
    filler: float = 1.0
    alignment: int = 1

    def padded(self, count: int) -> "_Block":
        padding = (Padding(count, self.filler),) if count else ()
        return self._replace(parts=self.parts[: self.gap] + padding + self.parts[self.gap :])


def build_encoding(
    in_dims: int, config: object, alignment: int | None = None, ignored: list[str] | None = None
) -> Encoding:
    """The parts for points of `in_dims` columns, padded to a multiple of any `alignment`."""
    block = _block(_outermost(in_dims, config, ignored), in_dims, 0, 0)
    if alignment is not None:
        block = block.padded(-width_of(block.parts) % math.lcm(alignment, block.alignment))
    return _checked(block.parts, in_dims)


def build_reduced_encoding(in_dims: int, config: object, ignored: list[str]) -> tuple[Encoding, str | None, int]:
    """Also takes a Composite that reduces: returns its operands side by side, "sum" or "prod", and their count."""
    component = _outermost(in_dims, config, ignored)
    reductions = {"Concatenation": None, "Sum": "sum", "Product": "prod"}
    if component.otype != "Composite" or not (reduction := component.choice("reduction", reductions)):
        return _checked(_block(component, in_dims, 0, 0).parts, in_dims), None, 1
    blocks = [_block(part, count, start, 1) for part, start, count in _nested(component, in_dims)]
    alignment = math.lcm(*(block.alignment for block in blocks))
    operands = [block.padded(-width_of(block.parts) % alignment).parts for block in blocks]
    if len(set(widths := [width_of(parts) for parts in operands])) > 1:
        raise ValueError(f"encoding: the parts of a {component['reduction']} must have one width, got {widths}")
    return _checked(sum(operands, ()), in_dims), reduction, len(operands)


def with_derived_scale(config: Any, finest: float) -> Any:
    """A hashed or tiled grid with no per_level_scale gets the one that ends it at `finest`, as in instant-ngp."""
    with warnings.catch_warnings(action="ignore"):  # it is read again, as the field is built
        component = Component("encoding", config)
    if not component.otype.endswith("Grid") or component["per_level_scale"] or _storage(component) == "dense":
        return config
    levels = _levels(component, component.count("n_features_per_level", 1, 8))
    base = component.count("base_resolution", 1, FINEST)
    return {**config, "per_level_scale": scale_to(max(finest, base), base, max(levels, 2))}


def _outermost(in_dims: int, config: object, ignored: list[str] | None) -> Component:
    component = Component("encoding", config, ignored=ignored)
    component.overruled("n_dims_to_encode", in_dims)
    component.overruled("dims_to_encode_begin", 0)
    return component


def _checked(parts: Encoding, in_dims: int) -> Encoding:
    if not 1 <= (width := width_of(parts)) <= MAX_WIDTH:
        raise ValueError(f"encoding: it must give from 1 to {MAX_WIDTH:,} features, but gives {width:,}")
    check_encoding(parts, in_dims)
    return parts


def _block(component: Component, dims: int, first: int, depth: int) -> _Block:
    otype = component.otype
    if otype == "Empty":
        return _Block((), 0)
    if otype in ("Composite", "NRC", "OneBlobFrequency"):
        if otype == "Composite":
            component.choice("reduction", {"Concatenation": None}, lacking=("Sum", "Product"))
        if depth == _MAX_NESTING:
            raise ValueError(f"{component.where}: composites may be nested {_MAX_NESTING} deep")
        blocks = [_block(part, count, first + start, depth + 1) for part, start, count in _nested(component, dims)]
        return _side_by_side(blocks)
    if otype.endswith("Grid"):
        grid = _grid(component, dims, first)
        return _Block((grid,), 1, 0.0, grid.features)
    if otype == "SphericalHarmonics":
        if dims != 3:
            raise ValueError(f"{component.where}: SphericalHarmonics encodes 3 dimensions, got {dims}")
        return _Block((Harmonics(component.count("degree", 1, MAX_DEGREE), first),), 0)
    part: Part
    if otype == "Identity":
        part = Identity(dims, component.number("scale"), component.number("offset"), first)
    elif otype == "OneBlob":
        part = Waves(dims, component.count("n_bins", 1, MAX_BINS), "one_blob", first)
    else:
        count = component.count("n_frequencies", 1, MAX_FREQUENCIES)
        part = Waves(dims, count, "frequency" if otype == "Frequency" else "triangle", first)
    return _Block((part,), 1)


def _grid(component: Component, dims: int, first: int) -> Grid:
    if not 1 <= dims <= 4:
        raise ValueError(f"{component.where}: a grid has 1 to 4 dimensions, got {dims}; a Composite can split them")
    component.require_off("fixed_point_pos")
    # It only samples one corner's share of the table's gradient. Either way, we give the exact gradient.
    component.flag("stochastic_interpolation")
    storage = _storage(component)
    features = component.count("n_features_per_level", 1, 8)
    if features not in (1, 2, 4, 8):
        raise ValueError(f"{component.where}: n_features_per_level must be 1, 2, 4 or 8, got {features}")
    levels, base = _levels(component, features), component.count("base_resolution", 1, FINEST)
    if component.has("per_level_scale"):
        scale = component.number("per_level_scale", 0)
    else:
        scale = scale_to(256, base, levels) if storage == "dense" and levels > 1 else 2.0
    interpolation = component.choice("interpolation", _INTERPOLATIONS)
    hashing = component.choice("hash", _HASHES, lacking=("Rng", "BaseConvert"))
    log2_size = component.count("log2_hashmap_size", 0, 30)
    return Grid(dims, levels, features, log2_size, base, scale, interpolation, storage, hashing, first)


def _storage(component: Component) -> Any:
    if component.has("type"):
        return component.choice("type", _STORAGES)
    return _STORAGES.get(component.otype.removesuffix("Grid"), "hash")


def _levels(component: Component, features: int) -> int:
    given = [key for key in ("n_levels", "n_features", "n_grid_features") if component.has(key)]
    if len(given) > 1 and "n_levels" in given:
        raise ValueError(f"{component.where}: give one of {' and '.join(given)}, since each decides the other")
    if not given:
        return 16
    if given == ["n_levels"]:
        return component.count("n_levels", 1, MAX_LEVELS)
    count = component.count(given[0], 1, MAX_LEVELS * features)
    if count % features:
        raise ValueError(f"{component.where}: {given[0]}, {count}, is no multiple of n_features_per_level, {features}")
    return count // features


def _nested(composite: Component, dims: int) -> list[tuple[Component, int, int]]:
    """Each part that has columns, with the first of them and their count."""
    where, listed = composite.where, _listed(composite)
    parts = [Component("encoding", each, f"{where}.nested[{at}]", composite.ignored) for at, each in enumerate(listed)]
    counts = [part.count("n_dims_to_encode", 0, dims) if part.has("n_dims_to_encode") else None for part in parts]
    is_placed = any(part.has("dims_to_encode_begin") for part in parts)
    if counts.count(None) > (0 if is_placed else 1):
        rule = "with dims_to_encode_begin, no part" if is_placed else "only one part"
        raise ValueError(f"{where}: {rule} may leave out n_dims_to_encode")
    rest = max(dims - sum(count or 0 for count in counts), 0)
    placed, start = [], 0
    for part, stated in zip(parts, counts, strict=True):
        count = rest if stated is None else stated
        if part.has("dims_to_encode_begin"):
            start = part.count("dims_to_encode_begin", 0, dims)
        if start + count > dims:
            raise ValueError(f"{part.where}: it needs {start + count} dimensions, but there are {dims}")
        if count:
            placed.append((part, start, count))
        start += count
    if not placed:
        raise ValueError(f"{where}: no part encodes any dimension")
    return placed


def _listed(composite: Component) -> Sequence[Mapping[str, Any]]:
    if composite.otype != "Composite":
        return [
            {"otype": "TriangleWave", "n_dims_to_encode": 3, "n_frequencies": composite["n_frequencies"]},
            {"otype": "OneBlob", "n_dims_to_encode": 5, "n_bins": composite["n_bins"]},
            {"otype": "Identity"},
        ]
    if not isinstance(composite["nested"], Sequence) or isinstance(composite["nested"], str):
        raise TypeError(f'{composite.where}: a Composite needs "nested", a list of encodings')
    return composite["nested"]


def _side_by_side(blocks: list[_Block]) -> _Block:
    whole = blocks[0]
    for block in blocks[1:]:
        before = whole.padded(-width_of(whole.parts) % block.alignment).parts
        alignment = math.lcm(whole.alignment, block.alignment)
        whole = _Block(before + block.parts, len(before) + block.gap, block.filler, alignment)
    return whole
