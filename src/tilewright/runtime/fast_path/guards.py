"""The checks that a call is like an earlier one, in everything that an op's contract or plan could depend on.

That is its scalars, torch's modes, which tensors are the same object, and each one's type, shape, strides, dtype,
device, alignment and need of a gradient. Most of a tensor is checked in one step, by torch.compile's tensor guard.
"""

from typing import Any

import torch

from tilewright.runtime.fast_path import current_trace, interceptor, private
from tilewright.runtime.fast_path.program import Program, Value, slots
from tilewright.runtime.outputs import redirections
from tilewright.runtime.recording import recordings
from tilewright.runtime.registry import interpreting
from tilewright.runtime.rules import forced_settings

PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype))


class Guards:
    """Opens a program with the checks. `operands` are the call's distinct tensors, each with a value and an address."""

    def __init__(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.program = Program()
        self.operands: list[torch.Tensor] = []
        self.values: list[Value] = []
        # Whether the checks cover every argument, and the kernels would run on the current device.
        self.is_complete = True
        self._require_undiverted()
        self._match_items(self.program.args, args)
        self._match_fields(self.program.options, options)
        self._match_operands()
        self._match_modes()
        self.addresses = [self.program.read("{}.data_ptr()", value) for value in self.values]

    def match_alignment(self) -> None:
        """For a call that has used an address."""
        for address, x in zip(self.addresses, self.operands, strict=True):
            self.program.require("{} & 15 == {}", address, x.data_ptr() & 15)

    def _require_undiverted(self) -> None:
        """`is_diverted` and `is_traced`, with no call to Python. torch's other tracers show in the dispatch keys."""
        lists = forced_settings, recordings, redirections
        self.program.require("not ({} or {} or {} or {}() or {}())", *lists, interceptor.get, current_trace.get)
        self.program.require("not ({}() and {}())", private.count_function_modes, _is_rewritten)
        self.program.require(*private.OUTSIDE_FORWARD_AD_AND_DISPATCH_MODES)

    def _match(self, value: Value, given: Any) -> None:
        kind, require = type(given), self.program.require
        if kind in PLAIN_TENSORS and _is_strided(given):
            self._add_operand(value, given)
        elif given is None or kind in (bool, torch.dtype) or is_constant(given):
            require("{} is {}", value, given)
        elif kind is float and (given == 0 or given != given):
            # 0.0 equals -0.0, and NaN equals nothing.
            require("type({0}) is float and repr({0}) == {1}", value, repr(given))
        elif kind in SCALARS:
            require("type({0}) is {1} and {0} == {2}", value, kind, given)
        else:
            require("type({}) is {}", value, kind)
            if isinstance(given, tuple | list):
                self._match_items(value, given)
            elif (fields := fields_of(given)) is not None:
                self._match_fields(value if kind is dict else self.program.read("vars({})", value), fields)
            else:
                self.is_complete = False

    def _match_items(self, value: Value, given: tuple[Any, ...] | list[Any]) -> None:
        self.program.require("len({}) == {}", value, len(given))
        for at, item in enumerate(given):
            self._match(self.program.read("{}[{}]", value, at), item)

    def _match_fields(self, value: Value, given: dict[Any, Any]) -> None:
        self.program.require("tuple({0}) == {1}" if given else "not {0}", value, tuple(given))
        for name, field in given.items():
            self._match(self.program.read("{}[{}]", value, name), field)

    def _add_operand(self, value: Value, x: torch.Tensor) -> None:
        """A trace cannot tell which of two places a tensor was taken from, so one that is given twice must be again.

        The guard covers the opposite case: it refuses a tensor that it is given twice.
        """
        for earlier, operand in zip(self.values, self.operands, strict=True):
            if operand is x:
                self.program.require("{} is {}", value, earlier)
                return
        # On a nested tensor, the guard would end the process.
        self.program.require("type({0}) is {1} and not {0}.is_nested", value, type(x))
        self.operands.append(x)
        self.values.append(value)

    def _match_operands(self) -> None:
        operands = self.operands
        if not operands:
            self.is_complete = False
            return
        sizes, strides = [list(x.shape) for x in operands], [list(x.stride()) for x in operands]
        guard = private.TensorGuards(*operands, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        self.program.require(f"{{}}({slots(len(operands))})", guard.check, *self.values)
        first = operands[0]
        if not first.is_cuda:
            self.is_complete &= self._match_setting(interpreting) and first.is_cpu
        elif torch.cuda.device_count() > 1:
            self.is_complete &= self._match_setting(private.current_device) == first.get_device()

    def _match_modes(self) -> None:
        """Inference mode, and autocast coming on, change the dispatch keys, which the guard compares."""
        self._match_setting(torch.is_grad_enabled)
        if private.is_any_autocast_enabled():
            self._match_setting(autocast_dtypes)

    def _match_setting(self, getter: Any) -> Any:
        """The getter's value, which a later call must share."""
        now = getter()
        self.program.require("{}() == {}", getter, now)
        return now


def is_diverted() -> bool:
    """Whether something changes what an op does, or is watching it."""
    is_watched = interceptor.get() is not None or current_trace.get() is not None
    is_changed = forced_settings or recordings or redirections
    return bool(is_watched or is_changed or (private.count_function_modes() and _is_rewritten()))


def _is_rewritten() -> bool:
    """Whether a function mode may change what a torch op returns."""
    return not all(hasattr(mode, "only_watches") for mode in private.function_modes())


def is_constant(given: Any) -> bool:
    """Whether its class says that it never changes, and that equal ones are nearly always one object."""
    return hasattr(type(given), "guarded_by_identity")


def fields_of(given: Any) -> dict[Any, Any] | None:
    """Those of a dict or a dataclass."""
    if type(given) is dict:
        return given
    return vars(given) if hasattr(type(given), "__dataclass_fields__") else None


def autocast_dtypes() -> tuple[object, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))


def _is_strided(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and private.has_storage(x)
