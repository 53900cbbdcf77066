"""experts = the top_k of score(logits) + bias;  weights = their scores, divided by their sum if RENORMALIZE

A program holds the logits of BLOCK_TOKENS tokens in registers. It picks on integer keys, so that NaN and infinities are
ordered like any other value and no expert is picked twice. With p the weights and g their gradient, both spread over
all experts, dlogits is p * (g - Σ p g) for softmax, that times sigmoid(-logits) for a renormalised sigmoid, and
p * g * sigmoid(-logits) for a plain one. Where experts are in groups, each group is padded to a power of two.
"""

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


@triton.jit(do_not_specialize=["token_count"])
def moe_route_forward(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    token_count: tl.tensor,
    logits_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EPS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    places = tl.broadcast_to(tl.arange(0, BLOCK_EXPERTS)[None, :], (BLOCK_TOKENS, BLOCK_EXPERTS))
    ids, exists = places, places < EXPERTS
    if GROUPS > 1 and GROUPS * BLOCK_SIZE != EXPERTS:
        exists = (ids // BLOCK_SIZE < GROUPS) & (ids % BLOCK_SIZE < EXPERTS // GROUPS)
        ids = ids // BLOCK_SIZE * (EXPERTS // GROUPS) + ids % BLOCK_SIZE
    values = load_float(logits + tokens * logits_stride + ids, (tokens < token_count) & exists)
    factors = 1.0 if scales is None else load_float(scales + ids, exists)
    ranked, biased = values, _scores(values, exists, SCORE, False, 0.0)
    if bias is not None:
        biased += load_float(bias + ids, exists)
        ranked = biased

    keys = tl.where(exists, _sort_key(ranked), _TAKEN)
    if GROUPS > 1:
        keys = tl.where(_in_top_groups(biased, exists, GROUPS, TOP_GROUPS, BLOCK_SIZE), keys, _TAKEN)
    rank = tl.full((BLOCK_TOKENS, BLOCK_EXPERTS), -1, tl.int32)
    for k in range(TOP_K):
        is_best = keys == tl.max(keys, axis=1, keep_dims=True)
        is_picked = places == tl.min(tl.where(is_best, places, BLOCK_EXPERTS), axis=1, keep_dims=True)
        rank = tl.where(is_picked, k, rank)
        keys = tl.where(is_picked, _TAKEN, keys)

    chosen = rank >= 0
    scores = _scores(values, chosen if RENORMALIZE else exists, SCORE, RENORMALIZE, EPS) * factors
    tl.store(weights + tokens * TOP_K + rank, scores, mask=chosen & (tokens < token_count))
    tl.store(experts + tokens * TOP_K + rank, ids, mask=chosen & (tokens < token_count))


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
    shape, block_size = (*logits.shape[:-1], top_k), next_power_of_two(logits.shape[-1] // groups)
    weights, experts = new_output(logits, shape, torch.float32), new_output(logits, shape, torch.int32)
    programs, token_count, constants = _settings(logits, groups * block_size, top_k, score, renormalize, eps)
    logits, stride = as_rows(logits)
    bias, scales = (None if each is None else each.contiguous() for each in (bias, scales))
    constants |= {"GROUPS": groups, "TOP_GROUPS": top_groups, "BLOCK_SIZE": block_size, **with_pdl(logits.device)}
    launch(moe_route_forward, programs, logits, bias, scales, weights, experts, token_count, stride, **constants)
    return weights, experts


def route_backward(
    logits: torch.Tensor, experts: torch.Tensor, dweights: torch.Tensor, score: str, renormalize: bool, eps: float
) -> torch.Tensor:
    dlogits = new_output(logits, logits.shape)
    programs, token_count, constants = _settings(logits, logits.shape[-1], experts.shape[-1], score, renormalize, eps)
    logits, stride = as_rows(logits)
    launch(
        moe_route_backward, programs, logits, experts, dweights.contiguous(), dlogits, token_count, stride, **constants
    )
    return dlogits


def _settings(
    logits: torch.Tensor, places: int, top_k: int, score: str, renormalize: bool, eps: float
) -> tuple[int, int, dict[str, object]]:
    """The number of programs, the number of tokens and the constants, which both kernels share."""
    num_experts = logits.shape[-1]
    token_count, block_experts = logits.numel() // num_experts, next_power_of_two(places)
    block_tokens, warps = config(block_experts, token_count > 16)
    constants = {"EXPERTS": num_experts, "TOP_K": top_k, "SCORE": score, "RENORMALIZE": renormalize, "EPS": eps}
    constants |= {"BLOCK_EXPERTS": block_experts, "BLOCK_TOKENS": block_tokens, "num_warps": warps}
    return ceil_div(token_count, block_tokens), token_count, constants
