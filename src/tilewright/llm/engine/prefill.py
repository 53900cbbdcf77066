"""Chunked prefill: writes prompts to a KV cache, a chunk at a time.

A chunk's tokens, positions and lengths reach the device as one array. Rows are padded on the left with token -1 at
position -1, which the ops skip, so each row's last token is at its end and one recording serves many lengths.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilewright.llm.engine.runner import Runner
from tilewright.llm.models.layers import AttentionMetadata, KVCaches
from tilewright.ops.elementwise import copy
from tilewright.ops.rows import gather_rows
from tilewright.runtime.arrays import record
from tilewright.runtime.device import DeviceInfo
from tilewright.spec import Tensor, ceil_div, clamp, next_power_of_two

CHUNK_TOKENS = 2048
# Up to here a layer's time goes in reading its weights, so leaving tokens out of the last one saves nothing.
_FEW_TOKENS = 256
# Shorter chunks would take no less time, and would compile kernels of their own.
_SHORTEST_PADDED = 64
# A recording holds its activations and a cuBLAS workspace, 55 MB or more, so a model has one for each this much.
_WEIGHT_BYTES_PER_RECORDING, _MOST_RECORDINGS = 768 << 20, 4


class Chunk(NamedTuple):
    """Lines of `numbers`: the tokens, their positions, then each row's stop and the index of its last token."""

    numbers: Tensor
    rows: int
    length: int

    @classmethod
    def upload(cls, runner: Runner, pieces: list[list[int]], stops: list[int], length: int = 0) -> "Chunk":
        """A row for each piece, which ends at its stop."""
        rows, length = len(pieces), length or max(map(len, pieces))
        # Each line starts on 16 bytes, since Triton compiles for the alignment.
        numbers = np.full((4, ceil_div(rows * length, 4) * 4), -1, np.int32)
        for row, (piece, stop) in enumerate(zip(pieces, stops, strict=True)):
            end = (row + 1) * length
            numbers[0, end - len(piece) : end] = piece
            numbers[1, end - len(piece) : end] = np.arange(stop - len(piece), stop)
            numbers[2:, row] = stop, end - 1
        return cls(runner.integers(numbers), rows, length)

    def line(self, index: int, per_row: int) -> Tensor:
        return self.numbers[index][: self.rows * per_row].reshape(self.rows, per_row)


def prefill_all(runner: Runner, chunk: Chunk, caches: KVCaches, wanted: Tensor | None = None) -> Tensor:
    """The last layer's output, (rows, length, width), or (rows, 1, width) at the `wanted` indices."""
    metadata = AttentionMetadata(chunk.line(1, chunk.length), chunk.numbers[2][: chunk.rows], wanted)
    with runner.device.without_autocast():
        return runner.decoder.hidden(chunk.line(0, chunk.length), metadata, caches)


def prefill_last(runner: Runner, chunk: Chunk, caches: KVCaches) -> Tensor:
    """The last layer's output for each row's last token, (rows, width)."""
    lasts = chunk.line(3, 1)
    if chunk.rows * chunk.length > _FEW_TOKENS:
        return prefill_all(runner, chunk, caches, lasts).reshape(chunk.rows, -1)
    hidden = prefill_all(runner, chunk, caches)
    return gather_rows(hidden.reshape(-1, hidden.shape[-1]), lasts).reshape(chunk.rows, -1)


def padded_length(length: int) -> int:
    """64, 128, 256, then steps of 128 up to 1,024 and of 256 beyond."""
    step = clamp(next_power_of_two(length), _SHORTEST_PADDED, 128 if length <= 1024 else 256)
    return ceil_div(length, step) * step


def _is_bound_by_host(device: DeviceInfo) -> bool:
    """With tensor cores, a chunk's launches take longer than its kernels. Without them, padding would cost more."""
    return device.is_gpu and device.backend == "triton"


class _Recording(NamedTuple):
    chunk: Chunk
    caches: KVCaches
    replay: Callable[[], Tensor]


class Prefiller:
    """Prefills one sequence's chunks, and records the sizes that come most often. Either way the bits are the same."""

    def __init__(self, runner: Runner, weight_bytes: int) -> None:
        self._runner = runner
        self._most = min(weight_bytes // _WEIGHT_BYTES_PER_RECORDING, _MOST_RECORDINGS)
        # Both by a chunk's length and the identity of its caches.
        self._uses: Counter[tuple[int, int]] = Counter()
        self._recordings: dict[tuple[int, int], _Recording] = {}

    def run(self, tokens: list[int], stop: int, caches: KVCaches) -> Tensor:
        """The last layer's output for the last token, (1, width). The next call may write over it."""
        runner = self._runner
        if not _is_bound_by_host(runner.device.info):
            return prefill_last(runner, Chunk.upload(runner, [tokens], [stop]), caches)
        chunk = Chunk.upload(runner, [tokens], [stop], padded_length(len(tokens)))
        key = chunk.length, id(caches)
        self._uses[key] += 1
        if key in self._recordings:
            copy(chunk.numbers, self._recordings[key].chunk.numbers)
        # A long chunk's activations are held by the allocator anyway, so even a small model may record one.
        elif (self._most or chunk.length > _FEW_TOKENS) and self._make_room(self._uses[key]):
            # The replay below writes the same slots again, with the same values.
            replay = record(lambda _: prefill_last(runner, chunk, caches), chunk.numbers)
            self._recordings[key] = _Recording(chunk, caches, replay)
        else:
            return prefill_last(runner, chunk, caches)
        return self._recordings[key].replay()

    def forget(self) -> None:
        """Drop the recordings, which hold on to their caches."""
        self._uses.clear()
        self._recordings.clear()

    def _make_room(self, uses: int) -> bool:
        """Recording costs two plain calls, so it waits for a second use, and evicts only one used half as often."""
        if len(self._recordings) < max(self._most, 1):
            return uses > 1
        rarest = min(self._recordings, key=self._uses.__getitem__)
        if uses <= 2 * self._uses[rarest]:
            return False
        del self._recordings[rarest]
        return True
