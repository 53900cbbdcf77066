"""Turns codes and scales into the rows of `formats.py`, and those into floats, on the host."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tilewright.quant.codebooks import codebook
from tilewright.quant.formats import GROUP, SCALE_BITS, Element, Format, Scale
from tilewright.spec import NUMPY_DTYPES, ceil_div

NIBBLES, ONES = np.uint32(0x0F0F0F0F), np.uint32(0x01010101)

_BYTES = np.arange(256, dtype=np.uint8)
# What each code of a narrow dtype stands for. Kernels read e4m3's NaN as 480, and so does GGUF.
_VALUES = {
    "e2m1": _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "e4m3": np.nan_to_num(_BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32), nan=480),
    "e8m0": np.nan_to_num(_BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32), nan=np.inf),
    "int8": _BYTES.view(np.int8).astype(np.float32),
    "uint8": _BYTES.astype(np.float32),
    "uint4": _BYTES[:16].astype(np.float32),
    "odd4": 2 * _BYTES[:16].astype(np.float32) + 1,
}
_VALUES["e4m3"][255] = -480
_SIGN_BITS = np.array([quad // 2 + 4 * (quad % 2) for quad in range(8)], np.uint32)
# Triton's GEMM scales its factors up by 2^104.
_MAX_SCALE = 2.0**23


class Fields(NamedTuple):
    """Each has a row for each of the matrix's, or is several rows of that laid end to end.

    A scale is a float of its dtype, or else its code in a byte. A min follows its scale.
    """

    codes: np.ndarray  # uint8, one a weight; or uint32, the low plane as it lies; or dense values
    sub_scales: np.ndarray | None  # or zero points
    scales: np.ndarray | None
    signs: np.ndarray | None = None  # a lattice's: a byte for 8 weights, the first in its low bit
    extras: np.ndarray | None = None  # a lattice's: an integer a group


def pack(fields: Fields, format: Format) -> np.ndarray:
    element, codes, rows = format.element, fields.codes, len(fields.codes)
    is_low_plane = codes.dtype == np.uint32
    planes = format.planes(codes.shape[1] // element.low_words * GROUP if is_low_plane else codes.shape[1])
    words = np.zeros((rows, planes.row_words), np.uint32)

    def fill(start: int, values: np.ndarray) -> None:
        data = np.ascontiguousarray(values).reshape(rows, values.size // max(rows, 1)).view(np.uint8)
        words.view(np.uint8)[:, 4 * start : 4 * start + data.shape[1]] = data

    if is_low_plane or element.bits >= 8:
        fill(0, codes)
    elif element.table:
        pairs = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.uint16)
        fill(0, pairs.reshape(-1, 2, 4).swapaxes(1, 2))
    else:
        group_words = _pack_quads(np.ascontiguousarray(codes).view(np.uint32).reshape(-1, 8), element)
        fill(0, group_words[: element.low_words].T)
        fill(planes.high, group_words[element.low_words :].T)
    if (lattice := element.lattice) and fields.extras is not None:
        if fields.signs is not None:
            quads = np.unpackbits(fields.signs.reshape(-1, 4), axis=1, bitorder="little").view(np.uint32)
            signs = np.bitwise_or.reduce(quads << _SIGN_BITS, axis=1)
            spare = fields.extras.astype(np.uint32).ravel() << 28
            fill(planes.high, signs & 0x0FFFFFFF | spare if lattice.sign_bits == 7 else signs)
        if lattice.extra_bits:
            fill(planes.extras, fields.extras.astype(f"uint{lattice.extra_bits}"))
    if (sub_scales := fields.sub_scales) is not None:
        is_nibbles = format.entries(format.sub_scale).dtype_bits == 4
        fill(planes.sub_scales, sub_scales.ravel()[::2] | sub_scales.ravel()[1::2] << 4 if is_nibbles else sub_scales)
    if fields.scales is not None:
        fill(planes.scales, fields.scales)
    return words.view(np.int32)


def _pack_quads(quads: np.ndarray, element: Element) -> np.ndarray:
    """From `(groups, 8)` to `(words, groups)`."""
    words = np.zeros((element.bits, len(quads)), np.uint32)
    for quad in range(8):
        done, codes = 0, quads[:, quad].copy()
        for word, bit, count in element.pieces(quad):
            piece = codes << bit - done if bit >= done else codes >> done - bit
            words[word] |= np.bitwise_and(piece, ONES * (2**count - 1 << bit), out=piece)
            done += count
    return words


def from_codes(
    format: Format,
    codes: np.ndarray,
    scales: np.ndarray,
    *,
    sub_scales: np.ndarray | None = None,
    zero_points: np.ndarray | None = None,
) -> np.ndarray:
    """The words of a checkpoint's rows, for a format with no mins and no lattice. Raises ValueError if they are bad.

    `codes` is uint8, `(rows, width)`; or with 4 bits, the low plane. Each factor broadcasts to `(rows, blocks)`, and is
    as in `Fields`.
    """
    if format.has_min or format.element.lattice or format.scale is None:
        raise ValueError(f"{format.name} is not made from codes and scales alone")
    is_low_plane = codes.dtype == np.uint32 and format.bits == 4
    shape = (*codes.shape[:-1], 8 * codes.shape[-1]) if is_low_plane else codes.shape
    if not (is_low_plane or codes.dtype == np.uint8) or len(shape) != 2 or not shape[1] or shape[1] % GROUP:
        raise ValueError(f"codes must be uint8 rows of whole groups of {GROUP}, got {codes.dtype} {codes.shape}")
    if format.bits < 8 and not is_low_plane and codes.max(initial=0) >> format.bits:
        raise ValueError(f"a code of {format.name} has more than {format.bits} bits")
    if format.element.kind == "e4m3" and (codes.max(initial=0) == 255 or codes.view(np.int8).max(initial=0) == 127):
        raise ValueError("a weight is NaN")
    sub_scales = _checked("sub-scales", sub_scales, format.sub_scale, shape)
    zero_points = _checked("zero points", zero_points, format.zero_points, shape)
    second = zero_points if sub_scales is None else sub_scales
    return pack(Fields(codes, second, _checked("scales", scales, format.scale, shape)), format)


def _checked(name: str, values: np.ndarray | None, scale: Scale | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if scale is None or values is None:
        if scale is not None or values is not None:
            raise ValueError(f"this format {'needs' if scale else 'has no'} {name}")
        return None
    dtype, wanted = np.dtype(NUMPY_DTYPES.get(scale.dtype, np.uint8)), (shape[0], scale.count(shape[1]))
    if values.dtype != dtype:
        raise ValueError(f"the {name} must be {dtype}, got {values.dtype}")
    if values.ndim not in (0, 2) or any(size not in (1, whole) for size, whole in zip(values.shape, wanted)):  # noqa: B905
        raise ValueError(f"the {name} must have the shape {wanted}, got {values.shape}")
    sizes = np.abs(_as_floats(values, scale.dtype))
    if not (sizes < (480 if scale.dtype == "e4m3" else _MAX_SCALE)).all():
        raise ValueError(f"one of the {name} is NaN, or too large")
    return np.broadcast_to(values, wanted)


def _as_floats(values: np.ndarray, dtype: str) -> np.ndarray:
    return _VALUES[dtype][values] if dtype in _VALUES else values.astype(np.float32)


def decode(words: np.ndarray, format: Format, width: int) -> np.ndarray:
    """The rows in float32."""
    words, element, planes = np.ascontiguousarray(words).view(np.uint32), format.element, format.planes(width)
    if format.scale is None:
        return words.view(NUMPY_DTYPES[element.kind]).astype(np.float32)
    halves = len(words), width // 16

    def numbers(start: int, scale: Scale) -> np.ndarray:
        """For each half group: its scale, and its min if it has one."""
        data = np.ascontiguousarray(words[:, start:]).view(NUMPY_DTYPES.get(scale.dtype, np.uint8))
        if SCALE_BITS[scale.dtype] == 4:
            data = np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), 2 * data.shape[1])
        count, each = scale.count(width), 1 + format.has_min
        values = _as_floats(data[:, : count * each], scale.dtype).reshape(len(data), count, each)
        return np.repeat(values, ceil_div(scale.block or width, 16), axis=1)[:, : halves[1]]

    factors = numbers(planes.scales, format.scale)
    if format.sub_scale:
        factors = factors * numbers(planes.sub_scales, format.sub_scale)
    if element.lattice:
        values, group_factors = _lattice_values(words, format, width)
        factors = factors * np.repeat(group_factors, 2).reshape(factors.shape)
    else:
        values = _element_values(words, format, width)
    values = values.reshape(*halves, 16)
    if format.has_min:
        return (values * factors[..., :1] - factors[..., 1:]).reshape(len(words), width)
    values -= numbers(planes.sub_scales, format.zero_points) if format.zero_points else element.zero_point
    return (values * factors).reshape(len(words), width)


def _element_values(words: np.ndarray, format: Format, width: int) -> np.ndarray:
    element, groups, high = format.element, width // GROUP, format.planes(width).high
    low = np.ascontiguousarray(words[:, : groups * element.low_words]).reshape(-1, element.low_words)
    if element.table:
        pairs = np.ascontiguousarray(low.view(np.uint16).reshape(-1, 4, 2).swapaxes(1, 2)).view(np.uint8)
        return np.array(list(element.table_bytes), np.float32)[np.stack([pairs & 15, pairs >> 4], axis=-1)]
    tops = words[:, high : high + groups * element.high_words].reshape(len(low), element.high_words)
    group_words, quads = [*low.T, *tops.T], np.zeros((len(low), 8), np.uint32)
    for quad in range(8):
        done = 0
        for word, bit, count in element.pieces(quad):
            quads[:, quad] |= (group_words[word] >> bit & ONES * (2**count - 1)) << done
            done += count
    return _as_floats(quads.view(np.uint8), element.kind)


def _lattice_values(words: np.ndarray, format: Format, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Each weight's byte, and what multiplies each group's scale."""
    lattice, groups, planes = format.element.lattice, width // GROUP, format.planes(width)
    assert lattice is not None
    points, signs = GROUP // lattice.size, words[:, planes.high : planes.extras].reshape(-1, 1)
    if lattice.extra_bits:
        extras = words.view(f"uint{lattice.extra_bits}")[:, planes.extras * 32 // lattice.extra_bits :][:, :groups]
        extras = extras.astype(np.uint32).reshape(-1, 1)
    else:
        extras, signs = signs >> 28, signs & 0x0FFFFFFF
        signs |= np.bitwise_xor.reduce(signs >> np.arange(0, 28, 4, dtype=np.uint32), axis=1, keepdims=True) << 28
    tops = extras >> np.arange(points, dtype=np.uint32) * lattice.top_bits & 2**lattice.top_bits - 1
    rest = extras >> points * lattice.top_bits
    if lattice.shares_top:
        tops, rest = tops | rest >> 3 << lattice.top_bits, rest & 7
    indices = words.view(np.uint8)[:, : groups * points].reshape(-1, points) | tops << 8
    values = codebook(format.name)[indices].reshape(-1, GROUP).astype(np.float32)
    if lattice.sign_bits:
        values = np.where((signs >> _SIGN_BITS & ONES).view(np.uint8), 2 * format.zero_point - values, values)
    return values, np.float32(lattice.unit) * (2 * rest * lattice.holds_sub_scale + 1).astype(np.float32)
