"""Puts every array of a case in the middle of a poisoned one, so that a stray read or write shows."""

import math
from typing import NamedTuple

import numpy as np

from tilewright.check.compare import require_same_bits
from tilewright.ops._common.case import Layout
from tilewright.runtime.arrays import to_numpy
from tilewright.runtime.device import Device
from tilewright.runtime.shader.array import Array
from tilewright.spec import INTEGERS, NUMPY_DTYPES, Shape, Tensor

GUARD = 64
_BAD_INDEX = 0x5A5A5A5A


class _Block(NamedTuple):
    label: str
    whole: Tensor
    before: np.ndarray
    must_stay: np.ndarray


class Arena:
    def __init__(self, device: Device, guard: int, output_fill: float = np.nan) -> None:
        """`guard` elements of poison lie on each side of an array. Float outputs start as `output_fill`."""
        self._device, self._guard, self._output_fill = device, guard, output_fill
        self._blocks: list[_Block] = []

    def place(self, label: str, values: np.ndarray, layout: Layout, *, writable: bool) -> Tensor:
        if self._device.info.backend in ("webgpu", "vulkan") and layout != "shifted":
            layout = "contiguous"
        strides = _strides(values.shape, layout)
        start = self._guard + (layout == "shifted")
        span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
        before = self._poison((start + max(span, 0) + self._guard,), values.dtype.name)
        _strided(before, start, values.shape, strides)[...] = values
        must_stay = np.ones(before.shape, bool)
        _strided(must_stay, start, values.shape, strides)[...] = not writable
        whole = self._device.upload(before)
        self._blocks.append(_Block(label, whole, before, must_stay))
        if isinstance(whole, np.ndarray):
            return _strided(whole, start, values.shape, strides)
        if isinstance(whole, Array):
            return whole[start : start + values.size].reshape(values.shape)
        # Detached, so that autograd takes it for a tensor of its own and not for a view.
        return whole.as_strided(values.shape, strides, start).detach()

    def output(self, shape: Shape, dtype: str) -> Tensor:
        values = self._poison(shape, dtype, self._output_fill)
        return self.place("the memory beside an output", values, "contiguous", writable=True)

    def verify(self) -> None:
        for label, whole, before, must_stay in self._blocks:
            require_same_bits(f"{label} was overwritten", to_numpy(whole)[must_stay], before[must_stay])

    def _poison(self, shape: Shape, dtype: str, fill: float = np.nan) -> np.ndarray:
        return np.full(shape, _BAD_INDEX if dtype in INTEGERS else fill, NUMPY_DTYPES[self._device.holds(dtype)])


def _strides(shape: Shape, layout: Layout) -> list[int]:
    """In elements."""
    order = list(range(len(shape)))
    sizes = [max(size, 1) for size in shape]
    if layout == "transposed":
        order.reverse()
    elif layout == "swapped" and len(shape) > 2:
        order[1:3] = 2, 1
    elif layout == "padded" and shape:
        sizes[-1] += 16
    step = 2 if layout == "strided" else 1
    strides = [step * math.prod(sizes[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
    return [0, *strides[1:]] if layout == "expanded" and shape else strides


def _strided(flat: np.ndarray, start: int, shape: Shape, strides: list[int]) -> np.ndarray:
    return np.ndarray(shape, flat.dtype, flat, start * flat.itemsize, [stride * flat.itemsize for stride in strides])
