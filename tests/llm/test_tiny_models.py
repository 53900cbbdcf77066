"""What every family in `families` must do."""

import numpy as np
import pytest
import torch
from checkpoints import TOKENS, their_logits
from engines import assert_greedy, checked_reply, prompts_of, shrink
from families import MODELS

import tilewright as tw

WITH_GGUF = [name for name, tiny in MODELS.items() if tiny.gguf]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def save(name):
        if name not in folders:
            folders[name] = MODELS[name].save(tmp_path_factory.mktemp(name))
        return folders[name]

    return save


def need_gpu_unless(is_cheap):
    if not is_cheap and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, other models and the ops' cases cover these kernels")


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_tokens(name, device, saved):
    need_gpu_unless(device == "cpu" or MODELS[name].in_software)
    model = tw.load(saved(name), device=device)
    np.testing.assert_allclose(model.logits(TOKENS), their_logits(saved(name), TOKENS), atol=2e-4)
    checked_reply(model, saved(name), TOKENS[:5], 2 if device == "interpreter" else 12)


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_across_chunks_pages_and_windows(name, device, saved, monkeypatch):
    need_gpu_unless(device == "cpu")
    if device == "cpu":
        shrink(monkeypatch, page=4)
    model, prompts = tw.load(saved(name), device=device), prompts_of(*(23, 1, 9) if device == "cpu" else (150, 1, 60))
    for prompt, reply in zip(prompts, model.generate_batch(prompts, max_tokens=14, ignore_eos=True), strict=True):
        assert_greedy(saved(name), prompt, reply.tokens, 1e-3)
    assert checked_reply(model, saved(name), prompts[0] + [5, 6, 7], 3, 1e-3).cached_tokens >= len(prompts[0]) * 3 // 4


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_as_close_to_float32_as_in_transformers(name, device, tmp_path):
    need_gpu_unless(device == "cpu")
    folder = MODELS[name].save(tmp_path, torch.bfloat16)
    model, exact = tw.load(folder, device=device), their_logits(folder, TOKENS)
    # The median over tokens, because rounding can flip a close choice of expert, for either side.
    ours, theirs = (
        np.median(np.abs(logits - exact).max(-1))
        for logits in (model.logits(TOKENS), their_logits(folder, TOKENS, torch.bfloat16))
    )
    assert model.dtype == "bfloat16" and ours < 1.5 * theirs
    reply = model.generate(TOKENS[:5], max_tokens=16, ignore_eos=True).tokens
    scores = their_logits(folder, TOKENS[:5] + reply)[4:-1]
    assert np.median(scores.max(-1) - scores[range(len(reply)), reply]) < 2 * theirs


@pytest.mark.parametrize("name", WITH_GGUF)
def test_gguf(name, saved, tmp_path):
    model = tw.load(MODELS[name].convert(saved(name), tmp_path / "m.gguf"), device="cpu")
    np.testing.assert_allclose(model.logits(TOKENS), their_logits(saved(name), TOKENS), atol=3e-4)


@pytest.mark.parametrize("name", WITH_GGUF)
def test_a_packed_gguf_gives_what_its_values_do(name, kernel_device, saved, tmp_path):
    need_gpu_unless(MODELS[name].in_software and kernel_device == "webgpu")
    packed, plain = (
        MODELS[name].convert(saved(name), tmp_path / f"{decoded}.gguf", types=lambda _: "Q8_0", decoded=decoded)
        for decoded in (False, True)
    )
    model, expected = tw.load(packed, device=kernel_device, dtype="float32"), tw.load(plain, device="cpu")
    assert model.weight_bytes < expected.weight_bytes * 0.6
    np.testing.assert_allclose(model.logits(TOKENS), expected.logits(TOKENS), atol=2e-3)
    replies = [each.generate(TOKENS[:5], max_tokens=4, ignore_eos=True).tokens for each in (model, expected)]
    assert replies[0] == replies[1]
