"""The collectives of expert parallelism and ring attention. Each starts at once, and may be waited for later.

A call opens with a header, which carries its sizes, and says whether the sender's arguments were good. So all ranks
learn of a mistake at the same point, and none is left waiting. Reading it is the call's only host sync.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_REFUSED = -1


class Transfer(NamedTuple):
    received: list[torch.Tensor]
    works: Sequence[Any] = ()
    # Held, so that their memory is not reused while it is being read.
    sent: Sequence[torch.Tensor] = ()

    def wait(self) -> list[torch.Tensor]:
        for work in self.works:
            work.wait()
        return self.received


class Peers:
    """The ranks of a group, during one call of `op`. Tensors are split and sized along their first axis."""

    def __init__(self, op: str, group: dist.ProcessGroup, device: torch.device) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"{op}: group must be a ProcessGroup that this rank belongs to, got {group!r}")
        if device.type != "cuda" and dist.get_backend(group) == "nccl":
            # So that a rank whose operands lie elsewhere can still tell the others.
            device = torch.device("cuda", torch.cuda.current_device())
        self.op, self.group, self.device = op, group, device
        self.rank, self.size = group.rank(), group.size()

    def all_to_all(
        self, tensors: Sequence[torch.Tensor], sending: list[int], receiving: list[int], overlaps: bool = False
    ) -> Transfer:
        """Unless it `overlaps` other work, it runs on the current stream, which saves two waits between streams."""
        sent = [x.contiguous() for x in tensors]
        received = [x.new_empty((sum(receiving), *x.shape[1:])) for x in sent]
        works = [
            dist.all_to_all_single(into, x, receiving, sending, group=self.group, async_op=overlaps)
            for into, x in zip(received, sent, strict=True)
        ]
        return Transfer(received, works if overlaps else (), sent)

    def shift(self, tensors: Sequence[torch.Tensor], length: int) -> Transfer:
        """Send to the next rank, and receive as many tensors, of `length` rows, from the one before."""
        sent = [x.contiguous() for x in tensors]
        received = [x.new_empty((length, *x.shape[1:])) for x in sent]
        steps = [
            dist.P2POp(move, x, dist.get_global_rank(self.group, (self.rank + offset) % self.size), self.group)
            for move, offset, listed in ((dist.isend, 1, sent), (dist.irecv, -1, received))
            for x in listed
            if x.numel()
        ]
        return Transfer(received, dist.batch_isend_irecv(steps) if steps else (), sent)

    def swap_header(self, header: torch.Tensor, settings: str) -> tuple[list[list[int]], list[list[int]]]:
        """The counts that were sent and those received, each as a list by rank. `settings` names what must agree.

        `header` is int64, with a digest and four counts for each rank.
        """
        (_, *sent), (digests, *received) = self._swapped(header).mT.tolist()
        if _REFUSED in digests:
            raise ValueError(f"{self.op}: rank {digests.index(_REFUSED)} refused its arguments; its error says why")
        if len(set(digests)) > 1:
            raise ValueError(f"{self.op}: the ranks differ in {settings}, or make their calls in other orders")
        return sent, received

    def gather_count(self, digest: int, count: int, settings: str) -> list[int]:
        """Each rank's `count`, by a header. The GPU goes on with other work meanwhile."""
        with self._aside():
            return self.swap_header(self._header_of(digest, count), settings)[1][0]

    def _header_of(self, digest: int, count: int) -> torch.Tensor:
        return torch.tensor([[digest, count, 0, 0, 0]] * self.size, device=self.device)

    def _swapped(self, header: torch.Tensor) -> torch.Tensor:
        return torch.stack([header, *self.all_to_all([header], [1] * self.size, [1] * self.size).wait()])

    def _aside(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(_header_stream(self.device)) if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def refusing_together(self, x: torch.Tensor) -> Iterator[None]:
        """For all that comes before the header: an error here makes the other ranks raise too. `x` is an operand."""
        try:
            if isinstance(x, torch.Tensor) and x.device.type != self.device.type:
                raise ValueError(f"{self.op}: the group works on {self.device.type}, but an operand is on {x.device}")
            yield
        except Exception:
            with self._aside():
                self._swapped(self._header_of(_REFUSED, 0)).tolist()
            raise


def digest_of(settings: object) -> int:
    """31 bits, so that every digest reaches a kernel as the same type."""
    return zlib.crc32(repr(settings).encode()) >> 1


@functools.cache
def _header_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
