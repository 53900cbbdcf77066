"""Repeats an eager call without its contract and planning, which take longer than a small kernel runs.

The second call with a key is traced. That gives a function which checks that a call is like it (`signature.py`), and
then takes only its steps (`tracing.py`). Keys merely find such functions: all that makes one right is in its checks.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from tilewright.runtime import outputs
from tilewright.runtime.recording import recordings
from tilewright.runtime.rules import forced_settings
from tilewright.runtime.triton.program import MISS, Repeat
from tilewright.runtime.triton.signature import PLAIN_TENSORS, SCALARS, Signature
from tilewright.runtime.triton.tracing import Trace
from tilewright.runtime.triton.watching import current_trace, interceptors

_MOST_KEYS, _MOST_REPEATS_FOR_A_KEY = 2048, 32
_known: dict[tuple[object, ...], list[Repeat]] = {}
# Each op's last. To try it costs less than to make a key.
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

    given = (*args, *options.values())
    key = op, *[x.numel() if type(x) in PLAIN_TENSORS else x if type(x) in SCALARS else None for x in given]
    for repeat in _known.get(key, ()):
        if repeat is not latest and (result := repeat(args, options)) is not MISS:
            _latest[op] = repeat
            return result
    return _learn(op, args, options, key)


def _learn(op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], key: tuple[object, ...]) -> Any:
    repeats = _known.get(key)
    if repeats is None or len(repeats) >= _MOST_REPEATS_FOR_A_KEY:
        result = op(*args, **options)
        _remember(key)
        return result
    signature = Signature(args, options)
    if signature.is_complete:
        result, repeat = Trace(signature).follow(lambda: op(*args, **options))
    else:
        result, repeat = op(*args, **options), None
    repeats.append(repeat or _long_way(op, Signature(args, options)))
    return result


def _long_way(op: Callable[..., Any], signature: Signature) -> Repeat:
    """For a call that has no shortcut, so that its like is not traced again."""
    program = signature.program
    return program.compiled(program.step("{}(*{}, **{})", op, program.args, program.options))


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
