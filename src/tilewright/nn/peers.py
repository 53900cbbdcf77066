"""The collectives of expert parallelism and ring attention. Each starts at once, and may be waited for later.

A call opens with a header, which carries its sizes, and says whether the sender's arguments were good. So all ranks
learn of a mistake at the same point, and none is left waiting. Reading it is the call's only host sync. On CUDA
it has a stream of its own, so the GPU goes on with other work meanwhile.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_COUNTS = 4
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

    def send_header(self, settings: object, *counts: torch.Tensor | int) -> torch.Tensor:
        """Each of up to four counts is a number, or has one for each rank, and is then kept until `read_header`.

        `settings` must be equal on all ranks.
        """
        return self._send_header(zlib.crc32(repr(settings).encode()), *counts)

    def _send_header(self, *fields: torch.Tensor | int) -> torch.Tensor:
        """What goes to each rank, and then what comes from each."""
        with self._aside():
            header = torch.zeros((2, self.size, 1 + _COUNTS), dtype=torch.int64, device=self.device)
            columns = list(zip(header[0].unbind(1), fields, strict=False))
            for column, field in columns:
                if isinstance(field, int):
                    column.fill_(field)
        computed = [(column, field) for column, field in columns if isinstance(field, torch.Tensor)]
        with self._aside(follows=bool(computed)):
            for column, field in computed:
                column.copy_(field)
            self._swap(*header)
        return header

    def _swap(self, sent: torch.Tensor, received: torch.Tensor) -> None:
        dist.all_to_all_single(received, sent, group=self.group)

    def _aside(self, follows: bool = False) -> AbstractContextManager[Any]:
        """The header's stream, which if it `follows`, first waits for what the current one has been given."""
        if self.device.type != "cuda":
            return nullcontext()
        stream = _header_stream(self.device)
        if follows:
            stream.wait_stream(torch.cuda.current_stream(self.device))
        return torch.cuda.stream(stream)

    def read_header(self, header: torch.Tensor, settings: str) -> tuple[list[list[int]], list[list[int]]]:
        """The counts that were sent and those received, each as a list by rank. `settings` names what must agree."""
        with self._aside():
            (_, *sent), (digests, *received) = header.mT.tolist()
        if _REFUSED in digests:
            raise ValueError(f"{self.op}: rank {digests.index(_REFUSED)} refused its arguments; its error says why")
        if len(set(digests)) > 1:
            raise ValueError(f"{self.op}: the ranks differ in {settings}, or make their calls in other orders")
        return sent, received

    @contextmanager
    def refusing_together(self, x: torch.Tensor) -> Iterator[None]:
        """For all that comes before `send_header`: an error here makes the other ranks raise too. `x` is an operand."""
        try:
            if isinstance(x, torch.Tensor) and x.device.type != self.device.type:
                raise ValueError(f"{self.op}: the group works on {self.device.type}, but an operand is on {x.device}")
            yield
        except Exception:
            header = self._send_header(_REFUSED)
            with self._aside():
                header.tolist()
            raise


@functools.cache
def _header_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
