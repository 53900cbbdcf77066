"""Log-softmax at a given token and at the likeliest few, in little more than one pass.

A first launch finds the largest key and the sum of exponentials of each chunk of a row. One program a row combines
those, and then merges the chunks as if each were sorted: it reads again the chunk with the best head, takes that
token, and makes the next best its head. Chunks depend only on the vocabulary, so a batch changes no row's bits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.decoding.contract import LOGPROBS_FAULT
from tilewright.ops.sampling.triton.scoring import (
    NAN_KEY,
    NO_TOKEN,
    finite_value,
    is_finite,
    key_of,
    load_keys,
    pack,
    packed_column,
    packed_key,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Config(NamedTuple):
    chunk: int
    block_chunks: int  # that one program of the first launch takes
    num_warps: int  # 1 up to 262,144 tokens, so that no reduction needs a barrier


@launch_rule("triton.top_logprobs")
def config(vocab: int) -> Config:
    # Each step of the merge looks at every head and at one chunk, so there are about as many chunks as each has logits.
    chunk = max(next_power_of_two(math.isqrt(vocab)), 32)
    return Config(chunk, block_chunks=clamp(1024 // chunk, 1, 8), num_warps=clamp(chunk // 512, 1, 8))


@triton.jit
def chunk_sums_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    row_stride: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A sum is relative to its chunk's maximum. With nothing above -inf it is 0, and with a NaN it is NaN."""
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    BLOCKS: tl.constexpr = (CHUNKS + BLOCK_CHUNKS - 1) // BLOCK_CHUNKS
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    chunks = tl.program_id(0) % BLOCKS * BLOCK_CHUNKS + tl.arange(0, BLOCK_CHUNKS)
    columns = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    wait_for_inputs(USE_PDL)
    x = tl.load(logits + row * row_stride + columns, mask=columns < VOCAB, other=float("-inf"))
    max_keys = tl.max(tl.where(columns < VOCAB, key_of(x), NAN_KEY), axis=1)
    chunk_sums = tl.sum(tl.exp(x - finite_value(max_keys)[:, None]), axis=1)
    tl.store(maxima + row * CHUNKS + chunks, max_keys, mask=chunks < CHUNKS)
    tl.store(sums + row * CHUNKS + chunks, chunk_sums, mask=chunks < CHUNKS)


@triton.jit(do_not_specialize=["count"])
def merge_chunks_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    fault: tl.tensor,
    row_stride: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    row_start, first = logits + row * row_stride, row * (1 + count)
    wait_for_inputs(USE_PDL)
    token = tl.load(tokens + row)
    max_keys = tl.load(maxima + row * CHUNKS + chunks, mask=chunks < CHUNKS, other=NAN_KEY)
    chunk_sums = tl.load(sums + row * CHUNKS + chunks, mask=chunks < CHUNKS, other=0.0)
    max_key = tl.max(max_keys)
    row_max = finite_value(max_key)
    total = tl.sum(chunk_sums * tl.exp(tl.where(is_finite(max_keys), finite_value(max_keys) - row_max, 0.0)))
    log_total = tl.where(is_finite(max_key), tl.log(total), float("nan"))

    is_token = (token >= 0) & (token < VOCAB)
    logit = tl.load(row_start + token, mask=is_token, other=float("nan"))
    tl.store(values + first, tl.where(token == -1, 0.0, logit - row_max - log_total))
    tl.store(ids + first, tl.where(is_token, token, -1))
    tl.store(fault, FAULT, mask=~is_token & (token != -1))

    # A chunk's first column stands in for that of its maximum, since the two rank alike among other chunks'.
    heads = tl.where(chunks < CHUNKS, pack(max_keys, chunks * CHUNK), NO_TOKEN)
    for rank in range(count):
        head = tl.max(heads)
        chunk = packed_column(head) // CHUNK
        columns = chunk * CHUNK + tl.arange(0, CHUNK)
        left = pack(load_keys(row_start, columns, VOCAB), columns)
        left = tl.where((columns < VOCAB) & (left <= head), left, NO_TOKEN)
        best = tl.max(left)
        heads = tl.where(chunks == chunk, tl.max(tl.where(left < best, left, NO_TOKEN)), heads)
        # In a row that has a softmax, only -inf is not finite.
        best_logit = tl.where(is_finite(packed_key(best)), finite_value(packed_key(best)), float("-inf"))
        tl.store(values + first + 1 + rank, best_logit - row_max - log_total)
        tl.store(ids + first + 1 + rank, packed_column(best))


def logprobs(logits: torch.Tensor, tokens: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("top_logprobs", logits)
    rows, vocab = logits.shape
    chunk, block_chunks, num_warps = config(vocab)
    chunks, fault = ceil_div(vocab, chunk), fault_flag(logits)
    maxima, sums = (new_output(logits, (rows, chunks), dtype) for dtype in (torch.int32, torch.float32))
    values, ids = (new_output(logits, (rows, 1 + count), dtype) for dtype in (torch.float32, torch.int32))
    logits, row_stride = as_rows(logits)
    constants = {"VOCAB": vocab, "CHUNK": chunk, "num_warps": num_warps, **with_pdl(logits.device)}
    launch(
        chunk_sums_kernel, rows * ceil_div(chunks, block_chunks), logits, maxima, sums, row_stride,
        BLOCK_CHUNKS=block_chunks, **constants,
    )  # fmt: skip
    launch(
        merge_chunks_kernel, rows, logits, tokens.contiguous(), maxima, sums, values, ids, fault, row_stride, count,
        BLOCK_CHUNKS=next_power_of_two(chunks), FAULT=LOGPROBS_FAULT.code, **constants,
    )  # fmt: skip
    return values, ids
