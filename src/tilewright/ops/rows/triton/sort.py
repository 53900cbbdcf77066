"""Sorts a scatter's indices by the row that they name, stably, and measures the segments of equal rows.

Most calls take a merge sort, in two launches for up to 32,768 indices. The first cuts the indices into lists, and ranks
each in its list by comparing all pairs: more work than a sorting network, but it spreads over the whole GPU. A merge
joins many lists at once, by a binary search in each, and the last one also measures the segments. Meanwhile the rows
that the scatter will need may be prefetched into L2.

Too many indices, or rows past 31 bits, go to torch's radix sort. Each position then finds the end of its segment by
binary search. In neither does a hot row cost more than any other.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.triton.indices import INDEX_SIZES, Indices, target_rows
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two

_BLOCK = 256  # positions for each program, around the radix sort
_SMALL = 32768  # indices that one merge can join
# Fills the lists to one length, and sorts last.
_PADDING = tl.constexpr(2**31 - 2)


class Prefetch(NamedTuple):
    """The rows to prefetch into L2. By default, nothing."""

    src: torch.Tensor | None = None
    dst: torch.Tensor | None = None
    rows: int = 0  # of src, from its first
    layout: tuple[int, ...] | None = None


class PrefetchConfig(NamedTuple):
    max_bytes: int
    step_bytes: int


@launch_rule("triton.scatter_prefetch")
def prefetch_config() -> PrefetchConfig:
    return PrefetchConfig(max_bytes=12 << 20, step_bytes=64)


def prefetch_of(src: torch.Tensor, stride: int, dst: torch.Tensor) -> Prefetch:
    """`src` is rows of adjacent elements, `stride` apart."""
    (rows, width), (max_bytes, step_bytes) = dst.shape, prefetch_config()
    if not (rows and step_bytes and dst.stride(1) == 1 and target_of(dst.device).capability):
        return Prefetch()
    step = step_bytes // max(src.element_size(), dst.element_size())
    layout = width, stride, dst.stride(0), step, next_power_of_two(ceil_div(width - 1, step) + 1)
    return Prefetch(src, dst, max_bytes // (width * (src.element_size() + dst.element_size())), layout)


@triton.jit
def _prefetch_rows(src: tl.tensor, positions: tl.tensor, dst: tl.tensor, rows: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """All of `positions` and `rows` must exist."""
    width, src_stride, dst_stride, step = LAYOUT[0], LAYOUT[1], LAYOUT[2], LAYOUT[3]
    columns = tl.minimum(tl.arange(0, LAYOUT[4]) * step, width - 1)[None, :]
    _prefetch(src + positions.to(tl.int64)[:, None] * src_stride + columns)
    _prefetch(dst + rows.to(tl.int64)[:, None] * dst_stride + columns)


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


class SortedIndices(NamedTuple):
    """For each sorted position."""

    keys: torch.Tensor  # its row of the table, or -1
    spans: torch.Tensor  # how many positions remain in its segment, itself included: negated unless it is the head
    order: torch.Tensor  # the position that it came from
    starts: torch.Tensor  # its segment's head, if that was asked for


class MergeSortConfig(NamedTuple):
    max_indices: int  # past this, a radix sort is faster
    max_list: int  # the longest list of the first launch
    block_ranked: int  # positions for each of its programs
    block_compared: int  # with this many others at a time
    list_warps: int
    ways: int  # lists that are merged at once
    block: int  # positions for each program of a merge
    merge_warps: int


@launch_rule("triton.merge_sort")
def merge_sort_config(is_large: bool) -> MergeSortConfig:
    """A large sort is bound by its work, so its lists are short. A small one is bound by its launches."""
    # Under PDL, programs of several warps pile up on the SMs that come free first. Few of one warp fit on each.
    warps = 1 if is_large else 4
    return MergeSortConfig(
        max_indices=2**18,
        max_list=512 if is_large else 2048,
        block_ranked=32,
        block_compared=64 * warps,
        list_warps=warps,
        ways=8 if is_large else 16,
        block=32,
        merge_warps=warps,
    )


@triton.jit(do_not_specialize=[*INDEX_SIZES, "length", "prefetched_rows"])
def rank_sort_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    map_size: tl.tensor,
    table_rows: tl.tensor,
    idx_stride: tl.tensor,
    map_stride: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    length: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    prefetched_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_RANKED: tl.constexpr,
    BLOCK_COMPARED: tl.constexpr,
    WARPS: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_RANKED
    start, positions = first // length * length, first + tl.arange(0, BLOCK_RANKED)
    end, others = tl.minimum(start + length, count), start + tl.arange(0, BLOCK_COMPARED)
    indices = idx, row_map, fault, end, map_size, table_rows, idx_stride, map_stride
    wait_for_inputs(USE_PDL)
    following = target_rows(*indices, others.to(tl.int64), None).to(tl.int32)
    key = target_rows(*indices, positions.to(tl.int64), FAULT).to(tl.int32)
    if src is not None and first < prefetched_rows:
        _prefetch_rows(src, tl.minimum(positions, count - 1), dst, tl.maximum(key, 0), LAYOUT)
    key = tl.where(positions < count, key, _PADDING)
    is_earlier_duplicate = (key[None, :] == key[:, None]) & (positions[:, None] < positions[None, :])
    rank = _sum_in_threads(is_earlier_duplicate.to(tl.uint32), WARPS)
    for _ in range(start, end, BLOCK_COMPARED):
        # Less 1, an earlier program's equal key counts as lower. The sign of a difference is the cheapest comparison.
        other = tl.where(others < end, following - (others < first).to(tl.int32), _PADDING)
        others += BLOCK_COMPARED
        following = target_rows(*indices, others.to(tl.int64), None).to(tl.int32)
        rank += _sum_in_threads((other[:, None] - key[None, :]).to(tl.uint32, bitcast=True) >> 31, WARPS)
    place = tl.where(positions < count, start + tl.sum(rank, axis=0).to(tl.int32), positions)
    tl.store(keys + place, key)
    tl.store(order + place, positions)


@triton.jit
def _sum_in_threads(tile: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Down to a row for each warp."""
    return tl.sum(tl.reshape(tile, (tile.shape[0] // WARPS, WARPS, tile.shape[1])), axis=0)


@triton.jit
def _upper_bound(keys: tl.tensor, limit: tl.tensor, start: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The first of `length` positions from `start` whose key is above `limit`, or the one after them."""
    choices = length + 1
    while choices > 1:
        half = choices // 2
        start = tl.where(tl.load(keys + (half - 1) + start) <= limit, start + half, start)
        choices -= half
    return start


@triton.jit
def _sum_over_lists(counts: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(counts, (WAYS, counts.shape[0] // WAYS)), axis=0)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["keys", "order"])
def merge_kernel(
    keys: tl.tensor,
    order: tl.tensor,
    merged_keys: tl.tensor,
    merged_order: tl.tensor,
    spans: tl.tensor,
    starts: tl.tensor,
    length: tl.tensor,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merges each WAYS lists of `length` into one. A lane is a position, and a list to search for its key.

    If Triton knew the alignment, it would give a thread four neighbours, and a warp's probes would scatter.
    """
    first, lanes = tl.program_id(0) * BLOCK, tl.arange(0, WAYS * BLOCK)
    group = first // (length * WAYS) * (length * WAYS)
    positions, lane_positions = first + tl.arange(0, BLOCK), first + lanes % BLOCK
    start = group + lanes // BLOCK * length
    end, starts_sum = start + length, WAYS * group + WAYS * (WAYS - 1) // 2 * length
    wait_for_inputs(USE_PDL)
    key, own_key, own_order = tl.load(keys + lane_positions), tl.load(keys + positions), tl.load(order + positions)
    if spans is None:
        # Equal keys of earlier lists go first.
        cut = _upper_bound(keys, key - (start > lane_positions).to(tl.int32), start, length)
        is_own_list = (lane_positions - start).to(tl.uint32) < length.to(tl.uint32)
        place = group + _sum_over_lists(tl.where(is_own_list, lane_positions, cut), WAYS) - starts_sum
    else:
        lower = _upper_bound(keys, key - 1, start, length)
        # Most segments have few positions in a list, and a short search finds their ends.
        upper = _upper_bound(keys, key, tl.minimum(lower, end - 3), tl.full((), 3, tl.int32))
        if tl.max(upper - lower) == 3:
            upper = _upper_bound(keys, key, start, length)
        head = _sum_over_lists(lower, WAYS)
        place = _sum_over_lists(tl.minimum(tl.maximum(lane_positions, lower), upper), WAYS)
        remaining = tl.where(own_key >= 0, _sum_over_lists(upper, WAYS) - place, 0)
        head, place = head - starts_sum, place - starts_sum
        tl.store(spans + place, tl.where(place > head, -remaining, remaining))
        if starts is not None:
            tl.store(starts + place, head)
    tl.store(merged_keys + place, own_key)
    tl.store(merged_order + place, own_order)


def fits_merge_sort(count: int, table_rows: int) -> bool:
    return 0 < count <= merge_sort_config(count > _SMALL).max_indices and table_rows < 2**31 - 1


def merge_sort(indices: Indices, fault: Fault, prefetch: Prefetch, *, finds_starts: bool) -> SortedIndices:
    count, pdl = indices.total, with_pdl(indices.idx.device)
    config = merge_sort_config(count > _SMALL)
    _, max_list, block_ranked, block_compared, list_warps, ways, block, merge_warps = config
    merges = 1
    while max_list * ways**merges < count:
        merges += 1
    # The shortest lists that so many merges can join.
    length = ceil_div(count, ways**merges * block_ranked) * block_ranked
    padded = length * ways**merges
    scratch = new_output(indices.idx, (8, padded), torch.int32)
    keys, spare_keys, spans, starts = (scratch[at] for at in range(4))
    order, spare_order = (scratch[at : at + 2].view(-1).view(torch.int64) for at in (4, 6))
    launch(
        rank_sort_kernel, padded // block_ranked, *indices, keys, order, length,
        prefetch.src, prefetch.dst, prefetch.rows, LAYOUT=prefetch.layout, BLOCK_RANKED=block_ranked,
        BLOCK_COMPARED=block_compared, WARPS=list_warps, FAULT=fault.code, num_warps=list_warps, **pdl,
    )  # fmt: skip
    while length < padded:
        segments = (spans, starts if finds_starts else None) if length * ways == padded else (None, None)
        launch(
            merge_kernel, padded // block, keys, order, spare_keys, spare_order, *segments, length,
            WAYS=ways, BLOCK=block, num_warps=merge_warps, **pdl,
        )  # fmt: skip
        keys, spare_keys, order, spare_order, length = spare_keys, keys, spare_order, order, length * ways
    return SortedIndices(keys[:count], spans[:count], order[:count], starts[:count])


@triton.jit(do_not_specialize=INDEX_SIZES)
def sort_keys_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    map_size: tl.tensor,
    table_rows: tl.tensor,
    idx_stride: tl.tensor,
    map_stride: tl.tensor,
    keys: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    rows = target_rows(idx, row_map, fault, count, map_size, table_rows, idx_stride, map_stride, positions, FAULT)
    tl.store(keys + positions, rows.to(keys.dtype.element_ty), mask=positions < count)


@triton.jit(do_not_specialize=["count", "halvings"])
def spans_kernel(
    keys: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    halvings: tl.tensor,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """How many positions remain in each one's segment, itself included: negated unless it is the head, 0 if skipped."""
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    key = tl.load(keys + positions, mask=positions < count, other=-1)
    previous = tl.load(keys + positions - 1, mask=(positions > 0) & (positions < count), other=-1)
    last = positions
    for halving in range(halvings):
        probe = last + (1 << (halvings - 1 - halving))
        last = tl.where(tl.load(keys + probe, mask=probe < count, other=-2) == key, probe, last)
    remaining = tl.where(key >= 0, last + 1 - positions, 0).to(tl.int32)
    tl.store(spans + positions, tl.where(previous == key, -remaining, remaining), mask=positions < count)


def sort_indices(indices: Indices, fault: Fault) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each sorted position: its row of the table or -1, its span, and the position that it came from."""
    if fits_merge_sort(indices.total, indices.table_rows):
        return merge_sort(indices, fault, Prefetch(), finds_starts=False)[:3]
    count, programs, pdl = indices.total, ceil_div(indices.total, _BLOCK), with_pdl(indices.idx.device)
    keys = new_output(indices.idx, (count,), torch.int32 if indices.table_rows <= 2**31 else torch.int64)
    launch(sort_keys_kernel, programs, *indices, keys, BLOCK=_BLOCK, FAULT=fault.code, **pdl)
    keys, order = torch.sort(keys, stable=True)
    spans = new_output(keys, (count,), torch.int32)
    launch(spans_kernel, programs, keys, spans, count, count.bit_length(), BLOCK=_BLOCK, **pdl)
    return keys, spans, order
