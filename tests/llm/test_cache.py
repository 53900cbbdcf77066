"""Rings, and the reuse of a cache from one prompt to the next."""

import gc
import tracemalloc

import numpy as np
import pytest
from checkpoints import TOKENS, VOCABULARY, edit_json, save_model, their_logits

import tilewright as tw
from tilewright.llm.cache import ring
from tilewright.llm.engine import runner, sequence
from tilewright.llm.engine.prefill import Prefiller
from tilewright.llm.models.layers import Decoder
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.host import HostDevice

LONG = np.random.default_rng(1).integers(3, VOCABULARY, 1500).tolist()


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """One layer with a window of 4, and one with none."""
    return save_model(tmp_path_factory.mktemp("gemma"), "gemma3_text", sliding_window=4, max_position_embeddings=4096)


@pytest.fixture
def small_rings(monkeypatch):
    """A window of 4 gets a ring of 8."""
    monkeypatch.setattr(ring, "_PAGE_SIZE", 2)
    monkeypatch.setattr(ring, "_SPARE", 4)
    monkeypatch.setattr(ring, "_LEAST_REACH", 2)
    monkeypatch.setattr(sequence, "_SMALLEST_CACHE", 2)
    monkeypatch.setattr(sequence, "_LEAST_REUSE", 1)


def checked_reply(model, folder, prompt, count, **options):
    """A reply in which each token is the best of a pass with no cache."""
    reply = model.generate(prompt, max_tokens=count, **{"ignore_eos": True} | options)
    scores = their_logits(folder, prompt + reply.tokens)[len(prompt) - 1 : -1]
    assert (scores.max(-1) - scores[range(len(scores)), reply.tokens]).max() < 1e-4
    return reply


@pytest.mark.parametrize("length", [3, 4, 5, 9])
def test_steps_past_a_window_and_a_second_turn_after_the_ring_has_wrapped(gemma, small_rings, length):
    model = tw.load(gemma, device="cpu")
    history = TOKENS[:length] + checked_reply(model, gemma, TOKENS[:length], 10).tokens
    assert checked_reply(model, gemma, history + TOKENS[10:], 10).cached_tokens == len(history) - 1


@pytest.mark.gpu
def test_a_ring_on_the_kernels(tmp_path, small_rings, kernel_device):
    folder = save_model(tmp_path, "mistral", num_hidden_layers=1)
    model = tw.load(folder, device=kernel_device)
    history = TOKENS[:7] + checked_reply(model, folder, TOKENS[:7], 4).tokens
    assert checked_reply(model, folder, history + TOKENS[:2], 2).cached_tokens == 10


def test_a_prompt_goes_back_only_as_far_as_the_ring_reaches(gemma, small_rings):
    model = tw.load(gemma, device="cpu")
    # 21 tokens leave 13 to 20 in the ring, and the token at 16 sees back to 13.
    for shared, cached in (16, 16), (15, 0):
        model.logits([5])
        model.generate(TOKENS, max_tokens=1)
        assert checked_reply(model, gemma, [*TOKENS[:shared], 1, 2], 3).cached_tokens == cached


def test_steps_that_were_queued_and_discarded_count_against_the_ring(gemma, small_rings, monkeypatch):
    monkeypatch.setattr(HostDevice, "info", DeviceInfo("cpu", "reference", "queues as a GPU does", is_gpu=True))
    monkeypatch.setattr(runner, "_STEPS_AHEAD", 6)
    model = tw.load(gemma, device="cpu")
    second = model.generate(TOKENS, max_tokens=2, ignore_eos=True).tokens[1]
    model._eos_tokens = {second}
    assert len(model.generate(TOKENS, max_tokens=20).tokens) == 1
    assert checked_reply(model, gemma, [*TOKENS, 1, 2], 3).cached_tokens == 0


def test_only_the_tokens_past_the_common_prefix_are_read(tiny_llama, monkeypatch):
    model, read = tw.load(tiny_llama, device="cpu"), []
    prefill = Prefiller.run
    monkeypatch.setattr(Prefiller, "run", lambda self, piece, *rest: read.extend(piece) or prefill(self, piece, *rest))
    history = LONG[:40] + model.generate(LONG[:40], max_tokens=5, ignore_eos=True).tokens
    turns = [
        (history + TOKENS, 44),
        (history + TOKENS, 44),  # repeated
        (LONG[:35] + TOKENS, 35),  # edited
        (LONG[:34], 33),  # cut short
        (LONG[:20] + TOKENS, 0),  # too little in common
    ]
    for prompt, cached in turns:
        read.clear()
        assert checked_reply(model, tiny_llama, prompt, 4).cached_tokens == cached
        assert read == prompt[cached:]


def test_logits_leave_nothing_to_reuse(tiny_llama):
    model = tw.load(tiny_llama, device="cpu")
    model.generate(LONG[:40], max_tokens=2)
    model.logits(LONG[100:150])
    assert checked_reply(model, tiny_llama, LONG[:50], 3).cached_tokens == 0


def test_the_prefill_rate_counts_only_what_was_read(tiny_llama, monkeypatch):
    model = tw.load(tiny_llama, device="cpu")
    model.generate(LONG[:40], max_tokens=1)
    monkeypatch.setattr("tilewright.llm.engine.output.time", type("Clock", (), {"perf_counter": iter([0, 2]).__next__}))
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


def test_a_windowed_layer_holds_a_ring_and_not_the_context(gemma):
    model = tw.load(gemma, device="cpu")
    np.testing.assert_allclose(model.logits(LONG), their_logits(gemma, LONG), atol=1e-3)
    windowed, whole = (keys.shape[1] for keys, _ in model._sequences.idle[0]._cache._buffers.layers)
    assert windowed == 576 and whole >= 1500


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["cuda", "webgpu"])
def test_turns_that_wrap_a_ring_on_a_gpu(gemma, gpu):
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
    monkeypatch.setattr(HostDevice, "info", DeviceInfo("cpu", "reference", "queues as a GPU does", is_gpu=True))
    hidden = Decoder.hidden

    def overflowing(self, tokens, metadata, caches):
        """In the last MLP, which leaves the cache sound."""
        return hidden(self, tokens, metadata, caches) * np.float32(np.nan if metadata.kv_len[0] == 5 else 1)

    monkeypatch.setattr(Decoder, "hidden", overflowing)
    with pytest.raises(FloatingPointError, match="NaN"):
        tw.load(tiny_llama, device="cpu").generate(TOKENS[:3], max_tokens=10, ignore_eos=True)
