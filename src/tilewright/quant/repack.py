"""Turns GGUF's blocks into the rows of `formats.py` on the device, which a host cannot do at the speed of the bus.

`from_blocks` only moves bits, and flips some. So it is run on a few rows that spell out each bit's number, and what it
did becomes a table: a word of a row is the OR of a few masked 32-bit windows on the file's row, XOR a constant.
"""

import functools

import numpy as np

from tilewright.quant.blocks import from_blocks
from tilewright.quant.formats import Format
from tilewright.runtime.registry import backend_of
from tilewright.spec import Tensor


def only_moves_bits(format: Format) -> bool:
    # NVFP4's reader also replaces NaN.
    return format.file_bytes > 0 and format.name != "nvfp4"


@functools.lru_cache(maxsize=32)
def repack_table(format: Format, width: int) -> np.ndarray:
    """int32, (1 + 2 * windows, row_words): the constant, then each window's first bit, plus 32, and its mask."""
    bits = 8 * (width // format.block * format.file_bytes)
    digits = np.arange(bits.bit_length())[:, None]
    # Numbered from 1, so that 0 marks a bit with no source. The last row, of zeros, gives the constant.
    spelled = np.vstack([np.arange(1, bits + 1) >> digits & 1, np.zeros(bits, int)]).astype(np.uint8)
    words = from_blocks(np.packbits(spelled, axis=1, bitorder="little"), format)
    moved = np.unpackbits((words[:-1] ^ words[-1]).view(np.uint8), axis=1, bitorder="little")
    sources = (moved.astype(np.int32) << digits).sum(axis=0).reshape(-1, 32)
    places, table = np.arange(32), [words[-1]]
    starts = np.where(sources > 0, sources + 31 - places, 0)
    while starts.any():
        start = starts.max(axis=1)
        taken = (starts == start[:, None]) & (starts > 0)
        table += [start, (taken.astype(np.int64) << places).sum(axis=1)]
        starts[taken] = 0
    return np.array(table, np.int64).astype(np.int32)


def repack(blocks: Tensor, table: Tensor, words: Tensor, row_bytes: int) -> None:
    """Fills `words`, (rows, row_words), from rows of `row_bytes` end to end in int32 `blocks`, of under 256 MiB."""
    if backend_of(blocks) == "triton":
        from tilewright.quant.triton.repack import repack as on_triton

        return on_triton(blocks, table, words, row_bytes)
    if backend_of(blocks) == "reference":
        return repack(blocks.numpy(), table.numpy(), words.numpy(), row_bytes)
    if backend_of(blocks) == "cpu":
        from tilewright.quant.cpu.repack import repack as on_cpu

        return on_cpu(blocks, table, words, row_bytes)
    from tilewright.quant.shaders import webgpu

    return webgpu.repack(blocks, table, words, row_bytes)
