"""Carries a state through a sequence's chunks, and its gradient back through them. prepare.py has the formulas.

A program owns some columns of one head's state, and holds them transposed, in float32. Every matmul then takes its left
operand from the registers that the last one wrote, and its right one from memory, loaded chunks ahead. The forward
pass stores only the outputs: no U and no state of a chunk.

The backward pass needs those, and their gradients. Neither direction fills a GPU, and neither needs the other, so one
launch runs both. With W the gradient of T's right-hand side:

    W = Tᵀ ((D * Q Kᵀ)ᵀ dO + diag(b) K dS')
    dS = d dS' + Qᵀ diag(a) dO - Kᵀ diag(a beta) W
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.scan.triton.config import Config, Operands, Problem
from tilewright.ops.scan.triton.prepare import ERASE_GATE, GATES, QUERY_GATE, READ_GATE, WRITE_GATE, Prepared
from tilewright.ops.scan.triton.schedule import Schedule, Sequence, filler, find_sequence
from tilewright.ops.scan.triton.tiles import (
    key_head_of,
    load_per_token,
    load_tile,
    load_unit,
    matmul,
    state_span,
    store_tile,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import rounded
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.runtime.triton.ptxas import always_constant_descriptors, edit_ptx
from tilewright.spec import ceil_div


class Work(NamedTuple):
    sequence: Sequence
    head: tl.tensor
    head_row: tl.tensor  # where the head starts in what `prepare` stored
    channels: tl.tensor
    columns: tl.tensor


@triton.jit
def _count_work(carried: tl.tensor, sequences: tl.tensor, P: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tensor:
    if carried is not None:
        sequences = tl.load(carried)
    return sequences * (P.VALUE_HEADS * ((P.VALUE_DIM + BLOCK_V - 1) // BLOCK_V))


@triton.jit
def _find_work(
    index: tl.tensor, schedule: tl.tuple, P: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
) -> Work:
    segments, carried, length, tokens = schedule
    PARTS: tl.constexpr = (P.VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    part, head, rank = index % PARTS, index // PARTS % P.VALUE_HEADS, index // PARTS // P.VALUE_HEADS
    if carried is not None:
        rank = tl.load(carried + 1 + rank)
    sequence = find_sequence(segments, rank, length, P.CHUNK)
    columns = part * BLOCK_V + tl.arange(0, BLOCK_V)
    return Work(sequence, head, tl.cast(head, tl.int64) * tokens, tl.arange(0, BLOCK_K), columns)


@triton.jit
def _load_state(states: tl.tensor, slot: tl.tensor, work: Work, P: tl.constexpr) -> tl.tensor:
    if states is None:
        state = tl.zeros((work.columns.shape[0], work.channels.shape[0]), tl.float32)
    else:
        span = state_span(slot, work.head, work.channels, P.VALUE_HEADS, P.KEY_DIM)
        state = tl.trans(load_tile(states, span, work.columns, P.VALUE_DIM, P.VALUE_DIM))
    return state


@triton.jit
def _store_state(states: tl.tensor, state: tl.tensor, slot: tl.tensor, work: Work, P: tl.constexpr) -> None:
    if states is not None:
        span = state_span(slot, work.head, work.channels, P.VALUE_HEADS, P.KEY_DIM)
        store_tile(states, tl.trans(state), span, work.columns, P.VALUE_DIM, P.VALUE_DIM)


@triton.jit
def _spans(work: Work, chunk: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """A chunk's rows among the tokens, and in what `prepare` stored."""
    first, count = work.sequence.first + chunk * P.CHUNK, work.sequence.length - chunk * P.CHUNK
    return (first, count, tl.arange(0, P.CHUNK)), (work.head_row + first, count, tl.arange(0, P.CHUNK))


@triton.jit
def _gate(gates: tl.tensor, own: tl.tuple) -> tl.tensor:
    return load_per_token(gates, own, GATES)[None, :]


@triton.jit
def _decay_across(across: tl.tensor, work: Work, chunk: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Loops ask for it a chunk ahead, because Triton does not pipeline the load of a scalar."""
    exists = (chunk >= 0) & (chunk * P.CHUNK < work.sequence.length)
    return tl.load(across + (work.sequence.first_chunk + chunk) * P.VALUE_HEADS + work.head, mask=exists, other=0.0)


@triton.jit
def _keep(kept: tl.tuple, state: tl.tensor, values: tl.tensor, work: Work, chunk: tl.tensor, P: tl.constexpr) -> None:
    span = state_span(work.sequence.first_chunk + chunk, work.head, work.columns, P.VALUE_HEADS, P.VALUE_DIM)
    store_tile(kept[0], state, span, work.channels, P.KEY_DIM, P.KEY_DIM)
    store_tile(kept[1], tl.trans(values), _spans(work, chunk, P)[1], work.columns, P.VALUE_DIM, P.VALUE_DIM)


@triton.jit
def _forward(
    state: tl.tensor,
    work: Work,
    inputs: tl.tuple,
    out: tl.tensor,
    kept: tl.tuple,
    P: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Stores the outputs, or with no `out`, each chunk's S and U in `kept`. Returns the last state."""
    q, k, v, scores, mix, gates, across = inputs
    DTYPE: tl.constexpr = v.dtype.element_ty
    key_start = key_head_of(work.head, P.HEADS, P.VALUE_HEADS, P.TILED) * P.KEY_DIM
    value_start, rows = work.head * P.VALUE_DIM, tl.arange(0, P.CHUNK)
    decay = _decay_across(across, work, 0 * work.head, P)
    for chunk in tl.range(tl.cdiv(work.sequence.length, P.CHUNK), num_stages=STAGES):
        span, own = _spans(work, chunk, P)
        next_decay = _decay_across(across, work, chunk + 1, P)
        keys = load_unit(k + key_start, span, work.channels, P.K_STRIDE, P)[0]
        values = tl.trans(load_tile(v + value_start, span, work.columns, P.V_STRIDE, P.VALUE_DIM))
        start = rounded(state, DTYPE)
        if P.CORRECTS:
            mixer = tl.trans(load_tile(mix, own, rows, P.CHUNK, P.CHUNK))
            read = matmul(start, tl.trans(keys), None, P) * _gate(gates + READ_GATE, own)
            written = matmul(rounded(read, DTYPE), mixer, matmul(values, mixer, None, P), P)
            values = rounded(written, DTYPE)
        else:
            written = values.to(tl.float32)
        if out is None:
            _keep(kept, start, values, work, chunk, P)
        else:
            queries = load_unit(q + key_start, span, work.channels, P.Q_STRIDE, P)[0]
            result = matmul(start, tl.trans(queries), None, P) * _gate(gates + QUERY_GATE, own)
            result = matmul(values, tl.trans(load_tile(scores, own, rows, P.CHUNK, P.CHUNK)), result, P)
            result = tl.trans(rounded(result, DTYPE))
            store_tile(out + value_start, result, span, work.columns, P.VALUE_HEADS * P.VALUE_DIM, P.VALUE_DIM)
        state = matmul(rounded(written * _gate(gates + WRITE_GATE, own), DTYPE), keys, state * decay, P)
        decay = next_decay
    return state


@triton.jit
def _backward(
    dstate: tl.tensor, work: Work, inputs: tl.tuple, kept: tl.tuple, P: tl.constexpr, STAGES: tl.constexpr
) -> tl.tensor:
    """Stores each chunk's dS' and W in `kept`, and returns the gradient of the first state."""
    q, k, dout, scores, inverse, gates, across = inputs
    DTYPE: tl.constexpr = dout.dtype.element_ty
    key_start = key_head_of(work.head, P.HEADS, P.VALUE_HEADS, P.TILED) * P.KEY_DIM
    dout += work.head * P.VALUE_DIM
    num_chunks, rows = tl.cdiv(work.sequence.length, P.CHUNK), tl.arange(0, P.CHUNK)
    decay = _decay_across(across, work, num_chunks - 1, P)
    for done in tl.range(num_chunks, num_stages=STAGES):
        chunk = num_chunks - 1 - done
        span, own = _spans(work, chunk, P)
        next_decay = _decay_across(across, work, chunk - 1, P)
        keys = load_unit(k + key_start, span, work.channels, P.K_STRIDE, P)[0]
        queries = load_unit(q + key_start, span, work.channels, P.Q_STRIDE, P)[0]
        douts = tl.trans(load_tile(dout, span, work.columns, P.VALUE_HEADS * P.VALUE_DIM, P.VALUE_DIM))
        end = rounded(dstate, DTYPE)
        dwritten = matmul(end, tl.trans(keys), None, P) * _gate(gates + WRITE_GATE, own)
        dwritten = matmul(douts, load_tile(scores, own, rows, P.CHUNK, P.CHUNK), dwritten, P)
        dright = matmul(rounded(dwritten, DTYPE), load_tile(inverse, own, rows, P.CHUNK, P.CHUNK), None, P)
        _keep(kept, end, rounded(dright, DTYPE), work, chunk, P)
        dread = rounded(douts.to(tl.float32) * _gate(gates + QUERY_GATE, own), DTYPE)
        dstate = matmul(dread, queries, dstate * decay, P)
        dstate = matmul(rounded(dright * _gate(gates + ERASE_GATE, own), DTYPE), keys, dstate, P)
        decay = next_decay
    return dstate


@edit_ptx(always_constant_descriptors)
@triton.jit(do_not_specialize=["sequences", "length", "tokens"])
def carry_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    scores: tl.tensor,
    mix: tl.tensor,
    gates: tl.tensor,
    across: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    out: tl.tensor,
    segments: tl.tensor,
    carried: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    count = _count_work(carried, sequences, P, BLOCK_V)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), num_stages=1, disable_licm=True):
        work = _find_work(index, (segments, carried, length, tokens), P, BLOCK_K, BLOCK_V)
        state = _load_state(initial, work.sequence.source, work, P)
        state = _forward(state, work, (q, k, v, scores, mix, gates, across), out, None, P, STAGES)
        _store_state(final, state, work.sequence.target, work, P)


@edit_ptx(always_constant_descriptors)
@triton.jit(do_not_specialize=["length", "tokens"])
def carry_both_ways(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dout: tl.tensor,
    scores: tl.tensor,
    mix: tl.tensor,
    inverse: tl.tensor,
    gates: tl.tensor,
    across: tl.tensor,
    initial: tl.tensor,
    dfinal: tl.tensor,
    dinitial: tl.tensor,
    states: tl.tensor,
    written: tl.tensor,
    dstates: tl.tensor,
    dright: tl.tensor,
    segments: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Even programs go backward, and odd ones forward."""
    wait_for_inputs(USE_PDL)
    work = _find_work(tl.program_id(0) // 2, (segments, None, length, tokens), P, BLOCK_K, BLOCK_V)
    if tl.program_id(0) % 2 == 0:
        dstate = _load_state(dfinal, work.sequence.target, work, P)
        dstate = _backward(dstate, work, (q, k, dout, scores, inverse, gates, across), (dstates, dright), P, STAGES)
        _store_state(dinitial, dstate + filler(work.sequence.status), work.sequence.source, work, P)
    else:
        state = _load_state(initial, work.sequence.source, work, P)
        _forward(state, work, (q, k, v, scores, mix, gates, across), None, (states, written), P, STAGES)


class Carried(NamedTuple):
    states: torch.Tensor  # Sᵀ, (chunks, value_heads, value_dim, key_dim)
    written: torch.Tensor  # U, (value_heads, tokens, value_dim)
    dstates: torch.Tensor  # dS'ᵀ
    dright: torch.Tensor  # W


def _constants(problem: Problem, tiles: Config, device: torch.device) -> dict[str, object]:
    sizes = {"BLOCK_K": tiles.block_k, "BLOCK_V": tiles.block_v, "STAGES": tiles.carry_stages}
    return {"P": problem, **sizes, "num_stages": tiles.carry_stages, **with_pdl(device)}


def carry(
    operands: Operands,
    problem: Problem,
    tiles: Config,
    schedule: Schedule,
    prepared: Prepared,
    out: torch.Tensor,
    initial: torch.Tensor | None,
    final: torch.Tensor | None,
) -> None:
    launch(
        carry_forward, schedule.at_once * problem.VALUE_HEADS * ceil_div(problem.VALUE_DIM, tiles.block_v),
        *operands[:3], prepared.scores, prepared.mix, prepared.gates, prepared.across, initial, final, out,
        schedule.segments, schedule.carried, schedule.sequences, schedule.length, schedule.tokens,
        **_constants(problem, tiles, out.device),
    )  # fmt: skip


def carry_with_gradient(
    operands: Operands,
    problem: Problem,
    tiles: Config,
    schedule: Schedule,
    prepared: Prepared,
    dout: torch.Tensor,
    ends: tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None],
) -> Carried:
    """`ends` is the initial state, the gradient of the final one, and where that of the initial one goes."""
    states = schedule.max_chunks, problem.VALUE_HEADS, problem.VALUE_DIM, problem.KEY_DIM
    values = problem.VALUE_HEADS, schedule.tokens, problem.VALUE_DIM
    carried = Carried(*(new_output(dout, shape) for shape in (states, values, states, values)))
    launch(
        carry_both_ways, 2 * schedule.sequences * problem.VALUE_HEADS * ceil_div(problem.VALUE_DIM, tiles.block_v),
        *operands[:3], dout, *prepared, *ends, *carried, schedule.segments, schedule.length, schedule.tokens,
        **_constants(problem, tiles, dout.device),
    )  # fmt: skip
    return carried
