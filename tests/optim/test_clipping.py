import math

import pytest
import torch
from table_steps import backward, batch, table_of

import tilewright as tw


@pytest.mark.parametrize("max_norm", [0.5, 1e3, math.inf])
def test_matches_torch_on_the_dense_gradients(home, max_norm):
    table, scattered = table_of(4, 5, home), torch.nn.Parameter(torch.zeros(3, 2, device=home))
    dense, unused = (torch.nn.Parameter(torch.zeros(7, device=home)) for _ in range(2))
    for seed in range(2):
        backward(table, *batch(seed, 4, 5))
    dense.grad = torch.arange(7.0, device=home)
    places = [[0, 2, 0, 1], [1, 0, 1, 0]]
    scattered.grad = torch.sparse_coo_tensor(places, [1.0, 2, 3, 4], (3, 2), check_invariants=True).to(home)
    used = table.weight, scattered, dense
    twins = [torch.nn.Parameter(torch.zeros_like(each)) for each in used]
    for twin, each in zip(twins, used, strict=True):
        twin.grad = each.grad.to_dense().clone()

    norm = tw.optim.clip_grad_norm_(iter([*used, unused]), max_norm)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(twins, max_norm))
    torch.testing.assert_close([each.grad.to_dense() for each in used], [twin.grad for twin in twins])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_of_a_large_gradient_does_not_drift(home, dtype):
    weight = torch.nn.Parameter(torch.empty(4096, 4096, dtype=dtype, device=home))
    weight.grad = torch.full_like(weight, 0.1)
    expected = 4096 * float(weight.grad[0, 0])
    assert float(tw.optim.clip_grad_norm_(weight, math.inf)) == pytest.approx(expected, rel=1e-4)


def test_duplicates_merge_first_and_squares_are_float32(home):
    table = table_of(3, 1, home, torch.float16)
    dense = torch.nn.Parameter(torch.zeros(1, dtype=torch.float16, device=home))
    dense.grad = torch.full_like(dense, 60000.0)
    backward(table, [0, 0, 1, 1, -1], [[5.0], [-5.0], [40000.0], [40000.0], [math.nan]])
    assert tw.optim.clip_grad_norm_([table.weight, dense], math.inf).item() == pytest.approx(1e5)


def test_the_incoming_gradient_is_not_scaled(home):
    table, incoming = table_of(3, 2, home), torch.ones(2, 2, device=home)
    table(torch.tensor([0, 1], device=home)).backward(incoming)
    assert tw.optim.clip_grad_norm_(table.weight, 1.0) == 2
    assert (incoming == 1).all()


def test_gradients_that_share_memory_are_scaled_once(home):
    tables = [torch.nn.Embedding(5, 3, sparse=True, device=home) for _ in range(3)]
    dense, ids = torch.nn.Parameter(torch.zeros(12, device=home)), torch.tensor([[1, 2]], device=home)
    first, second, third = (table(ids) for table in tables)
    ((torch.cat([first + second, third]) + dense.view(2, 2, 3)) * torch.randn(2, 2, 3, device=home)).sum().backward()
    parameters = [*(table.weight for table in tables), dense]
    before = [each.grad.to_dense().clone() for each in parameters]

    norm = tw.optim.clip_grad_norm_(parameters, 0.1)
    torch.testing.assert_close([each.grad.to_dense() for each in parameters], [x * 0.1 / norm for x in before])


def test_views_of_one_bucket_stay_in_it(home):
    bucket, parameters = torch.ones(4, device=home), [torch.nn.Parameter(torch.zeros(2, device=home)) for _ in range(2)]
    parameters[1].grad, parameters[0].grad = bucket.split(2)
    tw.optim.clip_grad_norm_(parameters, 1.0)
    torch.testing.assert_close(bucket, torch.full_like(bucket, 0.5))


def test_strided_views_of_one_bucket_are_scaled_once(home):
    """The two halves stay in the bucket, and the row that one of them holds too does not."""
    bucket = torch.ones(4, 4, device=home)
    views = bucket[:, :2], bucket[:, 2:], bucket[3, :2]
    parameters = [torch.nn.Parameter(torch.zeros(each.shape, device=home)) for each in views]
    for parameter, view in zip(parameters, views, strict=True):
        parameter.grad = view
    tw.optim.clip_grad_norm_(parameters, 1.0)
    for each in bucket, *(parameter.grad for parameter in parameters):
        torch.testing.assert_close(each, torch.full_like(each, 18**-0.5))


def test_no_gradients(home):
    table = table_of(3, 2, home)
    assert tw.optim.clip_grad_norm_([], 1.0) == tw.optim.clip_grad_norm_(table.weight, 1.0) == 0
    backward(table, torch.zeros(0, dtype=torch.int64), 1.0)
    assert tw.optim.clip_grad_norm_(table.weight, 1.0) == 0


def test_only_shards_are_summed_over_ranks(monkeypatch):
    """Another rank adds 9, to the shard that has no gradient here."""
    group, calls = object(), []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda x, group: calls.append(group) or x.add_(9))
    shard, replica = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))
    shard.shard_group, replica.grad = group, torch.tensor([4.0])
    assert tw.optim.clip_grad_norm_([shard, replica], 1.0) == 5
    assert calls == [group]
