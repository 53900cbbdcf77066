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

from tilewright.ops.scan.triton.config import Config, Operands, Problem, by_token, tiled
from tilewright.ops.scan.triton.prepare import Prepared, load_gates
from tilewright.ops.scan.triton.schedule import Schedule, Sequence, filler, find_sequence
from tilewright.ops.scan.triton.tiles import (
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
    head_row: tl.tensor  # where the head starts in scratch, whose heads lie one after another
    column: tl.tensor  # the first that the program owns


@triton.jit
def _find_work(index: tl.tensor, schedule: tl.tuple, P: tl.constexpr, BLOCK_V: tl.constexpr) -> Work:
    segments, carried, length, tokens = schedule
    PARTS: tl.constexpr = (P.VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    part, head, rank = index % PARTS, index // PARTS % P.VALUE_HEADS, index // PARTS // P.VALUE_HEADS
    if carried is not None:
        rank = tl.load(carried + 1 + rank)
    return Work(find_sequence(segments, rank, length, P.CHUNK), head, tl.cast(head, tl.int64) * tokens, part * BLOCK_V)


@triton.jit
def _load_state(
    states: tl.tensor, slot: tl.tensor, work: Work, P: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
) -> tl.tensor:
    if states is None:
        state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    else:
        span = state_span(slot, work.head, BLOCK_K, P)
        state = tl.trans(load_tile(states, span, (0, work.column), BLOCK_V, P.VALUE_DIM, P.VALUE_DIM))
    return state


@triton.jit
def _store_state(states: tl.tensor, state: tl.tensor, slot: tl.tensor, work: Work, P: tl.constexpr) -> None:
    if states is not None:
        span = state_span(slot, work.head, state.shape[1], P)
        store_tile(states, tl.trans(state), span, (0, work.column), P.VALUE_DIM, P.VALUE_DIM)


@triton.jit
def _locate(work: Work, chunk: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """A chunk's rows among the tokens and in scratch, and its index among all chunks of all heads."""
    first, count = work.sequence.first + chunk * P.CHUNK, work.sequence.length - chunk * P.CHUNK
    rows, index = tl.arange(0, P.CHUNK), (work.sequence.first_chunk + chunk) * P.VALUE_HEADS + work.head
    return (first, count, rows), (work.head_row + first, count, rows), index


@triton.jit
def _load_square(x: tl.tensor, own: tl.tuple, P: tl.constexpr) -> tl.tensor:
    return load_tile(x, own, (0, 0), P.CHUNK, P.CHUNK, P.CHUNK)


@triton.jit
def _keep(
    kept: tl.tuple, state: tl.tensor, values: tl.tensor, own: tl.tuple, index: tl.tensor, work: Work, P: tl.constexpr
) -> None:
    span = index * P.VALUE_DIM + work.column, P.VALUE_DIM - work.column, tl.arange(0, state.shape[0])
    store_tile(kept[0], state, span, (0, 0), P.KEY_DIM, P.KEY_DIM)
    store_tile(kept[1], tl.trans(values), own, (0, work.column), P.VALUE_DIM, P.VALUE_DIM)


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
    BLOCK_V: tl.constexpr = state.shape[0]
    BLOCK_K: tl.constexpr = state.shape[1]
    for chunk in tl.range(tl.cdiv(work.sequence.length, P.CHUNK), num_stages=STAGES):
        span, own, index = _locate(work, chunk, P)
        decay, gate = tl.load(across + index), load_gates(gates, index, P.CHUNK)
        keys = load_unit(k, span, work.head, BLOCK_K, P.K_STRIDE, P)[0]
        values = tl.trans(load_tile(v, span, (work.head, work.column), BLOCK_V, P.V_STRIDE, P.VALUE_DIM))
        start = rounded(state, keys.dtype)
        if P.CORRECTS:
            mixer = tl.trans(_load_square(mix, own, P))
            read = rounded(matmul(start, tl.trans(keys), None, P) * gate.read, keys.dtype)
            written = matmul(read, mixer, matmul(values, mixer, None, P), P)
            values = rounded(written, keys.dtype)
        else:
            written = values.to(tl.float32)
        if out is None:
            _keep(kept, start, values, own, index, work, P)
        else:
            queries = load_unit(q, span, work.head, BLOCK_K, P.Q_STRIDE, P)[0]
            result = matmul(start, tl.trans(queries), None, P) * gate.query
            result = rounded(matmul(values, tl.trans(_load_square(scores, own, P)), result, P), keys.dtype)
            store_tile(out, tl.trans(result), span, (work.head, work.column), P.VALUE_HEADS * P.VALUE_DIM, P.VALUE_DIM)
        state = matmul(rounded(written * gate.write, keys.dtype), keys, state * decay, P)
    return state


@triton.jit
def _backward(
    dstate: tl.tensor, work: Work, inputs: tl.tuple, kept: tl.tuple, P: tl.constexpr, STAGES: tl.constexpr
) -> tl.tensor:
    """Stores each chunk's dS' and W in `kept`, and returns the gradient of the first state."""
    q, k, dout, scores, inverse, gates, across = inputs
    BLOCK_V: tl.constexpr = dstate.shape[0]
    BLOCK_K: tl.constexpr = dstate.shape[1]
    num_chunks = tl.cdiv(work.sequence.length, P.CHUNK)
    for done in tl.range(num_chunks, num_stages=STAGES):
        span, own, index = _locate(work, num_chunks - 1 - done, P)
        decay, gate = tl.load(across + index), load_gates(gates, index, P.CHUNK)
        keys = load_unit(k, span, work.head, BLOCK_K, P.K_STRIDE, P)[0]
        queries = load_unit(q, span, work.head, BLOCK_K, P.Q_STRIDE, P)[0]
        douts = load_tile(dout, span, (work.head, work.column), BLOCK_V, P.VALUE_HEADS * P.VALUE_DIM, P.VALUE_DIM)
        douts, end = tl.trans(douts), rounded(dstate, keys.dtype)
        dwritten = matmul(douts, _load_square(scores, own, P), matmul(end, tl.trans(keys), None, P) * gate.write, P)
        dright = dwritten
        if P.CORRECTS:
            dright = matmul(rounded(dwritten, keys.dtype), _load_square(inverse, own, P), None, P)
        _keep(kept, end, rounded(dright, keys.dtype), own, index, work, P)
        dstate = matmul(rounded(douts.to(tl.float32) * gate.query, keys.dtype), queries, dstate * decay, P)
        if P.CORRECTS:
            dstate = matmul(rounded(dright * gate.erase, keys.dtype), keys, dstate, P)
    return dstate


@edit_ptx(always_constant_descriptors)
@triton.jit(do_not_specialize=["sequences", "length", "tokens"])
def carry_forward(
    gates: tl.tensor,
    across: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    scores: tl.tensor,
    mix: tl.tensor,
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
    if carried is not None:
        sequences = tl.load(carried)
    count = sequences * (P.VALUE_HEADS * ((P.VALUE_DIM + BLOCK_V - 1) // BLOCK_V))
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), num_stages=1, disable_licm=True):
        work = _find_work(index, (segments, carried, length, tokens), P, BLOCK_V)
        state = _load_state(initial, work.sequence.source, work, P, BLOCK_K, BLOCK_V)
        state = _forward(state, work, (q, k, v, scores, mix, gates, across), out, None, P, STAGES)
        _store_state(final, state, work.sequence.target, work, P)


@edit_ptx(always_constant_descriptors)
@triton.jit(do_not_specialize=["length", "tokens"])
def carry_both_ways(
    gates: tl.tensor,
    across: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dout: tl.tensor,
    scores: tl.tensor,
    mix: tl.tensor,
    inverse: tl.tensor,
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
    work = _find_work(tl.program_id(0) // 2, (segments, None, length, tokens), P, BLOCK_V)
    if tl.program_id(0) % 2 == 0:
        dstate = _load_state(dfinal, work.sequence.target, work, P, BLOCK_K, BLOCK_V)
        dstate = _backward(dstate, work, (q, k, dout, scores, inverse, gates, across), (dstates, dright), P, STAGES)
        _store_state(dinitial, dstate + filler(work.sequence.status), work.sequence.source, work, P)
    else:
        state = _load_state(initial, work.sequence.source, work, P, BLOCK_K, BLOCK_V)
        _forward(state, work, (q, k, v, scores, mix, gates, across), None, (states, written), P, STAGES)


class Carried(NamedTuple):
    states: torch.Tensor  # Sᵀ, (chunks * value_heads * value_dim, 1, key_dim)
    written: torch.Tensor  # U, (value_heads * tokens, 1, value_dim)
    dstates: torch.Tensor  # dS'ᵀ
    dright: torch.Tensor  # W

    def tiled(self, block_v: int, tiles: Config) -> list[object]:
        shapes = [(block_v, tiles.block_k), (tiles.chunk, block_v)] * 2
        return [tiled(x, *shape, tiles) for x, shape in zip(self, shapes, strict=True)]


def _constants(problem: Problem, tiles: Config, device: torch.device) -> dict[str, object]:
    sizes = {"BLOCK_K": tiles.block_k, "BLOCK_V": tiles.block_v, "STAGES": tiles.carry_stages}
    return {"P": problem, **sizes, "num_stages": tiles.carry_stages, **with_pdl(device)}


def _inputs(operands: Operands, tiles: Config) -> list[object]:
    widths = tiles.block_k, tiles.block_k, tiles.block_v
    return [tiled(x, tiles.chunk, width, tiles) for x, width in zip(operands[:3], widths, strict=True)]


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
        prepared.gates, prepared.across, *_inputs(operands, tiles), *prepared.matrices(tiles)[:2], initial, final,
        tiled(by_token(out), tiles.chunk, tiles.block_v, tiles),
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
    states = schedule.max_chunks * problem.VALUE_HEADS * problem.VALUE_DIM, 1, problem.KEY_DIM
    values = problem.VALUE_HEADS * schedule.tokens, 1, problem.VALUE_DIM
    carried = Carried(*(new_output(dout, shape) for shape in (states, values, states, values)))
    launch(
        carry_both_ways, 2 * schedule.sequences * problem.VALUE_HEADS * ceil_div(problem.VALUE_DIM, tiles.block_v),
        prepared.gates, prepared.across, *_inputs(operands, tiles), tiled(dout, tiles.chunk, tiles.block_v, tiles),
        *prepared.matrices(tiles), *ends, *carried.tiled(tiles.block_v, tiles), schedule.segments, schedule.length,
        schedule.tokens, **_constants(problem, tiles, dout.device),
    )  # fmt: skip
    return carried
