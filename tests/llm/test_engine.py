"""Requests that share an engine: each gets what it gets alone, whatever happens to the others."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import VOCABULARY, save_model
from engines import assert_greedy, checked_reply, finish, prompts_of, queue_ahead, shrink

import tilewright as tw
from tilewright.llm.engine import runner
from tilewright.llm.engine.request import Request, Sampling
from tilewright.llm.models.layers import Decoder
from tilewright.runtime.arrays import to_numpy
from tilewright.runtime.host import HostDevice

SETTINGS = [
    Sampling(),
    Sampling(1.0, seed=1),
    Sampling(1.5, top_k=20, top_p=0.9, seed=2**63 + 5, logprobs=3),
    Sampling(repetition_penalty=1.5, frequency_penalty=0.5, logprobs=0),
    Sampling(0.7, min_p=0.05, seed=3, presence_penalty=1.0, logit_bias={7: 4.0, 9: -100.0}),
]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("gemma"), "gemma3_text", sliding_window=4)


class OnlyMultiples:
    """Each token is a multiple of one more than the number before it."""

    def __init__(self):
        self.count = 0

    def allowed(self):
        bits = np.arange(-VOCABULARY // 32 * -32) % (self.count + 1) == 0
        return np.packbits(bits, bitorder="little").view(np.int32)

    def advance(self, token):
        assert token % (self.count + 1) == 0
        self.count += 1


def alone(model, request):
    fresh = replace(request, constraint=request.constraint and OnlyMultiples(), score=None)
    model.run(fresh)
    return fresh


def random_request(rng, stems, scores):
    stem = rng.choice(stems)
    prompt = stem[: rng.randrange(len(stem))] + [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 3))]
    request = Request(prompt, rng.randint(0, 12), rng.choice(SETTINGS), range(0, VOCABULARY, 17))
    if rng.random() < 0.15:
        request.constraint = OnlyMultiples()
    if rng.random() < 0.15:
        rows = scores[request] = {}
        request.score = lambda start, logits: rows.update(enumerate(to_numpy(logits), start))
    return request


def assert_random_traffic(folder, device, seed, count):
    rng, stems, scores = random.Random(seed), prompts_of(6, 15, 26), {}
    model, solo = tw.load(folder, device=device), tw.load(folder, device="cpu")
    model.engine.reserve(48)
    requests = [random_request(rng, stems, scores) for _ in range(count)]
    for index, request in enumerate(requests):
        model.engine.add(request)
        for _ in range(rng.choice([0, 0, 1, 3])):
            model.engine.step()
        if rng.random() < 0.2:
            model.engine.abort(rng.choice(requests[: index + 1]))
    finish(model)
    for request in requests:
        expected, length = alone(solo, request), len(request.tokens)
        assert request.error is None and request.tokens == expected.tokens[:length]
        for ours, theirs in zip(request.logprobs, expected.logprobs[:length], strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3) and len(ours.top) == len(theirs.top)
        if request.finish_reason != "abort":
            assert (length, request.finish_reason) == (len(expected.tokens), expected.finish_reason)
            if rows := scores.get(request):
                logits = [rows[at] for at in range(len(request.prompt))]
                np.testing.assert_allclose(logits, solo.logits(request.prompt), atol=1e-3)
    statistics = model.engine.statistics
    assert statistics.preemptions and any(each.cached_tokens for each in requests)
    assert (statistics.running, statistics.waiting, statistics.held_bytes) == (0, 0, 0)


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_through_a_pool_too_small_for_it(seed, tiny_llama, gemma, monkeypatch):
    shrink(monkeypatch, page=2 if seed < 2 else 4)
    if seed:
        queue_ahead(monkeypatch)
    assert_random_traffic(gemma if seed % 2 else tiny_llama, "cpu", seed, 40)


@pytest.mark.gpu
def test_random_traffic_on_the_kernels(gemma, kernel_device, monkeypatch):
    shrink(monkeypatch)
    assert_random_traffic(gemma, kernel_device, 5, 200)


def test_a_long_prompt_is_chunked_beside_replies_that_never_miss_a_step(tiny_llama, monkeypatch):
    shrink(monkeypatch)
    model = tw.load(tiny_llama, device="cpu")
    running, late = Request([5, 6], 20), Request(prompts_of(40)[0], 2)
    model.engine.add(running)
    model.engine.step()
    model.engine.add(late)
    steps = 0
    while not late.tokens:
        model.engine.step()
        steps += 1
    assert steps == 5 and len(running.tokens) == 6
    assert_greedy(tiny_llama, late.prompt, late.tokens)


def test_an_aborted_request_frees_its_pages_at_the_next_step(tiny_llama, monkeypatch):
    queue_ahead(monkeypatch)
    engine, request = tw.load(tiny_llama, device="cpu").engine, Request([5, 6], 100)
    engine.add(request)
    engine.run_until(lambda: len(request.tokens) > 3)
    assert engine.statistics.held_bytes
    engine.abort(request)
    assert engine.step() == [request] and request.finish_reason == "abort" and not engine.statistics.held_bytes


def test_a_sequence_that_fits_only_alone_runs_after_the_others(tiny_llama, monkeypatch):
    shrink(monkeypatch)
    model, prompts = tw.load(tiny_llama, device="cpu"), prompts_of(3, 40, 4)
    model.engine.reserve(16)
    for prompt, reply in zip(prompts, model.generate_batch(prompts, max_tokens=6, ignore_eos=True), strict=True):
        assert len(reply.tokens) == 6
        assert_greedy(tiny_llama, prompt, reply.tokens)
    assert model.engine.statistics.cache_bytes == 16 * 512


def test_a_failing_constraint_or_score_ends_only_its_own_request(tiny_llama):
    model, broken = tw.load(tiny_llama, device="cpu"), OnlyMultiples()
    broken.allowed = lambda: 1 / 0
    requests = Request([5, 6], 4), Request([7], 4, constraint=broken), Request([8, 9], 4, score=lambda *_: 1 / 0)
    for request in requests:
        model.engine.add(request)
    finish(model)
    assert [type(each.error) for each in requests] == [type(None), ZeroDivisionError, ZeroDivisionError]
    assert requests[0].tokens == alone(model, requests[0]).tokens


def test_calls_from_several_threads_are_batched(tiny_llama, monkeypatch):
    model, rows, hidden = tw.load(tiny_llama, device="cpu"), [], Decoder.hidden
    monkeypatch.setattr(Decoder, "hidden", lambda *args: rows.append(len(args[2].kv_len)) or hidden(*args))

    def generate(prompt):
        return model.generate(prompt, max_tokens=30, ignore_eos=True)

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(generate, prompts := prompts_of(3, 5, 8, 2)))
    assert max(rows) > 1 and replies == list(map(generate, prompts))


def test_ctrl_c_in_one_call_loses_nothing_of_another(tiny_llama, monkeypatch):
    model, other = tw.load(tiny_llama, device="cpu"), Request([5, 6], 10, Sampling(1.0, seed=4))
    model.engine.add(other)
    model.engine.run_until(lambda: len(other.tokens) > 3)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "hidden", interrupted)
        model.generate([7])
    finish(model)
    assert other.tokens == alone(model, other).tokens


def test_warming_up_leaves_no_trace(tiny_llama, monkeypatch):
    queue_ahead(monkeypatch)
    monkeypatch.setattr(runner, "CHUNK_TOKENS", 64)
    monkeypatch.setattr(runner, "MAX_RUNNING", 3)
    model = tw.load(tiny_llama, device="cpu", context=64)
    model.engine.reserve()
    model.engine.warm_up()
    reply = model.generate([0] * 50, max_tokens=4, ignore_eos=True)
    assert reply.cached_tokens == 0
    assert_greedy(tiny_llama, [0] * 50, reply.tokens)


def test_a_steady_reply_uploads_only_as_it_takes_a_page(tiny_llama, monkeypatch):
    options = {"max_tokens": 100, "temperature": 1.0, "seed": 3, "repetition_penalty": 1.1, "ignore_eos": True}
    expected = tw.load(tiny_llama, device="cpu").generate([5, 6], **options)
    queue_ahead(monkeypatch)
    writes, write = [], HostDevice.write
    monkeypatch.setattr(HostDevice, "write", lambda *args: writes.append(1) or write(*args))
    assert tw.load(tiny_llama, device="cpu").generate([5, 6], **options) == expected and len(writes) < 25


def test_where_a_recordings_first_output_is_not_that_of_its_replays(tiny_llama, monkeypatch):
    """As on CUDA."""

    def run_and_record(step, *inputs, real=runner.run_and_record):
        first, replay = real(step, *inputs)
        return first.copy(), replay

    queue_ahead(monkeypatch)
    monkeypatch.setattr(runner, "run_and_record", run_and_record)
    checked_reply(tw.load(tiny_llama, device="cpu"), tiny_llama, [5, 6], 12)


@pytest.mark.parametrize("on", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "webgpu"))])
def test_long_replies_that_join_and_leave_a_steady_batch(on, gemma, monkeypatch):
    model, solo = tw.load(gemma, device=on), tw.load(gemma, device="cpu")
    requests = [Request(*each) for each in zip(prompts_of(3, 9, 60, 5, 2), (99, 30, 80, 9, 70), SETTINGS, strict=True)]
    expected = [alone(solo, request).tokens for request in requests]
    queue_ahead(monkeypatch)
    for request in requests:
        model.engine.add(request)
        for _ in range(8):
            model.engine.step()
    finish(model)
    assert [request.tokens for request in requests] == expected
