"""`tw.Array`: a contiguous array on a WebGPU or Vulkan device."""

import math
import operator
from typing import Any

import numpy as np

from tilewright.runtime.shader.memory import Allocation
from tilewright.spec import NUMPY_DTYPES, Shape, dtype_name


class Array:
    """Made by `tw.asarray`, `tw.zeros` and the ops. `reshape` and slices of axis 0 are views."""

    __slots__ = ("allocation", "dtype", "offset", "owner", "shape")

    def __init__(self, owner: Any, allocation: Allocation, offset: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.owner = owner  # a WebGPUDevice or a VulkanDevice
        self.allocation = allocation
        self.offset = offset  # in elements
        self.shape = shape
        self.dtype = dtype

    @property
    def device(self) -> str:
        return self.owner.info.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, *shape: Any) -> "Array":
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        asked = tuple(operator.index(size) for size in sizes)
        known = math.prod(size for size in asked if size != -1)
        resolved = asked
        if asked.count(-1) == 1 and known > 0:
            resolved = tuple(self.size // known if size == -1 else size for size in asked)
        if math.prod(resolved) != self.size or any(size < 0 for size in resolved):
            raise ValueError(f"cannot reshape an array of shape {self.shape} to {asked}")
        return self._view(0, resolved)

    def astype(self, dtype: object) -> "Array":
        """A copy in another dtype. Floats round to nearest, or towards zero to int32."""
        converted = self.new_empty(self.shape, dtype)
        self.owner.convert(self, converted)
        return converted

    def new_empty(self, shape: Shape, dtype: object = None) -> "Array":
        """An uninitialised array on the same device, as with torch's method of this name."""
        return self.owner.empty(tuple(shape), self.owner.holds(dtype_name(self.dtype if dtype is None else dtype)))

    def numpy(self) -> np.ndarray:
        return self.owner.start_read(self)()

    def __getitem__(self, index: int | slice) -> "Array":
        if not self.shape:
            raise IndexError("a 0-d array cannot be indexed")
        if not isinstance(index, int | np.integer | slice) or isinstance(index, bool):
            raise TypeError(f"a tw.Array takes an integer or a slice of axis 0, got {index!r}")
        row_size = math.prod(self.shape[1:])
        if isinstance(index, slice):
            rows = range(self.shape[0])[index]
            if rows.step != 1:
                raise ValueError(f"a tw.Array is contiguous, so a slice's step must be 1, got {rows.step}")
            return self._view(rows.start * row_size if rows else 0, (len(rows), *self.shape[1:]))
        if not -self.shape[0] <= index < self.shape[0]:
            raise IndexError(f"index {index} is out of range for {self.shape[0]} rows")
        return self._view(int(index) % self.shape[0] * row_size, self.shape[1:])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tw.Array lives on its device, and cannot be read without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __float__(self) -> float:
        return float(self._only_element())

    def __int__(self) -> int:
        return int(self._only_element())

    def __bool__(self) -> bool:
        return bool(self._only_element())

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def _only_element(self) -> Any:
        if self.size != 1:
            raise TypeError(f"only an array of one element converts to a number, got shape {self.shape}")
        return self.numpy().astype(NUMPY_DTYPES["float64"]).item()

    def _view(self, offset: int, shape: Shape) -> "Array":
        return Array(self.owner, self.allocation, self.offset + offset, shape, self.dtype)
