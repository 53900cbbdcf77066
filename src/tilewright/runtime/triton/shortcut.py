"""Repeats an eager call without its argument checks and planning, which take longer than a small kernel runs.

Calls are filed under a rough key: the op, its scalars and its tensors' sizes. The second call with a key is traced.
That gives a function which checks that a call is like this one (`signature.py`), and then takes only its steps
(`tracing.py`). The key only narrows the search. Each function's own checks decide whether it applies.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from tilewright.runtime import outputs
from tilewright.runtime.recording import recordings
from tilewright.runtime.rules import forced_settings
from tilewright.runtime.triton.program import MISS, Repeat
from tilewright.runtime.triton.signature import PLAIN_TENSORS, SCALARS, Signature, fields_of
from tilewright.runtime.triton.tracing import Trace
from tilewright.runtime.triton.watching import current_trace, interceptors


class _Entry(NamedTuple):
    repeat: Repeat
    # If not, it only makes the checks and calls the op, so that its like is not traced again.
    is_shortcut: bool


# Past the first, all keys are forgotten. Past the second, a new kind of call goes the long way.
_MOST_KEYS, _MOST_ENTRIES_FOR_A_KEY = 2048, 16
_known: dict[tuple[object, ...], list[_Entry]] = {}
# The shortcut that each op took last. To try it costs less than to make a key.
_latest: dict[object, Repeat] = {}
_lock = threading.Lock()
_C: Any = torch._C


def call(op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`op(*args, **options)`, for an op whose only effects are torch ops, `launch` and `every_time`."""
    if (
        forced_settings
        or recordings
        or interceptors
        or outputs.redirections
        or forward_ad._current_level >= 0
        or current_trace.get() is not None
        or (_C._len_torch_function_stack() and _is_rewritten())
        or is_traced()
    ):
        return op(*args, **options)
    latest = _latest.get(op)
    if latest is not None and (result := latest(args, options)) is not MISS:
        return result

    key = op, *_outline((*args, *options.values()))
    for repeat, is_shortcut in _known.get(key, ()):
        if repeat is not latest and (result := repeat(args, options)) is not MISS:
            if is_shortcut:
                _latest[op] = repeat
            return result
    return _learn(op, args, options, key)


def _outline(values: Iterable[Any]) -> list[object]:
    return [x.numel() if type(x) in PLAIN_TENSORS else x if type(x) in SCALARS else _inside(x) for x in values]


def _inside(nest: Any) -> tuple[object, ...]:
    if isinstance(nest, tuple | list):
        return tuple(_outline(nest))
    fields = fields_of(nest)
    return () if fields is None else tuple(_outline(fields.values()))


def _learn(op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], key: tuple[object, ...]) -> Any:
    entries = _known.get(key)
    # While any thread compiles, ops take the path that torch.compile needs, which no shortcut should keep.
    if entries is None or len(entries) >= _MOST_ENTRIES_FOR_A_KEY or torch.compiler.is_compiling():
        result = op(*args, **options)
        _remember(key)
        return result
    signature = Signature(args, options)
    if signature.is_complete:
        result, repeat = Trace(signature).follow(lambda: op(*args, **options))
    else:
        result, repeat = op(*args, **options), None
    if repeat is None:
        program = Signature(args, options).program
        entries.append(
            _Entry(program.compiled(program.step("{}(*{}, **{})", op, program.args, program.options)), False)
        )
    else:
        entries.insert(0, _Entry(repeat, True))
    return result


def is_traced() -> bool:
    """Whether one of torch's tracers or transforms is at work."""
    return bool(_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or _C._is_tracing())


def _is_rewritten() -> bool:
    """Whether a function mode may change what a torch op returns. A default device does not: ops name their own."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return any(type(mode) not in (Trace, DeviceContext) for mode in modes)


def _remember(key: tuple[object, ...]) -> None:
    with _lock:
        if len(_known) >= _MOST_KEYS:
            _known.clear()
        _known.setdefault(key, [])
