import pytest
import torch

import tilewright as tw


@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_lookups_and_passes_accumulate_under_the_other_16_bit_dtype(home, dtype, other):
    table, ids = tw.nn.SparseEmbedding(3, 2, dtype=dtype, device=home), torch.tensor([1], device=home)
    with torch.autocast(home, other):
        for _ in range(2):
            (table(ids) + table(ids)).sum().backward()
    assert table.weight.grad._values().tolist() == [[1, 1]] * 4
    assert table.weight.grad.dtype == dtype
