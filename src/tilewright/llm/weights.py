"""Hands a family its weights. A model is built twice: on `Weights`, to check and size it, then on `Uploader`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from tilewright.llm.storage import Request
from tilewright.llm.stored import Stored
from tilewright.spec import Shape, Tensor

Part = tuple[str, Shape]
Progress = Callable[[int, int], None]

_ROUTERS = (".gate.weight", ".router.weight", ".router.layer.weight")


class Tensors(Protocol):
    """A checkpoint's tensors, under the names that transformers gives them."""

    path: Path

    @property
    def tensors(self) -> Mapping[str, Stored]: ...

    def find(self, name: str, shape: Shape) -> Stored: ...


class Weights:
    """Checks each tensor's name, shape and dtype, and returns None in its place."""

    def __init__(self, checkpoint: Tensors) -> None:
        self._checkpoint = checkpoint
        self._unused = set(checkpoint.tensors)
        self.requests: list[Request] = []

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

    def unused(self, ignored: tuple[str, ...] = ()) -> list[str]:
        """The file's names for the tensors that nothing asked for, less those under an `ignored` prefix."""
        # Old checkpoints store the rotary frequencies, which follow from the configuration.
        names = (name for name in self._unused if not name.startswith(ignored) and not name.endswith("emb.inv_freq"))
        return sorted({self._checkpoint.tensors[name].name for name in names})

    def tensor(self, name: str, shape: Shape) -> Tensor:
        return self.joined([(name, shape)], shape)

    def joined(self, parts: Iterable[Part], shape: Shape, gated: bool = False) -> Tensor:
        """One array of `shape`, filled with the parts end to end. A matrix, or a stack of them, may be `Quantized`."""
        found = {name: self._checkpoint.find(name, part_shape) for name, part_shape in parts}
        self._unused.difference_update(found)
        is_matrix = len(shape) > 1 and not any(name.endswith(_ROUTERS) for name in found)
        return self._place(Request(list(found.values()), shape, is_matrix, len(shape) == 2 and not gated))

    def constant(self, values: np.ndarray) -> Tensor:
        """A computed array, which keeps its own dtype."""
        return None

    def _place(self, request: Request) -> Tensor:
        self.requests.append(request)
        return None
