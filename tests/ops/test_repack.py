"""The device repacks GGUF's blocks into the very words that the host does."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.quant.blocks import from_blocks
from tilewright.quant.formats import FORMATS
from tilewright.quant.repack import only_moves_bits, repack, repack_table


@pytest.mark.parametrize("format", [*filter(only_moves_bits, FORMATS.values())], ids=lambda format: format.name)
def test_random_bytes(format, kernel_device):
    width, rows = 3 * format.block, 11
    data = np.random.default_rng(0).integers(0, 256, (rows, 3 * format.file_bytes), np.uint8)
    expected = from_blocks(data, format)
    blocks = np.pad(data.ravel(), (0, -data.size % 4)).view(np.int32)
    # With a row on either side, which must stay as it is.
    words = tw.asarray(np.full((rows + 2, expected.shape[1]), 7, np.int32), device=kernel_device)
    operands = (tw.asarray(each, device=kernel_device) for each in (blocks, repack_table(format, width)))
    repack(*operands, words[1:-1], data.shape[1])
    np.testing.assert_array_equal(tw.to_numpy(words), np.pad(expected, ((1, 1), (0, 0)), constant_values=7))
