"""`cache_dtype="fp8"`."""

import numpy as np
import pytest
from checkpoints import edit_tensors
from engines import prompts_of, shrink
from families import MODELS

import tilewright as tw


def test_an_fp8_cache_serves_prefills_decodes_and_prefixes(tiny_llama, device, monkeypatch):
    shrink(monkeypatch, page=4)
    model, oracle = (tw.load(tiny_llama, device=place, cache_dtype="fp8") for place in (device, "cpu"))
    first, other = prompts_of(7, 9)
    # The second call copies part of a page, grows the cache and packs its prompts.
    prompts = [first, first[:6] + other[:3], other]
    options = {"max_tokens": 2, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    replies = [model.generate(first, **options), *model.generate_batch(prompts[1:], **options)]
    assert replies[1].cached_tokens == 6
    for prompt, reply in zip(prompts, replies, strict=True):
        scores = oracle.logits(prompt + reply.tokens)[len(prompt) - 1 : -1]
        scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
        # A key at a tie may round either way.
        np.testing.assert_allclose([each.logprob for each in reply.logprobs], scores[[0, 1], reply.tokens], atol=0.05)


def test_an_fp8_cache_takes_a_byte_a_value_and_changes_logits_a_little(tiny_llama):
    models = [tw.load(tiny_llama, device="cpu", dtype="float32", cache_dtype=dtype) for dtype in (None, "fp8")]
    for model in models:
        model.engine.reserve(256)
    assert models[0].engine.statistics.cache_bytes == 4 * models[1].engine.statistics.cache_bytes > 0
    exact, rounded = (model.logits(*prompts_of(40)) for model in models)
    assert 1e-4 < np.std(rounded - exact) / np.std(exact) < 0.2


def test_an_fp8_cache_leaves_recurrent_states_alone(tmp_path):
    saved = MODELS["granite_4_with_rope_and_limits"].save(tmp_path)
    models = [tw.load(saved, device="cpu", cache_dtype=dtype) for dtype in (None, "fp8")]
    exact, rounded = (model.logits(*prompts_of(20)) for model in models)
    assert 0 < np.std(rounded - exact) / np.std(exact) < 0.2
    assert models[0].engine._cache.states.nbytes == models[1].engine._cache.states.nbytes > 0


def test_a_value_past_fp8_is_an_error_that_names_the_cache(folder, device):
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].mul_(1e5))
    assert tw.load(folder, device="cpu").generate([5, 6], max_tokens=1, ignore_eos=True).tokens
    with pytest.raises(FloatingPointError, match="fp8 cache's range"):
        tw.load(folder, device=device, cache_dtype="fp8").generate([5, 6], max_tokens=1)


def test_what_an_fp8_cache_refuses(tiny_llama, tmp_path):
    with pytest.raises(ValueError, match="unknown cache_dtype 'int8'"):
        tw.load(tiny_llama, device="cpu", cache_dtype="int8")
    with pytest.raises(tw.UnsupportedError, match="latent attention"):
        tw.load(MODELS["deepseek_v3"].save(tmp_path), device="cpu", cache_dtype="fp8")
