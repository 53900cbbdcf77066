"""Finds a recurrent op's sequences for its CPU kernels. It checks every index, so a bad one changes no state."""

from tilewright.ops._common.sequences import BAD_OFFSETS, counts
from tilewright.runtime.cpu.arrays import operand
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import View
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

_BAD_OFFSETS = BAD_OFFSETS.code


@kernel
def _locate(
    first: int, last: int, scratch: View, offsets: View | None, slots: View | None, spans: View, count: int,
    tokens: int, pool: int, bad_slot: int,
) -> int:  # fmt: skip
    start = 0
    for row in range(len(spans)):
        if offsets is None:
            index, stop = row, start + tokens // count
        else:
            index, stop = row - 1, offsets[row] if row <= count else tokens
        if not start <= stop <= tokens:
            return _BAD_OFFSETS
        reads = writes = index if index < count else -1
        if slots is not None and writes >= 0:
            reads, writes = slots[0, index], slots[1, index]
            if not (-1 <= reads < pool and -1 <= writes < pool):
                return bad_slot
        spans[row, 0], spans[row, 1], spans[row, 2], spans[row, 3] = start, stop, reads, writes
        start = stop
    return 0


def find_spans(
    x: Tensor, offsets: Tensor | None, slots: Tensor | None = None, pool: int = 0, bad_slot: Fault | None = None
) -> Tensor:
    """Rows of (start, stop, state read, state written), which cover x's tokens. One that writes -1 is padding.

    With no `slots` into a `pool` of states, each sequence has the state of its own index.
    """
    count, tokens = counts(x, offsets)
    spans = empty((count if offsets is None else count + 2, 4), "int64")
    _locate(1, operand(offsets), operand(slots), spans, count, tokens, pool, bad_slot.code if bad_slot else 0, cost=1)
    return spans
