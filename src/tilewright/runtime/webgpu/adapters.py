"""The WebGPU adapters of this machine, best first."""

from typing import Any

from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.once import once
from tilewright.runtime.webgpu import native

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_APIS = ("Vulkan", "Metal", "D3D12")


@once
def adapters() -> list[Any]:
    # OpenGL adapters are the same GPUs again, with fewer features.
    usable = [
        adapter
        for adapter in native.enumerate_adapters()
        if adapter.info["backend_type"] in _APIS and "immediates" in adapter.features
    ]
    return sorted(usable, key=_rank)


def describe(index: int) -> DeviceInfo:
    info = adapters()[index].info
    is_gpu = info["adapter_type"] != "CPU"
    description = f"{info['device']} ({info['backend_type']}{'' if is_gpu else ', software'})"
    return DeviceInfo(f"webgpu:{index}", "webgpu", description, is_gpu)


def _rank(adapter: Any) -> tuple[int, int]:
    kind = adapter.info["adapter_type"]
    return _KINDS.index(kind if kind in _KINDS else "Unknown"), _APIS.index(adapter.info["backend_type"])
