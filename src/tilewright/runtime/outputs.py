"""The one place where a kernel's outputs and scratch come from, so that they can be guarded or watched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from tilewright.spec import Shape, Tensor, dtype_of

_allocator: Callable[[Shape, str], Tensor] | None = None
watcher: ContextVar["Watcher | None"] = ContextVar("watcher", default=None)


class Watcher(ABC):
    """Inside its `with` block, it is told of this thread's outputs and Triton launches."""

    @abstractmethod
    def allocated(self, array: Tensor) -> None: ...

    @abstractmethod
    def launched(self, run: Callable[..., Any] | None, arguments: tuple[Any, ...]) -> None:
        """`run(*arguments)` would repeat the launch. None if nothing that simple would."""

    def __enter__(self) -> Self:
        self._token = watcher.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        watcher.reset(self._token)


def new_output(like: Tensor, shape: Shape, dtype: object = None) -> Tensor:
    """An uninitialised, contiguous array on like's device. `dtype` is of that device's kind; None is like's."""
    if _allocator is not None:
        return _allocator(tuple(shape), dtype_of(like.new_empty((0,), dtype=dtype)))
    array = like.new_empty(shape, dtype=dtype)
    if watching := watcher.get():
        watching.allocated(array)
    return array


def is_redirected() -> bool:
    return _allocator is not None


@contextmanager
def outputs_from(allocator: Callable[[Shape, str], Tensor]) -> Iterator[None]:
    global _allocator
    before, _allocator = _allocator, allocator
    try:
        yield
    finally:
        _allocator = before
