"""The one place where a kernel's outputs and scratch come from, so that they can be guarded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.spec import Shape, Tensor, dtype_of

_allocator: Callable[[Shape, str], Tensor] | None = None


def new_output(like: Tensor, shape: Shape, dtype: object = None) -> Tensor:
    """An uninitialised, contiguous array on like's device. `dtype` is of that device's kind; None is like's."""
    if _allocator is not None:
        return _allocator(tuple(shape), dtype_of(like.new_empty((0,), dtype=dtype)))
    return like.new_empty(shape, dtype=dtype)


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
