"""WebGPU adapters that are not here, as the traits that launches see."""

from contextlib import contextmanager

from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced

_ANY = {"float_atomics": False, "immediate_bytes": 64}
# WebGPU's minimum limits. No kernel asks for more than its 256 threads on any adapter.
LEAST_GPU = _ANY | {"is_gpu": True, "shared_bytes": 16 << 10, "binding_count": 8, "binding_bytes": 128 << 20}
LARGE_GPU = _ANY | {"is_gpu": True, "shared_bytes": 48 << 10, "binding_count": 64}
SOFTWARE = _ANY | {"is_gpu": False, "shared_bytes": 32 << 10, "binding_count": 64}


@contextmanager
def pretending(adapter):
    with forced({f"webgpu.device.{name}": value for name, value in adapter.items()}):
        get_device("webgpu").traits()
        yield
