"""Each row of `bench serve`, at a tiny size."""

import pytest

from tilewright.bench import report, serve
from tilewright.bench.models import RandomModel
from tilewright.bench.results import OURS, Limits
from tilewright.runtime.registry import get_device

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY = RandomModel("tiny", {**serve.JOBS[-1].model.config, **SIZES, "vocab_size": 400})
# The prompt's tokens, the reply's, the clients, and each one's requests.
# A stream that is timed must be too long to arrive in one read.
SHRUNK = [(8, 200, 1, 2), (8, 1, 1, 3), (8, 4, 3, 2), (100, 200, 2, 1), (128, 1, 1, 1), (40, 4, 5, 10)]
DENSE = [job for job in serve.JOBS if not job.model.quantize]
JOBS = [serve.Job(job.name, job.run, TINY, *sizes) for job, sizes in zip(DENSE, SHRUNK, strict=True)]


def measure(job):
    return serve.measure(job, get_device("cpu"), None, Limits(1e9, None))


@pytest.mark.parametrize("job", JOBS[:-1], ids=lambda job: job.run.__name__)
def test_a_row_has_its_baseline(job):
    result = measure(job)
    assert next(iter(result.timings)) == OURS and "we are" in report.describe(result)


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
