"""Writes a straight-line function of `(args, options)`: checks, each of which may return MISS, and then steps.

    v2 = args[c0]
    if not (c1(v2)): return MISS
    v4 = c2(c3, v2)
    return v4

It is compiled as Python, since a loop over the steps would take as long as the launch that they lead to. The source
holds only this package's templates, torch's keywords and numbered names. Every constant is an object in its globals.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from tilewright.runtime.fast_path import MISS, Replay, private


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

    def compiled(self, result: Any, *, frees: bool = False) -> Replay:
        """If it `frees`, each step's value is dropped after its last use, and not at the end."""
        names = {self.args: "args", self.options: "options"}
        constants: dict[str, Any] = {"MISS": MISS}

        def name(term: Any) -> str:
            if type(term) is Value:
                return names[term]
            constants[label := f"c{len(constants)}"] = term
            return label

        lines, values = [], _needed([*self._opening, *self._steps], result)
        dropped = _last_uses(_needed(self._steps, result), result) if frees else {}
        for value in values:
            expression, names[value] = value.template.format(*map(name, value.terms)), f"v{len(names)}"
            lines.append(f"if not ({expression}): return MISS" if value.is_check else f"{names[value]} = {expression}")
            lines += [f"del {names[each]}" for each in dropped.get(value, ())]
        lines.append(f"return {name(result)}")
        # Python specialises a code object for one dict of globals, so each function has a copy.
        return private.uncompiled(FunctionType(_code_of(tuple(lines)).replace(), constants))

    def uses(self, result: Any) -> Counter[Value]:
        """How many of the steps that `compiled` would keep use each value."""
        terms = [result, *(term for value in _needed(self._steps, result) for term in value.terms)]
        return Counter(term for term in terms if type(term) is Value)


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


def _last_uses(steps: list[Value], result: Any) -> dict[Value, list[Value]]:
    """By step, those that nothing later needs. A step with no effect, such as an address, keeps its terms in use."""
    ends = {step: len(steps) if step is result else at for at, step in enumerate(steps)}
    for at, step in reversed(list(enumerate(steps))):
        for term in step.terms:
            if type(term) is Value and term in ends:
                ends[term] = max(ends[term], at if step.has_effect else ends[step])
    dropped: dict[Value, list[Value]] = {}
    for step, end in ends.items():
        if end < len(steps):
            dropped.setdefault(steps[end], []).append(step)
    return dropped


@functools.lru_cache(maxsize=512)
def _code_of(lines: tuple[str, ...]) -> CodeType:
    """Calls that differ only in their sizes have the same lines, so most compile nothing."""
    source = "\n ".join(("def replay(args, options):", *lines))
    scope: dict[str, Any] = {}
    exec(compile(source, "<tilewright fast path>", "exec"), scope)
    return scope["replay"].__code__
