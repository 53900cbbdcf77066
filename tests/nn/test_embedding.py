import copy
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cycles import without_cycle_collector
from table_steps import assert_same_bits, backward, batch, table_of
from torch.utils.checkpoint import checkpoint

import tilewright as tw


def dense_gradient(table):
    """Summed in float32, which torch's `to_dense` would not do for a 16-bit table."""
    return table.weight.grad.cpu().float().to_dense()


@pytest.mark.parametrize(
    ("dtype", "dim", "index"),
    [(torch.float32, 1, torch.int64), (torch.bfloat16, 768, torch.int32), (torch.float16, 37, torch.int64)],
)
def test_matches_torch(where, dtype, dim, index):
    table, twin = table_of(9, dim, where, dtype, padding_idx=-2), torch.nn.Embedding(9, dim, padding_idx=-2)
    twin.weight.data.copy_(table.weight)
    ids = torch.tensor([[7, 1, 1], [8, 0, 1]], dtype=index).T
    incoming = torch.randn(dim, 2, 3).to(dtype).permute(2, 1, 0)
    found = table(ids.to(where))
    assert_same_bits(found.detach().cpu().float(), twin(ids).detach())
    found.backward(incoming.to(where))
    twin(ids).backward(incoming.float())
    assert table.weight.grad.is_sparse and table.weight.grad.dtype == dtype
    torch.testing.assert_close(dense_gradient(table), twin.weight.grad)


def test_starts_as_torch_does():
    torch.manual_seed(0)
    table = tw.nn.SparseEmbedding(50, 4, padding_idx=3)
    torch.manual_seed(0)
    assert_same_bits(table.weight, torch.nn.Embedding(50, 4, padding_idx=3).weight)
    assert repr(table) == "SparseEmbedding(50, 4, padding_idx=3)"
    with torch.device("meta"):
        assert tw.nn.SparseEmbedding(10**10, 768, dtype=torch.bfloat16).weight.is_meta


def test_skipped_ids_name_no_row_of_their_own(where):
    table = table_of(6, 2, where, padding_idx=5)
    ids = torch.tensor([-1, 5] * 400 + [2], device=where)
    found = table(ids)
    assert (found[0] == 0).all()
    found.backward(torch.where(ids == 2, 1.0, math.nan)[:, None].expand(-1, 2))
    merged = table.weight.grad.coalesce()
    assert (merged.indices().tolist(), merged.values().tolist()) == ([[2]], [[1, 1]])


def test_torch_sparse_adam_takes_the_gradient(where):
    table, twin = table_of(6, 3, where), torch.nn.Embedding(6, 3, sparse=True)
    twin.weight.data.copy_(table.weight)
    optimizers = [torch.optim.SparseAdam(each.parameters(), lr=0.1) for each in (table, twin)]
    for seed in range(3):
        ids, gradients = batch(seed, 7, 3)
        backward(table, ids - 1, gradients)
        backward(twin, ids[ids > 0] - 1, gradients[ids > 0])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(table.weight.cpu(), twin.weight)


@pytest.mark.parametrize("later", [[-1], [2, -1]])
@pytest.mark.parametrize("duplicate", [lambda table: table, copy.deepcopy], ids=["built", "copied"])
def test_torch_sparse_adam_moves_no_row_for_a_batch_of_skipped_ids(duplicate, later, where):
    table, twin = duplicate(table_of(3, 2, where)), torch.nn.Embedding(3, 2, sparse=True)
    twin.weight.data.copy_(table.weight)
    optimizers = [torch.optim.SparseAdam(each.parameters(), lr=0.1) for each in (table, twin)]
    for passes in [[0]], [[-1, -1], later], [[0]]:
        for ids in map(torch.tensor, passes):
            table(ids.to(where)).square().sum().backward()
            twin(ids[ids >= 0]).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(table.weight.cpu(), twin.weight)


def test_lookups_and_passes_add_up_unrounded(where):
    table, ids = table_of(2, 1, where, torch.bfloat16), torch.tensor([1], device=where)
    for _ in range(2):
        (256 * table(ids) + table(ids) + table(ids)).sum().backward()
    assert dense_gradient(table).tolist() == [[0], [516]]


def test_graphs_that_overlap_stay_apart(where):
    table = table_of(3, 1, where)
    first, second = (table(torch.tensor([row], device=where)).sum() for row in (0, 1))
    first.backward(retain_graph=True)
    (asked,) = torch.autograd.grad(second, table.weight, retain_graph=True)
    assert asked.to_dense().tolist() == [[0], [1], [0]]
    assert dense_gradient(table).tolist() == [[1], [0], [0]]
    (first + second).backward()
    assert dense_gradient(table).tolist() == [[2], [1], [0]]


def test_a_pass_joins_the_lookups_that_it_runs_and_waits_for_no_other(where):
    table = table_of(3, 1, where)
    first, second, unused = (table(torch.tensor([row], device=where)) for row in range(3))
    loss = (first + 2 * second).sum()
    assert torch.autograd.grad(loss, first, retain_graph=True)[0].item() == 1
    _, asked = torch.autograd.grad(loss, (first, table.weight), retain_graph=True)
    assert asked.to_dense().tolist() == [[1], [2], [0]]
    loss.backward(inputs=[table.weight])
    unused.backward(torch.full_like(unused, 4))
    assert dense_gradient(table).tolist() == [[1], [2], [4]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(where, reentrant):
    table, ids = table_of(3, 1, where), torch.tensor([2], device=where)
    scale = torch.full((1,), 3.0, device=where, requires_grad=True)
    (checkpoint(lambda x: x * table(ids), scale, use_reentrant=reentrant) + table(ids)).sum().backward()
    assert dense_gradient(table).tolist() == [[0], [0], [4]]


def test_a_weight_that_is_also_used_densely(where):
    table = table_of(3, 1, where)
    (table(torch.tensor([1], device=where)).sum() + table.weight.sum()).backward()
    assert table.weight.grad.tolist() == [[1], [2], [1]]


def test_the_gradient_and_the_output_have_memory_of_their_own(where):
    table, incoming = table_of(3, 2, where), torch.ones(2, 2, device=where)
    before = table.weight.detach().clone()
    table(torch.tensor([0, -1], device=where)).add_(1).backward(incoming)
    table.weight.grad._values().mul_(5)
    assert (incoming == 1).all()
    assert_same_bits(table.weight.detach(), before)


def test_a_table_is_freed_without_the_cycle_collector(where):
    table = table_of(3, 2, where)
    backward(table, [1], 1.0)
    weight = weakref.ref(table.weight)
    with without_cycle_collector():
        del table
        assert weight() is None


def test_no_gradient_is_wanted(where):
    table, ids = table_of(3, 2, where), torch.tensor(1, device=where)
    with torch.inference_mode():
        assert_same_bits(table(ids), table.weight[1])
    assert not table.requires_grad_(False)(ids).requires_grad


def test_compiles_whole(where):
    torch.compiler.reset()
    table = table_of(6, 4, where, padding_idx=2)

    def loss(ids):
        return (table(ids) * table(ids.flip(0))).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="inductor" if where == "cuda" else "aot_eager")
    runs = []
    for function in loss, compiled:
        table.zero_grad()
        for ids in [1, 2, -1, 5, 1], [0, 3, 3]:
            function(torch.tensor(ids, device=where)).backward()
        runs.append(dense_gradient(table))
    assert runs[0].any()
    torch.testing.assert_close(runs[1], runs[0])


@pytest.mark.parametrize("bad", [-2, 3])
def test_an_id_out_of_range(where, bad):
    with pytest.raises(IndexError):
        backward(table_of(3, 2, where), [bad], 1.0)
        tw.synchronize()


def test_a_bad_id_gives_nan_and_stops_the_backward_pass(place):
    table = table_of(3, 2, place)
    found = table(torch.tensor([2, 3, -1], device=place))
    assert found.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]
    with pytest.raises(IndexError, match="gather_rows"):
        found.sum().backward()
    assert table.weight.grad is None


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda: tw.nn.SparseEmbedding(3, 0), ValueError, "dim must be at least 1"),
        (lambda: tw.nn.SparseEmbedding(3.0, 2), TypeError, "rows must be an integer"),
        (lambda: tw.nn.SparseEmbedding(3, 2, padding_idx=3), ValueError, "padding_idx must be one of the 3 rows"),
        (lambda: tw.nn.SparseEmbedding(3, 2, dtype=torch.int32), TypeError, "dtype must be float32"),
        (lambda: tw.nn.SparseEmbedding(3, 2)(torch.ones(2)), TypeError, "ids must be int32 or int64"),
    ],
)
def test_mistake(mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake()


def test_passes_in_several_threads_lose_no_gradient():
    table, ids = table_of(3, 1, "cpu"), torch.tensor([0, 1])

    def passes(_):
        for _ in range(200):
            (table(ids[0]) + 2 * table(ids[1])).sum().backward()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(passes, range(3)))
    assert dense_gradient(table).flatten().tolist() == [600, 1200, 0]


def test_a_pass_that_raises_holds_up_no_other_thread_and_keeps_no_entries():
    table, ids = table_of(3, 1, "cpu"), torch.tensor([0, 1])
    first = table(ids[0])
    first.register_hook(lambda _: 1 / 0)
    kept = first + table(ids[1])
    with pytest.raises(ZeroDivisionError):
        kept.sum().backward()
    assert not first.grad_fn.collector.passes
    with table.weight.register_post_accumulate_grad_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        table(ids[0]).sum().backward()
    table.zero_grad()
    ThreadPoolExecutor(1).submit(lambda: table(ids[1]).sum().backward()).result(timeout=20)
    assert dense_gradient(table).flatten().tolist() == [0, 1, 0]


def test_a_table_that_grew_under_an_old_graph_drops_no_gradient():
    table = table_of(3, 1, "cpu")
    old = table(torch.tensor([0]))
    table.weight.data = torch.zeros(5, 1)
    with pytest.raises(RuntimeError, match="invalid gradient"):
        table(torch.tensor([4])).sum().backward()
    del old
    table(torch.tensor([4])).sum().backward()
    assert dense_gradient(table).flatten().tolist() == [0, 0, 0, 0, 1]
