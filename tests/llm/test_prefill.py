"""Padded and recorded chunks, and a last layer that computes only the last token."""

import numpy as np
import pytest
from checkpoints import VOCABULARY, save_model
from engines import checked_reply, prompts_of, queue_ahead, shrink
from families import MODELS

import tilewright as tw
from tilewright.llm.engine import runner, scheduler
from tilewright.llm.engine.scheduler import CHUNK_TOKENS

TEXT = np.random.default_rng(3).integers(3, VOCABULARY, 3000).tolist()


def recorded_lengths(model):
    return sorted(shape.length for shape in model.engine._runner._recordings.chunks)


@pytest.fixture(autouse=True)
def _one_recording(monkeypatch):
    monkeypatch.setattr(runner, "_WEIGHT_BYTES_PER_RECORDING", 1)
    monkeypatch.setattr(runner, "_MOST_CHUNK_RECORDINGS", 1)


@pytest.fixture
def as_on_cuda(tiny_llama, monkeypatch):
    monkeypatch.setattr(runner, "_SHORTEST_PADDED", 4)
    monkeypatch.setattr(runner, "_FEW_TOKENS", 4)

    def load(cache_tokens=512):
        model = tw.load(tiny_llama, device="cpu")
        model.engine._runner.has_tensor_cores = model.engine._runner.prefills_quickly = True
        model.engine.reserve(cache_tokens)
        return model

    return load


def test_few_padded_lengths_serve_every_chunk_and_waste_little():
    padded = {length: runner._padded_length(length) for length in range(1, CHUNK_TOKENS + 1)}
    assert len(set(padded.values())) == 13
    assert all(0 <= size - length < max(128, length / 4) for length, size in padded.items())


def test_one_recording_reads_other_tokens_lengths_and_starts(tiny_llama, as_on_cuda, monkeypatch):
    shrink(monkeypatch, page=4, chunk=8)
    model = as_on_cuda()
    for prompt, cached in (TEXT[:5], 0), (TEXT[10:18], 0), (TEXT[20:27], 0), (TEXT[20:33], 7), (TEXT[40:52], 0):
        assert checked_reply(model, tiny_llama, prompt, 2).cached_tokens == cached
    assert recorded_lengths(model) == [8]


def test_a_recording_gives_way_only_to_a_far_commoner_length(as_on_cuda):
    model, seen = as_on_cuda(), []
    for start, length in enumerate([3, 3] + [7] * 5):
        model.generate(TEXT[start : start + length], max_tokens=1)
        seen.append(recorded_lengths(model))
    assert seen == [[], [4], [4], [4], [4], [4], [8]]


def test_a_small_model_records_only_a_long_chunk(as_on_cuda, monkeypatch):
    monkeypatch.setattr(runner, "_WEIGHT_BYTES_PER_RECORDING", 1 << 30)
    model = as_on_cuda()
    for start, length in enumerate([3, 3, 3, 7, 7]):
        model.generate(TEXT[start : start + length], max_tokens=1)
    assert recorded_lengths(model) == [8]


def test_recordings_do_not_outlive_their_cache(tiny_llama, as_on_cuda):
    model = as_on_cuda(64)
    for start in 0, 10:
        model.generate(TEXT[start : start + 6], max_tokens=1)
    assert recorded_lengths(model) == [8]
    checked_reply(model, tiny_llama, TEXT[20:26], 70)
    assert recorded_lengths(model) == []


def test_a_padded_batch_keeps_each_rows_last_token(tiny_llama, as_on_cuda):
    prompts = [TEXT[:9], TEXT[10:16], TEXT[20:27]]
    expected = [tw.load(tiny_llama, device="cpu").generate(prompt, max_tokens=3) for prompt in prompts]
    assert as_on_cuda().generate_batch(prompts, max_tokens=3) == expected


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_warm_engine_replays_its_packed_steps(family, on, tmp_path, monkeypatch):
    folder = MODELS[family].save(tmp_path) if family in MODELS else save_model(tmp_path)
    prompts, options = prompts_of(9, 6, 20, 7, 3, 12), {"max_tokens": 3, "batch_size": 4, "ignore_eos": True}
    expected = tw.load(folder, device="cpu").generate_batch(prompts, **options)
    queue_ahead(monkeypatch)
    sizes = {"MAX_RUNNING": 8, "CHUNK_TOKENS": 32, "_BUSY_STEP": 16, "_SHORTEST_PADDED": 8}
    for name, size in (sizes | {"_SPARE_BYTES": 0}).items():
        monkeypatch.setattr(runner, name, size)
    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", 32)
    model, replayed = tw.load(folder, device=on, context=64), set()
    model.engine._runner.has_tensor_cores = model.engine._runner.prefills_quickly = True
    model.engine.reserve(1024)
    model.engine.warm_up()
    for shape, each in model.engine._runner._recordings.packed.items():
        each.replay = lambda replay=each.replay, length=shape.length: replayed.add(length) or replay()
    assert [each.tokens for each in model.generate_batch(prompts, **options)] == [each.tokens for each in expected]
    assert replayed == {16, 32} and recorded_lengths(model) == [64]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoe"])
def test_recorded_chunks_on_cuda(family, tmp_path):
    folder = save_model(tmp_path, family, max_position_embeddings=4096)
    model = tw.load(folder, device="cuda")
    model.engine.reserve()
    for length in 2900, 2950, 2980, 2990, 5, 30:
        checked_reply(model, folder, TEXT[-length:], 3, 1e-3)
    assert recorded_lengths(model)


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "q4_k"])
def test_a_recorded_chunk_has_the_bits_of_a_plain_one(quantize, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8}
    save_model(tmp_path, **sizes)
    for length in 300, 20:
        model, replies = tw.load(tmp_path, device="cuda", dtype="bfloat16", quantize=quantize), []
        for _ in range(3):
            replies.append(model.generate(TEXT[:length], max_tokens=1, ignore_eos=True, logprobs=5).logprobs)
            model.engine._restart()
        assert recorded_lengths(model) == [runner._padded_length(length)]
        assert np.isfinite(replies[0][0].logprob) and replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=pytest.mark.gpu) for name in MODELS)])
def test_a_recorded_chunk_on_webgpu_takes_another_prompt(family, tmp_path):
    folder = MODELS[family].save(tmp_path) if family in MODELS else save_model(tmp_path)
    plain, model = (tw.load(folder, device="webgpu", dtype="bfloat16") for _ in range(2))
    for each in plain, model:
        each.engine._runner.has_tensor_cores = True
        each.engine.reserve(512)
    for start in 1, 2:
        model.generate(TEXT[start : start + 30], max_tokens=1)
    assert recorded_lengths(model) == [64]
    replies = [each.generate(TEXT[40:61], max_tokens=2, ignore_eos=True, logprobs=5) for each in (plain, model)]
    assert replies[0].logprobs == replies[1].logprobs and not recorded_lengths(plain)
