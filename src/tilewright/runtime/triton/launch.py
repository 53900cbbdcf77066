"""Launches Triton kernels. Every launch passes through here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from tilewright.runtime.rules import launch_rule
from tilewright.runtime.torch import torch_device


class Target(NamedTuple):
    """What a launch rule may know about a GPU."""

    name: str  # "sm_90", "gfx942"
    processors: int
    shared_bytes: int

    @property
    def is_hopper(self) -> bool:
        return self.name == "sm_90"


_compiled: dict[tuple[object, ...], tuple[Any, tuple[object, ...]]] = {}
_interceptor: Callable[..., None] | None = None
_IS_NVIDIA = torch.version.hip is None


@launch_rule("triton.target")
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target("interpreter", processors=4, shared_bytes=99 * 1024)
    gpu: Any = torch.cuda.get_device_properties(device)
    if not _IS_NVIDIA:
        return Target(gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, 64 * 1024)
    return Target(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def fault_flag(x: torch.Tensor) -> torch.Tensor:
    """The flag to hand to a kernel that checks indices. Raises first if an earlier kernel has set it."""
    device = torch_device(x.device)
    device.raise_fault()
    return device.fault_flag


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Run `programs` programs on the device of the first argument. `constants` holds the constexprs and options.

    Triton's own entry costs more host time than a small kernel runs for. So the compiled kernel is remembered
    under everything that Triton specialises on, and later calls go straight to its launcher.
    """
    if programs == 0:
        return
    if _interceptor is not None:
        _interceptor(kernel, args, constants)
        return
    device = args[0].get_device()
    if device < 0:
        kernel[(programs,)](*args, **constants)
    elif device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            launch(kernel, programs, *args, **constants)
    else:
        key: list[object] = [id(kernel), device, *constants.items()]
        values = _describe(args, key) if _IS_NVIDIA else None
        known = None if values is None else _compiled.get(tuple(key))
        if values is not None and known is not None:
            binary, constexprs = known
            stream = torch._C._cuda_getCurrentRawStream(device)
            binary.run(
                programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *values, *constexprs
            )
            return
        binary = kernel[(programs,)](*args, **constants)
        if values is not None and binary is not None:
            _compiled[tuple(key)] = binary, tuple(constants.get(name) for name in kernel.arg_names[len(args) :])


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
        else:
            return None
        values.append(arg)
    return values


@contextmanager
def intercepted(receiver: Callable[..., None]) -> Iterator[None]:
    """Hand each launch's kernel, arguments and constants to `receiver` instead, to compile them for another GPU."""
    global _interceptor
    _interceptor = receiver
    try:
        yield
    finally:
        _interceptor = None
