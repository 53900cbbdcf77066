"""Moves arrays between the host and a WebGPU device, in pieces, so that staging memory stays small."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.runtime.device import Staging
from tilewright.runtime.shader.array import Array
from tilewright.runtime.shader.memory import Pool
from tilewright.runtime.webgpu import native
from tilewright.runtime.webgpu.faults import FLAG_BYTES

if TYPE_CHECKING:
    from tilewright.runtime.webgpu.device import WebGPUDevice

_PIECE_BYTES = 32 << 20
_POOLED_READ_BYTES = 4096


class MappedStaging(Staging):
    """`write_buffer` would allocate a buffer for each piece, and copy into it on one thread."""

    is_write_only = True

    def __init__(self, device: "WebGPUDevice", buffer: Any) -> None:
        self._owner, self._buffer, self._ticket = device, buffer, device.submit()

    def open(self) -> np.ndarray:
        return np.frombuffer(native.map_to_write(self._owner.gpu, self._buffer, self._ticket), np.uint8)

    def send(self, dst: Array) -> None:
        native.unmap(self._buffer)
        copies, done = [], 0
        for buffer, offset, size in dst.allocation.pieces(0, dst.nbytes + -dst.nbytes % 4, _PIECE_BYTES):
            copies.append(native.Transfer(self._buffer, done, buffer, offset, size))
            done += size
        self._ticket = self._owner.submit(copies)


class Transfers:
    def __init__(self, device: "WebGPUDevice", new_staging: Callable[[int], Any]) -> None:
        self._device, self._new_staging = device, new_staging
        self._small_staging = Pool(new_staging)
        self._unflushed_bytes = 0
        # What to read when only the wait and the fault flags matter.
        self._anything = device.faults.new().buffer, 0, 4

    def write(self, array: Array, host: np.ndarray) -> None:
        """Fill an array that is new, or that starts and ends on a 32-bit word."""
        device = self._device
        data = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
        # A write runs before the next submission, and waiting launches may still use this pooled buffer.
        device.flush()
        done, start = 0, array.offset * array.dtype.itemsize
        for buffer, offset, size in array.allocation.pieces(start, start + data.size, _PIECE_BYTES):
            piece = data[done : done + size]
            device.gpu.queue.write_buffer(buffer, offset, np.pad(piece, (0, -size % 4)) if size % 4 else piece)
            done += size
            self._unflushed_bytes += size
            if self._unflushed_bytes >= _PIECE_BYTES:
                device.wait()
                self._unflushed_bytes = 0

    def start_read(self, array: Array) -> Callable[[], np.ndarray]:
        start = array.offset * array.dtype.itemsize
        skipped = start % 4
        stop = start + array.nbytes
        pieces = array.allocation.pieces(start - skipped, stop + -stop % 4, _PIECE_BYTES)
        if len(pieces) == 1:
            fetch = self._start_piece(*pieces[0])
        else:
            data = bytearray()
            for piece in pieces or [self._anything]:
                data += self._start_piece(*piece)()

            def fetch() -> bytearray:
                return data

        def finish() -> np.ndarray:
            return np.frombuffer(fetch(), array.dtype, array.size, skipped).reshape(array.shape)

        return finish

    def finish_all(self) -> None:
        self._start_piece(*self._anything)()

    def _start_piece(self, buffer: Any, offset: int, size: int) -> Callable[[], bytearray]:
        """The fault flags travel ahead of every piece, so that checking them costs no second round trip."""
        device, flags = self._device, self._device.faults.to_check()
        start = FLAG_BYTES * len(flags)
        pooled = start + size <= _POOLED_READ_BYTES
        staging = self._small_staging.take(_POOLED_READ_BYTES) if pooled else self._new_staging(start + size)
        copies = [native.Transfer(flag.buffer, 0, staging, FLAG_BYTES * at, 4) for at, (flag, _) in enumerate(flags)]
        ticket = device.submit([*copies, native.Transfer(buffer, offset, staging, start, size)])

        def finish() -> bytearray:
            data = native.read_mapped(device.gpu, staging, start + size, ticket)
            if pooled:
                self._small_staging.returned.append(staging)
            for at, (flag, uses) in enumerate(flags):
                code = int.from_bytes(data[FLAG_BYTES * at : FLAG_BYTES * at + 4], "little")
                device.faults.raise_if_set(flag, uses, code, ticket)
            del data[:start]
            return data

        return finish
