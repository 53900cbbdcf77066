"""Tensors that lie in host memory, and that a GPU's kernels read and write in place.

To torch such a tensor is on the GPU, so every kernel takes it, its gradient is on the GPU, and only the rows that a
kernel touches cross the bus. torch's pinned allocator rounds up to a power of two, so the pages are mapped and pinned
here. On the CPU they are not pinned, and the rest is the same.
"""

import math
import mmap
import os
import platform
import sys
from collections import deque
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from tilewright.errors import UnsupportedError
from tilewright.spec import format_bytes

_PORTABLE_AND_MAPPED = 3
_blocks: "WeakValueDictionary[int, Block]" = WeakValueDictionary()


class _Pages(mmap.mmap):
    # The process that pinned them, their address, and its GPU.
    pinned: tuple[int, int, torch.device] | None = None

    def __del__(self) -> None:
        if self.pinned is not None and not sys.is_finalizing() and self.pinned[0] == os.getpid():
            torch.cuda.synchronize(self.pinned[2])
            torch.cuda.cudart().cudaHostUnregister(self.pinned[1])


class Block:
    """The memory of one tensor, which starts as zeros. It lives as long as any tensor that `on` gave."""

    def __init__(self, size: int) -> None:
        # Private, so that a forked process does not train the same rows.
        self._pages = _Pages(-1, size, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):
            # Scattered rows in small pages would each miss the GPU's TLB.
            self._pages.madvise(mmap.MADV_HUGEPAGE)  # type: ignore[attr-defined, unused-ignore]
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(self._pages, dtype=torch.uint8)
        interface = {"shape": (size,), "typestr": "|u1", "data": (self.bytes.data_ptr(), False), "version": 2}
        self.__cuda_array_interface__, self.__array_interface__ = interface, interface | {"version": 3}
        # `staging.py` keeps these. There are two, so that a batch may be prefetched before the last one's lookup.
        self.prefetched: deque[Any] = deque(maxlen=2)
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        self.is_captured = False
        _blocks[self.bytes.data_ptr()] = self

    # Writes to an inference tensor are not counted, and prefetching needs the count.
    @torch.inference_mode(False)
    def on(self, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        return self._bytes_on(device).view(dtype).view(shape)

    def _bytes_on(self, device: torch.device) -> torch.Tensor:
        if device.type == "cpu":
            return torch.from_numpy(np.asarray(self))
        if device.type != "cuda" or sys.platform != "linux" or "microsoft" in platform.release():
            raise UnsupportedError("offload=True needs a CUDA device on Linux, which can address host memory")
        with torch.cuda.device(device):
            if self._pages.pinned is None:
                self._pin(device)
            mapped = torch.as_tensor(self, device=device)
        if mapped.data_ptr() != self.bytes.data_ptr():
            raise UnsupportedError(f"offload=True: this release of torch cannot map host memory to {device}")
        return mapped

    def _pin(self, device: torch.device) -> None:
        address, size = self.bytes.data_ptr(), len(self.bytes)
        # A data loader's fork would copy every pinned page.
        self._pages.madvise(mmap.MADV_DONTFORK)  # type: ignore[attr-defined, unused-ignore]
        torch.cuda.synchronize(device)
        if code := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)):
            raise MemoryError(f"offload=True: {format_bytes(size)} of host memory cannot be pinned (CUDA error {code})")
        self._pages.pinned = os.getpid(), address, device


def block_of(x: torch.Tensor) -> Block | None:
    """None unless `x` is the whole of an offloaded tensor."""
    block = _blocks.get(x.data_ptr()) if _blocks else None
    return block if block is not None and x.nbytes == len(block.bytes) and x.is_contiguous() else None


def zeros(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """In host memory, with the device and dtype of `like`."""
    if like.is_meta or not math.prod(shape):
        return like.new_zeros(shape)
    block = Block(math.prod(shape) * like.element_size())
    if like.is_cuda:
        # The driver would fault the pages in on one thread.
        block.bytes[:: mmap.PAGESIZE].zero_()
    return block.on(like.device, like.dtype, shape)


def offloaded(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`x` in host memory, with the device and dtype of `like`. If it is there already, only a cast copies it."""
    source, block = on_host(x), block_of(x)
    if block is not None and x.dtype == like.dtype and not like.is_meta:
        return block.on(like.device, x.dtype, x.shape)
    result = zeros(x.shape, like)
    if not x.is_meta:
        on_host(result).copy_(source)
    return result


def on_host(x: torch.Tensor) -> torch.Tensor:
    """An offloaded tensor as a CPU tensor with the same memory, once the GPU is done with it. Any other as it is."""
    if (block := block_of(x)) is None:
        return x
    if x.is_cuda:
        torch.cuda.synchronize(x.device)
    return block.bytes.view(x.dtype).view(x.shape)
