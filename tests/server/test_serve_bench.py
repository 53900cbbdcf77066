"""Each row of `bench serve`, at a tiny size."""

import time

import pytest

from tilewright.bench import report, serve
from tilewright.bench.models import RandomModel
from tilewright.bench.results import OURS, Limits
from tilewright.llm.engine.engine import Engine
from tilewright.runtime.registry import get_device

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY = RandomModel("tiny", {**serve.JOBS[-1].model.config, **SIZES, "vocab_size": 400})
# The prompt's tokens, the reply's, the clients, and each one's requests.
SHRUNK = [(8, 20, 1, 2), (8, 1, 1, 3), (8, 4, 3, 2), (100, 200, 2, 1), (128, 1, 1, 1), (40, 4, 5, 10)]
DENSE = [job for job in serve.JOBS if not job.model.quantize]
JOBS = [serve.Job(job.name, job.run, TINY, *sizes) for job, sizes in zip(DENSE, SHRUNK, strict=True)]


def measure(job):
    return serve.measure(job, get_device("cpu"), None, Limits(1e9, None))


@pytest.mark.parametrize("job", JOBS[:-1], ids=lambda job: job.run.__name__)
def test_a_row_has_its_baseline(job, monkeypatch):
    # At a real model's pace, or the streams could end before a long prompt arrives.
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: time.sleep(0.015) or step(engine))
    result = measure(job)
    assert next(iter(result.timings)) == OURS and "we are" in report.describe(result)


@pytest.mark.parametrize("job", [JOBS[0], JOBS[2]], ids=lambda job: job.run.__name__)
def test_replies_that_come_in_one_chunk_are_timed_from_the_request(job, monkeypatch):
    send = serve._send

    def in_one_chunk(*given):
        return [[each._replace(sent=1.0, times=[3.0]) for each in client] for client in send(*given)]

    monkeypatch.setattr(serve, "_send", in_one_chunk)
    result = measure(job)
    assert result.timings[OURS].seconds == 2 and f"{result.tokens / 2:.1f} tok/s" in report.describe(result)
    assert result.tokens == job.new_tokens * (1 if job.run is serve._decode else job.clients * job.requests)


def test_the_soak_preempts(monkeypatch):
    monkeypatch.setattr(serve, "_LONG_REPLY", 135)
    notes = measure(JOBS[-1]).notes
    assert "equal to their solo runs" in notes["replies"] and " 0 preemptions" not in notes["replies"]


def test_the_soak_finds_a_wrong_reply(monkeypatch):
    solo_runs = serve._solo_runs
    monkeypatch.setattr(serve, "_LONG_REPLY", 4)
    monkeypatch.setattr(serve, "_solo_runs", lambda *given: [(call, text + "!") for call, text in solo_runs(*given)])
    with pytest.raises(AssertionError, match="alone it was"):
        measure(JOBS[-1])
