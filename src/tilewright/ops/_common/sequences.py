"""The sequences of a recurrent op: the rows of a batch, or with `offsets`, runs of one axis."""

from collections.abc import Callable
from itertools import pairwise

from tilewright.ops._common.array_api import namespace
from tilewright.ops._common.operands import require_axes, require_indices
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

BAD_OFFSETS = Fault("offsets must lie between 0 and the number of tokens, and never decrease")


def count_sequences(op: str, axes: str, offsets: Tensor | None, **operands: Tensor) -> int:
    """`axes` names those that follow a token's."""
    require_axes(op, f"{'batch, length' if offsets is None else 'tokens'}, {axes}", **operands)
    if offsets is None:
        return next(iter(operands.values())).shape[0]
    require_indices(op, offsets=offsets)
    require_axes(op, "sequences + 1", offsets=offsets)
    if offsets.shape[0] == 0:
        raise ValueError(f"{op}: offsets needs one entry for each sequence, plus one, but is empty")
    return offsets.shape[0] - 1


def counts(x: Tensor, offsets: Tensor | None) -> tuple[int, int]:
    """Of the sequences, and of all their tokens."""
    return (x.shape[0], x.shape[0] * x.shape[1]) if offsets is None else (offsets.shape[0] - 1, x.shape[0])


def over_sequences(
    batched: Callable[..., tuple[Tensor, Tensor]], inputs: list[Tensor], state: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For references: `batched(*inputs, state)`, which gives an output shaped as its first input, and a new state."""
    if offsets is None:
        return batched(*inputs, state)
    xp, first, bounds = namespace(state), inputs[0], offsets.tolist()
    BAD_OFFSETS.raise_if(any(stop < start for start, stop in pairwise([0, *bounds, first.shape[0]])))
    outputs, states = [xp.zeros_like(first[: bounds[0]])], [state[:0]]
    for index, (start, stop) in enumerate(pairwise(bounds)):
        output, last = batched(*[x[None, start:stop] for x in inputs], state[index : index + 1])
        outputs.append(output[0])
        states.append(last)
    return xp.concat([*outputs, xp.zeros_like(first[bounds[-1] :])]), xp.concat(states)
