import copy
import gc
import itertools

import pytest
import torch
from table_steps import assert_same_bits, backward, batch, each_method, optimizer_of, snapshot, table_of, train

import tilewright as tw
from tilewright.ops.sparse_optimizer import host_memory, staging


def is_offloaded(x):
    return host_memory.block_of(x) is not None


@each_method
def test_steps_with_prefetching_equal_those_of_a_plain_table(home, method):
    runs = []
    for offload in False, True:
        table = table_of(7, 5, home, torch.bfloat16, offload=offload, padding_idx=1)
        optimizer, outputs = optimizer_of(method, [table]), []
        batches = [batch(seed, 8, 5) for seed in range(4)]
        for step, (ids, gradients) in enumerate(batches[:-1]):
            outputs.append(table(ids.to(home) - 1))
            table.prefetch(batches[step + 1][0].to(home) - 1)
            outputs[-1].backward(gradients.to(outputs[-1]))
            optimizer.step()
            optimizer.zero_grad()
        state = [x for x in optimizer.state[table.weight].values() if x.ndim]
        assert {is_offloaded(x) for x in (table.weight, *state)} == {offload}
        runs.append((outputs, snapshot(table, optimizer)))
    assert_same_bits(*runs)


def test_a_lookup_reads_each_row_once_and_a_prefetched_one_only_if_it_was_updated(home, monkeypatch):
    table, read, gather = table_of(9, 2, home, offload=True), [], staging.gather_rows
    optimizer = tw.optim.RowwiseAdagrad([table])
    monkeypatch.setattr(staging, "gather_rows", lambda x, ids: read.append(ids[ids >= 0].tolist()) or gather(x, ids))
    backward(table, [4, 2, 4, -1], 1.0)
    table.prefetch(torch.tensor([5, 4, 5, 6], device=home))
    optimizer.step()
    ids = torch.tensor([[5, 4], [8, 5]], device=home)
    assert torch.equal(table(ids), table.weight[ids])
    assert read == [[2, 4], [4, 5, 6], [4, 8]]


@pytest.mark.parametrize("write", ["in place", "state_dict", "load", "assign", "SGD", "cast"])
def test_no_write_leaves_prefetched_rows_stale(home, write):
    table, ids = table_of(4, 2, home, offload=True), torch.tensor([3, 0], device=home)
    optimizer, before = tw.optim.RowwiseAdagrad([table]), table(ids).detach()
    backward(table, [3], 1.0)
    table.prefetch(ids)
    {
        "in place": lambda: (table.weight.detach().mul_(2), optimizer.step()),
        "state_dict": lambda: table.state_dict()["weight"].mul_(2),
        "load": lambda: table.load_state_dict({"weight": torch.ones(4, 2, dtype=torch.float64)}),
        "assign": lambda: table.load_state_dict({"weight": torch.ones(4, 2)}, assign=True),
        "SGD": lambda: torch.optim.SGD(table.parameters(), lr=1).step(),
        "cast": lambda: (table.zero_grad(), table.half().float()),
    }[write]()
    assert is_offloaded(table.weight) and table.weight.device.type == home
    assert torch.equal(table(ids), table.weight[ids]) and not torch.equal(table(ids), before)


def test_moves_and_checkpoints_leave_the_rows_in_host_memory(home, tmp_path):
    table = table_of(7, 5, "cpu", offload=True)
    optimizer, address = optimizer_of("SparseAdamW", [table]), table.weight.data_ptr()
    train(table.to(home), optimizer, range(2))
    saved = table.state_dict()["weight"]
    assert saved.is_cpu and saved.data_ptr() == table.weight.data_ptr() == address
    assert optimizer.state_dict()["state"][0]["exp_avg"].is_cpu and is_offloaded(
        optimizer.state[table.weight]["exp_avg"]
    )
    tw.nn.save_checkpoint(tmp_path / "saved", table, optimizer)
    for offload in True, False:
        loaded = tw.nn.SparseEmbedding(7, 5, offload=offload, device="meta").to_empty(device=home)
        resumed = optimizer_of("SparseAdamW", [loaded])
        tw.nn.load_checkpoint(tmp_path / "saved", loaded, resumed)
        assert is_offloaded(loaded.weight) == is_offloaded(resumed.state[loaded.weight]["exp_avg"]) == offload
        assert_same_bits(snapshot(loaded, resumed), snapshot(table, optimizer))


def test_the_memory_is_exact_and_goes_with_the_table(home):
    table = table_of(33, 5, home, offload=True)
    saved, expected = table.state_dict()["weight"], table.weight.detach().to("cpu", copy=True)
    assert saved.untyped_storage().nbytes() == 33 * 5 * 4 and is_offloaded(saved)
    del table
    gc.collect()
    assert not is_offloaded(saved) and torch.equal(saved, expected)


def test_a_copy_on_the_cpu_is_offloaded_too():
    table = table_of(3, 2, "cpu", offload=True)
    twin = copy.deepcopy(table)
    assert is_offloaded(twin.weight) and twin.weight.data_ptr() != table.weight.data_ptr()
    assert torch.equal(twin.weight, table.weight)


def test_sharing_the_rows_with_other_processes_is_refused():
    with pytest.raises(tw.UnsupportedError, match="shared memory"):
        torch.nn.Sequential(table_of(3, 2, "cpu", offload=True)).share_memory()


@torch.inference_mode()
def test_a_table_built_in_inference_mode_prefetches(home):
    table, ids = tw.nn.SparseEmbedding(3, 2, offload=True, device=home), torch.tensor([2, 0], device=home)
    table.prefetch(ids)
    table.weight.fill_(7)
    assert (table(ids) == 7).all()


def test_bad_ids_and_none(home):
    table = table_of(3, 2, home, offload=True)
    table.prefetch(torch.tensor([1], device=home))
    assert table(torch.zeros(0, 4, dtype=torch.int32, device=home)).shape == (0, 4, 2)
    for bad in 3, -2:
        with pytest.raises(IndexError):
            table(torch.tensor([1, bad], device=home))
            tw.synchronize()


@pytest.mark.gpu
def test_a_large_table_takes_no_gpu_memory_and_prefetching_races_with_nothing():
    runs, batches = [], torch.randint(400_000, (6, 65536), device="cuda")
    for offload in True, False:
        torch.manual_seed(0)
        before = torch.cuda.memory_allocated()
        table = tw.nn.SparseEmbedding(400_000, 768, offload=offload, dtype=torch.bfloat16, device="cuda")
        optimizer = tw.optim.RowwiseAdam([table], lr=0.1)
        assert (torch.cuda.memory_allocated() - before < 1 << 20) == offload
        for ids, coming in itertools.pairwise(batches):
            rows = table(ids)
            table.prefetch(coming)
            rows.backward(rows.detach())
            optimizer.step()
            optimizer.zero_grad()
        runs.append(snapshot(table, optimizer))
        if offload:
            with pytest.raises(tw.UnsupportedError, match="use its state_dict"):
                copy.deepcopy(table)
        del table, optimizer, rows
        gc.collect()
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])
