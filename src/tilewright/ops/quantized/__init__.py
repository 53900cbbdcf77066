"""Weights that stay packed on the device. `linear`, `gather_rows` and the experts send such a weight here."""

from types import ModuleType

from tilewright.errors import UnsupportedError
from tilewright.ops.quantized import reference
from tilewright.ops.quantized.weight import Quantized, stored
from tilewright.runtime.registry import backend_of
from tilewright.spec import FLOATS, Tensor, dtype_name

__all__: list[str] = []

quantize = None  # placeholder


def dequantize(weight: Quantized, dtype: object = None) -> Tensor:
    name = weight.dtype if dtype is None else dtype_name(dtype)
    if name not in FLOATS:
        raise TypeError(f"dequantize: dtype must be a float dtype, got {name}")
    return kernels(backend_of(stored(weight))).expand(weight, name)


def kernels(backend: str) -> ModuleType:
    """Each has `expand`. Those with kernels add the dense families' `multiply`, `gather`, `multiply_groups` and `mix`."""
    if backend == "triton":
        import tilewright.ops.quantized.autograd as autograd

        return autograd
    if backend == "webgpu":
        import tilewright.ops.quantized.webgpu as webgpu

        return webgpu
    if backend == "vulkan":
        raise UnsupportedError("the 'vulkan' device takes no quantised weights; 'webgpu' and 'cuda' do")
    return reference
