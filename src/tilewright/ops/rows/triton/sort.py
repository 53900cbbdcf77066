"""Sorts a scatter's indices by the row that they name, stably, and measures the runs of equal rows.

`triton_merge.py` does both for most calls. What it cannot take goes to torch's radix sort. Each position then finds the
end of its run by bisection, so a long run costs no more than a short one.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.triton import merge as triton_merge
from tilewright.ops.rows.triton.targets import SIZES, Indices, target_rows
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_POSITIONS = 256  # for each program


@triton.jit(do_not_specialize=SIZES)
def keys_kernel(
    idx: tl.tensor,
    row_map: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    table_rows: tl.tensor,
    idx_step: tl.tensor,
    map_step: tl.tensor,
    keys: tl.tensor,
    POSITIONS: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    wait_for_inputs(USE_PDL)
    rows = target_rows(idx, row_map, fault, count, entries, table_rows, idx_step, map_step, positions, FAULT)
    tl.store(keys + positions, rows.to(keys.dtype.element_ty), mask=positions < count)


@triton.jit(do_not_specialize=["count", "halvings"])
def spans_kernel(
    keys: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    halvings: tl.tensor,
    POSITIONS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """How many positions remain in each one's run, itself included: negated unless it is the head, 0 if skipped."""
    positions = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    wait_for_inputs(USE_PDL)
    key = tl.load(keys + positions, mask=positions < count, other=-1)
    previous = tl.load(keys + positions - 1, mask=(positions > 0) & (positions < count), other=-1)
    last = positions
    for halving in range(halvings):
        probe = last + (1 << (halvings - 1 - halving))
        last = tl.where(tl.load(keys + probe, mask=probe < count, other=-2) == key, probe, last)
    remaining = tl.where(key >= 0, last + 1 - positions, 0).to(tl.int32)
    tl.store(spans + positions, tl.where(previous == key, -remaining, remaining), mask=positions < count)


def sorted_runs(indices: Indices, fault: Fault) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each sorted position: its row of the table or -1, its span, and the position that it came from."""
    if triton_merge.takes(indices.total, indices.table_rows):
        return triton_merge.sorted_runs(indices, fault)[:3]
    count, programs, pdl = indices.total, ceil_div(indices.total, _POSITIONS), with_pdl(indices.idx.device)
    keys = new_output(indices.idx, (count,), torch.int32 if indices.table_rows <= 2**31 else torch.int64)
    launch(keys_kernel, programs, *indices, keys, POSITIONS=_POSITIONS, FAULT=fault.code, **pdl)
    keys, order = torch.sort(keys, stable=True)
    spans = new_output(keys, (count,), torch.int32)
    launch(spans_kernel, programs, keys, spans, count, count.bit_length(), POSITIONS=_POSITIONS, **pdl)
    return keys, spans, order
