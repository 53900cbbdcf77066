"""At a real width, a decode's kernels overlap each other. A prefill has other kernels, which are their oracle."""

import numpy as np
import pytest

from tilewright.bench.models import LLAMA_1B
from tilewright.bench.random_weights import build


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "q4_k_m"])
def test_a_decode_agrees_with_a_prefill_and_repeats(quantize):
    model = build(LLAMA_1B._replace(config=LLAMA_1B.config | {"num_hidden_layers": 3}, quantize=quantize), "cuda")
    # The reply outgrows one tile of keys.
    prompt = np.random.default_rng(0).integers(10, 30000, 240).tolist()
    options = {"max_tokens": 40, "temperature": 1.0, "seed": 0, "logprobs": 0, "ignore_eos": True}
    first, *others = (model.generate(prompt, **options).logprobs for _ in range(8))
    assert all(other == first for other in others)
    tokens = [each.token for each in first]
    logits = model.logits(prompt + tokens)[len(prompt) - 1 : -1]
    expected = logits[np.arange(len(tokens)), tokens] - np.logaddexp.reduce(logits.astype(np.float64), axis=1)
    np.testing.assert_allclose([each.logprob for each in first], expected, atol=0.08 * logits.std())
