"""Sequences of one token or none, in one launch. All the time goes into reading and writing their states."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.scan.triton.config import Operands, Problem
from tilewright.ops.scan.triton.schedule import Schedule, filler, find_sequence
from tilewright.ops.scan.triton.tiles import EPS, key_head_of, load_tile, state_span, store_tile
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, next_power_of_two


@triton.jit
def _load_vector(x: tl.tensor, channels: tl.tensor, P: tl.constexpr) -> tl.tensor:
    vector = load_float(x + channels, channels < P.KEY_DIM)
    if P.NORMALIZE:
        vector *= tl.rsqrt(tl.sum(vector * vector) + EPS)
    return vector[:, None]


@triton.jit(do_not_specialize=["sequences", "length", "q_stride", "k_stride", "v_stride"])
def scan_step(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    segments: tl.tensor,
    stepped: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (P.VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    wait_for_inputs(USE_PDL)
    if stepped is not None:
        sequences = tl.load(stepped)
    for index in tl.range(tl.program_id(0), sequences * P.VALUE_HEADS * PARTS, tl.num_programs(0), disable_licm=True):
        part, head, rank = index % PARTS, index // PARTS % P.VALUE_HEADS, index // PARTS // P.VALUE_HEADS
        channels, columns = tl.arange(0, BLOCK_K), part * BLOCK_V + tl.arange(0, BLOCK_V)
        if stepped is not None:
            rank = tl.load(stepped + 1 + rank)
        sequence = find_sequence(segments, rank, length, P.CHUNK)
        state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
        if initial is not None:
            source = state_span(sequence.source, head, BLOCK_K, P)
            state = load_tile(initial, source, (0, part * BLOCK_V), BLOCK_V, P.VALUE_DIM, P.VALUE_DIM)
        if sequence.length == 1:
            token, key_start = sequence.first, key_head_of(head, P) * P.KEY_DIM
            query = _load_vector(q + token * q_stride + key_start, channels, P)
            key = _load_vector(k + token * k_stride + key_start, channels, P)
            value = load_float(v + token * v_stride + head * P.VALUE_DIM + columns, columns < P.VALUE_DIM)
            at = token * P.VALUE_HEADS + head
            state *= tl.exp(tl.load(log_decay + at).to(tl.float32))
            if P.CORRECTS:
                value -= tl.sum(key * state, axis=0)
            state += key * (tl.load(beta + at).to(tl.float32) * value)[None, :]
            result = scale * tl.sum(query * state, axis=0)
            if segments is not None:
                result = tl.where(sequence.status == 1, result, filler(sequence.status))
            store_float(out + at * P.VALUE_DIM + columns, result, columns < P.VALUE_DIM)
        if final is not None:
            target = state_span(sequence.target, head, BLOCK_K, P)
            if segments is not None:
                state += filler(sequence.status)
            store_tile(final, state, target, (0, part * BLOCK_V), P.VALUE_DIM, P.VALUE_DIM)


class Config(NamedTuple):
    block_k: int
    block_v: int
    num_warps: int
    programs: int  # at most: a model's step may be padded with hundreds of empty sequences


@launch_rule("triton.scan_step")
def _config(key_dim: int, value_dim: int, target: Target) -> Config:
    block_k = next_power_of_two(key_dim)
    return Config(block_k, min(next_power_of_two(value_dim), 8192 // block_k), 4, 16 * target.num_sms)


def step(
    operands: Operands,
    problem: Problem,
    schedule: Schedule,
    scale: float,
    out: torch.Tensor,
    initial: torch.Tensor | None,
    final: torch.Tensor | None,
) -> None:
    block_k, block_v, num_warps, programs = _config(problem.KEY_DIM, problem.VALUE_DIM, target_of(out.device))
    launch(
        scan_step, min(schedule.sequences * problem.VALUE_HEADS * ceil_div(problem.VALUE_DIM, block_v), programs),
        *operands, out, initial, final, schedule.segments, schedule.stepped, schedule.sequences, schedule.length,
        problem.Q_STRIDE, problem.K_STRIDE, problem.V_STRIDE, scale,
        # The stride of a slice such as `q[:, -1:]` depends on a length.
        P=problem._replace(Q_STRIDE=0, K_STRIDE=0, V_STRIDE=0), BLOCK_K=block_k, BLOCK_V=block_v,
        num_warps=num_warps, **with_pdl(out.device),
    )  # fmt: skip
