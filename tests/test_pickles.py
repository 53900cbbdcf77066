"""What 0.1.0 pickled opens in a process that has imported nothing yet. Each sample holds its own results."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.ops._common.quantized_data import random_rows
from tilewright.quant.weight import Rows

OPEN = "import pickle, sys, numpy as np; saved, x, expected = pickle.load(open(sys.argv[1], 'rb'))"


@pytest.mark.parametrize(
    ("name", "result"), [("field", "(saved.step(x, x), saved(x))[1]"), ("quantized", "saved.dequantize()")]
)
def test_a_pickle_of_0_1_0_opens(name, result):
    sample = Path(__file__).parent / "samples" / f"{name}_0.1.0.pickle"
    script = f"{OPEN}; np.testing.assert_allclose({result}, expected, rtol=1e-4)"
    subprocess.run([sys.executable, "-c", script, sample], check=True)


def test_fp8_rows_with_less_padding_keep_their_values(device):
    words, format = random_rows("fp8", 16, 256)
    words = words.values(np.random.default_rng(0))
    expected = tw.Quantized((Rows(words, format),), (16, 256), "float32").dequantize()
    assert words.shape[1] == 72
    opened = pickle.loads(pickle.dumps(tw.Quantized((Rows(words[:, :68], format),), (16, 256), "float32")))
    moved = tw.Quantized((Rows(tw.asarray(opened.parts[0].words, device=device), format),), (16, 256), "float32")
    np.testing.assert_array_equal(tw.to_numpy(moved.dequantize()), expected)
