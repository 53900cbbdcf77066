"""The WebGPU adapters of this machine, best first."""

from typing import Any

from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.once import once
from tilewright.runtime.webgpu.native import implementation

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_APIS = ("Vulkan", "Metal", "D3D12")
_IDENTITY = ("device", "architecture", "vendor_id", "device_id", "adapter_type", "backend_type")


@once
def adapters() -> list[Any]:
    # OpenGL adapters are the same GPUs again, with fewer features.
    usable = [each for each in implementation.enumerate_adapters() if each.info["backend_type"] in _APIS]
    return sorted(usable, key=_rank)


def describe(index: int) -> DeviceInfo:
    info = adapters()[index].info
    is_gpu = info["adapter_type"] != "CPU"
    matrix = implementation.matrix(adapters()[index])
    cores = (
        f"{matrix.m}×{matrix.n}×{matrix.k} tensor cores"
        if matrix
        else f"no tensor cores: {implementation.NO_TENSOR_CORES}"
    )
    how = f"{implementation.NAME} on {info['backend_type']}{'' if is_gpu else ', software'}, {cores}"
    return DeviceInfo(f"webgpu:{index}", "webgpu", f"{info['device']} ({how})", is_gpu)


def details(index: int) -> dict[str, Any]:
    """What a bug report needs."""
    adapter = adapters()[index]
    return {
        "implementation": implementation.NAME,
        "adapter": {key: adapter.info[key] for key in _IDENTITY},
        "driver": {"name": adapter.info["vendor"], "version": adapter.info["description"]},
        "limits": adapter.limits,
        "features": sorted(adapter.features),
    }


def _rank(adapter: Any) -> tuple[int, int]:
    kind = adapter.info["adapter_type"]
    return _KINDS.index(kind if kind in _KINDS else "Unknown"), _APIS.index(adapter.info["backend_type"])
