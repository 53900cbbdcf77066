"""Writes a straight-line function of `(args, options)`: checks, each of which may return MISS, and then steps.

    v2 = args[c0]
    if not (c1(v2)): return MISS
    v4 = c2(c3, v2)
    return v4

It is compiled as Python, since a loop over the steps would take as long as the launch that they lead to. The source
holds only this package's templates and numbered names. Every constant reaches it as an object.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MISS = object()
Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@dataclass(eq=False, slots=True)
class Value:
    """An expression: `template` has a pair of braces for each term. A term that is not a Value is a constant."""

    template: str = ""
    terms: tuple[Any, ...] = ()
    has_effect: bool = False
    is_check: bool = False


class Program:
    def __init__(self) -> None:
        self.args, self.options = Value(), Value()
        self._opening: list[Value] = []
        self._steps: list[Value] = []

    def read(self, template: str, *terms: Any) -> Value:
        """Something of the arguments, which checks may use."""
        self._opening.append(Value(template, terms))
        return self._opening[-1]

    def require(self, template: str, *terms: Any) -> None:
        """All checks run before the first step, so a miss has no effect."""
        self._opening.append(Value(template, terms, is_check=True))

    def step(self, template: str, *terms: Any) -> Value:
        """It is left out, unless it is used or is marked as having an effect."""
        self._steps.append(Value(template, terms))
        return self._steps[-1]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Value:
        return self.step(f"{{}}({slots(len(arguments))})", function, *arguments)

    def compiled(self, result: Any) -> Replay:
        names = {self.args: "args", self.options: "options"}
        constants: list[Any] = []

        def name(term: Any) -> str:
            if type(term) is Value:
                return names[term]
            constants.append(term)
            return f"c{len(constants) - 1}"

        lines = []
        for value in _needed([*self._opening, *self._steps], result):
            expression, names[value] = value.template.format(*map(name, value.terms)), f"v{len(names)}"
            lines.append(f"if not ({expression}): return MISS" if value.is_check else f"{names[value]} = {expression}")
        lines.append(f"return {name(result)}")
        return _maker(tuple(lines), len(constants))(*constants)


def slots(count: int) -> str:
    """The part of a template that lists `count` terms."""
    return "{}, " * count


def _needed(values: list[Value], result: Any) -> list[Value]:
    needed = {result} if type(result) is Value else set()
    for value in reversed(values):
        if value.has_effect or value.is_check or value in needed:
            needed.add(value)
            needed.update(term for term in value.terms if type(term) is Value)
    return [value for value in values if value in needed]


@functools.lru_cache(maxsize=512)
def _maker(lines: tuple[str, ...], constant_count: int) -> Callable[..., Replay]:
    """Calls that differ only in their sizes have the same lines, so most compile nothing."""
    constants, body = ", ".join(f"c{at}" for at in range(constant_count)), "\n  ".join(lines)
    source = f"def make({constants}):\n def replay(args, options):\n  {body}\n return replay"
    scope: dict[str, Any] = {"MISS": MISS}
    exec(compile(source, "<tilewright fast path>", "exec"), scope)
    return scope["make"]
