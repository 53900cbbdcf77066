"""Layers that carry a state of fixed size in place of keys and values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.llm.cache.specs import RecurrentCache, RecurrentSpec
from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import AttentionMetadata, Projection, add_to_residual, picked, project_residual
from tilewright.llm.models.llama import Llama, Weights
from tilewright.ops.mixers import mamba_mixer
from tilewright.ops.mixers.contract import Conv, Decay, Sizes, States
from tilewright.ops.norm.contract import Norm
from tilewright.ops.rows import scatter_copy_rows
from tilewright.ops.scan.contract import check_heads
from tilewright.runtime.registry import device_of
from tilewright.spec import Tensor, dtype_of


@dataclass(frozen=True)
class Recurrent:
    norm: Norm
    projection: Projection
    # An op of `ops.mixers`, with all but `projected`, `states` and `offsets` bound.
    mix: Callable[..., Tensor]
    out: Projection
    state: RecurrentSpec
    out_scale: float = 1.0

    def __call__(self, x: Tensor, metadata: AttentionMetadata, cache: RecurrentCache) -> Tensor:
        projected, states = project_residual(x, self.norm, self.projection), States(cache.conv, cache.scan, cache.slots)
        if cache.columns is None:
            mixed = self.mix(projected if cache.offsets is None else projected[0], states=states, offsets=cache.offsets)
        else:
            mixed = self._token_by_token(projected, states, cache.columns)
        mixed = mixed.reshape(*x.shape[:2], -1)
        if metadata.wanted is not None:
            mixed, x = picked(mixed, metadata.wanted), picked(x, metadata.wanted)
        return add_to_residual(x, mixed, self.out, None, self.out_scale)

    def _token_by_token(self, projected: Tensor, states: States, columns: Tensor) -> Tensor:
        """A state cannot be rewound, so each token of a draft leaves its own."""
        length, rows, _ = columns.shape
        mixed = device_of(projected).empty((rows * length, self.out.weight.shape[1]), dtype_of(projected))
        for at in range(length):
            own = self.mix(picked(projected, columns[at]), states=states._replace(slots=states.slots[at]))
            scatter_copy_rows(own, columns[at], mixed, unique=True)
        return mixed


def read_sizes(config: Config, heads: int, value_heads: int, key_dim: int, value_dim: int) -> Sizes:
    try:
        check_heads("a recurrent layer", heads, value_heads, key_dim)
    except ValueError as error:
        raise config.error(str(error)) from None
    return Sizes(heads, value_heads, key_dim, value_dim)


def read_conv(weights: Weights, name: str, channels: int, taps: int, has_bias: bool) -> Conv:
    weight = weights.computed(f"{name}.weight", (channels, 1, taps), lambda each: each.reshape(channels, taps))
    return Conv(weight, weights.tensor(f"{name}.bias", (channels,)) if has_bias else None)


def read_decay(weights: Weights, mixer: str, heads: int) -> Decay:
    """In float32, since a long memory multiplies their error."""
    rate = weights.computed(f"{mixer}.A_log", (heads,), lambda log: -np.exp(log))
    return Decay(rate, weights.computed(f"{mixer}.dt_bias", (heads,)))


def read_mamba(family: Llama, name: str, norm: Norm, size: Sizes, taps: int, has_conv_bias: bool) -> Recurrent:
    weights, channels = family.weights, size.values + 2 * size.keys
    rows = size.values + channels + size.value_heads
    projection = family.projection({f"{name}.in_proj": rows}, family.width, "recurrent")
    mix = partial(
        mamba_mixer,
        conv=read_conv(weights, f"{name}.conv1d", channels, taps, has_conv_bias),
        decay=read_decay(weights, name, size.value_heads),
        skip=weights.computed(f"{name}.D", (size.value_heads,)),
        norm=family.norm(f"{name}.norm", size.values),
        step_limits=_step_limits(family.config),
    )
    out = family.projection({f"{name}.out_proj": family.width}, size.values, "recurrent")
    return Recurrent(norm, projection, mix, out, RecurrentSpec((taps - 1, channels), size[1:]))


def _step_limits(config: Config) -> tuple[float, float]:
    match config.values["time_step_limit"]:
        case None:
            return 0.0, math.inf
        # This is how transformers keeps its JSON valid.
        case [int() | float() as least, {"__float__": "Infinity"}] if 0 <= least < math.inf:
            return least, math.inf
        case [int() | float() as least, int() | float() as most] if 0 <= least <= most:
            return least, most
    raise config.error("time_step_limit must be a least and a most step")
