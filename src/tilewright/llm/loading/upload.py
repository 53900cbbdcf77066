"""Allocates a model's arrays as its family asks for them, and then fills them all in one stream of batches.

Threads read each batch from the file into memory that the device copies from, and the device repacks it.
So the host never holds a whole tensor, and reading overlaps uploading.
"""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import Encoding, FileTensor, read_into, require_finite_scales
from tilewright.llm.loading.plan import Placement, Planner, WeightRequest
from tilewright.ops.elementwise import copy
from tilewright.quant.encoding import encode
from tilewright.quant.formats import Format
from tilewright.quant.repack import only_moves_bits, repack, repack_table
from tilewright.quant.weight import Quantized, Rows
from tilewright.runtime.arrays import asarray
from tilewright.runtime.device import Device, Staging
from tilewright.spec import NUMPY_DTYPES, Shape, Tensor, ceil_div, itemsize

_THREADS = min(os.cpu_count() or 1, 8)
# Beside those that threads are filling, so many are on their way to the device.
_IN_TRANSIT = 3
_BATCH_BYTES = 8 << 20


class _Route(NamedTuple):
    """How rows reach their array: as `dtype`, `row_bytes` each. There they have `row_size` elements."""

    dtype: str
    row_bytes: int
    row_size: int
    # What the host makes of them. With none, they are the file's own bytes.
    prepare: Callable[[FileTensor, range, Any], np.ndarray] | None = None
    argument: Any = None
    # Their format and width, if the device repacks them.
    blocks: tuple[Format, int] | None = None


class _Batch(NamedTuple):
    route: _Route
    pieces: list[tuple[FileTensor, range]]
    target: Tensor  # (rows, row_size)

    @property
    def nbytes(self) -> int:
        return int(self.target.shape[0]) * self.route.row_bytes


class Uploader(Planner):
    """Its arrays hold nothing until `fill`. `advance` is told how many more bytes are on the device."""

    def __init__(self, planned: Planner, device: Device, placement: Placement, advance: Callable[[int], None]) -> None:
        super().__init__(planned.checkpoint)
        self.copies = planned.copies
        self._device, self._placement, self._advance = device, placement, advance
        self._batches: list[_Batch] = []
        self._landings: dict[str, Tensor] = {}
        self._to_interleave: list[Tensor] = []
        self._tables: dict[tuple[Format, int], Tensor] = {}

    def repeats(self, name: str, original: str) -> bool:
        return name in self.copies

    def constant(self, values: np.ndarray) -> Tensor:
        return asarray(values, device=self._device)

    def computed(
        self, name: str, shape: Shape, compute: Callable[[np.ndarray], np.ndarray] = np.asarray, dtype: str = "float32"
    ) -> Tensor:
        stored = self._find((name, shape))
        values = compute(stored.values(range(stored.rows)).astype(np.float32).reshape(shape))
        self._advance(stored.size * itemsize(dtype))
        return asarray(np.ascontiguousarray(values), dtype, device=self._device)

    def number(self, name: str) -> float:
        stored = self._find((name, (1,)))
        if not math.isfinite(value := float(stored.values(range(1)).item())):
            raise FileFormatError(stored.path, f"{stored.name} is {value}, so the weights are damaged")
        self._advance(itemsize("float32"))
        return value

    def fill(self) -> None:
        size = 4 * ceil_div(max(batch.nbytes for batch in self._batches), 4)
        ring = [self._device.staging(size) for _ in range(min(_THREADS + _IN_TRANSIT, len(self._batches)))]
        reading: deque[Future[tuple[Staging, _Batch]]] = deque()
        with ThreadPoolExecutor(_THREADS) as threads:
            for staging, batch in zip(itertools.cycle(ring), self._batches):
                reading.append(threads.submit(_read, staging, batch, staging.open()))
                if len(reading) == min(_THREADS, len(ring)):
                    # In a variable, a future would make a cycle with its error's traceback, and keep the weights.
                    self._land(*reading.popleft().result(), size)
            while reading:
                self._land(*reading.popleft().result(), size)
        while self._to_interleave:
            from tilewright.quant.cpu.interleaving import interleave

            interleave(self._to_interleave.pop())
        self._device.synchronize()
        self._batches, self._landings, self._tables = [], {}, {}

    def _land(self, staging: Staging, batch: _Batch, size: int) -> None:
        route, _, target = batch
        if route.dtype not in self._landings:
            self._landings[route.dtype] = self._device.empty((size // itemsize(route.dtype),), route.dtype)
        landed = self._landings[route.dtype][: ceil_div(batch.nbytes, itemsize(route.dtype))]
        staging.send(landed)
        if route.blocks:
            if route.blocks not in self._tables:
                self._tables[route.blocks] = self._device.upload(repack_table(*route.blocks))
            repack(landed, self._tables[route.blocks], target, route.row_bytes)
        else:
            copy(landed, target.reshape(-1))
        self._advance(target.nbytes)

    def _place(self, request: WeightRequest) -> Tensor:
        formats, dtype = self._placement.formats(request), self._placement.dtype
        if not formats:
            array = self._device.empty(request.shape, dtype)
            self._plan([(part, _dense_route(part, dtype)) for part in request.parts], array)
            return array
        placed = list(zip(request.parts, formats, strict=True))
        if len(request.shape) == 3 and len(set(formats)) > 1:
            # All the gates, then all the ups.
            placed = placed[::2] + placed[1::2]
        runs = itertools.groupby(placed, key=lambda pair: pair[1])
        parts = tuple(self._rows([part for part, _ in run], each) for each, run in runs)
        if self._device.info.backend == "cpu":
            parts = tuple(self._interleaved(part, math.prod(request.shape[:-2])) for part in parts)
        return Quantized(parts, request.shape, dtype, all(part.encoding.fp8_activations for part in request.parts))

    def _interleaved(self, part: Rows, experts: int) -> Rows:
        from tilewright.quant.cpu.interleaving import interleaved_view

        if (view := interleaved_view(part, experts)) is None:
            return part
        self._to_interleave.append(part.words)
        return view

    def _rows(self, parts: list[FileTensor], format: Format) -> Rows:
        width = parts[0].width
        words = self._device.empty((sum(part.rows for part in parts), format.planes(width).row_words), "int32")
        by_host = _Route("int32", 4 * words.shape[1], words.shape[1], _words, format)
        raw = _Route("int32", width // format.block * format.file_bytes, words.shape[1], blocks=(format, width))
        can_repack = only_moves_bits(format)

        def route(encoding: Encoding) -> _Route:
            if encoding.layout == format:
                return by_host._replace(prepare=None, argument=None)
            return raw if can_repack and encoding.format == format else by_host

        self._plan([(part, route(part.encoding)) for part in parts], words)
        return Rows(words, format)

    def _plan(self, parts: Iterable[tuple[FileTensor, _Route]], array: Tensor) -> None:
        rest = array.reshape(-1)
        for route, run in itertools.groupby(parts, key=lambda pair: pair[1]):
            for pieces in _batched(route, (part for part, _ in run)):
                size = sum(len(piece) for _, piece in pieces) * route.row_size
                self._batches.append(_Batch(route, pieces, rest[:size].reshape(-1, route.row_size)))
                rest = rest[size:]


def _batched(route: _Route, parts: Iterable[FileTensor]) -> Iterator[list[tuple[FileTensor, range]]]:
    """Experts are many and small, so a batch has as many pieces as fit. But one that the host prepares has one."""
    pieces, rows = list[tuple[FileTensor, range]](), 0
    for part in parts:
        for piece in part.pieces():
            if pieces and (route.prepare or (rows + len(piece)) * route.row_bytes > _BATCH_BYTES):
                yield pieces
                pieces, rows = [], 0
            pieces.append((part, piece))
            rows += len(piece)
    yield pieces


def _dense_route(part: FileTensor, dtype: str) -> _Route:
    own = part.encoding.dtype
    # Values on their way to float16 are checked for its range.
    if own and own != "float64" and not (part.undo or part.encoding.decode or dtype == "float16" != own):
        return _Route(own, part.row_bytes, part.width)
    return _Route("float32", 4 * part.width, part.width, _values, dtype)


def _read(staging: Staging, batch: _Batch, host: np.ndarray) -> tuple[Staging, _Batch]:
    """`host` is the memory of `staging`, which is held here since a second Ctrl-C ends the wait for this thread."""
    route, rows = batch.route, host[: batch.nbytes].reshape(-1, batch.route.row_bytes)
    if route.blocks:
        checked = np.empty_like(rows) if staging.is_write_only else rows
        read_into(checked, batch.pieces)
        require_finite_scales(checked, batch.pieces, route.blocks[0])
        if checked is not rows:
            rows[:] = checked
    elif route.prepare is None:
        read_into(rows, batch.pieces)
    else:
        ((part, piece),) = batch.pieces
        rows.view(NUMPY_DTYPES[route.dtype])[:] = route.prepare(part, piece, route.argument)
    return staging, batch


def _words(part: FileTensor, piece: range, format: Format) -> np.ndarray:
    if part.encoding.format == format:
        return part.words(piece)
    if format.element.is_dense:
        return _values(part, piece, format.name).astype(NUMPY_DTYPES[format.name], order="C").view(np.int32)
    values = part.values(piece)
    try:
        return encode(values, format)
    except ValueError as error:
        raise FileFormatError(part.path, f"{part.name} cannot be held in {format.name}: {error}") from None


def _values(part: FileTensor, piece: range, dtype: str) -> np.ndarray:
    values = part.values(piece)
    if dtype == "float16" != values.dtype.name:
        largest = float(np.abs(values.astype(np.float32, copy=False)).max())
        if largest > float(np.finfo(np.float16).max):
            raise FileFormatError(part.path, f"{part.name} holds {largest:g}, past float16; use bfloat16")
    return values
