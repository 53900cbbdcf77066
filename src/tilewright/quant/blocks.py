"""Reads GGUF's blocks into the layout that devices hold. No value changes."""

import numpy as np

from tilewright.quant.formats import Format
from tilewright.quant.packing import NIBBLES, ONES, Fields, pack


def from_blocks(data: np.ndarray, format: Format) -> np.ndarray:
    """`data` is uint8, with a row of blocks for each row of the matrix."""
    rows, count = len(data), data.shape[1] // format.file_bytes
    quads, sub_scales, scales = _READERS[format.name](data.reshape(rows * count, format.file_bytes))
    codes = np.ascontiguousarray(quads).view(np.uint8).reshape(rows, count * format.block)
    return pack(Fields(codes, sub_scales, scales), format)


# Each gives the codes, four to a word, the sub-scales and the scales.
_Read = tuple[np.ndarray, np.ndarray | None, np.ndarray]


def _view(blocks: np.ndarray, start: int, stop: int, dtype: type = np.uint32) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, start:stop]).view(dtype)


def _nibbles(words: np.ndarray, run: int) -> np.ndarray:
    """Each run of words holds the low nibbles' codes, then the high nibbles'."""
    runs = words.reshape(-1, 1, run)
    return np.concatenate([runs & NIBBLES, runs >> 4 & NIBBLES], axis=1).reshape(len(words), 2 * words.shape[1])


def _q8_0(blocks: np.ndarray) -> _Read:
    return _view(blocks, 2, 34) ^ ONES * 128, None, _view(blocks, 0, 2, np.float16)


def _q4_0(blocks: np.ndarray) -> _Read:
    return _nibbles(_view(blocks, 2, 18), 4), None, _view(blocks, 0, 2, np.float16)


def _q5(blocks: np.ndarray) -> _Read:
    start = blocks.shape[1] - 20
    fifths = np.unpackbits(blocks[:, start : start + 4], axis=1, bitorder="little").view(np.uint32)
    # GGUF adds this format's min, where it subtracts the others'.
    scales = _view(blocks, 0, start, np.float16) * np.array([1, -1], np.float16)[: start // 2]
    return _nibbles(_view(blocks, start + 4, start + 20), 4) | fifths << 4, None, scales


def _q4_k_or_q5_k(blocks: np.ndarray) -> _Read:
    quads = _nibbles(_view(blocks, blocks.shape[1] - 128, blocks.shape[1]), 8)
    if blocks.shape[1] > 144:
        fifths = _view(blocks, 16, 48)[:, None] >> np.arange(8, dtype=np.uint32)[:, None] & ONES
        quads |= fifths.reshape(quads.shape) << 4
    # Twelve bytes hold eight sub-scales and eight sub-mins of 6 bits.
    # The last four groups' top two bits are above the first four's.
    sub_scales, sub_mins, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    pairs = [
        np.hstack([own & 63, low | own >> 6 << 4]) for own, low in ((sub_scales, rest & 15), (sub_mins, rest >> 4))
    ]
    return quads, np.stack(pairs, axis=-1), _view(blocks, 0, 4, np.float16)


def _q6_k(blocks: np.ndarray) -> _Read:
    tops = _view(blocks, 128, 192).reshape(-1, 2, 1, 8) >> np.arange(0, 8, 2, dtype=np.uint32)[:, None] & ONES * 3
    quads = _nibbles(_view(blocks, 0, 128), 16) | tops.reshape(len(blocks), 64) << 4
    return quads, blocks[:, 192:208], _view(blocks, 208, 210, np.float16)


_READERS = {
    "q8_0": _q8_0, "q4_0": _q4_0, "q5_0": _q5, "q5_1": _q5, "q4_k": _q4_k_or_q5_k, "q5_k": _q4_k_or_q5_k, "q6_k": _q6_k,
}  # fmt: skip
