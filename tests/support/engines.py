"""Helpers for the tests of the engine."""

import random
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import VOCABULARY, their_logits

import tilewright as tw
from tilewright.llm.cache import paged
from tilewright.llm.engine import drafters, engine, runner, scheduler
from tilewright.llm.engine.request import Request, Sampling
from tilewright.runtime.arrays import to_numpy
from tilewright.runtime.cpu.device import CPUDevice
from tilewright.runtime.device import DeviceInfo

SETTINGS = [
    Sampling(),
    Sampling(1.0, seed=1),
    Sampling(1.5, top_k=20, top_p=0.9, seed=2**63 + 5, logprobs=3),
    Sampling(repetition_penalty=1.5, frequency_penalty=0.5, logprobs=0),
    Sampling(0.7, min_p=0.05, seed=3, presence_penalty=1.0, logit_bias={7: 4.0, 9: -100.0}),
]


def prompts_of(*lengths, seed=2):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, VOCABULARY, length).tolist() for length in lengths]


def assert_greedy(folder, prompt, tokens, tolerance=1e-4):
    """Each token is the best of transformers' pass with no cache."""
    scores = their_logits(folder, prompt + tokens)[len(prompt) - 1 : -1]
    assert (scores.max(-1) - scores[range(len(tokens)), tokens]).max() < tolerance


def checked_reply(model, folder, prompt, count, tolerance=1e-4):
    reply = model.generate(prompt, max_tokens=count, ignore_eos=True)
    assert_greedy(folder, prompt, reply.tokens, tolerance)
    return reply


def shrink(monkeypatch, page=2, chunk=10):
    """So that short prompts cross pages, chunks and growths of the cache."""
    for module in paged, runner, engine, drafters:
        monkeypatch.setattr(module, "PAGE_SIZE", page)
    monkeypatch.setattr(paged, "_LEAST_REUSE", 1)
    for module in scheduler, drafters:
        monkeypatch.setattr(module, "CHUNK_TOKENS", chunk)
    monkeypatch.setattr("tilewright.llm.engine.request._LOOKAHEAD", 0)


def queue_ahead(monkeypatch):
    monkeypatch.setattr(CPUDevice, "info", DeviceInfo("cpu", "cpu", "queues as a GPU does", is_gpu=True))


def call_each_step(monkeypatch):
    """For a test that patches the decoder's Python, which a replay would not run."""
    monkeypatch.setattr(CPUDevice, "record_ops", CPUDevice.record)


def finish(model):
    """An aborted request holds its pages until the next step."""
    while model.engine.has_work:
        model.engine.step()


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


def assert_random_traffic(folder, device, seed, count, **options):
    rng, stems, scores = random.Random(seed), prompts_of(6, 15, 26), {}
    model, solo = tw.load(folder, device=device, **options), tw.load(folder, device="cpu")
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
    return requests
