"""What 0.1.0 pickled opens in a process that has imported nothing yet. Each sample holds its own results."""

import subprocess
import sys
from pathlib import Path

import pytest

OPEN = "import pickle, sys, numpy as np; saved, x, expected = pickle.load(open(sys.argv[1], 'rb'))"


@pytest.mark.parametrize(
    ("name", "result"), [("field", "(saved.step(x, x), saved(x))[1]"), ("quantized", "saved.dequantize()")]
)
def test_a_pickle_of_0_1_0_opens(name, result):
    sample = Path(__file__).parent / "samples" / f"{name}_0.1.0.pickle"
    script = f"{OPEN}; np.testing.assert_allclose({result}, expected, rtol=1e-4)"
    subprocess.run([sys.executable, "-c", script, sample], check=True)
