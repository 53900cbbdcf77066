"""Padded and recorded chunks, and a last layer that computes only the last token."""

import numpy as np
import pytest
from checkpoints import VOCABULARY, save_model, their_logits

import tilewright as tw
from tilewright.llm.engine import prefill, sequence

TEXT = np.random.default_rng(3).integers(3, VOCABULARY, 3000).tolist()


def assert_greedy(model, folder, prompt, count, tolerance=1e-4):
    reply = model.generate(prompt, max_tokens=count, ignore_eos=True)
    scores = their_logits(folder, prompt + reply.tokens)[len(prompt) - 1 : -1]
    assert (scores.max(-1) - scores[range(count), reply.tokens]).max() < tolerance
    return reply


def recorded_lengths(model):
    return sorted(length for length, _ in model._sequences.idle[0]._prefiller._recordings)


@pytest.fixture(autouse=True)
def _one_recording(monkeypatch):
    monkeypatch.setattr(prefill, "_WEIGHT_BYTES_PER_RECORDING", 1)
    monkeypatch.setattr(prefill, "_MOST_RECORDINGS", 1)


@pytest.fixture
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(prefill, "_is_bound_by_host", lambda _: True)
    monkeypatch.setattr(prefill, "_SHORTEST_PADDED", 4)
    monkeypatch.setattr(prefill, "_FEW_TOKENS", 4)


def test_few_padded_lengths_serve_every_chunk_and_waste_little():
    padded = {length: prefill.padded_length(length) for length in range(1, prefill.CHUNK_TOKENS + 1)}
    assert len(set(padded.values())) == 13
    assert all(0 <= size - length < max(128, length / 4) for length, size in padded.items())


def test_one_recording_reads_other_tokens_lengths_and_starts(tiny_llama, as_on_cuda, monkeypatch):
    monkeypatch.setattr(sequence, "_LEAST_REUSE", 1)
    model = tw.load(tiny_llama, device="cpu", context=15)
    for prompt, cached in (TEXT[:5], 0), (TEXT[10:18], 0), (TEXT[20:27], 0), (TEXT[20:33], 7), (TEXT[40:52], 0):
        assert assert_greedy(model, tiny_llama, prompt, 2).cached_tokens == cached
    assert recorded_lengths(model) == [8]


def test_a_recording_gives_way_only_to_a_far_commoner_length(tiny_llama, as_on_cuda):
    model, seen = tw.load(tiny_llama, device="cpu"), []
    for length in [3, 3] + [7] * 5:
        model.generate(TEXT[:length], max_tokens=1)
        seen.append(recorded_lengths(model))
    assert seen == [[], [4], [4], [4], [4], [4], [8]]


def test_a_small_model_records_only_a_long_chunk(tiny_llama, as_on_cuda, monkeypatch):
    monkeypatch.setattr(prefill, "_WEIGHT_BYTES_PER_RECORDING", 1 << 30)
    model = tw.load(tiny_llama, device="cpu")
    for length in 3, 3, 3, 7, 7:
        model.generate(TEXT[:length], max_tokens=1)
    assert recorded_lengths(model) == [8]


def test_recordings_do_not_outlive_their_cache(tiny_llama, as_on_cuda, monkeypatch):
    monkeypatch.setattr(sequence, "_SMALLEST_CACHE", 8)
    model = tw.load(tiny_llama, device="cpu")
    for start in 0, 10:
        model.generate(TEXT[start : start + 6], max_tokens=1)
    assert_greedy(model, tiny_llama, TEXT[20:26], 5)
    assert recorded_lengths(model) == []


def test_a_batch_keeps_each_rows_last_token(tiny_llama, monkeypatch):
    model, prompts = tw.load(tiny_llama, device="cpu"), [TEXT[:9], TEXT[10:16], TEXT[20:27]]
    expected = model.generate_batch(prompts, max_tokens=3)
    monkeypatch.setattr(prefill, "_FEW_TOKENS", 0)
    assert model.generate_batch(prompts, max_tokens=3) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoe"])
def test_recorded_chunks_on_cuda(family, tmp_path):
    folder = save_model(tmp_path, family, max_position_embeddings=4096)
    model = tw.load(folder, device="cuda")
    for length in 2900, 2950, 2980, 2990, 5, 30:
        assert_greedy(model, folder, TEXT[-length:], 3, 1e-3)
    assert recorded_lengths(model)


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "q4_k"])
def test_a_recorded_chunk_has_the_bits_of_a_plain_one(quantize, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8}
    model = tw.load(save_model(tmp_path, **sizes), device="cuda", dtype="bfloat16", quantize=quantize)
    for length in 300, 20:
        model.generate(TEXT[-length:], max_tokens=1)
        own = model._sequences.idle[0]
        own._prefiller.forget()
        lasts = [tw.to_numpy(own._prefiller.run(TEXT[:length], length, own._cache.writing(length))) for _ in range(3)]
        assert recorded_lengths(model) == [prefill.padded_length(length)]
        assert np.isfinite(lasts[0]).all() and (lasts[0] == lasts[1]).all() and (lasts[0] == lasts[2]).all()
