"""All of a chunk's work that does not depend on the state, for every chunk at once.

With D the decays between tokens, a those from the chunk's start, b those to its end and d that across it, a chunk that
starts from the state S writes the values U, gives the outputs O, and leaves S':

    U = T diag(beta) (V - diag(a) K S)      T = (I + diag(beta) strictly_lower(D * K Kᵀ))⁻¹
    O = diag(a) Q S + (D * Q Kᵀ) U
    S' = d S + Kᵀ diag(b) U

This kernel stores `mix`, which is T diag(beta), `scores`, which is D * Q Kᵀ, and the diagonal factors, as `gates`. The
scale and the norms of q and k are folded into them. With no correction U is diag(beta) V, so beta is folded in too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.scan.triton.config import Config, Operands, Problem, tiled
from tilewright.ops.scan.triton.schedule import Schedule, filler, find_chunk
from tilewright.ops.scan.triton.tiles import decays, fill, load_per_token, load_unit, matmul, store_tile
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.numerics import dot
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl


class Gates(NamedTuple):
    """A factor for each token."""

    query: tl.tensor  # of Q S
    read: tl.tensor  # of K S
    write: tl.tensor  # of U, in the new state
    erase: tl.tensor  # of K S, with beta


_GATES = tl.constexpr(len(Gates._fields))


@triton.jit
def _solver_operand(x: tl.tensor, SOLVE: tl.constexpr) -> tl.tensor:
    if SOLVE == "float16":
        x = x.to(tl.float16)
    elif SOLVE == "tf32":
        # Tensor cores drop the low bits, so this rounds to nearest. It leaves NaN alone.
        x = tl.where(x == x, (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def _corners(x: tl.tensor, rows: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """Of a lower triangle, what lies between each pair of diagonal blocks of 2 ** LEVEL rows."""
    # A select would be moved after the rounding to float16, and take twice the instructions.
    return x * (((rows >> LEVEL) ^ 1)[:, None] == (rows >> LEVEL)[None, :]).to(tl.float32)


@triton.jit
def _inverse(lower: tl.tensor, rows: tl.tensor, SOLVE: tl.constexpr) -> tl.tensor:
    """Of I + `lower`. Each round joins the inverses of pairs of diagonal blocks.

    Every intermediate is then part of the result. A series in the powers of `lower` takes as many matmuls, but for
    repeated keys its terms grow like binomial coefficients, and cancel.
    """
    PRECISION: tl.constexpr = "tf32" if SOLVE == "tf32" else "ieee"
    inverse = tl.where(rows[:, None] == rows[None, :], 1.0, _corners(-lower, rows, 0))
    negated = _solver_operand(-lower, SOLVE)
    for level in tl.static_range(1, 6):
        if 1 << level < rows.shape[0]:
            blocks = _solver_operand(inverse, SOLVE)
            corners = _corners(dot(blocks, negated, None, PRECISION), rows, level)
            inverse = dot(_solver_operand(corners, SOLVE), blocks, inverse, PRECISION)
    return inverse


@triton.jit(do_not_specialize=["length", "tokens"])
def prepare_chunks(
    log_decay: tl.tensor,
    beta: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    scores: tl.tensor,
    mix: tl.tensor,
    inverse: tl.tensor,
    gates: tl.tensor,
    across: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SOLVE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Also fills `out` where no sequence will."""
    head, rows = tl.program_id(0) % P.VALUE_HEADS, tl.arange(0, P.CHUNK)
    wait_for_inputs(USE_PDL)
    first, count, status = find_chunk(chunks, tl.program_id(0) // P.VALUE_HEADS, length, P.CHUNK)
    span, own = (first, count, rows), (head.to(tl.int64) * tokens + first, count, rows)
    if count == 0:
        return
    if chunks is not None and status != 1:
        if out is not None:
            fill(out, filler(status), span, head, 16, P.VALUE_DIM, P)
        return

    logs = load_per_token(log_decay + head, span, P.VALUE_HEADS)
    betas = load_per_token(beta + head, span, P.VALUE_HEADS)
    keys, key_factor, _ = load_unit(k, span, head, BLOCK_K, P.K_STRIDE, P)
    queries, query_factor, _ = load_unit(q, span, head, BLOCK_K, P.Q_STRIDE, P)
    products = matmul(queries, tl.trans(keys), None, P)
    between, from_start, to_end, whole = decays(logs, rows, products, keys.dtype)
    query_factor *= scale
    write_factor = key_factor if P.CORRECTS else key_factor * betas
    gates += (tl.program_id(0).to(tl.int64) * P.CHUNK + rows) * _GATES
    tl.store(gates, from_start * query_factor)
    tl.store(gates + 1, -from_start * key_factor)
    tl.store(gates + 2, to_end * write_factor)
    tl.store(gates + 3, -from_start * key_factor * betas)
    tl.store(across + tl.program_id(0), whole)

    between *= write_factor[None, :]
    store_tile(scores, products * between * query_factor[:, None], own, (0, 0), P.CHUNK, P.CHUNK)
    if P.CORRECTS:
        lower = matmul(keys, tl.trans(keys), None, P) * between * (betas * key_factor)[:, None]
        solved = _inverse(tl.where(rows[:, None] > rows[None, :], lower, 0.0), rows, SOLVE)
        store_tile(mix, solved * betas[None, :], own, (0, 0), P.CHUNK, P.CHUNK)
        if inverse is not None:
            store_tile(inverse, solved, own, (0, 0), P.CHUNK, P.CHUNK)


@triton.jit
def load_gates(gates: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr) -> Gates:
    """As one tile. Triton 3.6 would have every thread that needs a value of a vector copy it."""
    tile = tl.load(gates + index * (CHUNK * _GATES) + tl.arange(0, CHUNK)[:, None] * _GATES + tl.arange(0, _GATES))
    even, odd = tl.split(tile.reshape(CHUNK, 2, 2))
    query, write = tl.split(even)
    read, erase = tl.split(odd)
    return Gates(query[None, :], read[None, :], write[None, :], erase[None, :])


class Prepared(NamedTuple):
    scores: torch.Tensor  # (value_heads * tokens, 1, chunk), like the next two
    mix: torch.Tensor | None
    inverse: torch.Tensor | None  # T, for the backward pass
    gates: torch.Tensor  # (chunks, value_heads, chunk, gates)
    across: torch.Tensor  # d, (chunks, value_heads)

    def matrices(self, tiles: Config) -> list[object]:
        return [tiled(x, tiles.chunk, tiles.chunk, tiles) for x in self[:3]]


class Solver(NamedTuple):
    operands: str


@launch_rule("triton.scan_solver")
def _solver(dtype: torch.dtype, normalize: bool, target: Target) -> Solver:
    """bfloat16 has too few digits for the inverse. Float16 has the range for it only if the keys are bounded."""
    if dtype == torch.float32:
        return Solver("ieee")
    if normalize or dtype == torch.float16:
        return Solver("float16")
    return Solver("tf32" if target.capability else "ieee")


def prepare(
    operands: Operands, problem: Problem, tiles: Config, schedule: Schedule, scale: float, out: torch.Tensor | None
) -> Prepared:
    """For the forward pass, or with no `out`, for the backward pass."""
    q, k, _, log_decay, beta = operands
    square, chunks = (problem.VALUE_HEADS * schedule.tokens, 1, tiles.chunk), (schedule.max_chunks, problem.VALUE_HEADS)
    prepared = Prepared(
        new_output(q, square),
        new_output(q, square) if problem.CORRECTS else None,
        new_output(q, square) if problem.CORRECTS and out is None else None,
        new_output(q, (*chunks, tiles.chunk, _GATES.value), torch.float32),
        new_output(q, chunks, torch.float32),
    )
    target = target_of(q.device)
    # A third program then fits on an SM.
    registers = {"maxnreg": 168} if target.is_hopper and tiles.chunk == 64 else {}
    launch(
        prepare_chunks, schedule.max_chunks * problem.VALUE_HEADS, log_decay, beta, q, k, *prepared, out,
        schedule.chunks, schedule.length, schedule.tokens, scale, P=problem, BLOCK_K=tiles.block_k,
        SOLVE=_solver(q.dtype, problem.NORMALIZE, target).operands, num_stages=1, **registers, **with_pdl(q.device),
    )  # fmt: skip
    return prepared
