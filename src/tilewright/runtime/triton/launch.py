"""Launches Triton kernels. Every launch passes through here."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

from tilewright.runtime.fast_path import current_trace, every_time, interceptor, private
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.torch import torch_device
from tilewright.runtime.triton.ptxas import edit_options

# Gluon's interface changes from one release to the next, so other releases must not import a hopper*.py.
HAS_KNOWN_GLUON = triton.__version__.startswith(("3.6.", "3.8.", "3.9."))


class Target(NamedTuple):
    """What a launch rule may know about a GPU."""

    name: str  # "sm_90", "gfx942"
    num_sms: int
    shared_bytes: int

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, or 0 for any other target."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def is_hopper(self) -> bool:
        return self.name == "sm_90"


_compiled: dict[tuple[object, ...], private.Launcher] = {}
_IS_NVIDIA = torch.version.hip is None
_LAUNCHES_DIRECTLY = private.ENABLED and _IS_NVIDIA
# The interpreter keeps its state in globals, and Triton 3.6 loads every kernel's launcher into one module.
triton_lock = threading.Lock()


@launch_rule("triton.target")
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target("interpreter", num_sms=4, shared_bytes=99 * 1024)
    gpu: Any = torch.cuda.get_device_properties(device)
    if not _IS_NVIDIA:
        return Target(gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, 64 * 1024)
    return Target(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def fault_flag(x: torch.Tensor) -> torch.Tensor:
    """The flag to hand to a kernel that checks indices. Raises first if an earlier kernel has set it."""
    return every_time(torch_device(x.device).faults.for_launch)


def raise_faults(x: torch.Tensor) -> None:
    """Those reported so far. Unlike `fault_flag`, it walks the stacks for `backward`'s caller only if one is set."""
    every_time(torch_device(x.device).faults.raise_if_set)


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Run `programs` programs on the device of the first argument. `constants` holds the constexprs and options.

    Triton's own entry costs more host time than a small kernel runs for. So the fast path keeps the compiled kernel
    under everything that Triton specialises on, and later calls go straight to its launcher.
    """
    if programs == 0:
        return
    if receiver := interceptor.get():
        receiver(kernel, args, constants)
    elif (trace := current_trace.get()) is None:
        _run(kernel, programs, args, constants)
    else:
        with trace.paused():
            launcher = _run(kernel, programs, args, constants)
            if not args[0].is_cuda:
                run = partial(_interpret, kernel, programs, constants)
                trace.launched(run, (), args, by_address=False, is_packed=False)
            elif launcher is None:
                trace.abort()
            else:
                head, args = (programs, 1, 1, trace.stream, *launcher.header), (*args, *launcher.constexprs)
                trace.launched(launcher.run, head, args, by_address=True, is_packed=launcher.is_packed)


def _run(kernel: Any, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> private.Launcher | None:
    """Returns what would repeat the launch on the current device, if anything."""
    device = args[0].get_device()
    if device < 0:
        _interpret(kernel, programs, constants, *args)
        return None
    if device != private.current_device():
        with torch.cuda.device(device):
            _run(kernel, programs, args, constants)
        return None

    key: list[object] = [id(kernel), device, *constants.items()]
    values = _describe(args, key) if _LAUNCHES_DIRECTLY else None
    if values is not None and (known := _compiled.get(tuple(key))) is not None:
        run, header, constexprs, is_packed, _ = known
        if is_packed:
            run(programs, 1, 1, private.current_raw_stream(device), *header, (*values, *constexprs))
        else:
            run(programs, 1, 1, private.current_raw_stream(device), *header, *values, *constexprs)
        return known
    with triton_lock:
        binary = kernel[(programs,)](*args, **options_for(kernel, args, constants))
    if values is None or binary is None:
        return None
    constexprs = tuple(constants.get(name) for name in kernel.arg_names[len(args) :])
    return _compiled.setdefault(tuple(key), private.launcher_of(binary, constexprs))


def options_for(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> dict[str, Any]:
    # Triton is changing its default to separate multiplies and adds.
    options = constants | {"enable_fp_fusion": True}
    return options | edit_options(kernel, args, options)


def new_variant(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> tuple[object, ...] | None:
    """What identifies the binary of a launch, unless that has run already."""
    key: list[object] = [id(kernel), args[0].get_device(), *constants.items()]
    return None if _describe(args, key) is None or tuple(key) in _compiled else tuple(key)


def _interpret(kernel: Any, programs: int, constants: dict[str, Any], *args: Any) -> None:
    with triton_lock:
        kernel[(programs,)](*args, **constants)


def _describe(args: tuple[Any, ...], key: list[object]) -> list[object] | None:
    """Extend `key` with what Triton specialises on, and return the raw values. None for a kind not known here."""
    values: list[object] = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append(1 if arg == 1 else 2 + (arg & 15 == 0) + 2 * (not -(2**31) <= arg < 2**31))
        elif kind is float or arg is None:
            key.append(kind)
        elif isinstance(arg, torch.Tensor):
            key.append(arg.dtype)
            arg = arg.data_ptr()
            key.append(arg & 15 == 0)
        elif kind is tuple:
            key += kind, len(arg)
            if (items := _describe(arg, key)) is None:
                return None
            arg = tuple(items)
        elif kind.__name__ == "TensorDescriptor":  # Triton's, or Gluon's, which has a layout
            key += kind, arg.base.dtype, tuple(arg.block_shape), arg.padding, getattr(arg, "layout", None)
        else:
            return None
        values.append(arg)
    return values


@contextmanager
def intercepted(receiver: Callable[..., None]) -> Iterator[None]:
    """Hand each launch's kernel, arguments and constants to `receiver` instead, to compile them."""
    token = interceptor.set(receiver)
    try:
        # On a GPU, autograd's own thread would not see `receiver`, and would run kernels on results never written.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        interceptor.reset(token)
