"""What is Dawn's own, behind native.py."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import wgpudawn as api
from wgpudawn.backends.dawn import extras, process_events
from wgpudawn.backends.dawn._api import ffi, get_wgpu_instance, lib, libf

from tilewright.runtime.webgpu.matrix import Matrix, best_matrix

NAME, COMPILER = "Dawn", "Tint"
NO_TENSOR_CORES = "none on offer sums float16 products in float32"
ALLOWS_ALIASES = False
SUBGROUPS, FLOAT_ATOMICS = "subgroups", None
_MATRIX_FEATURES = (SUBGROUPS, "shader-f16", "chromium-experimental-subgroup-matrix")
_LANE_CONTROL = "subgroup-size-control"
# Without the first, Dawn is not safe for threads, and a finaliser can release a buffer on any.
_FEATURES = ("implicit-device-synchronization", *_MATRIX_FEATURES, _LANE_CONTROL)
_FOR_MATRICES = ("allow_unsafe_apis", "vulkan_enable_f16_on_nvidia", "use_vulkan_memory_model")
# No kernel counts on zeros in workgroup memory.
_DEVICE_TOGGLES = ("disable_workgroup_init",)
_SIGNAL_CHECK_NS = 100_000_000

_tickets = itertools.count(1)

# Dawn insists on callbacks, and calls them inside a wait, where cffi would swallow Ctrl-C from one written in Python.
# This method takes any arguments, does nothing, and is written in C.
_nothing = ().__init__  # type: ignore[misc]
_on_done = ffi.callback("WGPUQueueWorkDoneCallback", _nothing)
_on_mapped = ffi.callback("WGPUBufferMapCallback", _nothing)
_ON_DONE = ffi.new("WGPUQueueWorkDoneCallbackInfo *", {"mode": lib.WGPUCallbackMode_WaitAnyOnly, "callback": _on_done})
_ON_MAPPED = ffi.new("WGPUBufferMapCallbackInfo *", {"mode": lib.WGPUCallbackMode_WaitAnyOnly, "callback": _on_mapped})


def enumerate_adapters() -> list[Any]:
    with _no_stderr():
        # This raises if the program has used Dawn already, and its choice then stands.
        with contextlib.suppress(RuntimeError):
            extras.set_instance_extras(enable_toggles=_FOR_MATRICES)
        # The public call takes two GPUs of one model for the same.
        return list(api.gpu._enumerate_all_adapters())


@contextlib.contextmanager
def _no_stderr() -> Iterator[None]:
    """Dawn's C++ warns of each missing driver, and of each limit that it rounds down."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            kept = os.dup(2)
            undo.callback(os.close, kept)
            undo.callback(os.dup2, kept, 2)
            os.dup2(nowhere.fileno(), 2)
        yield


def request_device(adapter: Any) -> Any:
    features = [name for name in _FEATURES if name in adapter.features]
    return extras.request_device_sync(
        adapter, required_features=features, required_limits=adapter.limits, enable_toggles=_DEVICE_TOGGLES
    )


def matrix(adapter: Any) -> Matrix | None:
    if not set(_MATRIX_FEATURES) <= set(adapter.features):
        return None
    offered = [
        (each["m"], each["n"], each["k"], each["min_subgroup_size"], each["max_subgroup_size"])
        for each in extras.get_adapter_properties(adapter)["subgroup_matrix_configs"]
        if (each["component_type"], each["result_component_type"]) == ("f16", "f32")
    ]
    return best_matrix(offered, _LANE_CONTROL in adapter.features)


def compile_shader(device: Any, label: str, code: str) -> Any:
    return device.create_shader_module(label=label, code=code)


def create_buffer(device: Any, size: int, usage: int) -> Any:
    try:
        return device.create_buffer(size=size, usage=usage)
    except api.GPUOutOfMemoryError as error:
        raise MemoryError from error


def reclaim(device: Any) -> None:
    """Dawn keeps a dropped buffer until one more submission has run, and frees it as it takes the next."""
    for _ in range(2):
        device.queue.submit([device.create_command_encoder().finish()])
        wait(device, 0)


def submit(device: Any, commands: Any) -> int:
    libf.wgpuQueueSubmit(device.queue._internal, 1, commands)
    return next(_tickets)


def wait(device: Any, ticket: int) -> None:
    """Dawn can wait only for all that was submitted."""
    _finish(lib.wgpuQueueOnSubmittedWorkDone(device.queue._internal, _ON_DONE[0]))


def map_buffer(device: Any, handle: Any, mode: int, size: int, ticket: int) -> bool:
    """Dawn knows which submission last used the buffer, and waits for no later one."""
    try:
        _finish(lib.wgpuBufferMapAsync(handle, mode, 0, size, _ON_MAPPED[0]))
    except BaseException:
        lib.wgpuBufferUnmap(handle)
        raise
    if lib.wgpuBufferGetMapState(handle) == lib.WGPUBufferMapState_Mapped:
        return True
    # Logs why the device was lost.
    process_events()
    return False


def _finish(future: Any) -> None:
    waiting = ffi.new("WGPUFutureWaitInfo *", {"future": future})
    while not waiting.completed:
        if lib.wgpuInstanceWaitAny(get_wgpu_instance(), 1, waiting, _SIGNAL_CHECK_NS) == lib.WGPUWaitStatus_Error:
            raise RuntimeError("Dawn could not wait for the WebGPU device")
