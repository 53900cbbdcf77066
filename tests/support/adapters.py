"""WebGPU adapters that are not here, as the traits that launches see."""

from contextlib import contextmanager
from unittest import mock

from tilewright.check.runner import Call
from tilewright.ops._common import catalog
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.runtime.webgpu.matrix import Matrix

_ANY = {"float_atomics": False, "immediate_bytes": 64, "matrix": None, "float16": True, "thread_limit": 1024}
# WebGPU's minimum limits.
LEAST_GPU = _ANY | {
    "float16": False,
    "is_gpu": True,
    "shared_bytes": 16 << 10,
    "thread_limit": 256,
    "binding_count": 8,
    "binding_bytes": 128 << 20,
}
LARGE_GPU = _ANY | {"is_gpu": True, "shared_bytes": 48 << 10, "binding_count": 64}
SOFTWARE = _ANY | {"is_gpu": False, "shared_bytes": 32 << 10, "binding_count": 64}
# With tensor cores.
NVIDIA = LARGE_GPU | {"matrix": Matrix(16, 16, 16, 32, True)}
AMD = LARGE_GPU | {"matrix": Matrix(16, 16, 16, 64, False), "shared_bytes": 64 << 10}
# Dawn offers these tiles on Metal with no float32 sums yet, so they stand for any GPU with 32 KiB.
APPLE = LARGE_GPU | {
    "matrix": Matrix(8, 8, 8, 32, False),
    "shared_bytes": 32 << 10,
    "binding_count": 10,
    "byte_dots": False,
    "thread_limit": 256,
}
LEAST_WITH_FLOAT16 = LEAST_GPU | {"float16": True}
INTEL = LEAST_WITH_FLOAT16 | {"matrix": Matrix(8, 16, 16, 16, True)}
LAVAPIPE = SOFTWARE | {"matrix": Matrix(8, 8, 8, 8, True)}


@contextmanager
def pretending(adapter):
    with forced({f"webgpu.device.{name}": value for name, value in adapter.items()}):
        get_device("webgpu").traits()
        yield


def launches(case, adapters):
    """Each adapter, with the shader variants that the case launches on it. None is compiled."""
    device, launched = get_device("webgpu"), []
    own = {key: value for key, value in case.force.items() if key.startswith("webgpu.")}
    with mock.patch.object(device, "dispatch", lambda variant, *_: launched.append(variant)):
        # Arrays are spread over bindings as they are made.
        with forced({key: value for key, value in own.items() if key.endswith("binding_bytes")}):
            device.traits()
            arguments = Call(case, device, with_gradients=False).arguments
        for adapter in adapters:
            with pretending(adapter), forced(own):
                catalog.find_op(case.op)(**arguments)
            yield adapter, list(launched)
            launched.clear()


def uses_tensor_cores(variant):
    return dict(variant.constants).get("MATRIX") is not None
