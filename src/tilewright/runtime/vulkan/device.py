"""A Vulkan device: its pipelines, its submissions, and transfers to and from the host."""

import atexit
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import slangpy

from tilewright.errors import OutOfMemoryError, UnsupportedError
from tilewright.runtime.disk_cache import cache_folder
from tilewright.runtime.recording import refuse_while_recording
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Variant
from tilewright.runtime.shader.memory import Allocation, Pool
from tilewright.runtime.shader.queue import QueuedDevice
from tilewright.runtime.vulkan import shader
from tilewright.runtime.vulkan.adapters import adapters, describe
from tilewright.runtime.vulkan.launch import Traits, launch
from tilewright.spec import FP8, format_bytes

_USAGE = slangpy.BufferUsage
_STORAGE = _USAGE.shader_resource | _USAGE.unordered_access | _USAGE.copy_source | _USAGE.copy_destination
_SUBMITS_IN_FLIGHT = 8
_PIECE_BYTES = 32 << 20
_POOLED_READ_BYTES = 4096
_FLAG_BYTES = 16
# Where the driver does not say. Too many costs a persistent kernel little, and too few leaves SMs idle.
_ASSUMED_SMS = 96


class _Dispatch(NamedTuple):
    built: shader.Pipeline
    params: np.ndarray
    grid: Any


class VulkanDevice(QueuedDevice):
    api = "Vulkan"
    shader_suffix = ".slang"
    convert_shader = shader.INCLUDE / "convert.slang"
    launch = staticmethod(launch)
    launches_per_submit = 32

    def __init__(self, index: int) -> None:
        super().__init__()
        self.info = describe(index)
        self._adapter = adapters()[index]
        self.gpu = _connect(index)
        self.traits = launch_rule("vulkan.device")(self._own_traits)
        # Set by a matrix kernel that finds itself run with another subgroup size than it was compiled for.
        self.lanes_flag = self.gpu.create_buffer(usage=_STORAGE, data=np.zeros(_FLAG_BYTES, np.uint8))
        self._pipelines: dict[Variant, shader.Pipeline] = {}
        self._in_flight: deque[int] = deque()
        self._small_staging = Pool(self._new_staging)

    def holds(self, dtype: str) -> str:
        if dtype == FP8:
            raise UnsupportedError("the 'vulkan' device has no fp8 arrays; 'webgpu' has them")
        return super().holds(dtype)

    def upload(self, host: np.ndarray) -> Array:
        data = np.require(host, requirements=("C", "W")).reshape(-1).view(np.uint8)
        with self._lock:
            array = self.empty(host.shape, host.dtype.name)
            for buffer, offset, size in array.allocation.pieces(0, data.size, _PIECE_BYTES):
                encoder = self._encode_waiting()
                encoder.upload_buffer_data(buffer, offset, data[offset : offset + size])
                self._finish(encoder)
                if size == _PIECE_BYTES:
                    self.wait()
        return array

    def start_read(self, x: Array) -> Callable[[], np.ndarray]:
        refuse_while_recording("read an array")
        start = x.offset * x.dtype.itemsize
        pieces = x.allocation.pieces(start, start + x.nbytes, _PIECE_BYTES) or [(self.lanes_flag, 0, 4)]
        if len(pieces) == 1:
            fetch = self._start_piece(*pieces[0])
            return lambda: fetch()[: x.nbytes].view(x.dtype).reshape(x.shape)
        data = np.empty(x.nbytes, np.uint8)
        for buffer, offset, size in pieces:
            data[offset - start : offset - start + size] = self._start_piece(buffer, offset, size)()
        return lambda: data.view(x.dtype).reshape(x.shape)

    def synchronize(self) -> None:
        self._start_piece(self.lanes_flag, 0, 4)()

    def dispatch(
        self, variant: Variant, values: list[Any], grid: tuple[int, int, int], allocations: list[Allocation]
    ) -> None:
        with self._lock:
            built = self._pipelines.get(variant)
            if built is None:
                built = self._pipelines[variant] = shader.build(self.gpu, variant)
            params = np.frombuffer(bytearray(built.layout.pack(*values)), np.uint8)
            self._add_dispatch(_Dispatch(built, params, slangpy.uint3(*grid)), allocations)

    def submit(self) -> int:
        with self._lock:
            return self._finish(self._encode_waiting())

    def wait(self) -> None:
        with self._lock:
            self.gpu.wait_for_submit(self.submit())

    def close(self) -> None:
        """slangpy's objects must go before slangpy itself does."""
        with self._lock:
            self._waiting.clear()
            self.gpu.wait()
            self._pipelines.clear()

    def _encode_waiting(self) -> Any:
        """slangpy sees only addresses and cannot tell which launches depend on which, so a barrier follows each."""
        dispatches, self._waiting = self._waiting, []
        encoder = self.gpu.create_command_encoder()
        for built, params, grid in dispatches:
            built.params.set_data(params)
            compute = encoder.begin_compute_pass()
            compute.bind_pipeline(built.pipeline, built.root)
            compute.dispatch_compute(grid)
            compute.end()
            encoder.global_barrier()
        return encoder

    def _finish(self, encoder: Any) -> int:
        encoder.global_barrier()
        ticket = self.gpu.submit_command_buffer(encoder.finish())
        self._in_flight.append(ticket)
        if len(self._in_flight) > _SUBMITS_IN_FLIGHT:
            self.gpu.wait_for_submit(self._in_flight.popleft())
        return ticket

    def _start_piece(self, buffer: Any, offset: int, size: int) -> Callable[[], np.ndarray]:
        total = _FLAG_BYTES + size
        pooled = total <= _POOLED_READ_BYTES
        with self._lock:
            staging = self._small_staging.take(_POOLED_READ_BYTES) if pooled else self._new_staging(total)
            encoder = self._encode_waiting()
            encoder.copy_buffer(staging, 0, self.lanes_flag, 0, _FLAG_BYTES)
            encoder.copy_buffer(staging, _FLAG_BYTES, buffer, offset, size)
            ticket = self._finish(encoder)

        def finish() -> np.ndarray:
            with self._lock:
                self.gpu.wait_for_submit(ticket)
                data = staging.to_numpy().view(np.uint8)
                if pooled:
                    self._small_staging.returned.append(staging)
                if lanes := int(data[:4].view(np.uint32)[0]):
                    self._refuse_lanes(lanes)
            return data[_FLAG_BYTES:total]

        return finish

    def _refuse_lanes(self, lanes: int) -> None:
        encoder = self._encode_waiting()
        encoder.clear_buffer(self.lanes_flag)
        self._finish(encoder)
        raise UnsupportedError(
            f"{self.info.description} ran a matrix kernel in subgroups of {lanes} lanes, not of the size that it "
            "reports, so the kernel gave no result; use the 'webgpu' device"
        )

    def _own_traits(self) -> Traits:
        adapter, limits = self._adapter, self.gpu.info.limits
        # The smallest square, in the fewest matrix multiplies.
        matrix = min(adapter.tiles, key=lambda shape: (max(shape), -shape[0] * shape[1] * shape[2]))
        return Traits(
            matrix=matrix,
            tile=max(matrix),
            lanes=adapter.lanes,
            shared_bytes=adapter.shared_bytes,
            num_sms=adapter.num_sms or (_ASSUMED_SMS if self.info.is_gpu else 2),
            float_atomics=self.gpu.has_feature(slangpy.Feature.atomic_float),
            grid_limit=min(limits.max_compute_dispatch_thread_groups.x, limits.max_compute_dispatch_thread_groups.y),
            push_bytes=limits.max_entry_point_uniform_size,
            is_gpu=self.info.is_gpu,
        )

    def _segment_bytes(self, size: int) -> int:
        # An array is one buffer. The pool may round its size up by 1 MiB.
        limit = min(self._adapter.largest_buffer, 1 << 40) >> 20 << 20
        if size > limit:
            raise UnsupportedError(
                f"an array of {format_bytes(size)} is past the limit of {self.info.name}, {format_bytes(limit)}"
            )
        return limit

    def _create_buffer(self, size: int, **options: Any) -> Any:
        try:
            return self.gpu.create_buffer(size=size, **({"usage": _STORAGE} | options))
        except RuntimeError as error:
            # slangpy gives no cause, and the size and the usage are valid.
            raise OutOfMemoryError(f"{self.info.name} is out of memory: {format_bytes(size)} does not fit") from error

    def _new_staging(self, size: int) -> Any:
        return self._create_buffer(size, usage=_USAGE.copy_destination, memory_type=slangpy.MemoryType.read_back)

    def _before_freeing(self) -> None:
        self.wait()


def _connect(index: int) -> Any:
    adapter = adapters()[index]
    connect = functools.partial(
        slangpy.Device,
        type=slangpy.DeviceType.vulkan,
        adapter_luid=list(adapter.identity),
        enable_hot_reload=False,
        enable_rhi_validation=False,
    )
    try:
        gpu = connect(shader_cache_path=cache_folder("vulkan") / adapter.identity.hex())
    except (OSError, RuntimeError):
        # A cache that is damaged, or cannot be written, costs only time.
        try:
            gpu = connect()
        except RuntimeError as error:
            raise UnsupportedError(f"slangpy cannot open {adapter.name}: {str(error).splitlines()[0]}") from error
    needed = (slangpy.Feature.cooperative_matrix, slangpy.Feature.half, slangpy.Feature.int16, slangpy.Feature.int64)
    if missing := [feature.name for feature in needed if not gpu.has_feature(feature)]:
        raise UnsupportedError(f"slangpy finds no {' or '.join(missing)} on {adapter.name}; use the 'webgpu' device")
    return gpu


opened: dict[int, VulkanDevice] = {}
_opening = threading.Lock()


def open_device(index: int) -> VulkanDevice:
    with _opening:
        if index not in opened:
            opened[index] = VulkanDevice(index)
            atexit.register(opened[index].close)
        return opened[index]
