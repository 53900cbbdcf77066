"""Times, on one card, what expert parallelism and ring attention add to the plain layer and to one attention call.

Times are by the wall clock, since both wait for the host once a call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tilewright.bench.results import Limits, Result, Timing
from tilewright.bench.timing import Call, wall_seconds
from tilewright.errors import UnsupportedError
from tilewright.ops.attention import attention
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "ranks"


class Experts(NamedTuple):
    """The whole expert-parallel path, with its all-to-alls, in a group of one."""

    shared_inner: int = 0
    tokens: int = 8192
    sizes: tuple[int, int, int, int] = (2048, 768, 128, 8)  # hidden, inner, experts, top_k

    @property
    def name(self) -> str:
        shared = ", a shared expert" * bool(self.shared_inner)
        return f"expert-parallel layer on one rank, {self.tokens:,} tokens{shared}, with backward"

    @property
    def flops(self) -> int:
        hidden, inner, _, top_k = self.sizes
        return 18 * self.tokens * hidden * (top_k * inner + self.shared_inner)

    @contextmanager
    def call(self, place: str, is_ours: bool) -> Iterator[Call]:
        import torch
        import torch.distributed as dist

        from tilewright.nn import MoE

        if is_ours:
            dist.init_process_group("gloo" if place == "cpu" else "nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            group, like = dist.group.WORLD if is_ours else None, _like(place)
            layer = MoE(*self.sizes, shared_inner=self.shared_inner, group=group, **like)
            x, dy = (torch.randn(self.tokens, layer.hidden, **like) for _ in range(2))
            inputs = x.requires_grad_(), *layer.parameters()
            yield lambda: torch.autograd.grad(layer(x), inputs, dy)
        finally:
            if is_ours:
                dist.destroy_process_group()


class Ring(NamedTuple):
    """Each rank's call in turn, with all its kernels, copies and host syncs, but no transfer."""

    backward: bool = False
    tokens: int = 65536
    parts: int = 8
    heads: tuple[int, int, int] = (32, 8, 128)  # of q, of k and v, and their size

    @property
    def name(self) -> str:
        return (
            f"ring attention, causal, {self.tokens:,} tokens in {self.parts} parts" + ", with backward" * self.backward
        )

    @property
    def flops(self) -> int:
        return (7 if self.backward else 2) * self.tokens**2 * self.heads[0] * self.heads[2]

    @contextmanager
    def call(self, place: str, is_ours: bool) -> Iterator[Call]:
        import torch

        from tilewright.nn.peers import Peers, Transfer
        from tilewright.nn.ring import attend_among

        size, (heads, kv_heads, dim) = self.parts, self.heads

        class Echo(Peers):
            """Receives what it sends, which with equal runs has the right shape."""

            def __init__(self, rank: int) -> None:
                self.op, self.rank, self.size, self.device = "ring_attention", rank, size, torch.device(place)

            def all_to_all(self, tensors: Any, *_: Any) -> Transfer:
                sent = [x.contiguous() for x in tensors]
                return Transfer(sent, (), sent)

            shift = all_to_all  # type: ignore[assignment]

        length = self.tokens // size if is_ours else self.tokens
        dout, *inputs = (torch.randn(1, length, n, dim, **_like(place)) for n in (heads, heads, kv_heads, kv_heads))
        inputs = [x.requires_grad_(self.backward) for x in inputs]
        calls: list[Any] = [partial(attend_among, Echo(rank)) for rank in range(size)] if is_ours else [attention]

        def each_part() -> None:
            for attend in calls:
                out = attend(*inputs, causal=True)
                if self.backward:
                    torch.autograd.grad(out, inputs, dout)

        yield each_part


JOBS: list[Experts | Ring] = [Experts(), Experts(shared_inner=768), Ring(), Ring(backward=True)]


def measure(job: Experts | Ring, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result = Result(NAME, job.name, limits.floor_seconds(0, job.flops), job.flops)
    result.time_ours(partial(_time, job, device, is_ours=True))
    if baseline_device is device:
        name = "the plain layer" if isinstance(job, Experts) else "one attention call"
        result.time_baseline(name, partial(_time, job, device, is_ours=False))
    return result


def _time(job: Experts | Ring, device: Device, *, is_ours: bool) -> Timing:
    if device.info.backend != "triton":
        raise UnsupportedError("this needs CUDA")
    import torch

    with torch.cuda.device(device.info.name), job.call(device.info.name, is_ours) as call:
        call()
        return Timing(wall_seconds(call, device))


def _like(place: str) -> dict[str, Any]:
    import torch

    return {"device": place, "dtype": torch.bfloat16}
