"""The paged KV cache: windows, prefixes that are reused, and its memory."""

import gc
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import TOKENS, VOCABULARY, edit_json, save_model, their_logits
from engines import call_each_step, checked_reply, queue_ahead, shrink

import tilewright as tw
from tilewright.llm.cache import paged
from tilewright.llm.models.layers import Decoder

LONG = np.random.default_rng(1).integers(3, VOCABULARY, 1500).tolist()


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """One layer with a window of 4, and one with none."""
    return save_model(tmp_path_factory.mktemp("gemma"), "gemma3_text", sliding_window=4, max_position_embeddings=4096)


@pytest.fixture
def small_pages(monkeypatch):
    shrink(monkeypatch)


@pytest.mark.parametrize("length", [3, 4, 5, 9])
def test_steps_past_a_window_and_a_second_turn(gemma, small_pages, length):
    model = tw.load(gemma, device="cpu")
    history = TOKENS[:length] + checked_reply(model, gemma, TOKENS[:length], 10).tokens
    assert checked_reply(model, gemma, history + TOKENS[10:], 10).cached_tokens == len(history) - 1


@pytest.mark.gpu
def test_a_window_on_the_kernels(tmp_path, small_pages, kernel_device):
    folder = save_model(tmp_path, "mistral", num_hidden_layers=1)
    model = tw.load(folder, device=kernel_device)
    history = TOKENS[:7] + checked_reply(model, folder, TOKENS[:7], 4).tokens
    assert checked_reply(model, folder, history + TOKENS[:2], 2).cached_tokens == 10


def test_a_prefix_is_not_reused_once_its_window_has_been_evicted(gemma, small_pages):
    model = tw.load(gemma, device="cpu")
    model.engine.reserve(32)
    model.generate(TOKENS, max_tokens=1)
    assert checked_reply(model, gemma, [*TOKENS[:9], 1, 2], 3).cached_tokens == 9
    model.generate(LONG[:30], max_tokens=1)
    assert checked_reply(model, gemma, [*TOKENS[:9], 1, 2], 3).cached_tokens < 9


def test_steps_that_were_queued_past_an_end_spoil_no_prefix(gemma, small_pages, monkeypatch):
    queue_ahead(monkeypatch)
    model = tw.load(gemma, device="cpu")
    stream = model.stream(TOKENS, max_tokens=20, ignore_eos=True)
    model.engine.add(request := model.prepare(TOKENS[:7], max_tokens=20, ignore_eos=True).request)
    model.engine.run_until(lambda: len(request.tokens) > 2)
    model.engine.abort(request)
    stream.finish()
    assert checked_reply(model, gemma, [*TOKENS[:7], *request.tokens, 1, 2], 3).cached_tokens >= 9


def test_only_the_tokens_past_the_common_prefix_are_prefilled(tiny_llama, monkeypatch):
    call_each_step(monkeypatch)
    model, read, hidden = tw.load(tiny_llama, device="cpu"), [], Decoder.hidden
    monkeypatch.setattr(Decoder, "hidden", lambda *args: read.extend(args[1][0].tolist()) or hidden(*args))
    history = LONG[:100] + model.generate(LONG[:100], max_tokens=5, ignore_eos=True).tokens
    turns = [
        (history + TOKENS, 104),
        (history + TOKENS, 126),  # repeated
        (LONG[:70] + TOKENS, 70),  # edited
        (LONG[:34], 33),  # cut short
        (LONG[:20] + TOKENS, 0),  # too little in common
        (history + TOKENS[:9], 113),  # an earlier conversation
    ]
    for prompt, cached in turns:
        read.clear()
        reply = checked_reply(model, tiny_llama, prompt, 4)
        assert reply.cached_tokens == cached and read == prompt[cached:] + reply.tokens[:3]


def test_the_same_prompt_with_another_seed_is_a_cache_hit(tiny_llama):
    model = tw.load(tiny_llama, device="cpu")
    first, second = (model.generate(LONG[:70], max_tokens=8, temperature=2.0, seed=seed) for seed in (1, 2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 70) and first.tokens != second.tokens
    assert second == tw.load(tiny_llama, device="cpu").generate(LONG[:70], max_tokens=8, temperature=2.0, seed=2)


def test_logits_are_of_every_token_though_a_prefix_is_cached(tiny_llama):
    model = tw.load(tiny_llama, device="cpu")
    model.generate(LONG[:70], max_tokens=2)
    np.testing.assert_allclose(model.logits(LONG[:80]), their_logits(tiny_llama, LONG[:80]), atol=1e-3)


def test_the_prefill_rate_counts_only_what_was_prefilled(tiny_llama, monkeypatch):
    model = tw.load(tiny_llama, device="cpu")
    model.generate(LONG[:40], max_tokens=1)
    for module, now in ("scheduler", 0), ("engine", 2):
        monkeypatch.setattr(f"tilewright.llm.engine.{module}.time", SimpleNamespace(perf_counter=lambda now=now: now))
    reply = model.generate(LONG[:50], max_tokens=1)
    assert (reply.prompt_tokens, reply.cached_tokens, reply.prefill_tokens_per_s) == (50, 40, 5)


def test_nothing_is_sized_by_a_context_that_yarn_makes_vast(folder):
    edit_json(folder / "config.json", rope_parameters={"rope_type": "yarn", "factor": 1e29, "rope_theta": 1e4})
    model = tw.load(folder, device="cpu")
    tracemalloc.start()
    try:
        assert model.context == 2**31 - 1 and model.logits([5, 6]).shape == (2, VOCABULARY)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_windowed_layer_holds_its_window_and_not_the_context(gemma, small_pages, monkeypatch):
    monkeypatch.setattr(paged, "_LEAST_PREFIX_BYTES", 0)
    model = tw.load(gemma, device="cpu")
    np.testing.assert_allclose(model.logits(LONG[:300]), their_logits(gemma, LONG[:300]), atol=1e-3)
    windowed, whole = (keys.shape[0] for keys, _, _ in model.engine._cache.arrays().values())
    assert windowed <= 16 and whole >= 150


def test_a_cache_leaves_a_sixteenth_of_the_memory_unused_at_most(folder):
    edit_json(folder / "config.json", max_position_embeddings=10**5)
    model = tw.load(folder, device="cpu")
    model.generate([5] * 1025, max_tokens=1)
    assert model.weight_bytes + model.engine.statistics.cache_bytes < 1.1 * (model.weight_bytes + 1025 * 512)


def test_an_outgrown_cache_goes_back_to_the_driver(folder, webgpu, monkeypatch):
    monkeypatch.setattr(paged, "_MOST_OUTGROWN_BYTES", 0)
    model = tw.load(folder, device=webgpu)
    pool = model._decoder.device.pool
    model.engine.reserve(1024)
    gc.collect()
    pool.release_idle()
    held = pool.held_bytes
    model.engine.reserve(2048)
    assert pool.held_bytes - held == 1024 * 512


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["cuda", "webgpu"])
def test_turns_past_a_window_on_a_gpu(gemma, gpu):
    model, history = tw.load(gemma, device=gpu), LONG[:500]
    for turn in range(3):
        reply = checked_reply(model, gemma, history, 100)
        assert reply.cached_tokens == (len(history) - 601 if turn else 0)
        history = history + reply.tokens + LONG[:600]


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["cuda", "webgpu"])
def test_a_repeated_call_rounds_the_same_way(gemma, gpu):
    model = tw.load(gemma, device=gpu, dtype="bfloat16")
    for prompt in LONG[:500], LONG[:560]:
        first, second = (model.generate(prompt, max_tokens=200, ignore_eos=True) for _ in range(2))
        assert first == second


def test_a_reply_abandoned_in_a_garbage_cycle_leaves_a_sound_cache(tiny_llama, webgpu):
    model = tw.load(tiny_llama, device=webgpu)
    expected = model.generate([5, 6, 7], max_tokens=4, ignore_eos=True).tokens
    cycle = [model.stream([5, 6, 7], max_tokens=40, ignore_eos=True)]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()
    # These would be given the cache's memory, had the collector freed it.
    others = [tw.asarray(np.full(2**power, 7), "int32", device=webgpu) for power in range(6, 17) for _ in range(12)]
    assert model.generate([5, 6, 7], max_tokens=4, ignore_eos=True).tokens == expected
    assert all((tw.to_numpy(other) == 7).all() for other in others)


def test_one_step_of_nan_is_seen_though_later_steps_have_written_over_it(tiny_llama, monkeypatch):
    call_each_step(monkeypatch)
    queue_ahead(monkeypatch)
    hidden = Decoder.hidden

    def overflowing(self, tokens, metadata, caches):
        """In the last MLP, which leaves the cache sound."""
        return hidden(self, tokens, metadata, caches) * np.float32(np.nan if metadata.kv_len[0] == 5 else 1)

    monkeypatch.setattr(Decoder, "hidden", overflowing)
    with pytest.raises(FloatingPointError, match="NaN"):
        tw.load(tiny_llama, device="cpu").generate(TOKENS[:3], max_tokens=10, ignore_eos=True)
