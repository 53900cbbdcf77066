"""experts = the top_k of score(logits) + bias;  weights = their scores, divided by their sum if RENORMALIZE

A program holds the logits of BLOCK_TOKENS tokens in registers. It picks on integer keys, so that NaN and infinities are
ordered like any other value and no expert is picked twice. With p the weights and g their gradient, both spread over
all experts, dlogits is p * (g - Σ p g) for softmax, that times sigmoid(-logits) for a renormalised sigmoid, and
p * g * sigmoid(-logits) for a plain one.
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
def _scores(logits: tl.tensor, among: tl.tensor, SCORE: tl.constexpr, RENORMALIZE: tl.constexpr) -> tl.tensor:
    """Softmax and renormalising are over the experts in `among`."""
    if SCORE == "softmax":
        scores = _softmax(logits, among)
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


@triton.jit(do_not_specialize=["token_count"])
def moe_route_forward(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    token_count: tl.tensor,
    logits_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    ids = tl.broadcast_to(tl.arange(0, BLOCK_EXPERTS)[None, :], (BLOCK_TOKENS, BLOCK_EXPERTS))
    exists = ids < EXPERTS
    values = load_float(logits + tokens * logits_stride + ids, (tokens < token_count) & exists)
    ranked = values
    if bias is not None:
        ranked = _scores(values, exists, SCORE, False) + load_float(bias + ids, exists)

    keys = tl.where(exists, _sort_key(ranked), _TAKEN)
    rank = tl.full((BLOCK_TOKENS, BLOCK_EXPERTS), -1, tl.int32)
    for k in range(TOP_K):
        is_best = keys == tl.max(keys, axis=1, keep_dims=True)
        is_picked = ids == tl.min(tl.where(is_best, ids, BLOCK_EXPERTS), axis=1, keep_dims=True)
        rank = tl.where(is_picked, k, rank)
        keys = tl.where(is_picked, _TAKEN, keys)

    chosen = rank >= 0
    scores = _scores(values, chosen if RENORMALIZE else exists, SCORE, RENORMALIZE)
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

    scores = _scores(values, chosen if RENORMALIZE else exists, SCORE, RENORMALIZE)
    if SCORE == "softmax" or RENORMALIZE:
        upstream -= tl.sum(scores * upstream, axis=1, keep_dims=True)
    result = scores * upstream
    if SCORE == "sigmoid":
        result = tl.where(chosen, result * tl.sigmoid(-values), 0.0)
    store_float(dlogits + tokens * EXPERTS + ids, result, in_tokens & exists)


def route_forward(
    logits: torch.Tensor, bias: torch.Tensor | None, top_k: int, score: str, renormalize: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("moe_route", logits, bias)
    shape = (*logits.shape[:-1], top_k)
    weights, experts = new_output(logits, shape, torch.float32), new_output(logits, shape, torch.int32)
    programs, token_count, constants = _settings(logits, top_k, score, renormalize)
    logits, stride = as_rows(logits)
    bias = None if bias is None else bias.contiguous()
    constants |= with_pdl(logits.device)
    launch(moe_route_forward, programs, logits, bias, weights, experts, token_count, stride, **constants)
    return weights, experts


def route_backward(
    logits: torch.Tensor, experts: torch.Tensor, dweights: torch.Tensor, score: str, renormalize: bool
) -> torch.Tensor:
    dlogits = new_output(logits, logits.shape)
    programs, token_count, constants = _settings(logits, experts.shape[-1], score, renormalize)
    logits, stride = as_rows(logits)
    launch(
        moe_route_backward, programs, logits, experts, dweights.contiguous(), dlogits, token_count, stride, **constants
    )
    return dlogits


def _settings(logits: torch.Tensor, top_k: int, score: str, renormalize: bool) -> tuple[int, int, dict[str, object]]:
    """The number of programs, the number of tokens and the constants, which both kernels share."""
    num_experts = logits.shape[-1]
    token_count, block_experts = logits.numel() // num_experts, next_power_of_two(num_experts)
    block_tokens, warps = config(block_experts, token_count > 16)
    constants = {"EXPERTS": num_experts, "TOP_K": top_k, "SCORE": score, "RENORMALIZE": renormalize}
    constants |= {"BLOCK_EXPERTS": block_experts, "BLOCK_TOKENS": block_tokens, "num_warps": warps}
    return ceil_div(token_count, block_tokens), token_count, constants
