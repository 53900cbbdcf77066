"""Turns codes and scales into the rows of `formats.py`, and those into floats, on the host."""

from typing import NamedTuple

import numpy as np

from tilewright.quant.formats import GROUP, Format

NIBBLES, ONES = np.uint32(0x0F0F0F0F), np.uint32(0x01010101)


class Fields(NamedTuple):
    """Each has a row for each of the matrix's."""

    codes: np.ndarray  # uint8, one a weight
    sub_scales: np.ndarray | None  # uint8, two a group
    scales: np.ndarray  # float16, one a block, or two with a min


def pack(fields: Fields, format: Format) -> np.ndarray:
    rows, width = fields.codes.shape
    planes = format.planes(width)
    words = np.zeros((rows, planes.row_words), np.uint32)

    def fill(start: int, values: np.ndarray) -> None:
        data = np.ascontiguousarray(values).reshape(rows, values.size // max(rows, 1)).view(np.uint8)
        words.view(np.uint8)[:, 4 * start : 4 * start + data.shape[1]] = data

    quads = np.ascontiguousarray(fields.codes).view(np.uint32).reshape(rows, width // GROUP, 8)
    fill(0, quads if format.bits == 8 else quads[..., :4] & NIBBLES | (quads[..., 4:] & NIBBLES) << 4)
    if format.bits in (5, 6):
        extra = format.bits - 4
        tops = (quads >> 4 & ONES * (2**extra - 1)).reshape(rows, width // GROUP * extra, 8 // extra)
        fill(planes.high, sum(tops[..., quad] << extra * quad for quad in range(8 // extra)))  # type: ignore[arg-type]
    if fields.sub_scales is not None:
        fill(planes.sub_scales, fields.sub_scales)
    fill(planes.scales, fields.scales)
    return words.view(np.int32)


def decode(words: np.ndarray, format: Format, width: int) -> np.ndarray:
    """The rows in float32."""
    rows, groups, planes = len(words), width // GROUP, format.planes(width)
    words = np.ascontiguousarray(words).view(np.uint32)
    quads = words[:, : planes.high].reshape(rows, groups, 8 if format.bits == 8 else 4)
    if format.bits < 8:
        quads = np.concatenate([quads & NIBBLES, quads >> 4 & NIBBLES], axis=-1)
    if format.bits in (5, 6):
        extra = format.bits - 4
        tops = words[:, planes.high : planes.high + groups * extra, None] >> np.arange(0, 8, extra, dtype=np.uint32)
        quads |= (tops & ONES * (2**extra - 1)).reshape(quads.shape) << 4
    codes = np.ascontiguousarray(quads).view(np.uint8).reshape(rows, groups, 2, GROUP // 2).astype(np.float32)

    blocks, halves = width // format.block, 1 + format.has_min
    scales = words.view(np.float16)[:, 2 * planes.scales :][:, : blocks * halves].reshape(rows, blocks, halves)
    factors = np.repeat(scales.astype(np.float32), format.block // GROUP, axis=1)
    if format.has_sub_scales:
        factors = factors * words.view(np.int8)[:, 4 * planes.sub_scales :][:, : 2 * groups].reshape(rows, groups, 2)
    if format.has_min:
        return (codes * factors[..., :1, None] - factors[..., 1:, None]).reshape(rows, width)
    return ((codes - format.zero_point) * factors[..., None]).reshape(rows, width)
