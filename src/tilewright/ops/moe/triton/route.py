"""experts = the top_k of score(logits) + bias;  weights = their scores, divided by their sum if RENORMALIZE

A program holds the logits of ROWS tokens in registers. It picks on integer keys, so that NaN and infinities are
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


class Plan(NamedTuple):
    rows: int
    warps: int


@launch_rule("triton.moe_route")
def plan(block: int, many_tokens: bool) -> Plan:
    # A token stays within one warp where it can, so that its reductions need no barrier.
    if many_tokens:
        return Plan(rows=clamp(1024 // block, 4, 32), warps=4)
    return Plan(rows=1, warps=max(block // 512, 1))


@triton.jit
def _softmax(logits: tl.tensor, among: tl.tensor) -> tl.tensor:
    logits = tl.where(among, logits, -float("inf"))
    powers = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    return powers / tl.sum(powers, axis=1, keep_dims=True)


@triton.jit
def _scores(logits: tl.tensor, among: tl.tensor, SCORE: tl.constexpr, RENORMALIZE: tl.constexpr) -> tl.tensor:
    """Softmax and renormalising are over the experts in `among`."""
    if SCORE == "softmax":
        scores = _softmax(logits, among)
    elif RENORMALIZE:
        shares = _softmax(tl.where(logits < 0, logits, 0.0), among) * tl.sigmoid(tl.abs(logits))
        shares = tl.where(among, shares, 0.0)
        scores = shares / tl.sum(shares, axis=1, keep_dims=True)
    else:
        scores = tl.sigmoid(logits)
    return scores


@triton.jit
def _ordered_key(merit: tl.tensor) -> tl.tensor:
    bits = merit.to(tl.int32, bitcast=True)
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
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    exists = lanes < EXPERTS
    values = load_float(logits + tokens * logits_stride + lanes, (tokens < token_count) & exists)
    merit = values
    if bias is not None:
        merit = _scores(values, exists, SCORE, False) + load_float(bias + lanes, exists)

    keys = tl.where(exists, _ordered_key(merit), _TAKEN)
    rank = tl.full((ROWS, BLOCK), -1, tl.int32)
    for k in range(TOP_K):
        is_best = keys == tl.max(keys, axis=1, keep_dims=True)
        is_picked = lanes == tl.min(tl.where(is_best, lanes, BLOCK), axis=1, keep_dims=True)
        rank = tl.where(is_picked, k, rank)
        keys = tl.where(is_picked, _TAKEN, keys)

    chosen = rank >= 0
    scores = _scores(values, chosen if RENORMALIZE else exists, SCORE, RENORMALIZE)
    tl.store(weights + tokens * TOP_K + rank, scores, mask=chosen & (tokens < token_count))
    tl.store(experts + tokens * TOP_K + rank, lanes, mask=chosen & (tokens < token_count))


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
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    in_tokens, exists = tokens < token_count, lanes < EXPERTS
    values = load_float(logits + tokens * logits_stride + lanes, in_tokens & exists)
    upstream = tl.zeros((ROWS, BLOCK), tl.float32)
    chosen = lanes < 0
    for k in range(TOP_K):
        is_picked = lanes == tl.load(experts + tokens * TOP_K + k, mask=in_tokens, other=0)
        upstream = tl.where(is_picked, load_float(dweights + tokens * TOP_K + k, in_tokens), upstream)
        chosen |= is_picked

    scores = _scores(values, chosen if RENORMALIZE else exists, SCORE, RENORMALIZE)
    if SCORE == "softmax" or RENORMALIZE:
        upstream -= tl.sum(scores * upstream, axis=1, keep_dims=True)
    result = scores * upstream
    if SCORE == "sigmoid":
        result = tl.where(chosen, result * tl.sigmoid(-values), 0.0)
    store_float(dlogits + tokens * EXPERTS + lanes, result, in_tokens & exists)


def forward(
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


def backward(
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
    token_count, block = logits.numel() // num_experts, next_power_of_two(num_experts)
    rows, warps = plan(block, token_count > 16)
    constants = {"EXPERTS": num_experts, "TOP_K": top_k, "SCORE": score, "RENORMALIZE": renormalize}
    return ceil_div(token_count, rows), token_count, constants | {"BLOCK": block, "ROWS": rows, "num_warps": warps}
