"""Applies the table of `quant/repack.py`. A program owns a run of words in a few rows."""

import torch
import triton
import triton.language as tl

from tilewright.runtime.triton.launch import launch
from tilewright.spec import ceil_div

_BLOCK_ROWS, _BLOCK_WORDS = 8, 128


@triton.jit(
    do_not_specialize=["rows", "row_words", "row_bits", "windows", "block_words"],
    do_not_specialize_on_alignment=["words"],
)
def repack_rows(
    blocks: tl.tensor, table: tl.tensor, words: tl.tensor, rows: tl.tensor, row_words: tl.tensor, row_bits: tl.tensor,
    windows: tl.tensor, block_words: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    runs = tl.cdiv(row_words, BLOCK_WORDS)
    row = tl.program_id(0) // runs * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    word = tl.program_id(0) % runs * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)[None, :]
    in_row = word < row_words
    result = tl.zeros((BLOCK_ROWS, BLOCK_WORDS), tl.int32)
    for window in range(windows):
        start = tl.load(table + (1 + 2 * window) * row_words + word, in_row, 0) + row * row_bits
        mask = tl.load(table + (2 + 2 * window) * row_words + word, in_row, 0)
        at, is_used = start >> 5, (mask != 0) & (row < rows)
        low = tl.load(blocks + at - 1, is_used & (at > 0), 0).to(tl.uint32, bitcast=True)
        high = tl.load(blocks + at, is_used & (at < block_words), 0).to(tl.uint32, bitcast=True)
        pair = low.to(tl.uint64) | high.to(tl.uint64) << 32
        result |= (pair >> (start & 31).to(tl.uint64)).to(tl.uint32).to(tl.int32, bitcast=True) & mask
    tl.store(words + row * row_words + word, result ^ tl.load(table + word, in_row, 0), in_row & (row < rows))


def repack(blocks: torch.Tensor, table: torch.Tensor, words: torch.Tensor, row_bytes: int) -> None:
    rows, row_words = words.shape
    launch(
        repack_rows, ceil_div(rows, _BLOCK_ROWS) * ceil_div(row_words, _BLOCK_WORDS),
        blocks, table, words, rows, row_words, 8 * row_bytes, len(table) // 2, len(blocks),
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_WORDS=_BLOCK_WORDS,
    )  # fmt: skip
