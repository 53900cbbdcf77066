"""Lets torch.compile trace the code that reads an encoding."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.ops.encoding.parts import Encoding, Grid, Harmonics, Identity, Padding, Part, Waves

Result = TypeVar("Result")

KINDS = (Grid, Waves, Harmonics, Identity, Padding)


def _is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def traceable_cache(function: Callable[..., Result]) -> Callable[..., Result]:
    """A cache that torch.compile, which warns of caches, does not see."""
    cached = functools.lru_cache(maxsize=256)(function)

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        return function(*args) if _is_compiling() else cached(*args)

    return call


def fields_of(part: Part) -> list[Any]:
    return [getattr(part, name) for name in type(part).__match_args__]


def as_constants(encoding: Encoding) -> Encoding:
    """torch.compile makes a symbol of a number that it has seen change. An encoding's numbers must stay constants."""
    if not (_is_compiling() and isinstance(encoding, tuple) and all(isinstance(part, KINDS) for part in encoding)):
        return encoding
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    parts = []
    for part in encoding:
        values: list[Any] = [value if isinstance(value, str) else guard_scalar(value) for value in fields_of(part)]
        parts.append(type(part)(*values))
    return tuple(parts)
