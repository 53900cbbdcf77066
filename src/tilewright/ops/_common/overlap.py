"""Refuses an in-place op whose result would depend on the order in which threads run."""

from itertools import pairwise
from typing import Any

from tilewright.ops._common.operands import is_compiling
from tilewright.runtime.fast_path import current_trace
from tilewright.runtime.shader.array import Array
from tilewright.spec import Tensor


def require_separate(op: str, written: dict[str, Tensor], read: dict[str, Tensor | None]) -> None:
    """No written array may share an element with itself, with another, or with one that is read.

    This reads addresses, which torch.compile cannot trace, so call it in the back end's launcher.
    """
    if any(is_compiling(target) for target in written.values()):
        return
    _tell_trace(list(written.values()), [x for x in read.values() if x is not None])
    present = {name: x for name, x in (written | read).items() if x is not None and 0 not in x.shape}
    if _are_plainly_apart(list(present.values())):
        return
    extents = {name: _extent(x) for name, x in present.items()}
    for name, target in written.items():
        if _repeats_elements(target):
            raise ValueError(f"{op}: {name} is written, so it cannot be an expanded view")
        for other_name, other in extents.items():
            if other_name != name and name in extents and _meet(extents[name], other):
                raise ValueError(f"{op}: {name} is written, so it cannot share memory with {other_name}")


def overlaps(a: Tensor, b: Tensor) -> bool:
    _tell_trace([a], [b])
    return 0 not in a.shape and 0 not in b.shape and _meet(_extent(a), _extent(b))


def end_address(x: Tensor) -> int:
    """Just past a torch tensor's last byte."""
    return int(x.data_ptr() + x.nbytes if x.is_contiguous() else _Extent(x).stop)


def _tell_trace(written: list[Tensor], others: list[Tensor]) -> None:
    if (trace := current_trace.get()) is not None:
        trace.keep_apart(written, others)


def _are_plainly_apart(arrays: list[Tensor]) -> bool:
    """A quick answer for contiguous torch tensors. False may only mean that it takes a closer look."""
    if not all(hasattr(x, "is_cuda") and x.is_contiguous() for x in arrays):
        return False
    ranges = sorted((x.data_ptr(), x.nbytes) for x in arrays)
    return all(start + size <= following for (start, size), (following, _) in pairwise(ranges))


def _extent(x: Tensor) -> "Array | _Extent":
    return x if isinstance(x, Array) else _Extent(x)


def _meet(a: Any, b: Any) -> bool:
    if isinstance(a, Array):
        return a.allocation is b.allocation and a.offset < b.offset + b.size and b.offset < a.offset + a.size
    first, second = (a, b) if a.start <= b.start else (b, a)
    if second.start >= first.stop:
        return False
    # Views such as the two halves of each row interleave: within some stride's period, their ranges are disjoint.
    for period in {stride for stride, _ in first.axes + second.axes}:
        gap = (second.start - first.start) % period
        if first.span(period) <= gap <= period - second.span(period):
            return False
    return True


class _Extent:
    """The bytes of a strided array: its lowest address, and the stride and size of each axis that moves."""

    def __init__(self, x: Tensor) -> None:
        self.itemsize = x.dtype.itemsize
        axes = list(zip(_byte_strides(x), x.shape, strict=True))
        self.start = x.data_ptr() if hasattr(x, "data_ptr") else x.ctypes.data
        self.start += sum(stride * (size - 1) for stride, size in axes if stride < 0)
        self.axes = [(abs(stride), size) for stride, size in axes if size > 1 and stride]
        self.stop = self.start + self.span()

    def span(self, period: int | None = None) -> int:
        """From first byte to last, leaving out the axes that move by whole periods."""
        moves = (stride * (size - 1) for stride, size in self.axes if period is None or stride % period)
        return self.itemsize + sum(moves)


def _byte_strides(x: Tensor) -> list[int]:
    return [stride * x.dtype.itemsize for stride in x.stride()] if hasattr(x, "stride") else list(x.strides)


def _repeats_elements(x: Tensor) -> bool:
    if isinstance(x, Array) or 0 in x.shape:
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(_byte_strides(x), x.shape, strict=True))
