import pytest

from tilewright.check import run_case
from tilewright.ops import catalog


@pytest.mark.parametrize("case", catalog.cases(), ids=str)
def test_case(case, device):
    run_case(case, device)
