import pytest
import torch
from torch.testing import assert_close

import tilewright as tw

IDS = [4, 1, 4, 0, 2, 2, 6, 1]


@pytest.mark.parametrize(
    ("mode", "offsets", "is_weighted", "options"),
    [
        ("sum", None, True, {}),
        ("sum", [0, 0, 3, 8], True, {"padding_idx": 1, "offload": True}),
        ("sum", [0, 5], False, {}),
        ("mean", None, False, {"padding_idx": 2}),
        ("mean", [0, 4, 6, 6, 8], False, {"padding_idx": 2, "include_last_offset": True}),
    ],
)
def test_it_is_torchs_embedding_bag(home, mode, offsets, is_weighted, options):
    ours = tw.nn.SparseEmbeddingBag(7, 5, mode=mode, device=home, **options)
    theirs = torch.nn.EmbeddingBag(7, 5, mode=mode, **{key: x for key, x in options.items() if key != "offload"})
    ours.load_state_dict(theirs.state_dict())
    results = []
    for table in ours, theirs:
        place = table.weight.device
        ids = torch.tensor(IDS, device=place).view((2, 4) if offsets is None else -1)
        weights = torch.linspace(-1, 2, 8, device=place).view(ids.shape).requires_grad_() if is_weighted else None
        for _ in range(2):
            output = table(ids, offsets and torch.tensor(offsets, device=place), per_sample_weights=weights)
            output.mul_(2).square().sum().backward()
        results.append([output, table.weight.grad.to_dense(), *([weights.grad] if is_weighted else [])])
    assert ours.weight.grad.is_sparse
    assert_close(*results, check_device=False, rtol=1e-5, atol=1e-4)


def test_a_weighted_mean_counts_the_kept_ids_and_a_step_moves_only_their_rows(home):
    table = tw.nn.SparseEmbeddingBag(4, 1, mode="mean", dtype=torch.bfloat16, device=home)
    table.load_state_dict({"weight": torch.tensor([[1.0], [2], [4], [8]])})
    ids = torch.tensor([[1, -1, 3], [-1, -1, -1]], dtype=torch.int32, device=home)
    output = table(ids, per_sample_weights=torch.tensor([[3, torch.nan, 0.5], [1, 1, 1]], device=home))
    assert output.tolist() == [[5], [0]]
    output.sum().backward()
    assert table.weight.grad.to_dense().flatten().tolist() == [0, 1.5, 0, 0.25]
    tw.optim.RowwiseAdagrad([table], lr=1).step()
    assert table.weight.flatten().tolist() == [1, 1, 4, 7]


def test_weights_that_come_from_the_same_table(home):
    table, ids = tw.nn.SparseEmbeddingBag(2, 1, device=home), torch.tensor([[0], [1]], device=home)
    table.weight.data.copy_(torch.tensor([[3.0], [5.0]]))
    table(ids[:1], per_sample_weights=table(ids[1:])).backward(torch.ones(1, 1, device=home))
    assert table.weight.grad.to_dense().tolist() == [[5], [3]]


def test_no_bags_and_a_frozen_table(home):
    table = tw.nn.SparseEmbeddingBag(4, 2, mode="mean", device=home)
    table(torch.zeros(0, 3, dtype=torch.int64, device=home)).sum().backward()
    assert table.weight.grad._nnz() == 0
    weights = torch.ones(1, 2, device=home, requires_grad=True)
    table.requires_grad_(False)(torch.tensor([[3, 1]], device=home), None, weights).sum().backward()
    assert_close(weights.grad[0], table.weight[[3, 1]].sum(1) / 2)


@pytest.mark.parametrize(
    ("ids", "offsets"), [([1, 4], [0]), ([-2], [0]), ([1, 2], [1]), ([1, 2], [0, 3]), ([1, 2], [0, 2, 1])]
)
def test_bad_ids_and_offsets_raise(home, ids, offsets):
    table = tw.nn.SparseEmbeddingBag(4, 2, mode="mean", device=home)
    with pytest.raises(IndexError, match="a bag has an id"):
        table(torch.tensor(ids, device=home), torch.tensor(offsets, device=home))
        tw.synchronize()


def test_bad_arguments_are_named():
    table, ids = tw.nn.SparseEmbeddingBag(4, 2), torch.tensor([1, 2])
    for arguments, cause in [
        ((ids,), "with no offsets"),
        ((ids[None], ids), "with no offsets"),
        ((ids, ids[:0]), "do not put 2 ids into bags"),
        ((ids[None], None, torch.ones(2)), "per_sample_weights"),
    ]:
        with pytest.raises(ValueError, match=cause):
            table(*arguments)
    with pytest.raises(ValueError, match="mode must be"):
        tw.nn.SparseEmbeddingBag(4, 2, mode="max")
