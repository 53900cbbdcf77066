"""Layers that carry a state of fixed size in place of keys and values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.llm.cache.specs import RecurrentCache, RecurrentSpec
from tilewright.llm.models.config import Config
from tilewright.llm.models.layers import AttentionMetadata, Projection, add_to_residual, picked, project_residual
from tilewright.llm.models.llama import Weights
from tilewright.ops.mixers.contract import Conv, Decay, Sizes, States
from tilewright.ops.norm.contract import Norm
from tilewright.ops.scan.contract import check_heads
from tilewright.spec import Tensor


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
        mixed = self.mix(projected if cache.offsets is None else projected[0], states=states, offsets=cache.offsets)
        mixed = mixed.reshape(*x.shape[:2], -1)
        if metadata.wanted is not None:
            mixed, x = picked(mixed, metadata.wanted), picked(x, metadata.wanted)
        return add_to_residual(x, mixed, self.out, None, self.out_scale)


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
