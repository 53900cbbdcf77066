"""A cache for what a process may have only one of, such as a device."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Made = TypeVar("Made")


def once(make: Callable[..., Made]) -> Callable[..., Made]:
    """As `functools.cache`, where two threads that ask at the same time would each make their own."""
    inner, lock = functools.cache(make), threading.RLock()

    @functools.cache
    @functools.wraps(make)
    def get(*key: Any) -> Made:
        with lock:
            return inner(*key)

    return get
