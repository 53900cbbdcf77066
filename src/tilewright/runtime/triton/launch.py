"""Launches Triton kernels. Every launch passes through here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from tilewright.runtime.outputs import watcher
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.torch import torch_device
from tilewright.runtime.triton.pinning import pinning_options


class Target(NamedTuple):
    """What a launch rule may know about a GPU."""

    name: str  # "sm_90", "gfx942"
    processors: int
    shared_bytes: int

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, or 0 for any other target."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def is_hopper(self) -> bool:
        return self.name == "sm_90"


_compiled: dict[tuple[object, ...], tuple[Any, ...]] = {}
_interceptor: Callable[..., None] | None = None
_IS_NVIDIA = torch.version.hip is None
# Stands for the current stream in what a watcher is told.
STREAM = object()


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
    device, watching = args[0].get_device(), watcher.get()
    if device < 0:
        kernel[(programs,)](*args, **constants)
        if watching:
            is_plain = _describe(args, []) is not None
            watching.launched(partial(kernel[(programs,)], **constants) if is_plain else None, args)
        return
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            launch(kernel, programs, *args, **constants)
        return

    key: list[object] = [id(kernel), device, *constants.items()]
    values = _describe(args, key) if _IS_NVIDIA else None
    known = None if values is None else _compiled.get(tuple(key))
    if values is None or known is None:
        # Triton is changing its default to separate multiplies and adds.
        options = constants | {"enable_fp_fusion": True}
        binary = kernel[(programs,)](*args, **options, **pinning_options(kernel, args, options))
        if values is not None and binary is not None:
            header = binary.function, binary.packed_metadata, None, None, None
            constexprs = tuple(constants.get(name) for name in kernel.arg_names[len(args) :])
            # The binary is kept too: it owns the loaded function.
            _compiled[tuple(key)] = binary.run, header, constexprs, binary
        if watching:
            watching.launched(None, args)
        return
    run, header, constexprs, _ = known
    run(programs, 1, 1, torch._C._cuda_getCurrentRawStream(device), *header, *values, *constexprs)
    if watching:
        watching.launched(run, (programs, 1, 1, STREAM, *header, *args, *constexprs))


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


def is_intercepted() -> bool:
    return _interceptor is not None


@contextmanager
def intercepted(receiver: Callable[..., None]) -> Iterator[None]:
    """Hand each launch's kernel, arguments and constants to `receiver` instead, to compile them for another GPU."""
    global _interceptor
    _interceptor = receiver
    try:
        yield
    finally:
        _interceptor = None
