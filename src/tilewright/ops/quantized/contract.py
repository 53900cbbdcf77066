"""What `quantize` accepts."""

from tilewright.errors import UnsupportedError
from tilewright.ops._common.operands import require_floats
from tilewright.quant.encoding import fitting_format
from tilewright.quant.formats import GROUP, Format
from tilewright.quant.weight import Quantized
from tilewright.runtime.registry import backend_of
from tilewright.spec import Tensor


def check_quantize(weight: Tensor, name: str) -> Format:
    """Returns the format that the weight will have."""
    if isinstance(weight, Quantized):
        raise TypeError(f"quantize: the weight is {weight.format} already; pass its dequantize() to change that")
    require_backend(backend_of(weight))
    require_floats("quantize", weight=weight)
    if weight.ndim not in (2, 3):
        raise ValueError(f"quantize: weight must have shape (out, in) or (experts, out, in), got {tuple(weight.shape)}")
    format = fitting_format(name, weight.shape[-1])
    if format is None:
        raise ValueError(
            f"quantize: no format fits a width of {weight.shape[-1]}, which is not a positive multiple of {GROUP}"
        )
    return format


def require_backend(backend: str) -> None:
    if backend == "vulkan":
        raise UnsupportedError("the 'vulkan' device takes no quantised weights; 'webgpu' and 'cuda' do")
