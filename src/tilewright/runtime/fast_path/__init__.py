"""The eager fast path: a repeated call skips its checks and planning, which take longer than a small kernel runs.

`cache.py` finds a call's replay. `trace.py` records one as a `program.py` function, behind the checks of `guards.py`.
`scratch.py` saves it allocations. `private.py` holds the private names of torch and Triton that all this needs, and
turns it off for other releases.

This file is what ops and launches tell a trace through. It imports neither torch nor Triton.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tilewright.runtime.fast_path.trace import Trace

Result = TypeVar("Result")
# It takes a call's arguments and options, and returns the call's result, or MISS if it was traced for others.
Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]
MISS = object()


def no_replay(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return MISS


class Site:
    """A function whose calls are replayed. Its caller tries `latest`, which needs no key, then `cache.find`."""

    __slots__ = "latest", "op"

    def __init__(self, op: Callable[..., Any]) -> None:
        self.op = op
        self.latest: Replay = no_replay


current_trace: ContextVar["Trace | None"] = ContextVar("current_trace", default=None)
# It gets each of its thread's launches instead of the GPU.
interceptor: ContextVar[Callable[..., None] | None] = ContextVar("interceptor", default=None)


def every_time(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, which a replay calls again too. For an effect that is neither a launch nor a torch op."""
    trace = current_trace.get()
    return function(*args) if trace is None else trace.call_whole(function, args)


def setting(getter: Callable[[], Result]) -> Result:
    """`getter()`, for a setting that a plan depends on. A replay runs only while it has the same value."""
    value = getter()
    if (trace := current_trace.get()) is not None:
        trace.assume(getter, value)
    return value
