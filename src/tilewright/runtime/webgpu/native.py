"""The interface to wgpu or Dawn, whichever this process runs on: wgpu_native.py and dawn.py hold what differs.

These files and header.py hold every use of their private C bindings, for which pyproject.toml pins both versions.
wgpu's public API costs three times the host time per dispatch, and cannot wait for one submission while later ones run.
"""

import contextlib
import importlib
import os
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

from tilewright.errors import UnsupportedError
from tilewright.runtime.webgpu.matrix import Matrix


class Implementation(Protocol):
    NAME: str
    COMPILER: str
    NO_TENSOR_CORES: str  # why an adapter shows none
    ALLOWS_ALIASES: bool  # see aliases.py
    # Its names for the features that change a shader's text.
    SUBGROUPS: str
    FLOAT_ATOMICS: str | None
    # The public package, webgpu.h's types and functions, and those functions again, raising errors.
    api: Any
    ffi: Any
    lib: Any
    libf: Any

    def enumerate_adapters(self) -> list[Any]: ...

    def request_device(self, adapter: Any) -> Any:
        """With the adapter's own limits, and each useful feature that it offers."""

    def matrix(self, adapter: Any) -> Matrix | None:
        """The best tile of its tensor cores that `matrices.wgsl` can use."""

    def compile_shader(self, device: Any, label: str, code: str) -> Any:
        """A shader module that keeps its bounds checks."""

    def create_buffer(self, device: Any, size: int, usage: int) -> Any:
        """Raises MemoryError if there is no room."""

    def reclaim(self, device: Any) -> None:
        """Give the driver the memory of buffers that were dropped while the device was idle."""

    def submit(self, device: Any, commands: Any) -> int:
        """Returns a ticket, larger than any before it."""

    def wait(self, device: Any, ticket: int) -> None:
        """Block until that submission has run."""

    def map_buffer(self, device: Any, handle: Any, mode: int, size: int, ticket: int) -> bool:
        """Map a buffer that the submission `ticket` was the last to use. False if the device is lost."""


def _choose() -> Implementation:
    has_dawn = find_spec("wgpudawn") is not None
    name = os.environ.get("TILEWRIGHT_WEBGPU") or ("dawn" if has_dawn else "wgpu")
    if name not in ("wgpu", "dawn"):
        raise ValueError(f"TILEWRIGHT_WEBGPU must be wgpu or dawn, got {name!r}")
    if name == "dawn" and not has_dawn:
        raise UnsupportedError("TILEWRIGHT_WEBGPU=dawn needs wgpudawn: pip install 'tilewright[dawn]'")
    if name == "wgpu" and find_spec("wgpu") is None:
        raise UnsupportedError("wgpu is not installed: install tilewright again, with its dependencies")
    return importlib.import_module(f"{__package__}.{'dawn' if name == 'dawn' else 'wgpu_native'}")


implementation = _choose()
api, ffi, lib, libf = implementation.api, implementation.ffi, implementation.lib, implementation.libf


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


def submit(device: Any, dispatches: Sequence[Dispatch], transfers: Iterable[Transfer] = ()) -> int:
    """Submit the dispatches, then the transfers. Returns a ticket for mapping and waiting."""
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
        return implementation.submit(device, ffi.new("WGPUCommandBuffer[]", [commands]))


def _encode(compute: Any, dispatches: Sequence[Dispatch]) -> None:
    set_pipeline, set_bind_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    set_immediates, run = lib.wgpuComputePassEncoderSetImmediates, lib.wgpuComputePassEncoderDispatchWorkgroups
    no_offsets = ffi.NULL
    for pipeline, bind_group, immediates, grid in dispatches:
        set_pipeline(compute, pipeline._internal)
        set_bind_group(compute, 0, bind_group._internal, 0, no_offsets)
        if immediates:
            set_immediates(compute, 0, immediates, len(immediates))
        run(compute, *grid)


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
    if not implementation.map_buffer(device, handle, mode, size, ticket):
        raise RuntimeError("the WebGPU device was lost before a transfer could end")
