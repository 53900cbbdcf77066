"""Fills device arrays in pieces, so that the host never holds a whole tensor. Threads read and repack ahead."""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import FileTensor
from tilewright.llm.loading.plan import Checkpoint, Placement, Planner, WeightRequest
from tilewright.ops.elementwise import copy
from tilewright.quant.encoding import encode
from tilewright.quant.formats import Format
from tilewright.quant.packing import decode
from tilewright.quant.weight import Quantized, Rows
from tilewright.runtime.arrays import asarray, zeros
from tilewright.spec import NUMPY_DTYPES, Shape, Tensor, dtype_of, itemsize

THREADS = min(os.cpu_count() or 1, 8)

_Job = Callable[[], np.ndarray]


class Uploader(Planner):
    """`advance` is told how many more bytes are on the device."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str,
        placement: Placement,
        threads: Executor,
        advance: Callable[[int], None],
    ) -> None:
        super().__init__(checkpoint)
        self._device, self._placement, self._threads, self._advance = device, placement, threads, advance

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

    def _place(self, request: WeightRequest) -> Tensor:
        formats, dtype = self._placement.formats(request), self._placement.dtype
        pairs = zip(request.parts, formats or itertools.repeat(None), strict=False)
        if not (formats and self._placement.packed_formats(request)):
            jobs = (partial(_values, part, piece, format, dtype) for part, format in pairs for piece in part.pieces())
            return self._filled(request.shape, dtype, jobs)
        placed = list(zip(request.parts, formats, strict=True))
        if len(request.shape) == 3 and len(set(formats)) > 1:
            # All the gates, then all the ups.
            placed = placed[::2] + placed[1::2]
        runs = itertools.groupby(placed, key=lambda pair: pair[1])
        return Quantized(tuple(self._rows([part for part, _ in run], each) for each, run in runs), request.shape, dtype)

    def _rows(self, parts: list[FileTensor], format: Format) -> Rows:
        shape = (sum(part.rows for part in parts), format.planes(parts[0].width).row_words)
        jobs = (partial(_words, part, piece, format) for part in parts for piece in part.pieces())
        return Rows(self._filled(shape, "int32", jobs), format)

    def _filled(self, shape: Shape, dtype: str, jobs: Iterable[_Job]) -> Tensor:
        size, filled = math.prod(shape), 0
        flat: Tensor = None
        for piece in self._results(jobs):
            uploaded = asarray(piece.reshape(-1), "float32" if piece.dtype == np.float64 else None, device=self._device)
            if piece.size == size and dtype_of(uploaded) == dtype:
                flat = uploaded
            else:
                flat = zeros(size, dtype, device=self._device) if flat is None else flat
                copy(uploaded, flat[filled : filled + piece.size])
            filled += piece.size
            self._advance(piece.size * itemsize(dtype))
        return flat.reshape(shape)

    def _results(self, jobs: Iterable[_Job]) -> Iterator[np.ndarray]:
        running: deque[Future[np.ndarray]] = deque()
        for job in jobs:
            running.append(self._threads.submit(job))
            if len(running) == THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _words(part: FileTensor, piece: range, format: Format) -> np.ndarray:
    if part.encoding.format == format:
        return part.words(piece)
    if format.element.is_dense:
        return _values(part, piece, None, format.name).astype(NUMPY_DTYPES[format.name], order="C").view(np.int32)
    values = part.values(piece)
    try:
        return encode(values, format)
    except ValueError as error:
        raise FileFormatError(part.path, f"{part.name} cannot be held in {format.name}: {error}") from None


def _values(part: FileTensor, piece: range, format: Format | None, dtype: str) -> np.ndarray:
    values = decode(_words(part, piece, format), format, part.width) if format and format.scale else part.values(piece)
    if dtype == "float16" != values.dtype.name:
        largest = float(np.abs(values.astype(np.float32, copy=False)).max())
        if largest > float(np.finfo(np.float16).max):
            raise FileFormatError(part.path, f"{part.name} holds {largest:g}, past float16; use bfloat16")
    return values
