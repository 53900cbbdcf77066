"""Ring attention: each rank keeps its queries, and the keys and values go round.

Under a causal mask the last run of a sequence has the most work. So the sequence is first cut into 2 * ranks chunks,
and an all-to-all gives rank r chunks r and 2 * ranks - 1 - r (the zigzag layout), with which every step has the same
work on every rank. Another brings the result home.

Whatever travels has its tokens on the first axis. In the backward pass, a block's float32 gradients follow it round.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist

from tilewright.nn.peers import Peers, Transfer, digest_of
from tilewright.ops._common.array_api import working_dtype
from tilewright.ops._common.operands import autocast, common_backend, refuse_float64, require_floats
from tilewright.ops.attention import attention, contract, merge_attention
from tilewright.ops.attention.parts import Options, attend_into, part_gradients

Tensors = list[torch.Tensor]
_OP = "ring_attention"
_SETTINGS = "batch size, heads, head sizes, dtype or options, or in whether they need gradients"
# Each merge rounds the result, and each part that waits for one takes as much memory as the result.
_PARTS_PER_MERGE = 8


@torch._disable_dynamo
def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    softcap: float | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """This rank's run of `tw.attention` over a sequence of which rank r holds the r-th run.

    q is (batch, length, heads, dim), and k and v are (batch, length, kv_heads, dim). Runs may differ in length, or be
    empty. Every rank of `group`, by default all, makes the call and its backward pass.
    """
    if group is None and not (dist.is_available() and dist.is_initialized()):
        q, k, v, _ = _checked(q, k, v, causal, softcap, scale)
        return attention(q, k, v, causal=causal, softcap=softcap, scale=scale)
    device = next((x.device for x in (q, k, v) if isinstance(x, torch.Tensor)), torch.device("cpu"))
    peers = Peers(_OP, dist.group.WORLD if group is None else group, device)  # type: ignore[arg-type]
    return attend_among(peers, q, k, v, causal, softcap, scale)


def attend_among(
    peers: Peers,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    softcap: float | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    with peers.refusing_together(q):
        q, k, v, options = _checked(q, k, v, causal, softcap, scale)
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    settings = len(q), q.shape[2:], v.shape[2:], q.dtype, bool(causal), options, wants_gradient
    lengths = peers.gather_count(digest_of(settings), k.shape[1], _SETTINGS)
    return _RingAttention.apply(Ring(peers, lengths, bool(causal), options), q, k, v)


def _checked(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, softcap: float | None, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Options]:
    if not all(isinstance(x, torch.Tensor) for x in (q, k, v)):
        raise TypeError(f"{_OP}: q, k and v must be torch tensors")
    if common_backend(_OP, q, k, v) == "triton":
        refuse_float64(_OP, q)
    require_floats(_OP, q=q, k=k, v=v)
    q, k, v = autocast(q, k, v)
    contract.check_arrays(q, k, v, None, None, None, None, None, causal)
    if causal and q.shape[1] != k.shape[1]:
        raise ValueError(f"{_OP}: causal needs a key for each query, got {q.shape[1]} queries and {k.shape[1]} keys")
    return q, k, v, Options(*contract.check_options(_OP, q, causal, None, softcap, scale)[2:])


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: "Ring", q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out, saved = ring.forward(q, k, v)
        ctx.ring = ring
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.ring.backward(dout, *ctx.saved_tensors)


class Ring:
    """One rank's part in one call. `lengths` has each rank's number of keys."""

    def __init__(self, peers: Peers, lengths: list[int], causal: bool, options: Options) -> None:
        self.peers, self.causal, self.options, self.lengths = peers, causal, options, lengths
        if not causal:
            return
        runs = list(pairwise(accumulate(lengths, initial=0)))
        cuts = list(pairwise(sum(lengths) * index // (2 * peers.size) for index in range(2 * peers.size + 1)))
        held = [(cuts[rank], cuts[-1 - rank]) for rank in range(peers.size)]
        self.chunks = [[end - start for start, end in pair] for pair in held]
        self.lengths = [sum(pair) for pair in self.chunks]
        # How much of this rank's run lies in each chunk, and the order in which those pieces are sent.
        self.pieces = [_overlap(runs[peers.rank], chunk) for chunk in cuts]
        self.order = [index for rank in range(peers.size) for index in (rank, len(cuts) - 1 - rank)]
        self.sending = [self.pieces[rank] + self.pieces[-1 - rank] for rank in range(peers.size)]
        self.receiving = [sum(_overlap(run, chunk) for chunk in held[peers.rank]) for run in runs]

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, Tensors]:
        """The result, and what `backward` takes after its gradient."""
        q, k, v = self._spread(inputs)
        queries = self._by_chunk(q)
        merges = [_Merge(each, v.shape[-1], min(self.peers.size, _PARTS_PER_MERGE)) for each in queries]
        for source, block in self._blocks(k, v):
            for chunk, keys, causal in self._visible(source):
                k_part, v_part = (x[:keys].transpose(0, 1) for x in block)
                attend_into(*merges[chunk].next_part(), queries[chunk], k_part, v_part, causal, self.options)
        outs, lses = zip(*(each.result() for each in merges), strict=True)
        (out,) = self._bring_home([torch.cat([each.transpose(0, 1) for each in outs])])
        return out, [q, k, v, *outs, *lses]

    def backward(self, dout: torch.Tensor, *saved: torch.Tensor) -> Tensors:
        q, k, v, *results = saved
        outs, lses = results[: len(results) // 2], results[len(results) // 2 :]
        wide = torch.promote_types(q.dtype, torch.float32)
        dq = torch.zeros_like(q, dtype=wide)
        queries, douts, dqs = map(self._by_chunk, (q, *self._spread([dout]), dq))
        own, passed = [], None
        for source, block in self._blocks(k, v):
            terms = []
            for chunk, keys, causal in self._visible(source):
                k_part, v_part = (x[:keys].transpose(0, 1) for x in block)
                dq_part, *dkv = part_gradients(
                    douts[chunk], outs[chunk], lses[chunk], queries[chunk], k_part, v_part, causal, self.options
                )
                dqs[chunk].add_(dq_part)
                terms.append(dkv)
            # What the earlier ranks found for this block arrived while that was computed.
            sums = [torch.zeros_like(x, dtype=wide) for x in block] if passed is None else passed.wait()
            for dkv in terms:
                for total, term in zip(sums, dkv, strict=True):
                    total[: term.shape[1]].add_(term.transpose(0, 1))
            if source == self.peers.rank:
                own = sums
            else:
                passed = self.peers.shift(sums, self.lengths[source - 1])
        for total, term in zip(own, () if passed is None else passed.wait(), strict=False):
            total.add_(term)
        return self._bring_home([each.to(q.dtype) for each in (dq, *own)])

    def _blocks(self, *own: torch.Tensor) -> Iterator[tuple[int, Tensors]]:
        """Each rank and its keys and values, from this one backwards. The next are on their way meanwhile."""
        peers, transfer = self.peers, Transfer(list(own))
        for step in range(peers.size):
            source, block = (peers.rank - step) % peers.size, transfer.wait()
            if step < peers.size - 1:
                transfer = peers.shift(block, self.lengths[source - 1])
            yield source, block

    def _visible(self, source: int) -> list[tuple[int, int, bool]]:
        """Each chunk of queries that sees keys of `source`, how many of its first keys, and whether causally."""
        rank, whole = self.peers.rank, self.lengths[source]
        if not self.causal:
            return [(0, whole, False)]
        early = self.chunks[source][0]
        if source == rank:
            return [(0, early, True), (1, whole, True)]
        return [(0, early, False), (1, early, False)] if source < rank else [(1, whole, False)]

    def _by_chunk(self, x: torch.Tensor) -> Tensors:
        """Views with the batch first again."""
        return list(x.transpose(0, 1).split(self.chunks[self.peers.rank] if self.causal else [len(x)], dim=1))

    def _spread(self, tensors: Sequence[torch.Tensor]) -> Tensors:
        if not self.causal:
            return [x.transpose(0, 1) for x in tensors]
        split = [x.transpose(0, 1).split(self.pieces) for x in tensors]
        ordered = [torch.cat([pieces[index] for index in self.order]) for pieces in split]
        return self.peers.all_to_all(ordered, self.sending, self.receiving).wait()

    def _bring_home(self, tensors: Tensors) -> Tensors:
        if not self.causal:
            return [x.transpose(0, 1).clone(memory_format=torch.contiguous_format) for x in tensors]
        arrived = self.peers.all_to_all(tensors, self.receiving, self.sending).wait()
        split = [x.transpose(0, 1).split([self.pieces[index] for index in self.order], dim=1) for x in arrived]
        return [torch.cat([*pieces[::2], *pieces[::-2]], dim=1) for pieces in split]


def _overlap(a: tuple[int, int], b: tuple[int, int]) -> int:
    return max(min(a[1], b[1]) - max(a[0], b[0]), 0)


class _Merge:
    """Room for the parts of a chunk's result, which attention writes in place."""

    def __init__(self, q: torch.Tensor, dim: int, room: int) -> None:
        self.outs = q.new_empty((room, *q.shape[:-1], dim))
        self.lses = q.new_empty((room, *q.shape[:-1]), dtype=getattr(torch, working_dtype(q)))
        self.count = 0

    def next_part(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.count == len(self.outs):
            self.outs[0], self.lses[0] = self.result()
            self.count = 1
        self.count += 1
        return self.outs[self.count - 1], self.lses[self.count - 1]

    def result(self) -> tuple[torch.Tensor, torch.Tensor]:
        return merge_attention(self.outs[: self.count], self.lses[: self.count])
