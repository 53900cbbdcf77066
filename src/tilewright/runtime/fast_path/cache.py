"""Finds the replay of an eager call, or makes one.

Calls are filed under a rough key: the op, its scalars and its tensors' sizes. The second call with a key is traced.
The key only narrows the search. Each replay's own guards decide whether it applies.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from tilewright.runtime.fast_path import MISS, Replay, Site, no_replay, private
from tilewright.runtime.fast_path.guards import PLAIN_TENSORS, SCALARS, Guards, fields_of, is_constant, is_diverted
from tilewright.runtime.fast_path.trace import Trace


class _Entry(NamedTuple):
    replay: Replay
    # If not, it only checks the guards and calls the op, so that its like is not traced again.
    is_fast: bool


# Past the first, keys are forgotten. Past the second, a new kind of call takes the slow path.
_MOST_KEYS, _MOST_ENTRIES_FOR_A_KEY = 2048, 16
_known: dict[tuple[Any, ...], list[_Entry]] = {}
_lock = threading.Lock()


@private.uncompiled
def find(site: Site, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`site.op(*args, **options)`, for an op whose only effects are torch ops, `launch` and `every_time`."""
    op, missed = site.op, site.latest
    if not private.ENABLED or is_diverted() or private.is_traced():
        return op(*args, **options)
    key = site, *_outline((*args, *options.values()))
    for replay, is_fast in _known.get(key, ()):
        if replay is not missed and (result := replay(args, options)) is not MISS:
            if is_fast:
                site.latest = replay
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
        guards = Guards(args, options)
        guards.match_alignment()
        program = guards.program
        entries.append(
            _Entry(program.compiled(program.step("{}(*{}, **{})", op, program.args, program.options)), False)
        )
    else:
        entries.insert(0, _Entry(replay, True))
    return result


def _remember(key: tuple[object, ...]) -> None:
    with _lock:
        if len(_known) >= _MOST_KEYS:
            # Sizes that never recur, as an expert's count of routes, must not push out those that do.
            for unrepeated in [each for each, entries in list(_known.items()) if not entries]:
                del _known[unrepeated]
            if len(_known) >= _MOST_KEYS * 3 // 4:
                forget()
        _known.setdefault(key, [])


def forget() -> None:
    for site, *_ in _known:
        site.latest = no_replay
    _known.clear()
