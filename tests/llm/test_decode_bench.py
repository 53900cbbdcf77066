"""The benchmark's models have the shapes that they claim, and run through the real families."""

import warnings

import numpy as np
import pytest
from checkpoints import TOKENS, their_logits

import tilewright as tw
from tilewright.bench import decode
from tilewright.bench.models import MODELS
from tilewright.bench.random_weights import build
from tilewright.bench.results import OURS, Limits
from tilewright.runtime.registry import get_device

BY_NAME = {model.name.removeprefix("decode, "): model for model in MODELS}
SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 2100}


def small(name):
    return BY_NAME[name]._replace(config={**BY_NAME[name].config, **SMALL})


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Llama 1B", 2.47),
        ("Llama 8B in bfloat16", 15.01),
        ("Llama 8B in Q4_K", 4.22),
        ("Gemma 3 1B", 2.0),
        ("gpt-oss-20b in MXFP4", 3.71),
    ],
)
def test_bytes_read_for_a_token(name, gigabytes):
    assert round(BY_NAME[name].bytes_per_token() / 1e9, 2) == gigabytes


def test_the_written_gemma_is_one_that_transformers_reads_alike(tmp_path):
    small("Gemma 3 1B").write(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not used")
        model = tw.load(tmp_path, device="cpu", dtype="float32")
    np.testing.assert_allclose(model.logits(TOKENS), their_logits(tmp_path, TOKENS), atol=1e-4)


@pytest.mark.parametrize("name", ["Llama 8B in bfloat16", "Llama 8B in Q4_K"])
def test_a_model_made_on_the_device_holds_every_weight_and_fills_every_row(name):
    shape = small(name)
    model = build(shape, "cpu")
    assert 1 <= model.weight_bytes / shape.weight_bytes() < 1.15
    logits = model.logits(TOKENS[:3])
    assert np.isfinite(logits).all()
    assert np.abs(logits).max(axis=0).min() > 0


def test_8b_is_not_timed_on_a_processor():
    result = decode.measure(BY_NAME["Llama 8B in Q4_K"], get_device("cpu"), None, Limits(1e9, None))
    assert "only on a GPU" in result.timings[OURS].problem


def test_a_prefill_counts_only_the_flops_that_it_needs():
    # 15 layers of 249.1 GFLOP in products and 17.2 in attention, the last one's 25.9, and the head's 0.5.
    assert round(BY_NAME["Llama 1B"].prefill_flops(2048) / 1e9) == 4021
