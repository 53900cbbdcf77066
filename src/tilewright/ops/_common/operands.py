"""Checks that contracts share. torch.compile traces these, so they are plain functions with no caches."""

import math
from numbers import Integral, Real

from tilewright.errors import UnsupportedError
from tilewright.runtime.cpu.recording import is_recording
from tilewright.runtime.recording import recordings, require_recorded
from tilewright.runtime.registry import backend_of, device_of
from tilewright.spec import FLOATS, INTEGERS, Shape, Tensor, dtype_name, dtype_of

# The "vulkan" device is there for its tensor cores, so it has only what a neural field needs.
VULKAN_OPS = (
    "mlp", "mlp_backward", "linear", "copy", "add", "scaled",
    "encode", "encode_backward", "field_loss", "loss_scale_for", "adam_step",
)  # fmt: skip


def common_backend(op: str, first: Tensor, *others: Tensor, optional: tuple[Tensor | None, ...] = ()) -> str:
    """The back end that an op's operands choose. They must be arrays of one device; an `optional` one may be None."""
    backend = backend_of(first)
    device = first.device
    for other in (*others, *[x for x in optional if x is not None]):
        if type(other) is type(first) and other.device == device:
            continue
        if backend_of(other) != backend or _place(other) != _place(first):
            raise ValueError(f"{op}: the operands are on different devices, {_place(first)} and {_place(other)}")
    if backend == "vulkan" and op not in VULKAN_OPS:
        raise UnsupportedError(f"{op}: the 'vulkan' device runs mlp, linear and Field; 'webgpu' has the other ops")
    if recordings and not is_compiling(first):
        require_recorded(op, device_of(first))
    if backend == "cpu" and any(x is not None and x.dtype == "float64" for x in (first, *others, *optional)):
        # Kernels compute in float32.
        if is_recording():
            raise UnsupportedError(f"{op}: float64 runs on the reference, which a model's recorded step cannot repeat")
        return "reference"
    return backend


def is_compiling(x: Tensor) -> bool:
    if not hasattr(x, "is_cuda"):
        return False
    import torch

    return torch.compiler.is_compiling()


def _place(x: Tensor) -> str:
    return f"torch's {x.device}" if hasattr(x, "is_cuda") else str(x.device)


def require_floats(op: str, **operands: Tensor | None) -> None:
    for name, x in operands.items():
        if x is not None and dtype_of(x) not in FLOATS:
            raise TypeError(f"{op}: {name} must be float32, float16 or bfloat16, got {dtype_of(x)}")


def require_indices(op: str, **operands: Tensor | None) -> None:
    for name, x in operands.items():
        if x is not None and dtype_of(x) not in INTEGERS:
            raise TypeError(f"{op}: {name} must be int32 or int64, got {dtype_of(x)}")


def require_dtype(op: str, dtype: str, **operands: Tensor | None) -> None:
    """float64 passes for float32, since the checker gives the reference that."""
    allowed = (dtype, "float64") if dtype == "float32" else (dtype,)
    for name, x in operands.items():
        if x is not None and dtype_of(x) not in allowed:
            raise TypeError(f"{op}: {name} must be {dtype}, got {dtype_of(x)}")


def result_dtype(op: str, out_dtype: object, like: Tensor) -> str:
    """The name of `out_dtype`, or if that is None, of `like`'s dtype."""
    dtype = dtype_of(like) if out_dtype is None else dtype_name(out_dtype)
    if dtype not in FLOATS:
        raise TypeError(f"{op}: out_dtype must be a float dtype, got {dtype}")
    return dtype


def require_same_dtype(op: str, **operands: Tensor) -> None:
    if any(x.dtype != y.dtype for x in operands.values() for y in operands.values()):
        found = ", ".join(f"{name} is {dtype_of(x)}" for name, x in operands.items())
        raise TypeError(f"{op}: {' and '.join(operands)} must have one dtype, but {found}")


def require_shape(op: str, expected: Shape, **operands: Tensor | None) -> None:
    for name, x in operands.items():
        if x is not None and x.shape != expected:
            raise ValueError(f"{op}: {name} must have shape {tuple(expected)}, got {tuple(x.shape)}")


def require_axes(op: str, axes: str, **operands: Tensor) -> None:
    """`axes` names them, as in "batch, length". A leading "..." allows any number of further axes."""
    count = len(axes.split(",")) - ("..." in axes)
    for name, x in operands.items():
        if x.ndim < count or (x.ndim > count and "..." not in axes):
            raise ValueError(f"{op}: {name} must have shape ({axes}), got {tuple(x.shape)}")


def require_number(op: str, name: str, value: object, *, least: float = -math.inf, most: float = math.inf) -> None:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    number: float = value  # type: ignore[assignment]
    if not (least <= number <= most and -math.inf < number < math.inf):
        bounds = [
            f"{word} {bound:g}" for word, bound in (("at least", least), ("at most", most)) if abs(bound) < math.inf
        ]
        raise ValueError(f"{op}: {name} must be {' and '.join(['finite', *bounds])}, got {value}")


def require_count(op: str, name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{op}: {name} must be an integer, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{op}: {name} must be at least {least}, got {value}")


def refuse_float64(op: str, *operands: Tensor | None) -> None:
    """For Triton launchers: their kernels compute in float32, which would silently lose a float64's digits."""
    for x in operands:
        if x is not None and x.dtype.itemsize == 8 and x.dtype.is_floating_point:
            raise UnsupportedError(f"{op}: the Triton kernels take no float64; use float32, or tw.reference.{op}")


def autocast(*operands: Tensor) -> tuple[Tensor, ...]:
    """The operands of a matmul, in torch's autocast dtype where that is on. float64 stays, as in torch."""
    if not hasattr(operands[0], "is_cuda"):
        return operands
    import torch

    kind = operands[0].device.type
    if not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    narrows = [hasattr(x, "is_cuda") and dtype_of(x) in FLOATS and x.dtype.itemsize < 8 for x in operands]
    return tuple(x.to(dtype) if narrow else x for x, narrow in zip(operands, narrows, strict=True))
