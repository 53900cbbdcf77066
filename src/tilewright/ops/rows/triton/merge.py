"""A stable merge sort of a scatter's indices, in two launches for up to 32,768 of them.

The indices are cut into lists. An index's place in its list is the number that sort before it, and the first launch
counts those by comparing every pair: more work than a sorting network, but it spreads over the whole GPU. A merge
joins many lists at once, and finds that number in each by bisection. The last merge also measures the runs of equal
rows. No step waits on a hot row. Rows must fit in 31 bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.triton.ahead import Ahead, fetch_ahead
from tilewright.ops.rows.triton.targets import SIZES, Indices, target_rows
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div


class Runs(NamedTuple):
    """For each sorted position."""

    keys: torch.Tensor  # its row of the table, or -1
    spans: torch.Tensor  # how many positions remain in its run, itself included: negated unless it is the head
    order: torch.Tensor  # the position that it came from
    starts: torch.Tensor  # its run's head


class Plan(NamedTuple):
    most: int  # indices; past this, a radix sort is quicker
    longest: int  # list of the first launch
    ranked: int  # positions for each of its programs
    compared: int  # with this many others at a time
    list_warps: int
    ways: int  # lists that are merged at once
    positions: int  # for each program of a merge
    warps: int


@launch_rule("triton.merge_sort")
def plan() -> Plan:
    return Plan(most=2**18, longest=2048, ranked=32, compared=128, list_warps=4, ways=16, positions=32, warps=4)


@triton.jit(do_not_specialize=[*SIZES, "length", "fetched"])
def sort_lists_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    table_rows: tl.tensor,
    idx_step: tl.tensor,
    map_step: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    length: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    fetched: tl.tensor,
    LAYOUT: tl.constexpr,
    RANKED: tl.constexpr,
    COMPARED: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    first = tl.program_id(0) * RANKED
    start, positions = first // length * length, first + tl.arange(0, RANKED)
    end, others = tl.minimum(start + length, count), start + tl.arange(0, COMPARED)
    indices = idx, row_map, fault, end, entries, table_rows, idx_step, map_step
    wait_for_inputs(USE_PDL)
    following = target_rows(*indices, others.to(tl.int64), None).to(tl.int32)
    key = target_rows(*indices, positions.to(tl.int64), FAULT).to(tl.int32)
    if src is not None and first < fetched:
        fetch_ahead(src, tl.minimum(positions, count - 1), dst, tl.maximum(key, 0), LAYOUT)
    before = tl.zeros((COMPARED, RANKED), tl.uint32)
    for _ in range(start, end, COMPARED):
        # Less 1, an earlier program's equal key counts as lower. The sign of a difference is the cheapest comparison.
        other = tl.where(others < end, following - (others < first).to(tl.int32), 2**31 - 2)
        others += COMPARED
        following = target_rows(*indices, others.to(tl.int64), None).to(tl.int32)
        before += (other[:, None] - key[None, :]).to(tl.uint32, bitcast=True) >> 31
    is_earlier_twin = (key[None, :] == key[:, None]) & (positions[:, None] < positions[None, :])
    place = start + tl.sum(before, axis=0).to(tl.int32) + tl.sum(is_earlier_twin.to(tl.int32), axis=0)
    tl.store(keys + place, key, mask=positions < count)
    tl.store(order + place, positions, mask=positions < count)


@triton.jit
def _first_above(keys: tl.tensor, limit: tl.tensor, start: tl.tensor, end: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The first position from `start` whose key is above `limit`, or `end`. It is under `2 * step` away."""
    last = start - 1
    while step > 0:
        probe = tl.minimum(last + step, end - 1)
        last = tl.where(tl.load(keys + probe.to(tl.uint32)) <= limit, probe, last)
        step //= 2
    return last + 1


@triton.jit
def _over_lists(counts: tl.tensor, WAYS: tl.constexpr) -> tl.tensor:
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
    POSITIONS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merges each WAYS lists of `length` into one. A lane is a position, and a list to search for its key."""
    first, lanes = tl.program_id(0) * POSITIONS, tl.arange(0, WAYS * POSITIONS)
    group = first // (length * WAYS) * (length * WAYS)
    # Clamped and not masked, or Triton would give a thread four neighbours, and a warp's probes would scatter.
    # Lanes past the end repeat the last position's work.
    positions = tl.minimum(first + tl.arange(0, POSITIONS), count - 1)
    asking = tl.minimum(first + lanes % POSITIONS, count - 1)
    start = tl.minimum(group + lanes // POSITIONS * length, count)
    end = tl.minimum(start + length, count)
    wait_for_inputs(USE_PDL)
    key, own_key, own_order = tl.load(keys + asking), tl.load(keys + positions), tl.load(order + positions)
    if length * WAYS < count:
        # Equal keys of earlier lists go first.
        cut = _first_above(keys, key - (start > asking).to(tl.int32), start, end, first_step)
        place = group + _over_lists(tl.where((start <= asking) & (asking < end), asking, cut) - start, WAYS)
    else:
        lower = _first_above(keys, key - 1, start, end, first_step)
        # Most runs are short, and a few steps find their ends.
        passes_3 = (tl.load(keys + tl.minimum(lower + 3, end - 1)) == key) & (lower + 3 < end)
        passes_31 = (tl.load(keys + tl.minimum(lower + 31, end - 1)) == key) & (lower + 31 < end)
        upper = _first_above(keys, key, lower, end, tl.max(tl.where(passes_31, first_step, tl.where(passes_3, 16, 2))))
        head, rank = (
            _over_lists(lower - start, WAYS),
            _over_lists(tl.minimum(tl.maximum(asking, lower), upper) - lower, WAYS),
        )
        place, remaining = head + rank, tl.where(own_key >= 0, _over_lists(upper - lower, WAYS) - rank, 0)
        tl.store(spans + place, tl.where(rank > 0, -remaining, remaining))
        tl.store(starts + place, head)
    tl.store(merged_keys + place, own_key)
    tl.store(merged_order + place, own_order)


def takes(count: int, table_rows: int) -> bool:
    return 0 < count <= plan().most and table_rows < 2**31 - 1


def sorted_runs(indices: Indices, fault: Fault, ahead: Ahead = Ahead()) -> Runs:  # noqa: B008
    count, pdl = indices.total, with_pdl(indices.idx.device)
    _, longest, ranked, compared, list_warps, ways, positions, warps = plan()
    merges = 1
    while longest * ways**merges < count:
        merges += 1
    # The shortest lists that so many merges can join.
    length = ceil_div(count, ways**merges * ranked) * ranked
    # One allocation, in which each array is aligned whatever the count.
    scratch = new_output(indices.idx, (8, ceil_div(count, 4) * 4), torch.int32)
    keys, spare_keys, spans, starts = (scratch[at] for at in range(4))
    order, spare_order = (scratch[at : at + 2].view(-1).view(torch.int64) for at in (4, 6))
    launch(
        sort_lists_kernel, ceil_div(count, ranked), *indices, keys, order, length, ahead.src, ahead.dst, ahead.rows,
        LAYOUT=ahead.layout, RANKED=ranked, COMPARED=compared, FAULT=fault.code, num_warps=list_warps, **pdl,
    )  # fmt: skip
    for _ in range(merges):
        launch(
            merge_kernel, ceil_div(count, positions), keys, order, spare_keys, spare_order, spans, starts,
            count, length, 1 << (length.bit_length() - 1), WAYS=ways, POSITIONS=positions, num_warps=warps, **pdl,
        )  # fmt: skip
        keys, spare_keys, order, spare_order, length = spare_keys, keys, spare_order, order, length * ways
    return Runs(keys, spans, order, starts)
