"""LoRA adapters beside a decoder. A copy of the decoder has each adapted projection, with a stack of all their updates.

Each row of a step names its adapter in an array on the device, so one recording serves any mix of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.llm.models.layers import Decoder, Part, Projection
from tilewright.llm.models.rewrite import rewritten
from tilewright.ops.elementwise import copy
from tilewright.ops.lora import lora_linear
from tilewright.ops.lora.contract import LoRA
from tilewright.ops.norm.contract import Norm
from tilewright.runtime.arrays import to_numpy
from tilewright.spec import Shape, Tensor, ceil_div

NO_ADAPTER = -1
# Tensor cores take no fewer.
_RANK_STEP = 16

Parts = tuple[Part, ...]
# By a projection's parts, a function that reads its (rank, in) and (rank, out) on the host, scaled, in the given dtype.
Updates = Mapping[Parts, Callable[[str], tuple[np.ndarray, np.ndarray]]]


@dataclass(frozen=True, eq=False)
class _Adapted:
    base: Projection
    lora: LoRA
    chosen: dict[Shape, Tensor]

    @property
    def weight(self) -> Tensor:
        return self.base.weight

    def __call__(self, x: Tensor, norm: Norm | None = None, **options: Any) -> Tensor:
        x, norm = self.base.ordered(x, norm)
        chosen = self.chosen[tuple(x.shape[:-1])]
        return lora_linear(x, self.weight, self.base.bias, self.lora, chosen, norm=norm, **options)


@dataclass(eq=False)
class Adapters:
    """An adapter's number is its place in `names`, and never changes."""

    base: Decoder
    names: tuple[str, ...] = ()
    _adapted: Mapping[Parts, _Adapted] = field(default_factory=dict)
    _decoder: Decoder | None = None
    _chosen: dict[Shape, Tensor] = field(default_factory=dict)

    @property
    def adapts_head(self) -> bool:
        return self.base.head_projection.parts in self._adapted

    def decoder(self, *adapters: Tensor) -> Decoder:
        """For the next pass, where each activation's rows take the array of their shape."""
        self._chosen.clear()
        self._chosen.update({tuple(each.shape): each for each in adapters})
        return self._decoder or self.base

    def add(self, name: str, updates: Updates) -> None:
        """Recordings keep the old stacks, which lack it. After an error, nothing has changed."""
        adapted = dict[Parts, _Adapted]()

        def adapt(projection: Projection) -> Projection | _Adapted:
            old, read = self._adapted.get(projection.parts), updates.get(projection.parts)
            if old or read:
                lora = self._grown(projection, old.lora if old else None, read(self.base.dtype) if read else None)
                adapted[projection.parts] = _Adapted(projection, lora, self._chosen)
            return adapted.get(projection.parts, projection)

        decoder = rewritten(replace(self.base, own_head=self.base.head_projection), Projection, adapt)
        self._adapted, self._decoder, self.names = adapted, decoder, (*self.names, name)

    def _grown(self, projection: Projection, old: LoRA | None, new: tuple[np.ndarray, np.ndarray] | None) -> LoRA:
        device, (outputs, inputs), count = self.base.device, projection.weight.shape, len(self.names)
        rank = max(old.a.shape[1] if old else 0, ceil_div(len(new[0]), _RANK_STEP) * _RANK_STEP if new else 0)
        grown = LoRA(*(device.zeros((count + 1, rank, width), self.base.dtype) for width in (inputs, outputs)))
        for source, target in zip(old, grown, strict=True) if old else ():
            for index in range(count):
                copy(source[index], target[index][: source.shape[1]])
        if new:
            a, b = new
            a = a if projection.order is None else np.take(a, to_numpy(projection.order), axis=1)
            for values, target in zip((a, b), grown, strict=True):
                copy(device.upload(values), target[count][: len(values)])
        return grown
