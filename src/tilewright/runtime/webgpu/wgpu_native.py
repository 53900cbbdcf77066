"""What is wgpu's own, behind native.py."""

import contextlib
import logging
from typing import Any

import wgpu as api

from tilewright.runtime.webgpu.header import import_backend

import_backend()

from wgpu.backends.wgpu_native import extras  # noqa: E402
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf  # noqa: E402
from wgpu.backends.wgpu_native._ffi import ffi, lib  # noqa: E402

NAME, COMPILER = "wgpu", "naga"
NO_TENSOR_CORES = "Dawn can use them, with pip install 'tilewright[dawn]'"
ALLOWS_ALIASES = True
SUBGROUPS, FLOAT_ATOMICS = "subgroup", "shader-float32-atomic"


def enumerate_adapters() -> list[Any]:
    # Probing OpenGL takes a second. This raises if the program has used wgpu already, and its choice then stands.
    with contextlib.suppress(RuntimeError):
        extras.set_instance_extras(backends=["Primary"])
    # A machine with no driver is normal, and wgpu would log it as an error.
    logger = logging.getLogger("wgpu")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return [adapter for adapter in api.gpu.enumerate_adapters_sync() if "immediates" in adapter.features]
    finally:
        logger.disabled = was_disabled


def request_device(adapter: Any) -> Any:
    features = [name for name in ("immediates", "shader-f16", SUBGROUPS, FLOAT_ATOMICS) if name in adapter.features]
    return adapter.request_device_sync(required_features=features, required_limits=adapter.limits)


def matrix(adapter: Any) -> None:
    """wgpu lists `cooperative-matrix`, and refuses to enable it."""


def compile_shader(device: Any, label: str, code: str) -> Any:
    """The public call always adds a counter to each loop, which keeps the driver from unrolling it."""
    text = code.encode()
    characters = ffi.new("char[]", text)
    source = ffi.new("WGPUShaderSourceWGSL *")
    source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    source.code.data, source.code.length = characters, len(text)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
    checks = lib.WGPUShaderRuntimeChecks_BoundsChecks
    return GPUShaderModule(
        label, libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, checks), device
    )


def create_buffer(device: Any, size: int, usage: int) -> Any:
    try:
        return device.create_buffer(size=size, usage=usage)
    except api.GPUError as error:
        if isinstance(error, api.GPUOutOfMemoryError) or "memory" in str(error).lower():
            raise MemoryError from error
        raise


def reclaim(device: Any) -> None:
    """wgpu frees an idle buffer as it is dropped."""


def submit(device: Any, commands: Any) -> int:
    return int(libf.wgpuQueueSubmitForIndex(device.queue._internal, 1, commands))


def wait(device: Any, ticket: int) -> None:
    libf.wgpuDevicePoll(device._internal, True, ffi.new("WGPUSubmissionIndex *", ticket))


_map_results: dict[int, int] = {}


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void*, void*)")
def _on_mapped(status: int, _message: object, buffer: object, _unused: object) -> None:
    _map_results[_address(buffer)] = status


def _address(pointer: object) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def map_buffer(device: Any, handle: Any, mode: int, size: int, ticket: int) -> bool:
    # Wait first: Ctrl-C then lands here, and not in the callback, where cffi would swallow it.
    wait(device, ticket)
    callback = ffi.new("WGPUBufferMapCallbackInfo *")
    callback.mode, callback.callback, callback.userdata1 = lib.WGPUCallbackMode_AllowProcessEvents, _on_mapped, handle
    libf.wgpuBufferMapAsync(handle, mode, 0, size, callback[0])
    while _address(handle) not in _map_results:
        wait(device, ticket)
    return _map_results.pop(_address(handle)) == lib.WGPUMapAsyncStatus_Success
