"""A straight-line program: calls whose arguments are constants, inputs, or the results of earlier calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any


@dataclass(eq=False, slots=True)
class Value:
    """An input, or the result of `function(*arguments)`. An argument that is not a Value is a constant."""

    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    has_effect: bool = False


def compiled(inputs: Sequence[Value], steps: Sequence[Value], result: Any) -> Callable[..., Any]:
    """A function of the inputs that takes the steps in order, less those that have no effect and are not used."""
    needed = {result} if type(result) is Value else set()
    for step in reversed(steps):
        if step.has_effect or step in needed:
            needed.add(step)
            needed.update(each for each in step.arguments if type(each) is Value)
    steps = [step for step in steps if step in needed]

    # At run time all values lie in one list: the constants, the inputs, then each step's result.
    constants = [each for step in steps for each in step.arguments if type(each) is not Value] + [result]
    places = {value: len(constants) + at for at, value in enumerate((*inputs, *steps))}
    unplaced = iter(range(len(constants)))

    def place(each: Any) -> int:
        return places[each] if type(each) is Value else next(unplaced)

    calls: list[Any] = [(step.function, _picker([place(each) for each in step.arguments])) for step in steps]
    returned = place(result)

    def run(*given: Any) -> Any:
        values = [*constants, *given]
        for function, pick in calls:
            values.append(function(*pick(values)))
        return values[returned]

    return run


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
