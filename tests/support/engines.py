"""Helpers for the tests of the engine."""

import numpy as np
from checkpoints import VOCABULARY, their_logits

from tilewright.llm.cache import paged
from tilewright.llm.engine import engine, runner, scheduler
from tilewright.runtime.device import DeviceInfo
from tilewright.runtime.host import HostDevice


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
    for module in paged, runner, engine:
        monkeypatch.setattr(module, "PAGE_SIZE", page)
    monkeypatch.setattr(paged, "_LEAST_REUSE", 1)
    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", chunk)
    monkeypatch.setattr(scheduler, "_LOOKAHEAD", 0)


def queue_ahead(monkeypatch):
    monkeypatch.setattr(HostDevice, "info", DeviceInfo("cpu", "reference", "queues as a GPU does", is_gpu=True))


def finish(model):
    """An aborted request holds its pages until the next step."""
    while model.engine.has_work:
        model.engine.step()
