"""The sweep's baselines compute what our ops do, and its verdict names every point that falls short."""

import pytest
import torch

from tilewright.bench import sweep, sweep_pairs
from tilewright.bench.sweep_pairs import Arrays
from tilewright.runtime.recording import arrays_in


def outcome(job, contender):
    """On the reference. A call that returns nothing of its own is judged by its inputs afterwards."""
    torch.manual_seed(0)
    arrays = Arrays(job.dtypes[0], torch.device("cpu"), backward=False)
    result = sweep_pairs.find_pair(job.pair)(arrays, 7, min(job.widths))[contender]()
    return [x.double() for x in (arrays.leaves if job.pair == "write_kv" else arrays_in(result))]


@pytest.mark.parametrize("job", [job for job in sweep.JOBS if not job.backward], ids=lambda job: job.pair)
def test_both_contenders_give_one_result(job, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    ours, eager = (outcome(job, contender) for contender in range(2))
    for mine, theirs in zip(ours, eager, strict=True):
        if job.pair == "sample_filtered":  # Their random numbers differ.
            assert mine.numel() == theirs.numel()
        else:
            torch.testing.assert_close(mine.flatten(), theirs.flatten(), rtol=1e-4, atol=1e-4)


def test_the_verdict():
    job, eager = sweep.Job("add", (3,), rows=(1, 2, 4), dtypes=("float32",)), sweep.Figures(1.0, 1.0)
    ours = [sweep.Figures(1.1, 4.0), sweep.Figures(2.0, 0.5), sweep.Figures(1.25, 1.0)]
    result = sweep.summary(job, {point: [mine, eager] for point, mine in zip(job.points(), ours, strict=True)})
    assert [timing.seconds for timing in result.timings.values()] == [2.0, 1.0]
    assert result.notes == {
        "worst point": "2×3 float32",
        "GPU time": "1 of 3 points reach 0.9× (least 0.50×, median 0.80×); 2×3 float32 0.50×; 4×3 float32 0.80×",
        "wall clock": "2 of 3 points reach 0.9× (least 0.25×, median 1.00×); 1×3 float32 0.25×",
    }
