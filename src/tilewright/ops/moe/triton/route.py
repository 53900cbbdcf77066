"""experts = the top_k of score(logits) + bias;  weights = their scores, divided by their sum if RENORMALIZE

A program holds the logits of BLOCK_TOKENS tokens in registers. It picks on integer keys, so that NaN and infinities are
ordered like any other value and no expert is picked twice. With p the weights and g their gradient, both spread over
all experts, dlogits is p * (g - Σ p g) for softmax, that times sigmoid(-logits) for a renormalised sigmoid, and
p * g * sigmoid(-logits) for a plain one. Where experts are in groups, each group is padded to a power of two.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_INFINITY_BITS = tl.constexpr(0x7F800000)
_TAKEN = tl.constexpr(-0x7FFFFFFF)


class Config(NamedTuple):
    block_tokens: int
    warps: int


@launch_rule("triton.moe_route")
def config(block_experts: int, many_tokens: bool) -> Config:
    # A token stays within one warp where it can, so that its reductions need no barrier.
    if many_tokens:
        return Config(block_tokens=clamp(1024 // block_experts, 4, 32), warps=4)
    return Config(block_tokens=1, warps=max(block_experts // 512, 1))


@dataclass(frozen=True)
class Rule:
    """A `Routing` among so many experts, as a kernel's constant."""

    experts: int
    top_k: int
    score: str
    renormalize: bool
    eps: float
    groups: int
    top_groups: int

    @property
    def group_places(self) -> int:
        return next_power_of_two(self.experts // self.groups)

    @property
    def places(self) -> int:
        return next_power_of_two(self.groups * self.group_places)


@triton.jit
def _softmax(logits: tl.tensor, among: tl.tensor) -> tl.tensor:
    logits = tl.where(among, logits, -float("inf"))
    exps = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    return exps / tl.sum(exps, axis=1, keep_dims=True)


@triton.jit
def _scores(
    logits: tl.tensor, among: tl.tensor, SCORE: tl.constexpr, RENORMALIZE: tl.constexpr, EPS: tl.constexpr
) -> tl.tensor:
    """Softmax and renormalising are over the experts in `among`."""
    if SCORE == "softmax":
        scores = _softmax(logits, among)
    elif EPS != 0:
        unnormalized = tl.where(among, tl.sigmoid(logits), 0.0)
        scores = unnormalized / (tl.sum(unnormalized, axis=1, keep_dims=True) + EPS)
    elif RENORMALIZE:
        unnormalized = _softmax(tl.where(logits < 0, logits, 0.0), among) * tl.sigmoid(tl.abs(logits))
        unnormalized = tl.where(among, unnormalized, 0.0)
        scores = unnormalized / tl.sum(unnormalized, axis=1, keep_dims=True)
    else:
        scores = tl.sigmoid(logits)
    return scores


@triton.jit
def _sort_key(ranked: tl.tensor) -> tl.tensor:
    bits = ranked.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > _INFINITY_BITS, -_INFINITY_BITS, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _in_top_groups(
    scores: tl.tensor, exists: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """Whether each expert's group is one of those whose two best scores have the highest sum."""
    BLOCK_TOKENS: tl.constexpr = scores.shape[0]
    BLOCK_GROUPS: tl.constexpr = scores.shape[1] // BLOCK_SIZE
    scores = tl.where(exists & (scores == scores), scores, -float("inf"))
    members = tl.reshape(scores, (BLOCK_TOKENS * BLOCK_GROUPS, BLOCK_SIZE))
    best = tl.max(members, axis=1)
    is_best = members == best[:, None]
    below = tl.max(tl.where(is_best, -float("inf"), members), axis=1)
    sums = best + tl.where(tl.sum(is_best.to(tl.int32), axis=1) > 1, best, below)
    group = tl.arange(0, BLOCK_GROUPS)
    keys = tl.where(group[None, :] < GROUPS, tl.reshape(_sort_key(sums), (BLOCK_TOKENS, BLOCK_GROUPS)), _TAKEN)
    # Adding 1 lets the lower index win a tie.
    beats = keys[:, None, :] + (group[None, :] < group[:, None]).to(tl.int32)[None, :, :] > keys[:, :, None]
    is_top = tl.reshape(tl.sum(beats.to(tl.int32), axis=2), (BLOCK_TOKENS * BLOCK_GROUPS, 1)) < TOP_GROUPS
    return tl.reshape(tl.broadcast_to(is_top, members.shape), scores.shape)


@triton.jit
def sort_keys(rows: tl.tensor, in_rows: tl.tensor, bias: tl.tensor, RULE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Given a column of pointers to logits: each place's expert, whether it has one, its logit, and its key."""
    EXPERTS: tl.constexpr = RULE.experts
    GROUPS: tl.constexpr = RULE.groups
    SIZE: tl.constexpr = RULE.group_places
    PLACES: tl.constexpr = RULE.places
    SCORE: tl.constexpr = RULE.score
    places = tl.broadcast_to(tl.arange(0, PLACES)[None, :], (rows.shape[0], PLACES))
    ids, exists = places, places < EXPERTS
    if GROUPS > 1 and GROUPS * SIZE != EXPERTS:
        exists = (ids // SIZE < GROUPS) & (ids % SIZE < EXPERTS // GROUPS)
        ids = ids // SIZE * (EXPERTS // GROUPS) + ids % SIZE
    values = load_float(rows + ids, in_rows & exists)
    ranked, biased = values, _scores(values, exists, SCORE, False, 0.0)
    if bias is not None:
        biased += load_float(bias + ids, exists)
        ranked = biased

    keys = tl.where(exists, _sort_key(ranked), _TAKEN)
    if GROUPS > 1:
        keys = tl.where(_in_top_groups(biased, exists, GROUPS, RULE.top_groups, SIZE), keys, _TAKEN)
    return ids, exists, values, keys


@triton.jit
def _take_best(keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The place of each row's best key, and the keys without it."""
    places = tl.arange(0, keys.shape[1])[None, :]
    best = tl.min(tl.where(keys == tl.max(keys, axis=1, keep_dims=True), places, keys.shape[1]), axis=1, keep_dims=True)
    return best, tl.where(places == best, _TAKEN, keys)


@triton.jit
def expert_of_rank(keys: tl.tensor, rank: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    best, keys = _take_best(keys)
    for _ in tl.range(rank, num_stages=1):
        best, keys = _take_best(keys)
    return best // RULE.group_places * (RULE.experts // RULE.groups) + best % RULE.group_places


@triton.jit
def store_routes(
    rows: tl.tensor,
    in_rows: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    """Each of `rows`, `weights` and `experts` is a column of pointers."""
    SCORE: tl.constexpr = RULE.score
    ids, exists, values, keys = sort_keys(rows, in_rows, bias, RULE)
    rank = tl.full(keys.shape, -1, tl.int32)
    for k in range(RULE.top_k):
        best, keys = _take_best(keys)
        rank = tl.where(tl.arange(0, keys.shape[1])[None, :] == best, k, rank)
    scores = _scores(values, rank >= 0 if RULE.renormalize else exists, SCORE, RULE.renormalize, RULE.eps)
    if scales is not None:
        scores *= load_float(scales + ids, exists)
    tl.store(weights + rank, scores, mask=(rank >= 0) & in_rows)
    tl.store(experts + rank, ids, mask=(rank >= 0) & in_rows)


@triton.jit(do_not_specialize=["token_count"])
def moe_route_forward(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    token_count: tl.tensor,
    logits_stride: tl.tensor,
    RULE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    in_tokens, routes = tokens < token_count, tokens * RULE.top_k
    store_routes(logits + tokens * logits_stride, in_tokens, bias, scales, weights + routes, experts + routes, RULE)


@triton.jit(do_not_specialize=["token_count"])
def moe_route_backward(
    logits: tl.tensor,
    experts: tl.tensor,
    dweights: tl.tensor,
    dlogits: tl.tensor,
    token_count: tl.tensor,
    logits_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    ids = tl.broadcast_to(tl.arange(0, BLOCK_EXPERTS)[None, :], (BLOCK_TOKENS, BLOCK_EXPERTS))
    in_tokens, exists = tokens < token_count, ids < EXPERTS
    values = load_float(logits + tokens * logits_stride + ids, in_tokens & exists)
    upstream = tl.zeros((BLOCK_TOKENS, BLOCK_EXPERTS), tl.float32)
    chosen = ids < 0
    for k in range(TOP_K):
        is_picked = ids == tl.load(experts + tokens * TOP_K + k, mask=in_tokens, other=0)
        upstream = tl.where(is_picked, load_float(dweights + tokens * TOP_K + k, in_tokens), upstream)
        chosen |= is_picked

    scores = _scores(values, chosen if RENORMALIZE else exists, SCORE, RENORMALIZE, EPS)
    if SCORE == "softmax" or RENORMALIZE:
        upstream -= tl.sum(scores * upstream, axis=1, keep_dims=True)
    result = scores * upstream
    if SCORE == "sigmoid":
        result = tl.where(chosen, result * tl.sigmoid(-values), 0.0)
    store_float(dlogits + tokens * EXPERTS + ids, result, in_tokens & exists)


def route_forward(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    top_k: int,
    score: str,
    renormalize: bool,
    eps: float,
    groups: int,
    top_groups: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("moe_route", logits, bias, scales)
    shape, rule = (
        (*logits.shape[:-1], top_k),
        Rule(logits.shape[-1], top_k, score, renormalize, eps, groups, top_groups),
    )
    weights, experts = new_output(logits, shape, torch.float32), new_output(logits, shape, torch.int32)
    token_count = logits.numel() // rule.experts
    block_tokens, warps = config(rule.places, token_count > 16)
    logits, stride = as_rows(logits)
    bias, scales = (None if each is None else each.contiguous() for each in (bias, scales))
    launch(
        moe_route_forward, ceil_div(token_count, block_tokens),
        logits, bias, scales, weights, experts, token_count, stride,
        RULE=rule, BLOCK_TOKENS=block_tokens, num_warps=warps, **with_pdl(logits.device),
    )  # fmt: skip
    return weights, experts


def route_backward(
    logits: torch.Tensor, experts: torch.Tensor, dweights: torch.Tensor, score: str, renormalize: bool, eps: float
) -> torch.Tensor:
    dlogits, num_experts = new_output(logits, logits.shape), logits.shape[-1]
    token_count, block_experts = logits.numel() // num_experts, next_power_of_two(num_experts)
    block_tokens, warps = config(block_experts, token_count > 16)
    logits, stride = as_rows(logits)
    launch(
        moe_route_backward, ceil_div(token_count, block_tokens),
        logits, experts, dweights.contiguous(), dlogits, token_count, stride,
        EXPERTS=num_experts, TOP_K=experts.shape[-1], SCORE=score, RENORMALIZE=renormalize, EPS=eps,
        BLOCK_EXPERTS=block_experts, BLOCK_TOKENS=block_tokens, num_warps=warps,
    )  # fmt: skip
    return dlogits
