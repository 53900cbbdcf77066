"""What `copy`, `add`, `scaled` and `take_columns` accept."""

from tilewright.ops._common.operands import (
    require_floats,
    require_indices,
    require_number,
    require_same_dtype,
    require_shape,
)
from tilewright.spec import FP8, INTEGERS, Tensor, dtype_of


def check_copy(src: Tensor, dst: Tensor) -> None:
    require_shape("copy", src.shape, dst=dst)
    if dtype_of(src) in (*INTEGERS, FP8):
        require_same_dtype("copy", src=src, dst=dst)
    else:
        require_floats("copy", src=src, dst=dst)


def check_add(a: Tensor, b: Tensor) -> None:
    if b.ndim > a.ndim or a.shape[a.ndim - b.ndim :] != b.shape:
        raise ValueError(f"add: b's shape must be a's or the end of it, got {tuple(a.shape)} and {tuple(b.shape)}")
    if dtype_of(a) in INTEGERS:
        require_indices("add", b=b)
    else:
        require_floats("add", a=a, b=b)


def check_scaled(x: Tensor, factor: float) -> None:
    require_floats("scaled", x=x)
    require_number("scaled", "factor", factor)


def check_take_columns(x: Tensor, order: Tensor) -> None:
    require_floats("take_columns", x=x)
    require_indices("take_columns", order=order)
    require_shape("take_columns", x.shape[-1:], order=order)
