"""Brings a batch's distinct rows from an offloaded table to the device, or has them brought early. No host sync.

Prefetched rows are a cache. An optimizer's step strikes out those that it updates, any other write that torch counts
drops them all, and a lookup reads from the table whatever is missing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tilewright.errors import UnsupportedError
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops.rows import gather_rows, scatter_copy_rows
from tilewright.ops.sparse_optimizer.host_memory import Block, block_of


@dataclass
class _Prefetched:
    ordered: torch.Tensor
    # The id whose current row each of `rows` holds, or -1.
    held: torch.Tensor
    rows: torch.Tensor
    ready: torch.cuda.Event | None
    version: tuple[int, int]


def staged(weight: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows on the device, and for each id its place among them. A bad id is reported as `gather_rows` does."""
    ids, block = ids.long().contiguous(), block_of(weight)
    ordered, missing = _distinct(ids)
    early = block.prefetched.popleft() if block and block.prefetched and not _is_capturing(weight) else None
    if block is None or early is None or early.version != _version(weight, block):
        return gather_rows(weight.detach(), missing), torch.searchsorted(ordered, ids)
    missing, places = _struck_out(ordered, missing, early.held)
    rows = gather_rows(weight.detach(), missing)
    if early.ready is not None:
        torch.cuda.current_stream(weight.device).wait_event(early.ready)
    scatter_copy_rows(early.rows, places, rows, unique=True)
    if early.ready is not None:
        # The side stream may now reuse that memory. `record_stream` would hold it for each step that the host is ahead.
        block.streams[weight.device].wait_stream(torch.cuda.current_stream(weight.device))
    return rows, torch.searchsorted(ordered, ids)


def prefetch(weight: torch.Tensor, ids: torch.Tensor) -> None:
    if (block := block_of(weight)) is None:
        return
    if block.is_captured or _is_capturing(weight):
        raise UnsupportedError("prefetch cannot see what a CUDA graph updates, so use one or the other")
    ordered, held = _distinct(ids.long())
    if weight.is_cuda:
        if weight.device not in block.streams:
            block.streams[weight.device] = torch.cuda.Stream(weight.device)
        side, wanted = block.streams[weight.device], held.clone()
        side.wait_stream(torch.cuda.current_stream(weight.device))
        wanted.record_stream(side)
        with torch.cuda.stream(side):
            rows = gather_rows(weight.detach(), wanted)
        ready = side.record_event()
    else:
        rows, ready = gather_rows(weight.detach(), held), None
    block.prefetched.append(_Prefetched(ordered, held, rows, ready, _version(weight, block)))


@contextmanager
def updating(weight: torch.Tensor, block: Block, ids: torch.Tensor) -> Iterator[None]:
    """Around a write to the rows `ids` alone. It need not wait for a prefetch, whose copies of them go unused."""
    if _is_capturing(weight):
        block.is_captured = True
        block.prefetched.clear()
    current = [each for each in block.prefetched if each.version == _version(weight, block)]
    block.prefetched.clear()
    for each in current:
        each.held = _struck_out(each.ordered, each.held, ids)[0]
    yield
    for each in current:
        each.version = _version(weight, block)
        block.prefetched.append(each)


@fast_path
def _distinct(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids in order, and the same with -1 for each repeat. Both end in a spare entry, so no search falls off."""
    ordered = torch.cat([ids.reshape(-1), ids.new_full((1,), torch.iinfo(torch.int64).max)]).sort().values
    firsts = ordered.clone()
    firsts[1:].masked_fill_(ordered[1:] == ordered[:-1], -1)
    firsts[-1:].fill_(-1)
    return ordered, firsts


@fast_path
def _struck_out(ordered: torch.Tensor, firsts: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`firsts` with -1 for each of `ids`, and where each of those first comes in `ordered`, or -1."""
    places = torch.searchsorted(ordered, ids.contiguous())
    places.masked_fill_((ordered.index_select(0, places) != ids) | (ids < 0), -1)
    # Place -1 is the spare entry.
    return firsts.index_fill(0, places, -1), places


def _version(weight: torch.Tensor, block: Block) -> tuple[int, int]:
    """Writes are counted apart for the parameter, and for the CPU tensor that a state_dict holds."""
    return weight._version, block.bytes._version


def _is_capturing(weight: torch.Tensor) -> bool:
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()
