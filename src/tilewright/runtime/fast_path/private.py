"""Every private name of torch and Triton that the runtime uses, and the switch that says whether it may.

To add a release of torch, list it here, run the tests, and see that inductor still calls the CUDA names alike.
For Triton, read `CudaLauncher` in its `driver.py`, and run the GPU tests.
"""

import ctypes
import importlib
import os
import re
import sys
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad

from tilewright.runtime.once import once

Function = TypeVar("Function", bound=Callable[..., Any])

TESTED_TORCH = ("2.11", "2.13", "2.14", "2.15", "2.16")
TESTED_TRITON = ("3.6", "3.8", "3.9")


def _release(version: str) -> str | None:
    """Major and minor. None for a nightly build or a release candidate."""
    found = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", version)
    return found[1] if found else None


def _is_enabled() -> bool:
    switch = os.environ.get("TILEWRIGHT_FAST_PATH") or "1"
    if switch not in ("0", "1"):
        raise ValueError(f"TILEWRIGHT_FAST_PATH must be 0 or 1, got {switch!r}")
    if switch == "0" or _release(torch.__version__) not in TESTED_TORCH:
        return False
    try:
        import triton
    except ImportError:
        return True
    return _release(triton.__version__) in TESTED_TRITON


ENABLED = _is_enabled()

# Both branches define the first six names. Only the fast path itself may use the others.
if not ENABLED:
    current_device = torch.cuda.current_device
    _PROBE = torch.empty(0, device="cpu")

    def matmul_precision() -> str:
        return torch.backends.cuda.matmul.fp32_precision

    def in_forward_ad() -> bool:
        """Only inside a dual level is the primal a new view. An operand's own tangent can be hidden by a transform."""
        return forward_ad.unpack_dual(_PROBE).primal is not _PROBE

    def is_traced() -> bool:
        """torch has no public way to ask, and the dispatcher is right either way."""
        return True

    def backward_callers_context() -> Context | None:
        return None

    def uncompiled(function: Function) -> Function:
        return function

else:
    from torch.utils._device import DeviceContext

    _C: Any = torch._C
    # A build for the CPU lacks CUDA's two.
    current_device = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
    current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
    matmul_precision = partial(_C._get_fp32_precision_getter, "cuda", "matmul")

    def in_forward_ad() -> bool:
        return forward_ad._current_level >= 0

    def is_traced() -> bool:
        """Whether one of torch's tracers or transforms is at work."""
        return bool(
            forward_ad._current_level >= 0
            or _C._len_torch_dispatch_stack()
            or _C._are_functorch_transforms_active()
            or _C._is_tracing()
        )

    def backward_callers_context() -> Context | None:
        """On one of autograd's threads, a copy of the context variables of the thread that called `backward`."""
        return _C._get_obj_in_tls("context") if _C._is_key_in_tls("context") else None

    def uncompiled(function: Function) -> Function:
        """torch.compile, where it has given up on a caller, will leave this function alone too, with all it calls."""
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    TensorGuards = _C._dynamo.guards.TensorGuards
    # The allocator's entries that torch.compile's code uses. They skip the dispatcher.
    empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu
    empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda
    # A view by size, strides and offset from its base's start, of which autograd knows nothing.
    reinterpret = _C._dynamo.guards._reinterpret_tensor
    increment_version = _C._increment_version
    is_alias_of = _C._is_alias_of
    has_storage = _C._has_storage
    is_any_autocast_enabled = _C._is_any_autocast_enabled
    are_function_modes_enabled = _C._is_torch_function_mode_enabled
    count_function_modes = _C._len_torch_function_stack
    is_profiling = torch.autograd._profiler_enabled
    _OPTIMIZER = importlib.import_module("torch.optim.optimizer")
    # A check, as `Program.require` takes it.
    OUTSIDE_FORWARD_AD_AND_DISPATCH_MODES = (
        "{}._current_level < 0 and not {}()",
        forward_ad,
        _C._len_torch_dispatch_stack,
    )

    def function_modes() -> list[Any]:
        """But for a default device, which changes nothing: ops name their own."""
        modes = map(_C._get_function_stack_at, range(count_function_modes()))
        return [mode for mode in modes if type(mode) is not DeviceContext]

    def has_step_hooks(optimizer: torch.optim.Optimizer, ignored: list[Any]) -> bool:
        """Its own or global ones, other than the global pre-hooks in `ignored`."""
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _OPTIMIZER._global_optimizer_post_hooks
            or any(hook not in ignored for hook in _OPTIMIZER._global_optimizer_pre_hooks.values())
        )


# What `is_lazy` asks of a tensor.
LAZINESS_METHODS = ("is_neg", "_is_zerotensor")


def release_pinned() -> None:
    """Give the system back the pinned memory that torch keeps for later tensors."""
    if release := getattr(torch._C, "_host_emptyCache", None):
        release()


def is_lazy(x: torch.Tensor) -> bool:
    """Whether its values are not in its memory, until the dispatcher puts them there. `sgn` gives such a gradient."""
    return x.is_neg() or x._is_zerotensor()


def count_writes(x: torch.Tensor) -> int:
    """As far as autograd cares."""
    return 0 if x.is_inference() else x._version


def bare_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without the layer of Python that serves torch's transforms."""
    return super(torch.autograd.Function, function).apply


class Launcher(NamedTuple):
    """`run(programs, 1, 1, stream, *header, *arguments, *constexprs)` launches a compiled kernel."""

    run: Callable[..., None]
    header: tuple[Any, ...]
    constexprs: tuple[Any, ...]
    is_packed: bool  # the arguments and constexprs go in one tuple instead
    binary: Any  # owns the loaded function


def launcher_of(binary: Any, constexprs: tuple[Any, ...]) -> Launcher:
    """For NVIDIA. Where it can, this skips a layer of Python that only allocates scratch."""
    import triton

    run, metadata, scratch = binary.run, (binary.packed_metadata, None, None, None), (None, None)
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return Launcher(run, (binary.function, *metadata), constexprs, False, binary)
    head = binary.function, run.launch_cooperative_grid, run.launch_pdl
    if _release(triton.__version__) == "3.6":
        return Launcher(run.launch, (*head, *scratch, *metadata), constexprs, False, binary)
    header = *head, *metadata, *scratch, run.arg_annotations, run.kernel_signature
    return Launcher(run.launch, header, constexprs, True, binary)


@once
def memcpy() -> Callable[[int, int, int, int], int] | None:
    """NVIDIA's driver's, on Linux. It takes two addresses, a count of bytes and a stream, and returns an error code."""
    if torch.version.hip is not None or sys.platform != "linux":
        return None
    function = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
    function.argtypes = [ctypes.c_void_p] * 4
    return function


def start_triton() -> None:
    """What a process's first launch waits for: Triton builds its driver's module, and hashes its own library."""
    from triton.runtime import cache, driver

    _ = driver.active
    cache.triton_key()


def detach_from_gpu() -> Callable[[], None]:
    """A function after which a forked process compiles for this GPU, with no call to its driver."""
    from triton.runtime import driver

    active = driver.active
    device, target = active.get_current_device(), active.get_current_target()
    properties = active.utils.get_device_properties(device)

    def detach() -> None:
        active.get_current_device, active.get_current_target = lambda: device, lambda: target
        active.get_current_stream, active.utils.get_device_properties = lambda _: 0, lambda _: properties

    return detach


def build_launcher(binary: Any) -> None:
    """Triton 3.6 runs a C compiler for each kernel's launcher, and keeps the result on disk."""
    import triton

    if _release(triton.__version__) == "3.6":
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)
