import pytest
from case_plan import DEVICES, HAS_CUDA, SLOW, needs_gpu

from tilewright.check import run_case
from tilewright.ops._common import catalog


def runs():
    for case in catalog.cases():
        for backend in case.backends:
            device = DEVICES[backend]
            on_gpu = needs_gpu(case, backend) or (HAS_CUDA and backend != "cpu")
            yield pytest.param(case, device, id=f"{device}-{case}", marks=[pytest.mark.gpu] if on_gpu else [])


@pytest.mark.parametrize(("case", "on"), list(runs()))
def test_case(case, on):
    run_case(case, on)


def test_each_slow_case_exists():
    assert set.union(*SLOW.values()) <= set(map(str, catalog.cases()))
