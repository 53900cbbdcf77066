"""Every use of wgpu's private C bindings; pyproject.toml pins the version for the sake of this and header.py.

The public API costs three times as much host time per dispatch, cannot wait for one submission while later ones
run, and always adds a counter to each loop of a shader.
"""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import wgpu

from tilewright.runtime.webgpu.header import import_backend

import_backend()

from wgpu.backends.wgpu_native import extras  # noqa: E402
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf  # noqa: E402
from wgpu.backends.wgpu_native._ffi import ffi, lib  # noqa: E402


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    immediates: bytes
    grid: tuple[int, int, int]


class Transfer(NamedTuple):
    source: Any
    source_offset: int
    target: Any
    target_offset: int
    size: int


def enumerate_adapters() -> list[Any]:
    # Probing OpenGL takes a second. This raises if the program has used wgpu already, and its choice then stands.
    with contextlib.suppress(RuntimeError):
        extras.set_instance_extras(backends=["Primary"])
    # A machine with no driver is normal, and wgpu would log it as an error.
    logger = logging.getLogger("wgpu")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return list(wgpu.gpu.enumerate_adapters_sync())
    finally:
        logger.disabled = was_disabled


def compile_shader(device: Any, label: str, code: str) -> Any:
    """A shader module that keeps its bounds checks, and whose loops the driver is free to unroll."""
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


def submit(device: Any, dispatches: Sequence[Dispatch], transfers: Iterable[Transfer] = ()) -> int:
    """Submit the dispatches, then the transfers. Returns a ticket for `read_mapped` and `wait`."""
    with contextlib.ExitStack() as release:
        encoder = lib.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL)
        release.callback(lib.wgpuCommandEncoderRelease, encoder)
        if dispatches:
            compute = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
            release.callback(lib.wgpuComputePassEncoderRelease, compute)
            _encode(compute, dispatches)
            libf.wgpuComputePassEncoderEnd(compute)
        for source, source_offset, target, target_offset, size in transfers:
            libf.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, source._internal, source_offset, target._internal, target_offset, size
            )
        commands = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        release.callback(lib.wgpuCommandBufferRelease, commands)
        return int(libf.wgpuQueueSubmitForIndex(device.queue._internal, 1, ffi.new("WGPUCommandBuffer[]", [commands])))


def _encode(compute: Any, dispatches: Sequence[Dispatch]) -> None:
    set_pipeline, set_bind_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    set_immediates, run = lib.wgpuComputePassEncoderSetImmediates, lib.wgpuComputePassEncoderDispatchWorkgroups
    no_offsets = ffi.NULL
    for pipeline, bind_group, immediates, grid in dispatches:
        set_pipeline(compute, pipeline._internal)
        set_bind_group(compute, 0, bind_group._internal, 0, no_offsets)
        set_immediates(compute, 0, immediates, len(immediates))
        run(compute, *grid)


def wait(device: Any, ticket: int | None = None) -> None:
    """Block until that submission, or every one, has run."""
    libf.wgpuDevicePoll(
        device._internal, True, ffi.NULL if ticket is None else ffi.new("WGPUSubmissionIndex *", ticket)
    )


_map_results: dict[int, int] = {}


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void*, void*)")
def _on_mapped(status: int, _message: object, buffer: object, _unused: object) -> None:
    _map_results[_address(buffer)] = status


def _address(pointer: object) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def read_mapped(device: Any, buffer: Any, size: int, ticket: int) -> bytearray:
    """The first `size` bytes of a MAP_READ buffer, once the submission that fills it has run."""
    _map(device, buffer._internal, lib.WGPUMapMode_Read, size, ticket)
    data = bytearray(ffi.buffer(lib.wgpuBufferGetConstMappedRange(buffer._internal, 0, size), size))
    unmap(buffer)
    return data


def map_to_write(device: Any, buffer: Any, ticket: int) -> Any:
    """The memory of a MAP_WRITE buffer, once the submission that reads it has run. It is valid until `unmap`."""
    _map(device, buffer._internal, lib.WGPUMapMode_Write, buffer.size, ticket)
    return ffi.buffer(lib.wgpuBufferGetMappedRange(buffer._internal, 0, buffer.size), buffer.size)


def unmap(buffer: Any) -> None:
    lib.wgpuBufferUnmap(buffer._internal)


def _map(device: Any, handle: Any, mode: int, size: int, ticket: int) -> None:
    # Wait first: Ctrl-C then lands here, and not in the callback, where cffi would swallow it.
    wait(device, ticket)
    callback = ffi.new("WGPUBufferMapCallbackInfo *")
    callback.mode, callback.callback, callback.userdata1 = lib.WGPUCallbackMode_AllowProcessEvents, _on_mapped, handle
    libf.wgpuBufferMapAsync(handle, mode, 0, size, callback[0])
    while _address(handle) not in _map_results:
        wait(device, ticket)
    if _map_results.pop(_address(handle)) != lib.WGPUMapAsyncStatus_Success:
        raise RuntimeError("the WebGPU device was lost before a transfer could end")
