"""Reads GGUF's blocks into the layout that devices hold. No value changes."""

import numpy as np

from tilewright.quant.formats import Format
from tilewright.quant.packing import NIBBLES, ONES, Fields, pack

# The byte of a block at which its float16 scale starts, where that is not the first. Any min follows it.
_SCALE_AT = {"q2_k": 80, "q3_k": 108, "q6_k": 208}


def from_blocks(data: np.ndarray, format: Format) -> np.ndarray:
    """`data` is uint8, with a row of blocks for each row of the matrix."""
    rows, count = len(data), data.shape[1] // format.file_bytes
    fields = _READERS[format.name](data.reshape(rows * count, format.file_bytes))
    codes = fields.codes.reshape(rows, count * fields.codes.shape[1])
    # A scale for a whole row is no part of a block.
    scales = np.ones(rows, np.float32) if fields.scales is None else fields.scales
    return pack(fields._replace(codes=codes, scales=scales), format)


def has_finite_scales(data: np.ndarray, format: Format) -> bool:
    """It looks only at the exponents, so that it keeps up with the bus."""
    blocks = data.reshape(-1, format.file_bytes)
    if format.name == "nvfp4":
        # GGUF reads e4m3's NaN as 0.
        return True
    if format.name == "mxfp4":
        return bool(blocks[:, 0].max() < 0xFF)
    if format.name == "iq1_m":
        upper_bytes = blocks[:, 55] & 0xF0 | blocks[:, 53] >> 4
        return bool((upper_bytes & 0x7C).max() < 0x7C)
    first = _SCALE_AT.get(format.name, 0) + 1
    return all((blocks[:, first + 2 * at] & 0x7C).max() < 0x7C for at in range(1 + format.has_min))


def _view(blocks: np.ndarray, start: int, stop: int, dtype: type = np.uint32) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, start:stop]).view(dtype)


def _nibbles(words: np.ndarray, run: int) -> np.ndarray:
    """Each run of words holds the low nibbles' codes, then the high nibbles'."""
    runs = words.reshape(-1, 1, run)
    return np.concatenate([runs & NIBBLES, runs >> 4 & NIBBLES], axis=1).reshape(len(words), 2 * words.shape[1])


def _split(values: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` fields of each integer, lowest first, as bytes."""
    fields = values[..., None] >> np.arange(0, bits * count, bits, dtype=values.dtype) & 2**bits - 1
    return fields.astype(np.uint8).reshape(len(values), values.shape[1] * count)


def _crumbs(blocks: np.ndarray, start: int) -> np.ndarray:
    """The quads of 256 fields of 2 bits. Each run of 8 words holds four groups."""
    runs = _view(blocks, start, start + 64).reshape(-1, 2, 1, 8)
    return (runs >> np.arange(0, 8, 2, dtype=np.uint32)[:, None] & ONES * 3).reshape(len(blocks), 64)


def _single_bits(blocks: np.ndarray, start: int) -> np.ndarray:
    """The quads of 256 fields of 1 bit. Group g has bit g of each byte."""
    bits = _view(blocks, start, start + 32)[:, None] >> np.arange(8, dtype=np.uint32)[:, None] & ONES
    return bits.reshape(len(blocks), 64)


def _halves(blocks: np.ndarray, start: int, count: int = 1) -> np.ndarray:
    return _view(blocks, start, start + 2 * count, np.float16)


def _scale_and_added_min(blocks: np.ndarray, count: int) -> np.ndarray:
    """GGUF adds the min of a block of 32, where it subtracts that of a super-block."""
    return (_view(blocks, 0, 2 * count, np.uint16) ^ np.array([0, 0x8000], np.uint16)[:count]).view(np.float16)


def _q8_0(blocks: np.ndarray) -> Fields:
    return Fields(_view(blocks, 2, 34) ^ ONES * 128, None, _halves(blocks, 0))


def _q4(blocks: np.ndarray) -> Fields:
    start = blocks.shape[1] - 16
    return Fields(_view(blocks, start, start + 16), None, _scale_and_added_min(blocks, start // 2))


def _q5(blocks: np.ndarray) -> Fields:
    start = blocks.shape[1] - 20
    fifths = np.unpackbits(blocks[:, start : start + 4], axis=1, bitorder="little").view(np.uint32)
    quads = _nibbles(_view(blocks, start + 4, start + 20), 4) | fifths << 4
    return Fields(quads.view(np.uint8), None, _scale_and_added_min(blocks, start // 2))


def _q2_k(blocks: np.ndarray) -> Fields:
    return Fields(
        _crumbs(blocks, 16).view(np.uint8), _split(blocks[:, :16], 4, 2), _halves(blocks, _SCALE_AT["q2_k"], 2)
    )


def _q3_k(blocks: np.ndarray) -> Fields:
    quads = _crumbs(blocks, 32) | _single_bits(blocks, 0) << 2
    tops = _view(blocks, 104, 108) >> np.arange(0, 8, 2, dtype=np.uint32) & ONES * 3
    sub_scales = (_nibbles(_view(blocks, 96, 104), 2) | tops << 4).view(np.int8) - 32
    return Fields(quads.view(np.uint8), sub_scales, _halves(blocks, _SCALE_AT["q3_k"]))


def _q4_k_or_q5_k(blocks: np.ndarray) -> Fields:
    quads = _nibbles(_view(blocks, blocks.shape[1] - 128, blocks.shape[1]), 8)
    if blocks.shape[1] > 144:
        quads |= _single_bits(blocks, 16) << 4
    # Twelve bytes hold eight sub-scales and eight sub-mins of 6 bits.
    # The last four groups' top two bits are above the first four's.
    sub_scales, sub_mins, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    pairs = [
        np.hstack([own & 63, low | own >> 6 << 4]) for own, low in ((sub_scales, rest & 15), (sub_mins, rest >> 4))
    ]
    return Fields(quads.view(np.uint8), np.stack(pairs, axis=-1), _halves(blocks, 0, 2))


def _q6_k(blocks: np.ndarray) -> Fields:
    quads = _nibbles(_view(blocks, 0, 128), 16) | _crumbs(blocks, 128) << 4
    return Fields(quads.view(np.uint8), blocks[:, 192:208], _halves(blocks, _SCALE_AT["q6_k"]))


def _iq4_nl(blocks: np.ndarray) -> Fields:
    return Fields(_nibbles(_view(blocks, 2, 18), 4).view(np.uint8), None, _halves(blocks, 0))


def _iq4_xs(blocks: np.ndarray) -> Fields:
    sub_scales = (_split(blocks[:, 4:8], 4, 2) | _split(blocks[:, 2:4], 2, 4) << 4).view(np.int8) - 32
    return Fields(_nibbles(_view(blocks, 8, 136), 4).view(np.uint8), sub_scales, _halves(blocks, 0))


def _mxfp4(blocks: np.ndarray) -> Fields:
    return Fields(_view(blocks, 1, 17), None, blocks[:, 0])


def _nvfp4(blocks: np.ndarray) -> Fields:
    # GGUF reads e4m3's NaN as 0, and ignores the sign.
    sub_scales = np.where(blocks[:, :4] == 127, 0, blocks[:, :4] & 127)
    return Fields(_nibbles(_view(blocks, 4, 36), 2).view(np.uint8), sub_scales, None)


def _iq1_s(blocks: np.ndarray) -> Fields:
    return Fields(_view(blocks, 2, 34), None, _halves(blocks, 0), None, _view(blocks, 34, 50, np.uint16))


def _iq1_m(blocks: np.ndarray) -> Fields:
    # Each of four integers has four sub-scales of 3 bits, then a nibble of the scale.
    packed = _view(blocks, 48, 56, np.uint16)
    scales = np.bitwise_or.reduce(packed >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1).view(np.float16)
    return Fields(_view(blocks, 0, 32), _split(packed, 3, 4), scales, None, _view(blocks, 32, 48, np.uint16))


def _iq2_xxs(blocks: np.ndarray) -> Fields:
    words = _view(blocks, 2, 66)
    return Fields(words[:, ::2], None, _halves(blocks, 0), _split(words[:, 1::2], 7, 4), words[:, 1::2] >> 28)


def _iq2_xs(blocks: np.ndarray) -> Fields:
    # A point has 9 bits of index, then 7 of signs.
    indices, upper = np.ascontiguousarray(blocks[:, 2:66:2]).view(np.uint32), blocks[:, 3:66:2]
    tops = np.packbits((upper & 1).reshape(-1, 4), axis=1, bitorder="little")
    return Fields(indices, _split(blocks[:, 66:74], 4, 2), _halves(blocks, 0), upper >> 1, tops)


def _iq2_s(blocks: np.ndarray) -> Fields:
    sub_scales = _split(blocks[:, 74:82], 4, 2)
    return Fields(_view(blocks, 2, 34), sub_scales, _halves(blocks, 0), blocks[:, 34:66], blocks[:, 66:74])


def _iq3_xxs(blocks: np.ndarray) -> Fields:
    words = _view(blocks, 66, 98)
    return Fields(_view(blocks, 2, 66), None, _halves(blocks, 0), _split(words, 7, 4), words >> 28)


def _iq3_s(blocks: np.ndarray) -> Fields:
    sub_scales = _split(blocks[:, 106:110], 4, 2)
    return Fields(_view(blocks, 2, 66), sub_scales, _halves(blocks, 0), blocks[:, 74:106], blocks[:, 66:74])


# Each takes a block a row.
_READERS = {
    "q8_0": _q8_0, "q4_0": _q4, "q4_1": _q4, "q5_0": _q5, "q5_1": _q5,
    "q2_k": _q2_k, "q3_k": _q3_k, "q4_k": _q4_k_or_q5_k, "q5_k": _q4_k_or_q5_k, "q6_k": _q6_k,
    "iq4_nl": _iq4_nl, "iq4_xs": _iq4_xs, "mxfp4": _mxfp4, "nvfp4": _nvfp4,
    "iq1_s": _iq1_s, "iq1_m": _iq1_m, "iq2_xxs": _iq2_xxs, "iq2_xs": _iq2_xs, "iq2_s": _iq2_s,
    "iq3_xxs": _iq3_xxs, "iq3_s": _iq3_s,
}  # fmt: skip
