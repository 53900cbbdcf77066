"""Hands a family its weights. A model is built twice: on `Weights`, to check and size it, then on `Uploader`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.checkpoint import Checkpoint, Stored
from tilewright.ops.elementwise import copy
from tilewright.runtime.arrays import asarray, zeros
from tilewright.spec import Shape, Tensor, itemsize

Part = tuple[str, Shape]
Progress = Callable[[int, int], None]


class Weights:
    """Checks each tensor's name, shape and dtype, and returns None in its place."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._unused = set(checkpoint.tensors)
        self.elements: Counter[str] = Counter()

    def has(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def first_of(self, *names: str) -> str:
        """The name that this checkpoint uses, among those that writers give one tensor."""
        return next(filter(self.has, names), names[0])

    def repeats(self, name: str, original: str) -> bool:
        """Whether `name` is a second copy of `original`, which then stands for both."""
        self._unused.discard(name)
        tensors = self._checkpoint.tensors
        return tensors[name].equals(tensors[original])

    def unused(self) -> list[str]:
        # Old checkpoints store the rotary frequencies, which follow from the configuration.
        return sorted(name for name in self._unused if not name.endswith("rotary_emb.inv_freq"))

    def tensor(self, name: str, shape: Shape) -> Tensor:
        return self.joined([(name, shape)], shape)

    def joined(self, parts: Iterable[Part], shape: Shape) -> Tensor:
        """One array of `shape`, filled with the parts end to end."""
        found = [self._checkpoint.find(*part) for part in parts]
        for stored in found:
            self._unused.discard(stored.name)
            self.elements[stored.dtype] += stored.size
        return self._place(found, shape)

    def constant(self, values: np.ndarray) -> Tensor:
        """A computed array, which keeps its own dtype."""
        return None

    def _place(self, parts: list[Stored], shape: Shape) -> Tensor:
        return None


class Uploader(Weights):
    """Fills device arrays in pieces, so that the host never holds a whole tensor."""

    def __init__(
        self, checkpoint: Checkpoint, device: str, dtype: str, total_bytes: int, progress: Progress | None
    ) -> None:
        super().__init__(checkpoint)
        self._device, self._dtype, self._progress = device, dtype, progress
        self._done_bytes, self._total_bytes = 0, total_bytes

    def constant(self, values: np.ndarray) -> Tensor:
        return asarray(values, device=self._device)

    def _place(self, parts: list[Stored], shape: Shape) -> Tensor:
        flat, filled = zeros(math.prod(shape), self._dtype, device=self._device), 0
        for stored in parts:
            for piece in stored.pieces():
                self._require_range(stored, piece)
                uploaded = asarray(piece, "float32" if stored.dtype == "float64" else None, device=self._device)
                copy(uploaded, flat[filled : filled + piece.size])
                filled += piece.size
                self._done_bytes += piece.size * itemsize(self._dtype)
                if self._progress:
                    self._progress(self._done_bytes, self._total_bytes)
        return flat.reshape(shape)

    def _require_range(self, stored: Stored, piece: np.ndarray) -> None:
        if self._dtype == "float16" != stored.dtype:
            largest = float(np.abs(piece.astype(np.float32)).max())
            if largest > float(np.finfo(np.float16).max):
                raise FileFormatError(stored.path, f"{stored.name} holds {largest:g}, past float16; use bfloat16")
