"""The one place where a kernel's outputs and scratch come from, so that they can be guarded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.spec import Shape, Tensor, dtype_of

# The last of these, if there is any, makes each output.
redirections: list[Callable[[Shape, str], Tensor]] = []


def new_output(like: Tensor, shape: Shape, dtype: object = None) -> Tensor:
    """An uninitialised, contiguous array on like's device. `dtype` is of that device's kind; None is like's."""
    if redirections:
        return redirections[-1](tuple(shape), dtype_of(like.new_empty((0,), dtype=dtype)))
    return like.new_empty(shape, dtype=dtype)


@contextmanager
def outputs_from(allocator: Callable[[Shape, str], Tensor]) -> Iterator[None]:
    redirections.append(allocator)
    try:
        yield
    finally:
        redirections.pop()
