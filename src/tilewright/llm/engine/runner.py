"""Runs a step's forward pass. All that the host says about a step reaches the device as one array of integers.

A step is rectangular where it can be, as decodes, drafts and a lone chunk are, which lets attention split its keys. Any
other is packed. Padding is token -1 at position -1, which the ops skip, so a few recorded shapes serve all steps.
"""

import functools
import math
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tilewright.llm.cache.paged import PAGE_SIZE, PagedCache
from tilewright.llm.cache.specs import KVCache, RecurrentCache
from tilewright.llm.engine.scheduler import CHUNK_TOKENS, MAX_RUNNING, Span
from tilewright.llm.models.adapters import NO_ADAPTER, Adapters
from tilewright.llm.models.layers import AttentionMetadata, Packing
from tilewright.ops.decoding import input_tokens
from tilewright.ops.elementwise import add, copy
from tilewright.ops.rows import gather_rows
from tilewright.runtime.arrays import run_and_record
from tilewright.spec import Tensor, ceil_div, clamp, next_power_of_two

# Up to here a layer's time goes in reading its weights, so leaving tokens out of the last one saves nothing.
_FEW_TOKENS = 256
# Shorter chunks would take no less time, and would compile kernels of their own.
_SHORTEST_PADDED = 64
_MOST_DECODE_RECORDINGS = 40
# While this much is free, the commonest decodes are recorded ahead, since a capture stalls every reply.
_SPARE_BYTES = 8 << 30
# A server's packed steps are recorded too: each plain launch gives the GIL to the thread that writes the replies.
# They are padded to all the rows, to a multiple of so many tokens, and to a table of this width.
_BUSY_STEP, _BUSY_WIDTH = 128, 256
# Attention on so many rows does not split its keys, which up to this many sequences need, past this many pages.
_FEW_ROWS, _FEW_PAGES = 32, 16
# A chunk's recording holds its activations and a cuBLAS workspace, 55 MB or more. A model has one for each this much.
_WEIGHT_BYTES_PER_RECORDING, _MOST_CHUNK_RECORDINGS = 768 << 20, 4
# A short step has a few tokens of each sequence, as a draft needs.
SHORT_LENGTHS, MOST_SHORT_ROWS = (2, 4, 8, 16), 32


class Shape(NamedTuple):
    """`rows` sequences of `length` tokens each, or if it `is_packed`, of `length` between them."""

    rows: int
    length: int
    table_width: int
    is_packed: bool = False
    # Some row has an adapter. A step with none runs as if none were loaded.
    is_adapted: bool = False
    is_short: bool = False
    # It gives every token's output, and not each sequence's last alone.
    keeps_all: bool = False


@dataclass(eq=False)
class Recording:
    inputs: Tensor
    replay: Callable[[], Tensor]
    # What the sampler has recorded on this one's output.
    samplers: dict[Any, Any] = field(default_factory=dict)


class Recordings:
    """Each holds on to the KV cache's arrays. Decodes and short steps are all recorded, and the commonest chunks."""

    def __init__(self, weight_bytes: int) -> None:
        self._most_chunks = min(weight_bytes // _WEIGHT_BYTES_PER_RECORDING, _MOST_CHUNK_RECORDINGS)
        self._uses: Counter[Shape] = Counter()
        self.decodes: OrderedDict[Shape, Recording] = OrderedDict()
        self.chunks: dict[Shape, Recording] = {}
        self.packed: dict[Shape, Recording] = {}

    def find(self, shape: Shape) -> Recording | None:
        if shape in self.decodes:
            self.decodes.move_to_end(shape)
            return self.decodes[shape]
        self._uses[shape] += 1
        return self.chunks.get(shape) or self.packed.get(shape)

    def make_room(self, shape: Shape) -> dict[Shape, Recording] | None:
        """Where to keep a recording of `shape`, if it is worth one."""
        if shape.is_packed:
            return self.packed
        if shape.length == 1 or shape.is_short:
            kind = shape.is_adapted, shape.is_short
            alike = [each for each in self.decodes if (each.is_adapted, each.is_short) == kind]
            if len(alike) >= _MOST_DECODE_RECORDINGS:
                del self.decodes[alike[0]]
            return self.decodes
        # A long chunk's activations are held by the allocator anyway, so even a small model may record one.
        if not self._most_chunks and shape.length <= _FEW_TOKENS:
            return None
        # Recording costs two plain calls, so it waits for a second use, and evicts only one used half as often.
        if len(self.chunks) < max(self._most_chunks, 1):
            return self.chunks if self._uses[shape] > 1 else None
        rarest = min(self.chunks, key=self._uses.__getitem__)
        if self._uses[shape] <= 2 * self._uses[rarest]:
            return None
        del self.chunks[rarest]
        return self.chunks

    def clear(self) -> None:
        for each in self._uses, self.decodes, self.chunks, self.packed:
            each.clear()


class _Inputs(NamedTuple):
    """Views of a step's integers, on the host or on the device. A token below -1 names a row of the last step's."""

    tokens: Tensor
    positions: Tensor
    kv_len: Tensor
    # What a decode adds to those two as it ends, so that it can be replayed with no upload.
    advance: Tensor
    last: Tensor
    q_offsets: Tensor
    kv_offsets: Tensor
    # The slot that each row's recurrent state is read from, and that it is written to.
    states: Tensor
    columns: Tensor
    # By group of layers.
    tables: Tensor
    slots: Tensor
    # Each token's, and each sequence's.
    adapters: Tensor
    row_adapters: Tensor

    @classmethod
    def of(cls, flat: Tensor, shape: Shape, groups: int) -> "_Inputs":
        return cls(*[flat[part].reshape(each) for part, each in _layout(shape, groups).parts])


class _Layout(NamedTuple):
    parts: list[tuple[slice, tuple[int, ...]]]
    size: int
    # The positions and the lengths together, and what is added to them.
    counters: slice
    advance: slice


@functools.lru_cache(maxsize=256)
def _layout(shape: Shape, groups: int) -> _Layout:
    rows, tokens = shape.rows, (1, shape.length) if shape.is_packed else (shape.rows, shape.length)
    offsets, slots = (rows + 1,), (groups, *tokens) if shape.is_packed else (0,)
    advance, tables = (2, _aligned(rows) if shape.length == 1 else 0), (groups, rows, shape.table_width)
    adapters = (tokens, (rows, 1)) if shape.is_adapted else ((0,), (0,))
    parts, at = list[tuple[slice, tuple[int, ...]]](), 0
    states = ((shape.length, 2, rows), (shape.length, rows, 1)) if shape.is_short else ((2, rows), (0,))
    for each in tokens, tokens, (rows,), advance, (rows, 1), offsets, offsets, *states, tables, slots, *adapters:
        parts.append((slice(at, at + math.prod(each)), each))
        at += _aligned(math.prod(each))
    return _Layout(parts, at, slice(parts[1][0].start, parts[3][0].start), parts[3][0])


class Runner:
    def __init__(self, adapters: Adapters, cache: PagedCache, recordings: Recordings, previous: Tensor) -> None:
        """`previous` holds the tokens that the last step sampled."""
        self._adapters, self._cache, self._recordings, self._previous = adapters, cache, recordings, previous
        self._device, self._rehearsed = adapters.base.device, set[Shape]()
        # By length, from `warm_up` on.
        self._busy: dict[int, Shape] = {}
        # With tensor cores, a chunk's launches take longer than its kernels. Without them, padding would cost more.
        self.has_tensor_cores = self._device.has_tensor_cores()
        # WebGPU has them on small GPUs too, where a whole chunk takes seconds.
        self.prefills_quickly = self.has_tensor_cores and self._device.info.backend == "triton"

    def last_hidden(self, spans: list[Span], tokens: int) -> tuple[Tensor, Recording | None]:
        """The last layer's output for each span's last token and for any spare rows, and the recording that made it."""
        shape = self._for_spans(self._shape(len(spans), tokens, _reach(spans)), spans)
        if shape.is_packed and (busy := self._busy_shape(shape)):
            return self._run(busy, self._encode(spans, busy), can_record=True)[0][: shape.rows], None
        can_record = not shape.is_packed and (shape.length == 1 or self.has_tensor_cores)
        return self._compile_and_run(shape, spans, can_record)

    def short_hidden(self, spans: list[Span], *, keeps_all: bool) -> tuple[Tensor, Recording | None]:
        """As `last_hidden`, or if it `keeps_all`, with `short_length` rows for each span, its padding first."""
        shape = self._short_shape(len(spans), short_length(spans), _reach(spans), keeps_all)
        return self._compile_and_run(self._for_spans(shape, spans), spans, can_record=True)

    def _short_shape(self, sequences: int, length: int, pages: int, keeps_all: bool) -> Shape:
        decode = self._shape(sequences, sequences, pages)
        return decode if length == 1 else decode._replace(length=length, is_short=True, keeps_all=keeps_all)

    def _compile_and_run(self, shape: Shape, spans: list[Span], can_record: bool) -> tuple[Tensor, Recording | None]:
        if _size_class(shape) not in self._rehearsed:
            self._compile([shape])
        return self._run(shape, self._encode(spans, shape), can_record)

    def _for_spans(self, shape: Shape, spans: list[Span]) -> Shape:
        if self._adapters.names and any(span.sequence.request.adapter != NO_ADAPTER for span in spans):
            return shape._replace(is_adapted=True)
        return shape

    def forget_adapters(self) -> None:
        """Their stacks have been replaced, and may need other kernels."""
        self._recordings.clear()
        self._rehearsed = {shape for shape in self._rehearsed if not shape.is_adapted}

    def _busy_shape(self, shape: Shape) -> Shape | None:
        """One that holds a packed step of `shape`, and that is recorded or may be."""
        busy = self._busy.get(ceil_div(shape.length, _BUSY_STEP) * _BUSY_STEP)
        busy = busy and busy._replace(is_adapted=shape.is_adapted)
        fits = busy and shape.table_width <= (busy.table_width if shape.rows > _FEW_ROWS else _FEW_PAGES)
        return busy if fits and (busy in self._recordings.packed or self._has_spare_memory()) else None

    def _has_spare_memory(self) -> bool:
        return (self._device.free_bytes() or 0) > _SPARE_BYTES

    def rehearse(self, tokens: int) -> Tensor:
        """A step of a lone short sequence."""
        return self._on_padding(self._shape(1, tokens, ceil_div(tokens, PAGE_SIZE)))

    def rehearse_verifying(self, length: int) -> Tensor:
        return self._on_padding(self._short_shape(1, length, 1, keeps_all=True))

    def _on_padding(self, shape: Shape) -> Tensor:
        self._rehearsed.add(_size_class(shape))
        return self._forward(shape)(self._uploaded(self._encode([], shape)))

    def _compile(self, shapes: Collection[Shape]) -> None:
        def steps() -> None:
            for shape in shapes:
                self._on_padding(shape)

        self._rehearsed.update(map(_size_class, shapes))
        with self._device.compiling(steps):
            pass

    def _run(self, shape: Shape, host: np.ndarray, can_record: bool) -> tuple[Tensor, Recording | None]:
        if can_record and (recording := self._recordings.find(shape)):
            self._device.write(host, recording.inputs)
            return recording.replay(), recording
        inputs, forward = self._uploaded(host), self._forward(shape)
        if not can_record or (kept := self._recordings.make_room(shape)) is None:
            return forward(inputs), None
        # On CUDA this first output is not the array that the replays write.
        hidden, replay = run_and_record(forward, inputs)
        kept[shape] = Recording(inputs, replay)
        return hidden, None

    def all_hidden(self, span: Span) -> Tensor:
        """The last layer's output for every token of `span`, (tokens, width)."""
        width = self._table_width(1, len(span.pages.tables[0]))
        shape = self._for_spans(Shape(1, span.stop - span.start, width, keeps_all=True), [span])
        return self._forward(shape)(self._uploaded(self._encode([span], shape)))

    def warm_up(self, most_pages: int) -> list[Tensor]:
        """Compiles each class of step, by running it on padding alone. Returns an output for each count of rows."""
        reaches = {1, *(min(4**power, most_pages) for power in range(1, 8))}
        lengths = {*(2**power for power in range(1, 6)), *range(64, CHUNK_TOKENS + 1, 64)}
        if not self.prefills_quickly:
            lengths = set(map(next_power_of_two, lengths))
        decodes = {self._shape(rows, rows, pages) for rows in range(1, MAX_RUNNING + 1) for pages in reaches}
        chunks = {
            self._shape(rows, max(length, rows + 1), max(pages, ceil_div(length, PAGE_SIZE)))
            for length in lengths
            for rows in (1, 2, 32)
            for pages in ((1, most_pages) if length == next_power_of_two(length) else (1,))
        }
        if self.has_tensor_cores:
            width = self._table_width(MAX_RUNNING, min(most_pages, _BUSY_WIDTH))
            steps = range(_BUSY_STEP, CHUNK_TOKENS + 1, _BUSY_STEP)
            self._busy = {length: Shape(MAX_RUNNING, length, width, is_packed=True) for length in steps}
        shapes = [*sorted(decodes | chunks), *self._busy.values()]
        shapes += [shape._replace(is_adapted=True) for shape in shapes if self._adapters.names]
        self._compile({_size_class(shape): shape for shape in shapes}.values())
        outputs = {}
        for shape in shapes:
            is_common = shape.length == 1 and shape.table_width <= (256 if shape.rows <= 32 else 16)
            is_busy = shape._replace(is_adapted=False) in self._busy.values()
            if (is_common or is_busy) and self._has_spare_memory():
                hidden, _ = self._run(shape, self._encode([], shape), can_record=True)
            elif is_busy:
                continue
            else:
                hidden = self._on_padding(shape)
            outputs[hidden.shape[0]] = hidden
        # A burst of requests starts with a lone short prompt, whose second use is recorded.
        for length in 2 * (64, 128, 256) if self.has_tensor_cores and self._has_spare_memory() else ():
            shape = self._shape(1, length, 1)
            self._run(shape, self._encode([], shape), can_record=True)
        return list(outputs.values())

    def warm_up_chunks(self, most_pages: int) -> None:
        """Compiles the chunks of a lone sequence."""
        lengths = (2**power for power in range(3, CHUNK_TOKENS.bit_length()))
        self._compile({self._shape(1, length, max(most_pages, ceil_div(length, PAGE_SIZE))) for length in lengths})

    def warm_up_short(self, most_pages: int, *, keeps_all: bool) -> list[Tensor]:
        """As `warm_up`, for short steps, of which none is recorded."""
        shapes = {
            self._short_shape(rows, length, pages, keeps_all)._replace(is_adapted=is_adapted)
            for rows in range(1, MOST_SHORT_ROWS + 1)
            for length in (1, *short_lengths(rows))
            for pages in (1, most_pages)
            for is_adapted in {False, bool(self._adapters.names)}
        }
        self._compile(shapes)
        return list({hidden.shape[0]: hidden for hidden in map(self._on_padding, sorted(shapes))}.values())

    def _shape(self, sequences: int, tokens: int, pages: int) -> Shape:
        rows, width = sequences, self._table_width(sequences, pages)
        # On a GPU each count of rows takes a recording, and a spare row costs little.
        if self._device.info.is_gpu:
            rows = min(next_power_of_two(rows), ceil_div(rows, 32) * 32)
        if tokens == sequences:
            return Shape(rows, 1, width)
        if sequences == 1:
            return Shape(1, _padded_length(tokens) if self.has_tensor_cores else tokens, width)
        padded = ceil_div(tokens, _SHORTEST_PADDED) * _SHORTEST_PADDED if self.has_tensor_cores else tokens
        return Shape(rows, padded, width, is_packed=True)

    def _table_width(self, sequences: int, pages: int) -> int:
        """A lone sequence's attention is split by the table's reach. In a batch, a wide table costs almost nothing."""
        width = next_power_of_two(pages)
        if sequences == 1 or not self._device.info.is_gpu:
            return max(width, 4)
        return max(width << (width.bit_length() + 1) % 2, 16)

    def _encode(self, spans: list[Span], shape: Shape) -> np.ndarray:
        """With lists, since the device waits for this before a step with drafts, and NumPy's calls are slow."""
        groups, rows, width = self._cache.group_count, shape.rows, shape.table_width
        layout, spare = _layout(shape, groups), rows - len(spans)
        flat = np.full(layout.size, -1, np.int32)
        words = flat.data
        parts = _Inputs(*[words[part] for part, _ in layout.parts])
        tokens, positions, adapters, stops, ends = (list[int]() for _ in range(5))
        for row, (sequence, pages, start, stop, _, draft) in enumerate(spans):
            length = stop - start + len(draft)
            # In a rectangular step each row's padding comes first, so that its last query stands at its last key.
            if length < shape.length and not shape.is_packed:
                for each in tokens, positions, adapters:
                    each += [-1] * (shape.length - length)
            tokens += sequence.tokens[start:stop] or [-2 - sequence.row]
            tokens += draft
            positions += range(start, start + length)
            if shape.is_adapted:
                adapters += [sequence.request.adapter] * length
            stops.append(start + length)
            ends.append(len(tokens))
            for group, table in enumerate(pages.tables):
                _put(parts.tables[(at := (group * rows + row) * width) : at + width], table)
            # The turns count back from the end, since padding takes the first.
            if slots := pages.slots:
                chain = slots.chain(length) if shape.is_short else [slots.read, slots.write]
                for turn, pair in enumerate(pairwise(chain), 1 - len(chain)):
                    parts.states[2 * turn * rows + row], parts.states[(2 * turn + 1) * rows + row] = pair
        _put(parts.tokens, tokens)
        _put(parts.positions, positions)
        _put(parts.kv_len, stops + [0] * spare)
        if shape.is_adapted:
            _put(parts.adapters, adapters)
            _put(parts.row_adapters, [span.sequence.request.adapter for span in spans])
        if shape.length == 1:
            _put(parts.advance, 2 * ([1] * len(spans) + [0] * (_aligned(rows) - len(spans))))
            return flat
        _put(parts.last, [end - 1 for end in ends])
        if shape.is_short:
            _put(parts.columns, [row * shape.length + turn for turn in range(shape.length) for row in range(rows)])
            return flat
        first = ends[0] - (stops[0] - spans[0].start) if spans else 0
        _put(parts.q_offsets, [first, *ends] + [len(tokens)] * spare)
        _put(parts.kv_offsets, [0, *accumulate(stops + [0] * spare)] if shape.is_packed else [0] * (rows + 1))
        if shape.is_packed:
            inputs, owners = _Inputs.of(flat, shape, groups), np.arange(len(spans)).repeat(np.diff([0, *ends]))
            page, offset = np.divmod(inputs.positions[0, : len(tokens)], PAGE_SIZE)
            inputs.slots[:, 0, : len(tokens)] = inputs.tables[:, owners, page] * PAGE_SIZE + offset
        return flat

    def _uploaded(self, host: np.ndarray) -> Tensor:
        inputs = self._device.empty(host.shape, "int32")
        self._device.write(host, inputs)
        return inputs

    def _forward(self, shape: Shape) -> Callable[[Tensor], Tensor]:
        # It names no `self`: a cycle through a recording would keep the device's memory until a garbage collection.
        adapters, previous, groups = self._adapters, self._previous, self._cache.group_count
        paged, layout = self._cache.arrays(), _layout(shape, groups)
        recurrent = dict(self._cache.states.arrays) if self._cache.states else {}
        picks = not shape.keeps_all and shape.length > 1
        picks_early = picks and (shape.is_packed or shape.length > _FEW_TOKENS)

        def forward(flat: Tensor) -> Tensor:
            inputs = _Inputs.of(flat, shape, groups)
            decoder = adapters.decoder(inputs.adapters, inputs.row_adapters) if shape.is_adapted else adapters.base
            tables = [inputs.tables[group] for group in range(groups)]
            slots = [inputs.slots[group] if shape.is_packed else None for group in range(groups)]
            packing = Packing(inputs.q_offsets, inputs.kv_offsets) if shape.is_packed else None
            metadata = AttentionMetadata(inputs.positions, inputs.kv_len, packing, inputs.last if picks_early else None)
            caches: list[Any] = [None] * len(decoder.layers)
            for layer, (keys, values, group) in paged.items():
                caches[layer] = KVCache(keys, values, tables[group], slots[group])
            places = (None, inputs.columns) if shape.is_short else (inputs.q_offsets if shape.length > 1 else None,)
            for layer, pools in recurrent.items():
                caches[layer] = RecurrentCache(*pools, inputs.states, *places)
            hidden = decoder.hidden(input_tokens(inputs.tokens, previous), metadata, caches)
            if shape.length == 1:
                copy(add(flat[layout.counters], flat[layout.advance]), flat[layout.counters])
            hidden = hidden.reshape(-1, hidden.shape[-1])
            return gather_rows(hidden, inputs.last.reshape(-1)) if picks and not picks_early else hidden

        return forward


def short_lengths(rows: int) -> list[int]:
    """The sampler needs a row for each token, padding included."""
    return [length for length in SHORT_LENGTHS if length * next_power_of_two(rows) <= MAX_RUNNING]


def short_length(spans: list[Span]) -> int:
    return next_power_of_two(max([span.stop - span.start + len(span.draft) for span in spans]))


def _put(part: memoryview, values: list[int]) -> None:
    struct.pack_into(f"{len(values)}i", part, 0, *values)


def _reach(spans: list[Span]) -> int:
    """In pages. By the whole length, so that all chunks of a long prompt share one recording."""
    return ceil_div(max([max(span.sequence.length, span.pages.capacity) for span in spans]), PAGE_SIZE)


def _size_class(shape: Shape) -> Shape:
    """Steps of one class share most of their kernels."""
    return shape._replace(rows=next_power_of_two(shape.rows), length=next_power_of_two(shape.length), table_width=0)


def _padded_length(length: int) -> int:
    """64, 128, 256, then steps of 128 up to 1,024 and of 256 beyond."""
    step = clamp(next_power_of_two(length), _SHORTEST_PADDED, 128 if length <= 1024 else 256)
    return ceil_div(length, step) * step


def _aligned(count: int) -> int:
    """Each view starts on 16 bytes, since Triton compiles for the alignment."""
    return ceil_div(count, 4) * 4
