"""Turns one eager call into the steps that repeat it: allocations, torch ops and launches.

A torch function mode sees all that the call asks of torch. A question whose answer the call's guards settle, such
as a shape, leaves no step. Anything else aborts the trace: a look at a tensor's values, a tensor from nowhere, or a
change of stream or of torch's modes. A view that only a kernel uses becomes an offset from its base's address.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tilewright.runtime.fast_path import Replay, current_trace, private, scratch
from tilewright.runtime.fast_path.guards import Guards, autocast_dtypes
from tilewright.runtime.fast_path.program import Value, slots

# Up to here a replay's temporaries are one allocation. Past it, each is freed after its last use.
_MOST_HELD_BYTES = 64 << 20
_SETTLED = frozenset((
    "shape", "size", "stride", "ndim", "dim", "numel", "__len__", "is_contiguous", "nbytes", "layout", "is_sparse",
    "dtype", "element_size", "itemsize", "is_floating_point", "requires_grad", "promote_types",
    "device", "get_device", "is_cuda", "is_cpu", "is_meta", *private.LAZINESS_METHODS,
    # Only for its alignment. Code that compares addresses must call `keep_apart`.
    "data_ptr",
))  # fmt: skip
_SHAPED_BY_VALUES = frozenset(("nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave"))
_CHANGE_NOTHING_IF_THEY_RETURN_SELF = frozenset(("contiguous", "to", "float", "flatten"))
_LEAST_ADDRESS = 1 << 40


class _Known(NamedTuple):
    """A tensor that the call has, and where it starts in the operand or new tensor that it views."""

    value: Value
    base: Value
    offset: int


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    keys: tuple[object, ...]  # what a view must share with its base, to be no more than its layout


def _layout_of(x: torch.Tensor) -> _Layout:
    return _Layout(tuple(x.shape), x.stride(), (x.dtype, x.requires_grad, x.is_conj(), private.is_lazy(x)))


class Trace(TorchFunctionMode):
    """Of the call that `guards` were made for. It adds the steps to their program."""

    only_watches = True

    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self._guards, self._uses_addresses = guards, False
        self._program, self._operands = guards.program, dict(zip(guards.values, guards.operands, strict=True))
        self._place, self._device = guards.operands[0].device, guards.operands[0].get_device()
        self._empty = private.empty_strided_cuda if self._device >= 0 else private.empty_strided_cpu
        self._addresses = dict(zip(guards.values, guards.addresses, strict=True))
        # By id. The references are weak, so that a traced call needs no more memory than another.
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], _Known]] = {}
        self._new_bytes: dict[Value, int] = {}
        self._allocations: set[Value] = set()
        self._layouts: dict[Value, _Layout] = {}
        self._writes = {value: private.count_writes(x) for value, x in self._operands.items()}
        self._apart: set[tuple[Value, Value]] = set()
        self._state, self._is_aborted, self._launches = self._ambient_state(), False, 0
        self.stream = self._step(private.current_raw_stream, self._device) if self._device >= 0 else None
        for value, operand in self._operands.items():
            self._note(operand, _Known(value, value, 0))

    def follow(self, call: Callable[[], Any]) -> tuple[Any, Replay | None]:
        """The call's result, and a replay unless the trace was aborted."""
        with self, _as_current(self):
            self._is_aborted = not private.are_function_modes_enabled()
            result = call()
        self._is_aborted |= not _is_only_tensors(result)
        returned = self._value_of(result)
        kept = {self._find(each).base for each in _tensors_in(result)}
        temporary_bytes = sum(size for value, size in self._new_bytes.items() if value not in kept)
        self._require_apart()
        if self._is_aborted:
            return result, None
        if self._uses_addresses:
            self._guards.match_alignment()
        if not (is_large := temporary_bytes > _MOST_HELD_BYTES):
            self._merge_scratch(returned)
        return result, self._program.compiled(returned, frees=is_large)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs) if kwargs else function(*args)
        is_attribute = function.__name__ == "__get__"
        name = getattr(function.__self__ if is_attribute else function, "__name__", "")
        self._uses_addresses |= name == "data_ptr"
        if name in _SETTLED or self._is_aborted or current_trace.get() is not self:
            return result
        if name == "new_empty" and result.device == self._place and not result.requires_grad:
            self._allocations.add(made := self._step(self._empty, tuple(result.shape), result.stride(), result.dtype))
            self._note_results(result, made, [])
        elif name == "copy_" and len(args) == 2 and not kwargs and self._is_memcpy(*args):
            self._add_memcpy(*args)
        elif name not in _CHANGE_NOTHING_IF_THEY_RETURN_SELF or result is not args[0]:
            makes_tensors = any(True for _ in _tensors_in(result)) and (not is_attribute or name in ("T", "mT"))
            writes = result is None and not is_attribute and name.endswith("_")
            self._is_aborted = not (makes_tensors or writes) or _reads_values(name, args)
            self._add_call(function, args, kwargs or {}, result, may_be_view=True)
        return result

    def call_whole(self, function: Callable[..., Any], args: tuple[Any, ...], faster: Any = None) -> Any:
        """Call `function` as one step, without looking inside. A replay calls `faster` instead, if it is given."""
        with self.paused():
            result = function(*args)
            self._is_aborted |= not _is_only_tensors(result)
            self._add_call(faster or function, args, {}, result, may_be_view=False)
        return result

    def paused(self) -> Any:
        """For a launch, or anything else that the trace does not look inside."""
        self._uses_addresses = True
        return _as_current(None)

    def abort(self) -> None:
        self._is_aborted = True

    def launched(
        self, run: Callable[..., Any], head: tuple[Any, ...], args: tuple[Any, ...], by_address: bool, is_packed: bool
    ) -> None:
        """`run(*head, *args)` repeats a launch, or `run(*head, args)` if it is packed. Call this while paused."""
        self._is_aborted |= any(type(each) is int and each >= _LEAST_ADDRESS for each in args)
        self._launches += 1
        of_tensor = self._address_of if by_address else None
        self._effect(run, *head, *(self._value_of(each, of_tensor) for each in ((args,) if is_packed else args)))

    def keep_apart(self, written: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> None:
        """The call depends on whether a written tensor shares memory with another. Its replay assumes not."""
        targets, sources = ([self._find(x).base for x in each] for each in (written, others))
        for at, target in enumerate(targets):
            pairs = ((target, other) for other in targets[:at] + sources)
            self._apart.update(pair for pair in pairs if all(each in self._operands for each in pair))

    def assume(self, getter: Callable[[], Any], value: Any) -> None:
        self._program.require("{}() == {}", getter, value)

    def _merge_scratch(self, returned: Any) -> None:
        uses = self._program.uses(returned)
        parts = [
            scratch.Scratch(each, address, self._new_bytes[each])
            for each, address in self._addresses.items()
            if each in self._allocations and uses[each] == 1 <= uses[address]
        ]
        if parts:
            whole = scratch.merged(parts)
            if self._launches == 1 and self.stream is not None:
                scratch.lend(whole, self._place, self.stream)

    def _require_apart(self) -> None:
        for pair in self._apart:
            first, second = (self._operands[each] for each in pair)
            below, above = -_byte_span(first), _byte_span(second)
            self._is_aborted |= below < first.data_ptr() - second.data_ptr() < above
            self._program.require("not {} < {} - {} < {}", below, *(self._addresses[each] for each in pair), above)

    def _add_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, *, may_be_view: bool
    ) -> None:
        given, made = list(_tensors_in((args, tuple(kwargs.values())))), list(_tensors_in(result))
        if self._is_aborted or any(x.layout != torch.strided for x in (*given, *made)):
            self._is_aborted = True
            return
        is_view = [_viewed_by(x, given) is not None and not any(x is other for other in given) for x in made]
        if any(self._layouts.get(self._find(x).value) != _layout_of(x) for x in given):
            # An op such as `squeeze_` has changed one, so views must be taken as they were.
            self._layouts.clear()
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        of_tensor = self._untracked if may_be_view and not any(is_view) and not needs_grad else None
        step = self._effect(function, *(self._value_of(each, of_tensor) for each in (*args, *kwargs.values())))
        # torch has accepted these names, so they are identifiers.
        step.template = "{}(" + slots(len(args)) + "".join(f"{name}={{}}, " for name in kwargs) + ")"
        step.has_effect = not (may_be_view and made and all(is_view))
        self._note_results(result, step, given)

    def _is_memcpy(self, dst: torch.Tensor, src: Any) -> bool:
        if not isinstance(src, torch.Tensor) or dst.requires_grad or src.requires_grad:
            return False
        values = {self._find(x).value for x in (dst, src) if x.is_cuda and x.device == self._place}
        is_dense = len(values & self._operands.keys()) == 2 and dst.is_contiguous() and dst.numel() > 0
        return is_dense and _layout_of(dst) == _layout_of(src) and private.memcpy() is not None

    def _add_memcpy(self, dst: torch.Tensor, src: torch.Tensor) -> None:
        """The driver's call that `copy_` would reach. If that fails, `copy_` opens the thread's context, or raises."""
        self.keep_apart([src], [dst])
        memcpy: Any = private.memcpy()
        target, source = self._value_of(dst), self._value_of(src)
        self._effect(private.increment_version, self._value_of((dst,)))
        error = self._effect(memcpy, self._address_of(dst), self._address_of(src), dst.nbytes, self.stream)
        self._program.step("{} and {}.copy_({})", error, target, source).has_effect = True

    def _note_results(self, result: Any, value: Value, given: list[torch.Tensor]) -> None:
        if isinstance(result, tuple | list):
            for at, each in enumerate(result):
                self._note_results(each, self._program.step("{}[{}]", value, at), given)
        elif isinstance(result, torch.Tensor) and not any(result is each for each in given):
            if (viewed := _viewed_by(result, given)) is None:
                self._new_bytes[value] = result.nbytes
                self._note(result, _Known(value, value, 0))
            else:
                _, base, offset = self._find(viewed)
                self._note(result, _Known(value, base, offset + _first_byte(result) - _first_byte(viewed)))

    def _value_of(self, given: Any, of_tensor: Callable[[torch.Tensor], Value] | None = None) -> Any:
        """The Value that stands for an argument, or the argument itself if it is a constant."""
        if isinstance(given, torch.Tensor):
            return of_tensor(given) if of_tensor else self._find(given).value
        # By name, because tw.nn imports this module where there is no Triton.
        if type(given).__name__ == "TensorDescriptor":
            return self._step(_descriptor, type(given), vars(given) | {"base": None}, self._value_of(given.base))
        if isinstance(given, tuple | list):
            items = [self._value_of(each, of_tensor) for each in given]
            if isinstance(given, list) or any(type(each) is Value for each in items):
                if (kind := type(given)) is list:
                    return self._program.step(f"[{slots(len(items))}]", *items)
                packed = self._program.step(f"({slots(len(items))})", *items)
                return packed if kind is tuple else self._step(getattr(kind, "_make", kind), packed)
        self._is_aborted |= isinstance(given, dict)
        return given

    def _untracked(self, x: torch.Tensor) -> Value:
        """For a torch op that records no gradient and returns no view: a chain of views is then one step, or none."""
        value, base, offset = self._find(x)
        if value is base or base not in self._layouts or value not in self._layouts:
            return value
        # A write to an operand must count against it.
        is_read = base in self._operands and private.count_writes(x) == self._writes[base]
        own, whole = _layout_of(x), self._layouts[base]
        if not (is_read or base in self._allocations) or own.keys != whole.keys:
            return value
        if own == whole and not offset:
            return base
        return self._step(private.reinterpret, base, own.shape, own.strides, offset // x.element_size())

    def _address_of(self, x: torch.Tensor) -> Value:
        _, base, offset = self._find(x)
        if base not in self._addresses:
            self._addresses[base] = self._program.step("{}.data_ptr()", base)
        return self._program.step("{} + {}", self._addresses[base], offset) if offset else self._addresses[base]

    def _find(self, x: torch.Tensor) -> _Known:
        entry = self._known.get(id(x))
        if entry is not None and entry[0]() is x:
            return entry[1]
        self._is_aborted = True
        return _Known(Value(), Value(), 0)

    def _note(self, x: torch.Tensor, known: _Known) -> None:
        self._known[id(x)] = weakref.ref(x), known
        self._layouts.setdefault(known.value, _layout_of(x))

    def _step(self, function: Callable[..., Any], *arguments: Any) -> Value:
        return self._program.call(function, *arguments)

    def _effect(self, function: Callable[..., Any], *arguments: Any) -> Value:
        self._is_aborted |= self._ambient_state() != self._state
        step = self._step(function, *arguments)
        step.has_effect = True
        return step

    def _ambient_state(self) -> tuple[object, ...]:
        place = private.current_device() if self._device >= 0 else None
        stream = None if place is None else private.current_raw_stream(place)
        return place, stream, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtypes()


@contextmanager
def _as_current(trace: Trace | None) -> Iterator[None]:
    token = current_trace.set(trace)
    try:
        yield
    finally:
        current_trace.reset(token)


def _reads_values(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a tensor's values decide the shape of this op's result, or where it lies."""
    if name != "__getitem__":
        return name in _SHAPED_BY_VALUES
    parts = args[1] if isinstance(args[1], tuple) else args[1:]
    indices = [(each.start, each.stop) if isinstance(each, slice) else each for each in parts]
    return any(x.ndim == 0 or x.dtype == torch.bool for x in _tensors_in(indices))


def _descriptor(kind: type, fields: dict[str, Any], base: torch.Tensor) -> object:
    """Without its constructor, whose checks the traced call has passed."""
    descriptor: object = object.__new__(kind)
    vars(descriptor).update(fields, base=base)
    return descriptor


def _tensors_in(nest: Any) -> Iterator[torch.Tensor]:
    if isinstance(nest, torch.Tensor):
        yield nest
    elif isinstance(nest, tuple | list):
        for each in nest:
            yield from _tensors_in(each)


def _is_only_tensors(nest: Any) -> bool:
    if isinstance(nest, tuple | list):
        return all(map(_is_only_tensors, nest))
    return nest is None or isinstance(nest, torch.Tensor)


def _viewed_by(x: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor | None:
    return next((other for other in others if private.is_alias_of(x, other)), None)


def _first_byte(x: torch.Tensor) -> int:
    """From the start of its storage."""
    return int(x.storage_offset()) * x.element_size()


def _byte_span(x: torch.Tensor) -> int:
    """From its first byte to its last."""
    steps = sum(stride * (size - 1) for size, stride in zip(x.shape, x.stride(), strict=True))
    return (steps + 1) * x.element_size() if x.numel() else 0
