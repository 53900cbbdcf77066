"""Devices whose arrays are torch tensors: CUDA and ROCm, Triton's interpreter, and any that runs the reference."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np
import torch

from tilewright.errors import OutOfMemoryError, is_out_of_memory
from tilewright.runtime import graphs
from tilewright.runtime.cpu.device import CPUDevice, replay_by_calling
from tilewright.runtime.device import Device, DeviceInfo, Outputs, Progress, Staging
from tilewright.runtime.fast_path import private
from tilewright.runtime.once import once
from tilewright.runtime.torch_faults import FaultFlags, calling_thread
from tilewright.spec import FP8, NUMPY_DTYPES, Shape


class TorchDevice(Device):
    """Tensors off CUDA, whose work is done when a call returns."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self.info = DeviceInfo(str(place), "reference", f"torch {torch.__version__}", is_gpu=place.type != "cpu")
        self.faults = FaultFlags(place)

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        with self._allocating(shape):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=self.place)

    def zeros(self, shape: Shape, dtype: str) -> torch.Tensor:
        with self._allocating(shape):
            return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.place)

    def upload(self, host: np.ndarray) -> torch.Tensor:
        host = np.require(host, requirements=("C", "W"))
        if any(stride < 0 for stride in host.strides):
            host = host.copy()
        with self._allocating(host.shape):
            if host.dtype == NUMPY_DTYPES["bfloat16"]:
                return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16).to(self.place, copy=True)
            if host.dtype == NUMPY_DTYPES[FP8]:
                return torch.from_numpy(host.view(np.uint8)).view(torch.float8_e4m3fn).to(self.place, copy=True)
            return torch.from_numpy(host).to(self.place, copy=True)

    @contextmanager
    def _allocating(self, shape: Shape) -> Iterator[None]:
        try:
            # An array made in inference mode could never be written outside it, and caches outlive such blocks.
            with torch.inference_mode(False):
                yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemoryError(
                f"{self.info.name} is out of memory: an array of shape {shape} does not fit"
            ) from None

    def start_read(self, x: torch.Tensor) -> Callable[[], np.ndarray]:
        snapshot = x.detach().to("cpu", copy=True)

        def finish() -> np.ndarray:
            self.faults.raise_if_set()
            return _as_numpy(snapshot)

        return finish

    def synchronize(self) -> None:
        self.faults.raise_if_set()

    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        return torch.inference_mode(torch.is_inference_mode_enabled())(replay_by_calling(step))

    def without_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.place.type, enabled=False)

    def free_bytes(self) -> int | None:
        return CPUDevice().free_bytes() if self.place.type == "cpu" else None


class _PinnedStaging(Staging):
    def __init__(self, place: torch.device, size: int) -> None:
        self._place, self._sent = place, torch.cuda.Event()
        self._pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def open(self) -> np.ndarray:
        self._sent.synchronize()
        return self._pinned.numpy()

    def send(self, dst: torch.Tensor) -> None:
        dst.view(torch.uint8).copy_(self._pinned[: dst.nbytes], non_blocking=True)
        self._sent.record(torch.cuda.current_stream(self._place))


class CudaDevice(TorchDevice):
    _PINNED_READ_BYTES, _INLINE_BYTES = 1 << 20, 16 << 10

    def __init__(self, place: torch.device) -> None:
        super().__init__(place)
        self.info = DeviceInfo(str(place), "triton", torch.cuda.get_device_name(place), is_gpu=True)

    def has_tensor_cores(self) -> bool:
        return True

    def start_read(self, x: torch.Tensor) -> Callable[[], np.ndarray]:
        # torch keeps pinned memory until `release_idle`, so only small reads use it.
        if x.nbytes > self._PINNED_READ_BYTES:
            return super().start_read(x)
        snapshot = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
        snapshot.copy_(x.detach(), non_blocking=True)
        copied = torch.cuda.current_stream(self.place).record_event()

        def finish() -> np.ndarray:
            copied.synchronize()
            self.faults.raise_if_set()
            return _as_numpy(snapshot).copy()

        return finish

    def synchronize(self) -> None:
        with graphs.capturing:
            torch.cuda.synchronize(self.place)
        self.faults.raise_if_set()

    def record(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        with torch.cuda.device(self.place):
            if torch.cuda.is_current_stream_capturing():
                raise ValueError("tw.record cannot be called inside a recording")
            # The one real run, which also compiles the kernels.
            step()
            with self.faults.recording(step) as flag:
                graph, outputs = graphs.capture(step, self.place)

        # `step` holds the inputs, whose memory the graph goes on using.
        def replay(_inputs: object = step) -> Outputs:
            flag.owner = calling_thread()
            graph.replay()
            return outputs

        return replay

    def write(self, host: np.ndarray, dst: torch.Tensor) -> None:
        # CUDA puts so few bytes in the queue itself, which is quicker than pinning them.
        source = torch.from_numpy(host)
        dst.copy_(source if host.nbytes <= self._INLINE_BYTES else source.pin_memory(), non_blocking=True)

    def staging(self, size: int) -> Staging:
        return _PinnedStaging(self.place, size)

    @contextmanager
    def compiling(self, work: Callable[[], object], progress: Progress | None = None) -> Iterator[None]:
        from tilewright.runtime.triton.compiling import compiling

        with torch.cuda.device(self.place), compiling(work, progress):
            yield

    def this_stream(self) -> Callable[[], AbstractContextManager[object]]:
        return partial(torch.cuda.stream, torch.cuda.current_stream(self.place))

    def release_idle(self) -> None:
        with graphs.capturing:
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.empty_cache()
                private.release_pinned()

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return torch.cuda.mem_get_info(self.place)[0] + cached


@once
def torch_device(place: torch.device) -> TorchDevice:
    return CudaDevice(place) if place.type == "cuda" else TorchDevice(place)


def _as_numpy(x: torch.Tensor) -> np.ndarray:
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(NUMPY_DTYPES["bfloat16"])
    if x.dtype == torch.float8_e4m3fn:
        return x.view(torch.uint8).numpy().view(NUMPY_DTYPES[FP8])
    return x.numpy()
