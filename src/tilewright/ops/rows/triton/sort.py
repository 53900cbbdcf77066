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
    starts: torch.Tensor  # its segment's head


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
def merge_sort_config() -> MergeSortConfig:
    return MergeSortConfig(
        max_indices=2**18,
        max_list=2048,
        block_ranked=32,
        block_compared=128,
        list_warps=4,
        ways=16,
        block=32,
        merge_warps=4,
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
    lower_count = tl.zeros((BLOCK_COMPARED, BLOCK_RANKED), tl.uint32)
    for _ in range(start, end, BLOCK_COMPARED):
        # Less 1, an earlier program's equal key counts as lower. The sign of a difference is the cheapest comparison.
        other = tl.where(others < end, following - (others < first).to(tl.int32), 2**31 - 2)
        others += BLOCK_COMPARED
        following = target_rows(*indices, others.to(tl.int64), None).to(tl.int32)
        lower_count += (other[:, None] - key[None, :]).to(tl.uint32, bitcast=True) >> 31
    is_earlier_duplicate = (key[None, :] == key[:, None]) & (positions[:, None] < positions[None, :])
    place = start + tl.sum(lower_count, axis=0).to(tl.int32) + tl.sum(is_earlier_duplicate.to(tl.int32), axis=0)
    tl.store(keys + place, key, mask=positions < count)
    tl.store(order + place, positions, mask=positions < count)


@triton.jit
def _upper_bound(keys: tl.tensor, limit: tl.tensor, start: tl.tensor, end: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The first position from `start` whose key is above `limit`, or `end`. It is under `2 * step` away."""
    last = start - 1
    while step > 0:
        probe = tl.minimum(last + step, end - 1)
        last = tl.where(tl.load(keys + probe.to(tl.uint32)) <= limit, probe, last)
        step //= 2
    return last + 1


@triton.jit
def _sum_over_lists(counts: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(counts, (WAYS, counts.shape[0] // WAYS)), axis=0)


@triton.jit(do_not_specialize=["count", "length", "first_step"])
def merge_kernel(
    keys: tl.tensor,
    order: tl.tensor,
    merged_keys: tl.tensor,
    merged_order: tl.tensor,
    spans: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    first_step: tl.tensor,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merges each WAYS lists of `length` into one. A lane is a position, and a list to search for its key."""
    first, lanes = tl.program_id(0) * BLOCK, tl.arange(0, WAYS * BLOCK)
    group = first // (length * WAYS) * (length * WAYS)
    # Clamped and not masked, or Triton would give a thread four neighbours, and a warp's probes would scatter.
    # Lanes past the end repeat the last position's work.
    positions = tl.minimum(first + tl.arange(0, BLOCK), count - 1)
    lane_positions = tl.minimum(first + lanes % BLOCK, count - 1)
    start = tl.minimum(group + lanes // BLOCK * length, count)
    end = tl.minimum(start + length, count)
    wait_for_inputs(USE_PDL)
    key, own_key, own_order = tl.load(keys + lane_positions), tl.load(keys + positions), tl.load(order + positions)
    if length * WAYS < count:
        # Equal keys of earlier lists go first.
        cut = _upper_bound(keys, key - (start > lane_positions).to(tl.int32), start, end, first_step)
        is_own_list = (start <= lane_positions) & (lane_positions < end)
        place = group + _sum_over_lists(tl.where(is_own_list, lane_positions, cut) - start, WAYS)
    else:
        lower = _upper_bound(keys, key - 1, start, end, first_step)
        # Most segments are short, and a few steps find their ends.
        passes_3 = (tl.load(keys + tl.minimum(lower + 3, end - 1)) == key) & (lower + 3 < end)
        passes_31 = (tl.load(keys + tl.minimum(lower + 31, end - 1)) == key) & (lower + 31 < end)
        upper = _upper_bound(keys, key, lower, end, tl.max(tl.where(passes_31, first_step, tl.where(passes_3, 16, 2))))
        head = _sum_over_lists(lower - start, WAYS)
        rank = _sum_over_lists(tl.minimum(tl.maximum(lane_positions, lower), upper) - lower, WAYS)
        place, remaining = head + rank, tl.where(own_key >= 0, _sum_over_lists(upper - lower, WAYS) - rank, 0)
        tl.store(spans + place, tl.where(rank > 0, -remaining, remaining))
        tl.store(starts + place, head)
    tl.store(merged_keys + place, own_key)
    tl.store(merged_order + place, own_order)


def fits_merge_sort(count: int, table_rows: int) -> bool:
    return 0 < count <= merge_sort_config().max_indices and table_rows < 2**31 - 1


def merge_sort(indices: Indices, fault: Fault, prefetch: Prefetch = Prefetch()) -> SortedIndices:  # noqa: B008
    count, pdl = indices.total, with_pdl(indices.idx.device)
    _, max_list, block_ranked, block_compared, list_warps, ways, block, merge_warps = merge_sort_config()
    merges = 1
    while max_list * ways**merges < count:
        merges += 1
    # The shortest lists that so many merges can join.
    length = ceil_div(count, ways**merges * block_ranked) * block_ranked
    # One allocation, in which each array is aligned whatever the count.
    scratch = new_output(indices.idx, (8, ceil_div(count, 4) * 4), torch.int32)
    keys, spare_keys, spans, starts = (scratch[at] for at in range(4))
    order, spare_order = (scratch[at : at + 2].view(-1).view(torch.int64) for at in (4, 6))
    launch(
        rank_sort_kernel, ceil_div(count, block_ranked), *indices, keys, order, length,
        prefetch.src, prefetch.dst, prefetch.rows, LAYOUT=prefetch.layout,
        BLOCK_RANKED=block_ranked, BLOCK_COMPARED=block_compared, FAULT=fault.code, num_warps=list_warps, **pdl,
    )  # fmt: skip
    for _ in range(merges):
        launch(
            merge_kernel, ceil_div(count, block), keys, order, spare_keys, spare_order, spans, starts,
            count, length, 1 << (length.bit_length() - 1), WAYS=ways, BLOCK=block, num_warps=merge_warps, **pdl,
        )  # fmt: skip
        keys, spare_keys, order, spare_order, length = spare_keys, keys, spare_order, order, length * ways
    return SortedIndices(keys, spans, order, starts)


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
        return merge_sort(indices, fault)[:3]
    count, programs, pdl = indices.total, ceil_div(indices.total, _BLOCK), with_pdl(indices.idx.device)
    keys = new_output(indices.idx, (count,), torch.int32 if indices.table_rows <= 2**31 else torch.int64)
    launch(sort_keys_kernel, programs, *indices, keys, BLOCK=_BLOCK, FAULT=fault.code, **pdl)
    keys, order = torch.sort(keys, stable=True)
    spans = new_output(keys, (count,), torch.int32)
    launch(spans_kernel, programs, keys, spans, count, count.bit_length(), BLOCK=_BLOCK, **pdl)
    return keys, spans, order
