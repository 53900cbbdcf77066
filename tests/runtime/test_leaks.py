"""Varied work leaves the device's memory as it was, with no help from the garbage collector."""

import gc

import pytest
from checkpoints import TOKENS
from cycles import without_cycle_collector
from tiny_field import TINY, batch

import tilewright as tw
from tilewright.fields.trainer import KEPT_SIZES
from tilewright.runtime.registry import get_device


@pytest.fixture
def used_bytes(webgpu):
    gc.collect()
    with without_cycle_collector():
        yield get_device(webgpu).pool.used_bytes


def test_replies(tiny_llama, webgpu, used_bytes, monkeypatch):
    # The bounded caches are full from the first turn.
    monkeypatch.setattr("tilewright.llm.engine.sampler._MOST_RECORDINGS", 1)
    monkeypatch.setattr("tilewright.llm.engine.engine._REMEMBERED_PROMPTS", 1)
    before, model, held = used_bytes(), tw.load(tiny_llama, device=webgpu), set()
    model.engine.reserve(256)
    for turn in range(3):
        options = {"max_tokens": 3, "temperature": 1 + turn / 10, "ignore_eos": True}
        next(model.stream(TOKENS[turn : turn + 3], **options), None)
        model.generate_batch([TOKENS[:3], [5]], **options)
        model.generate(TOKENS[:3], **options)
        held.add(used_bytes())
    del model
    assert len(held) == 1 and min(held) > before == used_bytes()


def test_field_steps(webgpu, used_bytes):
    before, field, held = used_bytes(), tw.Field(2, 3, TINY, device=webgpu), []
    for size in [37 + 4 * more for more in range(2 * KEPT_SIZES)] + [37 + 4 * more for more in range(KEPT_SIZES)]:
        for _ in range(2):
            field.step(*batch(size))
        held.append(used_bytes())
    del field
    assert held[-1] == held[KEPT_SIZES - 1] > before == used_bytes()
