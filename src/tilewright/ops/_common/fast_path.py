"""Marks an op whose repeated eager calls on Triton may skip even its contract. See `runtime/fast_path`."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tilewright.runtime.fast_path import MISS, Site

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# These need torch, and an import statement in each call would cost as much as a guard.
_LAZY = {"is_dynamo_compiling": "torch.compiler", "find": "tilewright.runtime.fast_path.cache"}
_THIS = sys.modules[__name__]


def fast_path(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For an op whose first argument is an array, and that keeps no state of its own from call to call."""
    site = Site(op)

    def call(*args: Any, **options: Any) -> Any:
        first = args[0] if args else next(iter(options.values()), None)
        if not hasattr(first, "is_cuda") or _THIS.is_dynamo_compiling():
            return op(*args, **options)
        result = site.latest(args, options)
        return _THIS.find(site, args, options) if result is MISS else result

    # torch.compile keeps its graphs by code object, and gives up on one that has too many.
    call.__code__ = call.__code__.replace(co_name=op.__name__)
    return functools.wraps(op)(call)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(name)
    return globals().setdefault(name, getattr(importlib.import_module(_LAZY[name]), name))
