"""Marks an op whose repeated eager calls on Triton may skip even its contract. See `runtime/fast_path`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fast_path(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For an op whose first argument is an array, and that keeps no state of its own from call to call."""

    def call(*args: Any, **options: Any) -> Any:
        if hasattr(args[0] if args else next(iter(options.values()), None), "is_cuda"):
            import torch

            if not torch.compiler.is_dynamo_compiling():
                return _cached_call()(op, args, options)
        return op(*args, **options)

    # torch.compile keeps its graphs by code object, and gives up on one that has too many.
    call.__code__ = call.__code__.replace(co_name=op.__name__)
    return functools.wraps(op)(call)


@functools.cache
def _cached_call() -> Callable[..., Any]:
    from tilewright.runtime.fast_path.cache import call

    return call
