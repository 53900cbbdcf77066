"""Repeats an eager call without its checks and planning, which take longer than a small kernel runs.

A call's signature is everything that those could depend on: its options, torch's modes, and each tensor's shape,
strides, dtype, device, alignment and need of a gradient. A quick key finds a few signatures, and the guards that
torch.compile uses tell them apart. The second call with a key is traced, and later ones take only the trace's steps.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from tilewright.runtime import outputs, rules
from tilewright.runtime.recording import recordings
from tilewright.runtime.registry import interpreting
from tilewright.runtime.triton.tracing import Shortcut, Trace, autocast_dtypes
from tilewright.runtime.triton.watching import current_trace, interceptors

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

_MOST_KEYS, _MOST_SIGNATURES_FOR_A_KEY = 2048, 16
_SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype))
# For each key, each signature's guard and its shortcut, or None if it has to go the long way.
_known: dict[tuple[object, ...], list[tuple[Callable[..., bool], Shortcut | None]]] = {}
_lock = threading.Lock()
_C: Any = torch._C


def call(op: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`op(*args, **options)`, for an op whose only effects are torch ops, `launch` and `every_time`."""
    autocast = _C._is_any_autocast_enabled() and autocast_dtypes()
    parts = [op, _C.is_grad_enabled(), autocast, _C._get_fp32_precision_getter("cuda", "matmul"), *options]
    tensors: list[torch.Tensor] = []
    addresses: list[int] = []
    if (
        rules.forced_settings
        or recordings
        or forward_ad._current_level >= 0
        or outputs.is_redirected()
        or interceptors
        or current_trace.get() is not None
        or is_traced()
        or (_C._len_torch_function_stack() and _is_rewritten())
        or not _describe((*args, *options.values()) if options else args, parts, tensors, addresses)
        or not tensors
    ):
        return op(*args, **options)
    first = tensors[0]
    if first.get_device() != _C._cuda_getDevice() if first.is_cuda else not (first.is_cpu and interpreting()):
        return op(*args, **options)
    return _call_by_key(op, args, options, tuple(parts), tensors, addresses)


def _call_by_key(
    op: Callable[..., Any],
    args: tuple[Any, ...],
    options: dict[str, Any],
    key: tuple[object, ...],
    tensors: list[torch.Tensor],
    addresses: list[int],
) -> Any:
    signatures = _known.get(key)
    for matches, shortcut in signatures or ():
        if matches(*tensors):
            if shortcut is None:
                return op(*args, **options)
            if not shortcut.apart or shortcut.fits(addresses):
                return shortcut.run(*tensors, *addresses)
    if len(distinct := {id(x): x for x in tensors}) < len(tensors):
        # A trace could not tell which of two places a tensor was taken from, so the repeats join the key.
        repeats, tensors = tuple(map(list(distinct).index, map(id, tensors))), list(distinct.values())
        return _call_by_key(op, args, options, (*key, repeats), tensors, [x.data_ptr() for x in tensors])
    if signatures is None:
        result = op(*args, **options)
        _remember(key)
        return result
    if len(signatures) >= _MOST_SIGNATURES_FOR_A_KEY:
        return op(*args, **options)
    guard = _guard(tensors)
    result, shortcut = Trace(tensors).follow(lambda: op(*args, **options))
    signatures.append((guard, shortcut))
    return result


def is_traced() -> bool:
    """Whether one of torch's tracers or transforms is at work."""
    return bool(_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or _C._get_tracing_state())


def _is_rewritten() -> bool:
    """Whether a function mode may change what a torch op returns. A default device does not: ops name their own."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return any(type(mode) not in (Trace, DeviceContext) for mode in modes)


def _describe(values: Iterable[Any], key: list[object], tensors: list[torch.Tensor], addresses: list[int]) -> bool:
    """Extend the three lists. False if an argument is of an unknown kind."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSORS:
            try:
                address = value.data_ptr()
            except RuntimeError:  # It is sparse, or has no storage.
                return False
            key += value.numel(), address & 15
            tensors.append(value)
            addresses.append(address)
        elif kind in _SCALARS:
            # 0.0 equals -0.0.
            key += kind, (value or repr(value)) if kind is float else value
        elif isinstance(value, (tuple, list)):
            key += kind, len(value)
            if not _describe(value, key, tensors, addresses):
                return False
        elif kind is dict or hasattr(kind, "__dataclass_fields__"):
            fields = value if kind is dict else vars(value)
            key += kind, tuple(fields)
            if not _describe(fields.values(), key, tensors, addresses):
                return False
        else:
            return False
    return True


def _guard(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Checks each tensor's type, dtype, device, shape, strides, need of a gradient and dispatch keys."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _remember(key: tuple[object, ...]) -> None:
    with _lock:
        if len(_known) >= _MOST_KEYS:
            _known.clear()
        _known.setdefault(key, [])
