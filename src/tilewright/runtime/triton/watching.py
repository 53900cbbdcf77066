"""Who is watching the launches: a call's trace, or a test. Importing this imports neither torch nor Triton."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tilewright.runtime.triton.tracing import Trace

Result = TypeVar("Result")

current_trace: ContextVar["Trace | None"] = ContextVar("current_trace", default=None)
# The last of these, if there is any, gets each launch instead of the GPU.
interceptors: list[Callable[..., None]] = []


def every_time(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, which a shortcut calls again too. For an effect that is neither a launch nor a torch op."""
    trace = current_trace.get()
    return function(*args) if trace is None else trace.call_whole(function, args)


def setting(getter: Callable[[], Result]) -> Result:
    """`getter()`, for a setting that a plan depends on. A shortcut is taken only while it has the same value."""
    value = getter()
    if (trace := current_trace.get()) is not None:
        trace.assume(getter, value)
    return value
