"""A replay's scratch: the new tensors that only kernels see. An allocation takes a third as long as a launch."""

from typing import NamedTuple

import torch

from tilewright.runtime.fast_path import private
from tilewright.runtime.fast_path.program import Value
from tilewright.runtime.once import once
from tilewright.spec import ceil_div

# That of torch's allocator on CUDA.
_ALIGNMENT = 512
_LENT_BYTES = 32 << 10


class Scratch(NamedTuple):
    allocation: Value
    address: Value
    nbytes: int


def merged(parts: list[Scratch]) -> Scratch:
    """Rewrites the steps, so that the first part allocates for all. Its address must be the first to be taken."""
    whole, end = parts[0], 0
    for part in parts:
        if part is not whole:
            part.address.template, part.address.terms = "{} + {}", (whole.address, end)
        end += ceil_div(part.nbytes, _ALIGNMENT) * _ALIGNMENT
    whole.allocation.terms = whole.allocation.terms[0], (end,), (1,), torch.uint8
    return whole._replace(nbytes=end)


def lend(scratch: Scratch, place: torch.device, stream: Value) -> None:
    """For a lone launch. The default stream is never captured and runs one kernel at a time, so one buffer serves."""
    allocation, address, nbytes = scratch
    if nbytes <= _LENT_BYTES and private.current_raw_stream(place.index) == 0:
        allocation.template, allocation.terms = f"{{}} and {allocation.template}", (stream, *allocation.terms)
        address.template, address.terms = "{}.data_ptr() if {} else {}", (allocation, stream, _lent(place).data_ptr())


@once
def _lent(place: torch.device) -> torch.Tensor:
    return torch.empty(_LENT_BYTES, dtype=torch.uint8, device=place)
