"""Finds the replay of an eager call, or makes one.

Calls are filed under a rough key: the op, its scalars and its tensors' sizes. The second call with a key is traced.
The key only narrows the search. Each replay's own guards decide whether it applies.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from tilewright.runtime import outputs
from tilewright.runtime.fast_path import current_trace, interceptor, private
from tilewright.runtime.fast_path.guards import PLAIN_TENSORS, SCALARS, Guards, fields_of, is_constant
from tilewright.runtime.fast_path.program import MISS, Replay
from tilewright.runtime.fast_path.trace import Trace
from tilewright.runtime.recording import recordings
from tilewright.runtime.rules import forced_settings


class _Entry(NamedTuple):
    replay: Replay
    # If not, it only checks the guards and calls the op, so that its like is not traced again.
    is_fast: bool


# Past the first, all keys are forgotten. Past the second, a new kind of call takes the slow path.
_MOST_KEYS, _MOST_ENTRIES_FOR_A_KEY = 2048, 16
_known: dict[tuple[object, ...], list[_Entry]] = {}
# The replay that each op took last. To try it costs less than to make a key.
_latest: dict[object, Replay] = {}
_lock = threading.Lock()


def call(op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`op(*args, **options)`, for an op whose only effects are torch ops, `launch` and `every_time`."""
    if (
        not private.ENABLED
        or forced_settings
        or recordings
        or interceptor.get() is not None
        or outputs.redirections
        or current_trace.get() is not None
        or (private.count_function_modes() and _is_rewritten())
        or private.is_traced()
    ):
        return op(*args, **options)
    latest = _latest.get(op)
    if latest is not None and (result := latest(args, options)) is not MISS:
        return result

    key = op, *_outline((*args, *options.values()))
    for replay, is_fast in _known.get(key, ()):
        if replay is not latest and (result := replay(args, options)) is not MISS:
            if is_fast:
                _latest[op] = replay
            return result
    return _learn(op, args, options, key)


def _outline(values: Iterable[Any]) -> list[object]:
    return [x.numel() if type(x) in PLAIN_TENSORS else x if type(x) in SCALARS else _inside(x) for x in values]


def _inside(nest: Any) -> tuple[object, ...]:
    if is_constant(nest):
        return (id(nest),)
    if isinstance(nest, tuple | list):
        return tuple(_outline(nest))
    fields = fields_of(nest)
    return () if fields is None else tuple(_outline(fields.values()))


def _learn(op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], key: tuple[object, ...]) -> Any:
    entries = _known.get(key)
    # While any thread compiles, ops take the path that torch.compile needs, which no replay should keep.
    if entries is None or len(entries) >= _MOST_ENTRIES_FOR_A_KEY or torch.compiler.is_compiling():
        result = op(*args, **options)
        _remember(key)
        return result
    guards = Guards(args, options)
    if guards.is_complete:
        result, replay = Trace(guards).follow(lambda: op(*args, **options))
    else:
        result, replay = op(*args, **options), None
    if replay is None:
        program = Guards(args, options).program
        entries.append(
            _Entry(program.compiled(program.step("{}(*{}, **{})", op, program.args, program.options)), False)
        )
    else:
        entries.insert(0, _Entry(replay, True))
    return result


def _is_rewritten() -> bool:
    """Whether a function mode may change what a torch op returns."""
    return any(type(mode) is not Trace for mode in private.function_modes())


def _remember(key: tuple[object, ...]) -> None:
    with _lock:
        if len(_known) >= _MOST_KEYS:
            _known.clear()
        _known.setdefault(key, [])
