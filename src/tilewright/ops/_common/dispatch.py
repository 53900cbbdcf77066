"""Which module runs a family's ops on each back end. Each is imported on first use, so none needs another's imports."""

import importlib
import sys
from types import ModuleType

from tilewright.errors import UnsupportedError

_TRITON = {"triton": "triton.binding"}
_WEBGPU = {"webgpu": "shaders.webgpu"}
_VULKAN = {"vulkan": "shaders.vulkan"}
_CPU, _PLAIN_ON_CPU = {"cpu": "cpu"}, {"cpu": "reference"}
_SHARED_LAUNCHER = {"webgpu": "shaders.launch", "vulkan": "shaders.launch"}

# Every family also runs its `reference`.
_MODULES = {
    "activation": _TRITON | _WEBGPU | _CPU,
    "attention": _TRITON | _WEBGPU | _CPU,
    "convolution": _TRITON | _WEBGPU | _CPU,
    "cross_entropy": _TRITON | _PLAIN_ON_CPU,
    "decoding": _TRITON | _WEBGPU | _CPU,
    "elementwise": _TRITON | _SHARED_LAUNCHER | _CPU,
    "encoding": _TRITON | _SHARED_LAUNCHER | _PLAIN_ON_CPU,
    "exchange": _TRITON | _PLAIN_ON_CPU,
    "field_training": _TRITON | _SHARED_LAUNCHER | _PLAIN_ON_CPU,
    "latent": _TRITON | _WEBGPU | _CPU,
    "linear": _TRITON | _WEBGPU | _VULKAN | {"cpu": "cpu.epilogue"},
    "lora": _TRITON | _WEBGPU | _CPU,
    "mixers": _TRITON | _WEBGPU | _CPU,
    "mlp": _TRITON | _WEBGPU | _VULKAN | _PLAIN_ON_CPU,
    "moe": _TRITON | _WEBGPU | _CPU,
    "norm": _TRITON | _WEBGPU | _CPU,
    "rope": _TRITON | _WEBGPU | _CPU,
    "rows": _TRITON | _WEBGPU | _CPU,
    "sampling": _TRITON | _WEBGPU | _CPU,
    "scan": _TRITON | _WEBGPU | _CPU,
    "sparse_optimizer": _TRITON | _PLAIN_ON_CPU,
}
_THIS = sys.modules[__name__]


def kernels(family: str, backend: str) -> ModuleType:
    if backend != "reference" and backend not in _MODULES[family]:
        raise UnsupportedError(
            f"{family} has no {backend} kernel; it takes torch tensors, and NumPy arrays such as tw.to_numpy gives"
        )
    # torch.compile cannot trace importlib, but it does look up a module's attributes.
    return getattr(_THIS, f"{family}_on_{backend}")


def __getattr__(name: str) -> ModuleType:
    family, _, backend = name.partition("_on_")
    if family not in _MODULES:
        raise AttributeError(name)
    path = backend if backend == "reference" else _MODULES[family][backend]
    module = globals()[name] = importlib.import_module(f"tilewright.ops.{family}.{path}")
    return module
