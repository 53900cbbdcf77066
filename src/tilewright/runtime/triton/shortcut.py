"""Repeats an op's allocations and launches without its checks and planning, which take longer than a small kernel runs.

A call's signature is everything that those could depend on: options, and each tensor's shape, strides, dtype, device
and alignment. The second call with a signature is watched. If it only allocated outputs and launched kernels on
them and on its operands, later calls do just that. Anything else, such as a copy or a product by torch, shows as a
tensor from nowhere, and the signature keeps the long way.
"""

import threading
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewright.runtime import outputs, rules
from tilewright.runtime.recording import recordings
from tilewright.runtime.registry import interpreting
from tilewright.runtime.torch import torch_device
from tilewright.runtime.triton import launch
from tilewright.runtime.triton.binding import PLAIN_TENSORS, is_traced

# A shortcut holds all its temporaries to the end, and a call that needs more is not bound by the host.
_MOST_BYTES = 32 << 20
_MOST_SIGNATURES = 2048
_SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype))
_SEEN_ONCE, _LONG_WAY = object(), object()
_known: dict[tuple[object, ...], Any] = {}
_guards: Any = torch._C._dynamo.guards
_lock = threading.Lock()


def call(op: Callable[..., Any], first: torch.Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`op(*args, **options)`, where `first` is one of the arguments."""
    device = first.get_device()
    if (
        (device != torch._C._cuda_getDevice() if first.is_cuda else not (first.is_cpu and interpreting()))
        or rules.forced_settings
        or recordings
        or outputs.is_redirected()
        or launch.is_intercepted()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or is_traced()
    ):
        return op(*args, **options)
    key: list[object] = [op, torch._C._get_fp32_precision_getter("cuda", "matmul"), *options]
    tensors: list[torch.Tensor] = []
    if not _describe((*args, *options.values()), key, tensors):
        return op(*args, **options)

    signature = tuple(key)
    known = _known.get(signature)
    if type(known) is _Shortcut:
        return known.run(tensors, device)
    if known is not _SEEN_ONCE:
        result = op(*args, **options)
        _remember(signature, known or _SEEN_ONCE)
        return result
    with _Watcher(tensors) as watcher:
        result = op(*args, **options)
    _remember(signature, watcher.shortcut(result) or _LONG_WAY)
    return result


def _describe(values: tuple[Any, ...], key: list[object], tensors: list[torch.Tensor]) -> bool:
    """Extend `key` and `tensors`. False if the call needs a gradient, or has an argument of an unknown kind."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSORS:
            if (value.requires_grad and torch.is_grad_enabled()) or value.is_neg():
                return False
            key += value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15
            tensors.append(value)
        elif kind in _SCALARS:
            key += kind, value
        elif isinstance(value, tuple):
            key += kind, len(value)
            if not _describe(value, key, tensors):
                return False
        else:
            return False
    return True


def _remember(signature: tuple[object, ...], value: object) -> None:
    with _lock:
        if len(_known) >= _MOST_SIGNATURES:
            _known.clear()
        _known[signature] = value


class _Watcher(outputs.Watcher):
    """Notes a call's steps. A launch's arguments become places in a list: the stream, tensors, then constants."""

    def __init__(self, operands: list[torch.Tensor]) -> None:
        self._operands = operands
        self._made: list[torch.Tensor] = []
        self._launches: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._is_spoilt = False

    def allocated(self, array: torch.Tensor) -> None:
        # Holding it keeps its address from being given to another.
        self._made.append(array)
        if self._is_spoilt or sum(made.nbytes for made in self._made) > _MOST_BYTES:
            self._spoil()

    def launched(self, run: Callable[..., Any] | None, arguments: tuple[Any, ...]) -> None:
        if run is None or self._is_spoilt:
            self._spoil()
        else:
            self._launches.append((run, arguments))

    def shortcut(self, result: Any) -> "_Shortcut | None":
        tensors = [*self._operands, *self._made]
        places = {tensor.data_ptr(): at for at, tensor in enumerate(tensors)}
        made = {id(tensor): at for at, tensor in enumerate(self._made)}
        returned = [made.get(id(each), -1) for each in (result if type(result) is tuple else (result,))]
        # Two operands at one address could not be told apart.
        if self._is_spoilt or len(places) < len(tensors) or -1 in returned or not self._launches:
            return None
        owner = torch_device(tensors[0].device)
        constants: list[Any] = []
        launches, checks_faults = [], False
        for run, arguments in self._launches:
            indices = []
            for argument in arguments:
                if owner.is_fault_flag(argument):
                    checks_faults = True
                    argument = argument.data_ptr() if tensors[0].is_cuda else argument
                elif isinstance(argument, torch.Tensor):
                    at = places.get(argument.data_ptr())
                    if at is None or tensors[at].dtype != argument.dtype:
                        return None
                    indices.append(1 + at)
                    continue
                if argument is not launch.STREAM:
                    constants.insert(0, argument)
                # Constants are counted from the end of the list, so that a tensor's place does not depend on them.
                indices.append(0 if argument is launch.STREAM else -len(constants))
            launches.append((run, itemgetter(*indices)))
        layouts = [(tuple(each.shape), each.stride(), each.dtype) for each in self._made]
        return _Shortcut(
            layouts, launches, constants, itemgetter(*returned), owner.raise_fault if checks_faults else None
        )

    def _spoil(self) -> None:
        self._is_spoilt = True
        self._made.clear()
        self._launches.clear()


class _Shortcut:
    def __init__(
        self,
        layouts: list[Any],
        launches: list[Any],
        constants: list[Any],
        pick_result: Callable[[list[torch.Tensor]], Any],
        raise_fault: Callable[[], None] | None,
    ) -> None:
        self._layouts, self._launches, self._constants = layouts, launches, constants
        self._pick_result, self._raise_fault = pick_result, raise_fault

    def run(self, operands: list[torch.Tensor], device: int) -> Any:
        if self._raise_fault is not None:
            self._raise_fault()
        # The allocator's entry that torch.compile's code uses: it skips the dispatcher.
        empty = _guards._empty_strided_cpu if device < 0 else _guards._empty_strided_cuda
        made = [empty(*layout) for layout in self._layouts]
        if device < 0:
            values = [None, *operands, *made, *self._constants]
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            values = [stream, *map(torch.Tensor.data_ptr, operands + made), *self._constants]
        for run, pick_arguments in self._launches:
            run(*pick_arguments(values))
        return self._pick_result(made)
