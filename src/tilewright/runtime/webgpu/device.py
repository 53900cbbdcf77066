"""A WebGPU device: its pool, its caches, and the launches that wait to be submitted together."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import OutOfMemoryError
from tilewright.runtime.recording import refuse_while_recording
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.launch import Variant
from tilewright.runtime.shader.memory import Allocation, size_class
from tilewright.runtime.shader.queue import QueuedDevice
from tilewright.runtime.webgpu import native, shader
from tilewright.runtime.webgpu.adapters import adapters, describe
from tilewright.runtime.webgpu.faults import FaultFlags, Flag
from tilewright.runtime.webgpu.launch import launch
from tilewright.runtime.webgpu.matrix import Matrix
from tilewright.runtime.webgpu.native import api, implementation
from tilewright.runtime.webgpu.transfer import MappedStaging, Transfers
from tilewright.spec import format_bytes

_CACHED_BIND_GROUPS = 8192
_CACHED_PARAMS = 1024
_STORAGE = api.BufferUsage.STORAGE | api.BufferUsage.COPY_SRC | api.BufferUsage.COPY_DST
_STAGING = api.BufferUsage.MAP_READ | api.BufferUsage.COPY_DST


class Traits(NamedTuple):
    """What a launch rule may know about an adapter."""

    subgroups: bool
    float_atomics: bool
    float16: bool
    byte_dots: bool  # whether a dot product of four bytes is likely one instruction
    binding_bytes: int  # a power of two
    binding_count: int
    grid_limit: int
    thread_limit: int
    shared_bytes: int
    is_gpu: bool
    immediate_bytes: int
    matrix: Matrix | None  # if it has tensor cores


@launch_rule("webgpu.device")
def _traits(index: int) -> Traits:
    adapter = adapters()[index]
    limits = adapter.limits
    largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31)
    threads = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
    return Traits(
        subgroups=implementation.SUBGROUPS in adapter.features,
        float_atomics=implementation.FLOAT_ATOMICS in adapter.features,
        float16="shader-f16" in adapter.features,
        byte_dots=adapter.info["backend_type"] == "Vulkan",
        binding_bytes=1 << (largest.bit_length() - 1),
        binding_count=limits["max-storage-buffers-per-shader-stage"],
        grid_limit=limits["max-compute-workgroups-per-dimension"],
        # Metal lowers each pipeline's limit by its use of registers, and skips a larger dispatch with no error.
        thread_limit=min(threads, 256) if adapter.info["backend_type"] == "Metal" else threads,
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        is_gpu=describe(index).is_gpu,
        immediate_bytes=limits["max-immediate-size"],
        matrix=implementation.matrix(adapter),
    )


class WebGPUDevice(QueuedDevice):
    api = "WebGPU"
    shader_suffix = ".wgsl"
    convert_shader = shader.INCLUDE / "convert.wgsl"
    launch = staticmethod(launch)
    launches_per_submit = 128

    def __init__(self, index: int) -> None:
        super().__init__()
        self.gpu = implementation.request_device(adapters()[index])
        self.info = describe(index)
        self.traits = functools.partial(_traits, index)
        self._has_dropped, self._waiting_flops = False, 0
        self.faults = FaultFlags(self.gpu, self._create_buffer, self.submit, self._lock)
        self._transfers = Transfers(self, functools.partial(self._create_buffer, usage=_STAGING))
        self._pipelines: dict[Variant, shader.Pipeline] = {}
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self._params: dict[bytes, Any] = {}

    def upload(self, host: np.ndarray) -> Array:
        with self._lock:
            array = self.empty(host.shape, host.dtype.name)
            self._transfers.write(array, host)
        return array

    def write(self, host: np.ndarray, dst: Array) -> None:
        with self._lock:
            self._transfers.write(dst, host)

    def staging(self, size: int) -> MappedStaging:
        return MappedStaging(self, self._create_buffer(size, api.BufferUsage.MAP_WRITE | api.BufferUsage.COPY_SRC))

    def start_read(self, x: Array) -> Callable[[], np.ndarray]:
        refuse_while_recording("read an array")
        with self._lock:
            return self._transfers.start_read(x)

    def synchronize(self) -> None:
        with self._lock:
            self._transfers.finish_all()

    def dispatch(
        self,
        variant: Variant,
        buffers: list[Any],
        values: list[Any],
        grid: tuple[int, int, int],
        allocations: list[Allocation],
    ) -> None:
        with self._lock:
            built = self._pipelines.get(variant)
            if built is None:
                built = self._pipelines[variant] = shader.build(self.gpu, variant)
            flag = self._fault_flag() if variant.fault else None
            if flag:
                buffers = [*buffers, flag.buffer]
            params = built.params.pack(*values)
            if built.has_uniform:
                buffers, params = [*buffers, self._uniform(params)], b""
            dispatch = native.Dispatch(built.pipeline, self._bind_group(built.layout, buffers), params, grid)
            self._add_dispatch(dispatch, allocations, flag)

    def has_tensor_cores(self) -> bool:
        return self.info.is_gpu and self.traits().matrix is not None

    def count_work(self, flops: int, most_at_once: int) -> None:
        """Submits much work early, so that the GPU runs it while the host queues more, and no submission is long."""
        self._waiting_flops += flops
        if flops and 4 * self._waiting_flops >= most_at_once:
            self.flush()

    def submit(self, transfers: Sequence[native.Transfer] = ()) -> int:
        with self._lock:
            dispatches, self._waiting, self._waiting_flops = self._waiting, [], 0
            return native.submit(self.gpu, dispatches, transfers)

    def wait(self) -> None:
        implementation.wait(self.gpu, self.submit())

    def release_idle(self) -> None:
        with self._lock:
            super().release_idle()
            self._reclaim()

    def _fault_flag(self) -> Flag:
        """That of the recording under way, or else this thread's."""
        holder = self._thread.recording or self._thread
        if holder.fault_flag is None:
            holder.fault_flag = self.faults.new()
        return holder.fault_flag

    def _uniform(self, params: bytes) -> Any:
        """A buffer that is never written again, so that waiting and recorded launches may share it."""
        if params not in self._params:
            if len(self._params) >= _CACHED_PARAMS:
                self._params.clear()
            buffer = self._create_buffer(size_class(len(params)), api.BufferUsage.UNIFORM | api.BufferUsage.COPY_DST)
            self.gpu.queue.write_buffer(buffer, 0, params)
            self._params[params] = buffer
        return self._params[params]

    def _bind_group(self, layout: Any, buffers: list[Any]) -> Any:
        key = (layout, *buffers)
        if key not in self._bind_groups:
            if len(self._bind_groups) >= _CACHED_BIND_GROUPS:
                self._bind_groups.clear()
            entries = [{"binding": slot, "resource": {"buffer": each}} for slot, each in enumerate(buffers) if each]
            self._bind_groups[key] = self.gpu.create_bind_group(layout=layout, entries=entries)
        return self._bind_groups[key]

    def _segment_bytes(self, size: int) -> int:
        return self.traits().binding_bytes

    def _create_buffer(self, size: int, usage: int = _STORAGE) -> Any:
        try:
            # Dawn hands an error to whichever thread calls it next.
            with self._lock:
                self._reclaim()
                return implementation.create_buffer(self.gpu, size, usage)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self.info.name} is out of memory: {format_bytes(size)} does not fit") from error

    def _before_freeing(self) -> None:
        # The driver frees a buffer only when no bind group and no queued work refers to it.
        self._bind_groups.clear()
        self.wait()
        self._has_dropped = True

    def _reclaim(self) -> None:
        if self._has_dropped:
            self._has_dropped = False
            implementation.reclaim(self.gpu)


opened: dict[int, WebGPUDevice] = {}
_opening = threading.Lock()


def open_device(index: int) -> WebGPUDevice:
    with _opening:
        if index not in opened:
            opened[index] = WebGPUDevice(index)
        return opened[index]
