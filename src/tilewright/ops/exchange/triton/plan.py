"""A stable counting sort of the tokens' visits by rank, with all that travels beside their rows.

The host waits for its result, so it is two launches. In both, a program owns one run of the tokens. The first counts
the run's visits and routes to each rank. The second adds up those counts, and so knows where the run's rows lie.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BLOCK_WORDS = tl.constexpr(4096)


class Config(NamedTuple):
    runs: int
    block_tokens: int


@launch_rule("triton.exchange_plan")
def config(block_ranks: int) -> Config:
    return Config(runs=64, block_tokens=clamp(1024 // block_ranks, 1, 128))


@triton.jit
def _local_experts(
    experts: tl.tensor, routes: tl.tensor, inside: tl.tensor, ranks: tl.tensor, SHARE: tl.constexpr
) -> tl.tensor:
    local = tl.load(experts + routes, mask=inside, other=-1) - ranks * SHARE
    return tl.where((local >= 0) & (local < SHARE), local, -1)


@triton.jit
def _hits(
    experts: tl.tensor, own: tl.tensor, inside: tl.tensor, ranks: tl.tensor, SHARE: tl.constexpr, TOP_K: tl.constexpr
) -> tl.tensor:
    """Each token's routes to each rank."""
    hits = tl.zeros((own.shape[0], ranks.shape[1]), tl.int32)
    for k in tl.static_range(TOP_K):
        hits += (_local_experts(experts, own * TOP_K + k, inside, ranks, SHARE) >= 0).to(tl.int32)
    return hits


@triton.jit(do_not_specialize=["token_count", "run_length", "word_count"])
def exchange_count(
    experts: tl.tensor,
    counts: tl.tensor,
    token_count: tl.tensor,
    run_length: tl.tensor,
    words: tl.tensor,
    word_count: tl.tensor,
    RANKS: tl.constexpr,
    SHARE: tl.constexpr,
    TOP_K: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
) -> None:
    """`counts` gets this run's visits and routes to each rank, and a term of the words' sum."""
    run, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_RANKS)[None, :]
    visits, routes = tl.zeros((1, BLOCK_RANKS), tl.int64), tl.zeros((1, BLOCK_RANKS), tl.int64)
    for done in range(0, run_length, BLOCK_TOKENS):
        own = run * run_length + done + tl.arange(0, BLOCK_TOKENS)[:, None]
        hits = _hits(experts, own, own < token_count, ranks, SHARE, TOP_K)
        visits += tl.sum(tl.minimum(hits, 1), axis=0, keep_dims=True)
        routes += tl.sum(hits, axis=0, keep_dims=True)
    terms = tl.zeros((_BLOCK_WORDS,), tl.int64)
    for block in range(tl.program_id(0), tl.cdiv(word_count, _BLOCK_WORDS), RUNS):
        at = tl.cast(block, tl.int64) * _BLOCK_WORDS + tl.arange(0, _BLOCK_WORDS)
        terms += tl.load(words + at, mask=at < word_count, other=0)
    entries = counts + 3 * (run * RANKS + ranks)
    tl.store(entries, visits, mask=ranks < RANKS)
    tl.store(entries + 1, routes, mask=ranks < RANKS)
    tl.store(entries + 2, tl.sum(terms), mask=ranks < RANKS)


@triton.jit(do_not_specialize=["token_count", "run_length", "digest", "flag"])
def exchange_place(
    experts: tl.tensor,
    counts: tl.tensor,
    token_count: tl.tensor,
    run_length: tl.tensor,
    weights: tl.tensor,
    digest: tl.tensor,
    flag: tl.tensor,
    header: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    RANKS: tl.constexpr,
    SHARE: tl.constexpr,
    TOP_K: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
) -> None:
    run, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_RANKS)[None, :]
    runs, lanes, exists = tl.arange(0, RUNS)[:, None], tl.arange(0, BLOCK_TOKENS)[:, None], ranks < RANKS
    entries = counts + 3 * (runs * RANKS + ranks)
    visits = tl.load(entries, mask=exists, other=0).to(tl.int32)
    totals = tl.sum(visits, axis=0, keep_dims=True)
    if run == 0:
        tl.store(header + 5 * ranks, digest, mask=exists)
        tl.store(header + 5 * ranks + 1, flag, mask=exists)
        for field in tl.static_range(3):
            total = tl.sum(tl.load(entries + field, mask=exists, other=0), axis=0, keep_dims=True)
            tl.store(header + 5 * ranks + 2 + field, total, mask=exists)

    next_rows = tl.cumsum(totals, axis=1) - totals + tl.sum(tl.where(runs < run, visits, 0), axis=0, keep_dims=True)
    for done in range(0, run_length, BLOCK_TOKENS):
        own = run * run_length + done + lanes
        inside = own < token_count
        visited = tl.where(exists, tl.minimum(_hits(experts, own, inside, ranks, SHARE, TOP_K), 1), 0)
        rows = (next_rows + tl.cumsum(visited, axis=0) - 1).to(tl.int64)
        next_rows += tl.sum(visited, axis=0, keep_dims=True)
        tl.store(slots + own * RANKS + ranks, tl.where(visited > 0, rows, -1), mask=inside & exists)
        tl.store(tokens + rows, own, mask=visited > 0)
        for k in tl.static_range(TOP_K):
            local = _local_experts(experts, own * TOP_K + k, inside, ranks, SHARE)
            tl.store(choices + rows * 2 * TOP_K + k, tl.load(weights + own * TOP_K + k, inside), mask=visited > 0)
            tl.store(choices + (rows * 2 + 1) * TOP_K + k, local.to(tl.float32), mask=visited > 0)

    used, row_count = tl.sum(totals), token_count * min(TOP_K, RANKS)
    for first in range(used + tl.program_id(0) * BLOCK_TOKENS, row_count, RUNS * BLOCK_TOKENS):
        spare = lanes.to(tl.int64) + first
        tl.store(tokens + spare, -1, mask=spare < row_count)
        for column in range(2 * TOP_K):
            tl.store(choices + spare * 2 * TOP_K + column, 0.0, mask=spare < row_count)


def plan(
    experts: torch.Tensor, weights: torch.Tensor, words: torch.Tensor, ranks: int, share: int, digest: int, flag: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    (count, top_k), block_ranks = experts.shape, next_power_of_two(ranks)
    runs, block_tokens = config(block_ranks)
    counts, results = new_output(experts, (runs, ranks, 3), torch.int64), empty_plan(experts, weights, words, ranks)
    shared = experts.contiguous(), counts, count, ceil_div(count, runs * block_tokens) * block_tokens
    sizes = {"RANKS": ranks, "SHARE": share, "TOP_K": top_k}
    sizes |= {"RUNS": runs, "BLOCK_TOKENS": block_tokens, "BLOCK_RANKS": block_ranks}
    launch(exchange_count, runs, *shared, words.contiguous(), words.numel(), **sizes)
    launch(exchange_place, runs, *shared, weights.contiguous(), digest, flag, *results, **sizes)
    return results


def empty_plan(
    experts: torch.Tensor, weights: torch.Tensor, _words: torch.Tensor, ranks: int, *_: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    count, top_k = experts.shape
    rows = count * min(top_k, ranks)
    return (
        new_output(experts, (ranks, 5), torch.int64),
        new_output(experts, (count, ranks), torch.int32),
        new_output(experts, (rows,), torch.int32),
        new_output(weights, (rows, 2 * top_k)),
    )
