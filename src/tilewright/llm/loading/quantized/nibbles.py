"""Moves 4-bit codes between layouts, a word at a time. Codes are "in order" if byte j holds 2j, then 2j + 1."""

import numpy as np

_LOW = np.uint64(0x0F0F0F0F0F0F0F0F)
# The nibble of a word in which AWQ keeps each of 8 outputs.
AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


def low_plane(codes: np.ndarray) -> np.ndarray:
    """From rows of bytes in order to the words of `formats.py`, where a group's byte j holds codes j and j + 16."""
    halves = np.ascontiguousarray(codes).view(np.uint64).reshape(-1, 2)
    first, second = halves[:, 0].copy(), halves[:, 1].copy()
    _swap(first, second, 4, _LOW)
    pairs = second.view(np.uint8).astype(np.uint16)
    pairs <<= 8
    pairs |= first.view(np.uint8)
    return pairs.view(np.uint32).reshape(len(codes), -1)


def unpacked(codes: np.ndarray) -> np.ndarray:
    """From rows of bytes in order to a byte for each code."""
    wide = codes.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def packed(codes: np.ndarray) -> np.ndarray:
    """The reverse."""
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)


def from_awq(words: np.ndarray) -> np.ndarray:
    """From uint32 (inputs, outputs / 8) to a row of bytes in order for each output: each 8 by 8 tile is transposed."""
    tiles = np.ascontiguousarray(words).reshape(-1, 8, words.shape[1]).transpose(1, 2, 0).copy()
    for span, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
        pairs = tiles.reshape(4 // span, 2, -1)
        _swap(pairs[:, 0], pairs[:, 1], 4 * span, np.uint32(mask))
    return tiles.swapaxes(0, 1).take(AWQ_NIBBLES, axis=1).reshape(8 * words.shape[1], -1).view(np.uint8)


def _swap(first: np.ndarray, second: np.ndarray, shift: int, mask: np.unsignedinteger) -> None:
    """The bits of `second` under `mask` change places with those `shift` higher in `first`."""
    differing = first >> shift
    differing ^= second
    differing &= mask
    second ^= differing
    differing <<= shift
    first ^= differing
