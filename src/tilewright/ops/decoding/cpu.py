"""The decoding ops on the CPU."""

import math
from contextlib import nullcontext

from tilewright.ops.decoding import contract
from tilewright.ops.decoding.contract import MASK_BITS
from tilewright.ops.sampling.cpu import BLOCK, block_maxima, block_of, logit_vectors
from tilewright.runtime.cpu.arrays import operand, written
from tilewright.runtime.cpu.kernel import kernel, subroutine
from tilewright.runtime.cpu.maths import exp, reduced
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Value, Variable, View, constant, full, lanes, simd, vectors, when, where
from tilewright.spec import Tensor, ceil_div

_BAD_INPUT, _BAD_ADJUST = contract.INPUT_FAULT.code, contract.ADJUST_FAULT.code
_BAD_COMMIT, _BAD_LOGPROBS = contract.COMMIT_FAULT.code, contract.LOGPROBS_FAULT.code
_RUN = 4096


@kernel
def _resolve(first: int, last: int, scratch: View, given: View, previous: View, tokens: View) -> int:
    for i in range(first, last):
        if -2 - given[i] >= len(previous):
            return _BAD_INPUT
        tokens[i] = given[i] if given[i] >= -1 else previous[-2 - given[i]]
    return 0


@simd
def _adjust_run(
    row: Value, start: Value, slot: Value, logits: View, counts: View, bias: View, penalties: View | None,
    mask: View | None, out: View,
) -> None:  # fmt: skip
    rest = out.shape[1] - start
    for offset, count in vectors(where(rest < _RUN, rest, _RUN)):
        at = start + offset
        logit = Variable(logits[row].load(at, count))
        if penalties is not None:
            with when(slot >= 0):
                repetition, presence, frequency = (penalties[row, column] for column in range(3))
                x, seen = logit.value + bias[slot].load(at, count), counts[slot].load(at, count)
                x = where(seen > 0, where(x < 0, x * repetition, x / repetition), x)
                logit.value = where(seen > 1, x - (presence + frequency * (seen >> 1).to("float32")), x)
        if mask is not None:
            bits = mask[row, at // MASK_BITS] >> (at % MASK_BITS).to("int32")
            logit.value = where(constant([1 << lane for lane in range(lanes())]) & bits == 0, -math.inf, logit.value)
        out[row].store(at, logit.value, count)


@kernel
def _adjust(
    first: int, last: int, scratch: View, logits: View, slots: View | None, counts: View, bias: View,
    penalties: View | None, mask: View | None, out: View, runs: int,
) -> int:  # fmt: skip
    """A task is a run of a row."""
    for task in range(first, last):
        row, slot = task // runs, -1
        if slots is not None:
            slot = slots[row]
            if not -1 <= slot < len(counts):
                return _BAD_ADJUST
        _adjust_run(row, task % runs * _RUN, slot, logits, counts, bias, penalties, mask, out)
    return 0


@kernel
def _commit(
    first: int, last: int, scratch: View, logits: View, tokens: View, dst: View, slots: View | None, state: View
) -> int:
    for row in range(first, last):
        token = tokens[row]
        if not 0 <= token < logits.shape[1]:
            return _BAD_COMMIT
        if slots is not None:
            if not -1 <= slots[row] < len(state):
                return _BAD_COMMIT
            if slots[row] >= 0:
                state[slots[row], token] += 2
        dst[row] = token if logits[row, token] == logits[row, token] else -1
    return 0


@simd
def _sum_of_exps(logits: View, row_max: Value) -> Value:
    total = Variable(full(0, lanes=lanes()))
    for _, x in logit_vectors(logits):
        total.value += exp(x - row_max)
    return reduced(total.value)


@simd
def _outranks(a: Value, b: Value) -> Value:
    return (a > b) | (a == a) & (b != b)


@subroutine
def _rank(row: View, maxima: View, best: View) -> None:
    """By insertion. Once `best` is full, most blocks have nothing for it."""
    for block in range(len(maxima)):
        start = block * BLOCK
        if start and not _outranks(maxima[block], row[best[len(best) - 1]]):
            continue
        for column in range(start, start + len(block_of(row, block))):
            at = column if column < len(best) else len(best)
            while at and _outranks(row[column], row[best[at - 1]]):
                if at < len(best):
                    best[at] = best[at - 1]
                at -= 1
            if at < len(best):
                best[at] = column


@kernel
def _logprobs(first: int, last: int, scratch: View, logits: View, tokens: View, values: View, ids: View) -> int:
    for row in range(first, last):
        if not -1 <= tokens[row] < logits.shape[1]:
            return _BAD_LOGPROBS
        maxima, row_max = block_maxima(logits[row], scratch)
        total = 0.0
        for block in range(len(maxima)):
            total += _sum_of_exps(block_of(logits[row], block), row_max)
        ids[row, 0] = tokens[row]
        if ids.shape[1] > 1:
            _rank(logits[row], maxima, ids[row][1:])
        for i in range(ids.shape[1]):
            values[row, i] = logits[row, ids[row, i]] - row_max - math.log(total) if ids[row, i] >= 0 else 0.0
    return 0


def resolve(given: Tensor, previous: Tensor) -> Tensor:
    tokens = empty(given.shape, "int32")
    _resolve(given.size, operand(given, given.size), operand(previous), tokens.reshape(-1), cost=1)
    return tokens


def adjust(
    logits: Tensor,
    slots: Tensor | None,
    counts: Tensor | None,
    bias: Tensor | None,
    penalties: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    out, runs = empty(logits.shape, "float32"), ceil_div(logits.shape[1], _RUN)
    inputs = map(operand, (logits, slots, counts, bias, penalties, mask))
    _adjust(len(out) * runs, *inputs, out, runs, cost=min(logits.shape[1], _RUN))
    return out


def commit(logits: Tensor, tokens: Tensor, dst: Tensor, slots: Tensor | None, state: Tensor | None) -> None:
    with written(dst) as target, nullcontext() if state is None else written(state) as counts:
        _commit(len(tokens), operand(logits), operand(tokens), target, operand(slots), counts, cost=1)


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    values, ids = (empty((rows, 1 + count), dtype) for dtype in ("float32", "int32"))
    _logprobs(rows, operand(logits), operand(tokens), values, ids, cost=4 * vocab, scratch=ceil_div(vocab, BLOCK))
    return values, ids
