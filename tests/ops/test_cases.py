import pytest
import torch

from tilewright.check import run_case
from tilewright.ops import catalog

# Slow to interpret, or to compile in software, and close to a case that is not. These run only on a GPU.
SLOW = {
    "triton": {"moe[full tiles]", "moe[512 experts]", "grouped_linear[several of the largest tiles]"},
    "webgpu": {
        f"attention[{name}, 70 queries]"
        for name in (
            "float16", "head size 1", "head size 128", "head size 512", "a head to a KV head", "no valid key",
            "a window of several tiles", "a negative kv_start", "a page past the pool", "kv_len past the cache",
        )
    },
}  # fmt: skip
HAS_CUDA = torch.cuda.is_available()
DEVICES = {"reference": "cpu", "webgpu": "webgpu", "vulkan": "vulkan", "triton": "cuda" if HAS_CUDA else "interpreter"}


def runs():
    for case in catalog.cases():
        for backend in case.backends:
            device = DEVICES[backend]
            # Such a case is there for the other back end's settings.
            is_foreign = case.force and not any(key.startswith(backend) for key in case.force) and not case.gradients
            is_slow = backend in case.slow or str(case) in SLOW.get(backend, ())
            needs_gpu = backend != "reference" and (HAS_CUDA or is_foreign or is_slow)
            yield pytest.param(case, device, id=f"{device}-{case}", marks=[pytest.mark.gpu] if needs_gpu else [])


@pytest.mark.parametrize(("case", "on"), list(runs()))
def test_case(case, on):
    run_case(case, on)


def test_each_slow_case_exists():
    assert set.union(*SLOW.values()) <= set(map(str, catalog.cases()))
