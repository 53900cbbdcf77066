"""A model's promise to its kernels: what they may read while the kernel before them still runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_settled = ContextVar("is_settled", default=False)


def is_settled() -> bool:
    return _is_settled.get()


@contextmanager
def settled() -> Iterator[None]:
    """No launch in here writes a weight, a position, a length, a block table, or a past token's keys and values.

    Nor does the launch just before, which must itself wait for all earlier ones, as a lookup of embeddings does.
    """
    token = _is_settled.set(True)
    try:
        yield
    finally:
        _is_settled.reset(token)
