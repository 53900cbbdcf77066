"""Finds devices, and turns a name or an array into the device that it means."""

import ctypes
import os
import re
import sys
from importlib.util import find_spec

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.runtime.cpu.device import CPUDevice
from tilewright.runtime.device import Device, DeviceInfo
from tilewright.runtime.shader.array import Array
from tilewright.spec import Tensor

_HOST = CPUDevice()
_INSTALL_TORCH = "pip install 'tilewright[torch]'"
# On Linux itself, and under WSL.
_ROCM_DEVICES = ("/dev/kfd", "/dev/dxg")


def devices() -> list[DeviceInfo]:
    """Every usable device, best first: CUDA, hardware WebGPU and Vulkan adapters, the CPU, then those for tests."""
    adapters = [*_webgpu_adapters(), *_vulkan_adapters()]
    return [
        *_cuda_devices(),
        *(adapter for adapter in adapters if adapter.is_gpu),
        _HOST.info,
        *(adapter for adapter in adapters if not adapter.is_gpu),
        *([_INTERPRETER] if interpreting() and _has_triton() else []),
    ]


def get_device(name: object = None) -> Device:
    """Open a device. None means $TILEWRIGHT_DEVICE, or else the best one."""
    if isinstance(name, Device):
        return name
    if name is None:
        name = os.environ.get("TILEWRIGHT_DEVICE") or _best_name()
    match = re.fullmatch(r"(cuda|webgpu|vulkan)(?::(\d+))?|cpu|interpreter", str(name))
    if match is None:
        raise ValueError(f"unknown device {str(name)!r}; this machine has {_names()}")
    kind, index = match[1] or match[0], None if match[2] is None else int(match[2])
    if kind == "cpu":
        return _HOST
    if kind == "interpreter":
        return _open_interpreter()
    if kind == "cuda":
        return _open_cuda(index)
    if kind == "webgpu":
        return _open_webgpu(index or 0)
    return _open_vulkan(index or 0)


def device_of(x: Tensor) -> Device:
    backend_of(x)
    if isinstance(x, Array):
        return x.owner
    if isinstance(x, np.ndarray | np.generic):
        return _HOST
    from tilewright.runtime.torch import torch_device

    return torch_device(x.device)


def backend_of(x: Tensor) -> str:
    """Which kernels an op on `x` runs: "triton", "webgpu", "vulkan", "cpu" or "reference"."""
    # Attributes, not isinstance: torch may be absent, and torch.compile traces this function.
    if hasattr(x, "is_cuda"):
        return "triton" if x.is_cuda or (x.is_cpu and interpreting()) else "reference"
    if isinstance(x, Array):
        return x.owner.info.backend
    if isinstance(x, np.ndarray | np.generic):
        return "cpu"
    raise TypeError(f"expected a NumPy array, a torch tensor or a tw.Array, got {type(x).__name__}; see tw.asarray")


def opened_devices() -> list[Device]:
    """The devices that may have work in flight. Opens none."""
    found: list[Device] = []
    for backend in ("webgpu", "vulkan"):
        if module := sys.modules.get(f"tilewright.runtime.{backend}.device"):
            found += module.opened.values()
    if torch := sys.modules.get("torch"):
        from tilewright.runtime.torch import torch_device

        found.append(torch_device(torch.device("cpu")))
        if torch.cuda.is_initialized():
            used = (index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index))
            found += (torch_device(torch.device("cuda", index)) for index in used)
    return found


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


_INTERPRETER = DeviceInfo("interpreter", "triton", "Triton's interpreter, for tests", is_gpu=False)


def _names() -> str:
    return ", ".join(info.name for info in devices())


def _best_name() -> str:
    if _may_have_cuda() and _cuda_devices():
        return "cuda"
    return next((adapter.name for adapter in _webgpu_adapters() if adapter.is_gpu), "cpu")


def _may_have_cuda() -> bool:
    """False where there is surely no driver, which is known seconds sooner than torch could be imported to ask."""
    if "torch" in sys.modules or sys.platform != "linux" or any(map(os.path.exists, _ROCM_DEVICES)):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _has_triton() -> bool:
    return find_spec("torch") is not None and find_spec("triton") is not None


def _cuda_devices() -> list[DeviceInfo]:
    if not _has_triton():
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [DeviceInfo(f"cuda:{index}", "triton", torch.cuda.get_device_name(index), True) for index in range(count)]


def _webgpu_adapters() -> list[DeviceInfo]:
    from tilewright.runtime.webgpu.adapters import adapters, describe

    return [describe(index) for index in range(len(adapters()))]


def _vulkan_adapters() -> list[DeviceInfo]:
    if find_spec("slangpy") is None:
        return []
    from tilewright.runtime.vulkan.adapters import adapters, describe

    return [describe(index) for index, adapter in enumerate(adapters()) if adapter.tiles]


def _open_cuda(index: int | None) -> Device:
    if not _has_triton():
        raise UnsupportedError(f"the 'cuda' device needs torch and Triton: {_INSTALL_TORCH}")
    import torch

    from tilewright.runtime.torch import torch_device

    if not torch.cuda.is_available() or (index or 0) >= torch.cuda.device_count():
        raise UnsupportedError(f"torch finds no device 'cuda:{index or 0}'; this machine has {_names()}")
    return torch_device(torch.device("cuda", torch.cuda.current_device() if index is None else index))


def _open_webgpu(index: int) -> Device:
    from tilewright.runtime.webgpu.adapters import adapters
    from tilewright.runtime.webgpu.device import open_device

    if index >= len(adapters()):
        raise UnsupportedError(f"no Vulkan, Metal or D3D12 driver gives 'webgpu:{index}'; this machine has {_names()}")
    return open_device(index)


def _open_vulkan(index: int) -> Device:
    if find_spec("slangpy") is None:
        raise UnsupportedError("the 'vulkan' device needs slangpy: pip install 'tilewright[vulkan]'")
    from tilewright.runtime.vulkan.adapters import adapters

    if index >= len(adapters()):
        raise UnsupportedError(f"no Vulkan driver gives 'vulkan:{index}'; this machine has {_names()}")
    if not adapters()[index].tiles:
        raise UnsupportedError(
            f"{adapters()[index].name} has no float16 cooperative matrices, which the 'vulkan' device needs; "
            "'webgpu' runs without them"
        )
    from tilewright.runtime.vulkan.device import open_device

    return open_device(index)


def _open_interpreter() -> Device:
    if not (interpreting() and _has_triton()):
        raise UnsupportedError(f"the 'interpreter' device needs TRITON_INTERPRET=1 and Triton: {_INSTALL_TORCH}")
    import torch

    from tilewright.runtime.torch import torch_device

    device = torch_device(torch.device("cpu"))
    device.info = _INTERPRETER
    return device
