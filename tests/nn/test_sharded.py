import os
import subprocess
import sys

import every_table
import pytest
import sharded_jobs as jobs
import torch
import torch.distributed as dist
from torch.testing import assert_close

import tilewright as tw

each_world = pytest.mark.parametrize("ranks", jobs.WORLDS)


@pytest.fixture(autouse=True)
def _reference(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture(scope="module")
def job_folder(tmp_path_factory):
    """Where the ranks left their results. They run once, also when xdist spreads this file over its workers."""
    import fcntl

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "sharded"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir()
            environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
            environment |= {
                "CUDA_VISIBLE_DEVICES": "",
                "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            }
            subprocess.run([sys.executable, jobs.__file__, folder], env=environment, check=True, timeout=900)
    return folder


@pytest.fixture(scope="module")
def results(job_folder):
    def of(job, ranks):
        found = [torch.load(job_folder / f"{ranks}-{rank}.pt", weights_only=True) for rank in range(ranks)]
        assert all(job in each for each in found), "\n".join(each.get("failure", "") for each in found)
        return [each[job] for each in found]

    return of


def one_process(steps):
    model, optimizers = jobs.build()
    norms = jobs.train(model, optimizers, range(steps))
    return jobs.snapshot(model, optimizers), norms


def test_with_no_process_group_it_is_torchs_embedding():
    table = tw.nn.ShardedEmbedding(7, 3, padding_idx=-2)
    assert (table.group, table.first_row, table.num_rows) == (None, 0, 7)
    assert not table.weight[5].any()
    dense = torch.nn.Embedding(7, 3, padding_idx=-2)
    table.load_state_dict(dense.state_dict())
    ids, grad = torch.tensor([[5, 6, 6], [0, 5, 6]]), torch.randn(2, 3, 3)
    for each in (table, dense):
        each(ids).backward(grad)
    assert torch.equal(table(ids), dense(ids))
    assert_close(table.weight.grad.to_dense(), dense.weight.grad)
    with pytest.raises(IndexError):
        table(torch.tensor([7]))
    with pytest.raises(ValueError, match="ShardedEmbedding: padding_idx"):
        tw.nn.ShardedEmbedding(7, 3, padding_idx=7)


@each_world
def test_ranks_inside_ddp_end_as_one_process_does(results, ranks):
    state, norms = one_process(3)
    found = results("training", ranks)
    assert [each["local_rows"] for each in found] == {2: [3, 2], 3: [2, 2, 1], 4: [2, 2, 1, 0]}[ranks]
    assert (norms > 1).all()
    for each in found:
        assert_close(each["norms"], norms)
        assert_close(each["state"], state)


def every_kind_alone(steps):
    model, _, optimizers = run = every_table.build()
    outputs, norms = every_table.train(*run, range(steps))
    return outputs, norms, every_table.gradients(model), jobs.snapshot(model, optimizers)


@each_world
@pytest.mark.parametrize("wrapper", every_table.WRAPPERS)
def test_every_kind_of_table_trains_and_resumes_as_in_one_process(results, ranks, wrapper):
    outputs, norms, gradients, state = every_kind_alone(10)
    found = [each[wrapper] for each in results("every_kind", ranks)]
    assert (norms > 0.1).all()
    assert_close([torch.cat(step) for step in zip(*(each.pop("outputs") for each in found), strict=True)], outputs)
    for each in found:
        assert_close(each, {"norms": norms, "gradients": gradients, "state": state, "resumed": state})


def test_a_mesh_may_have_two_axes_but_must_span_the_tables_ranks(results):
    for norms, refused in results("meshes", 4):
        assert_close(norms, every_kind_alone(1)[1])
        assert "is held by ranks [0, 1, 2, 3], but fully_shard runs on" in refused


def test_a_rank_that_dies_stops_the_others_and_the_last_checkpoint_stays(job_folder):
    for rank in range(2):
        for error in torch.load(job_folder / f"dying-{rank}.pt"):
            assert error.startswith(("RuntimeError", "Dist")) and "Timed out" not in error
    table = tw.nn.ShardedEmbedding(8, 1)
    tw.nn.load_checkpoint(job_folder / "dying", table)
    assert table.weight.flatten().tolist() == list(range(8))


def test_a_wrapper_keeps_the_rows_or_is_refused(results):
    for found in results("wrappers", 2):
        for name, (error, rows) in found.items():
            works = name in ("replicate", "fully_shard", "fully_shard, ignored", "fully_shard, each")
            cause = "has a sparse gradient" if name == "fully_shard, tied" else "is already sharded"
            assert ("no error" if works else f"UnsupportedError: ShardedEmbedding {cause}") in error, name
            assert rows == list(range(8)), name
    for state in results("replicated_training", 2):
        assert_close(state, one_process(3)[0])
    for found in results("whole_tables_under_wrappers", 2):
        assert len(found) == 8
        assert set(found.values()) == {"no error"}


def test_torch_save_refuses_one_ranks_rows(results):
    for messages, gathered in results("saving_one_shard", 2):
        assert messages.pop("another DTensor") == "no error"
        for name, message in messages.items():
            assert "UnsupportedError: this would save only one rank's rows" in message, name
        assert gathered.flatten().tolist() == list(range(8))


def test_torchs_optimizer_keeps_each_ranks_state_through_torchs_checkpoint(results):
    for rank, moments in enumerate(results("torchs_optimizer", 2)):
        for moment in moments:
            assert_close(moment.flatten(), 0.2 * torch.arange(4.0 * rank, 4 * rank + 4))


def test_one_ranks_bad_disk_stops_all_and_changes_nothing(results):
    for unsaved, is_left, unloaded, values in results("one_bad_disk", 2):
        assert "could not be written: File too large" in unsaved and not is_left
        assert "__1_0.distcp: is damaged" in unloaded and values == [7]


def test_subgroups_train_and_save_apart(results):
    for each in results("subgroups", 4):
        assert "UnsupportedError: ShardedEmbedding is held by ranks" in each["refused"]
        assert "so group must be those ranks, and not [0, 1, 2, 3]" in each["unsaved"]
        assert_close(each["state"], one_process(3)[0])


def test_a_step_skipped_on_one_rank_raises_and_the_sharded_scaler_skips_on_all(results):
    for plain, sharded in results("overflowing", 2):
        assert "the ranks have taken [0, 1] optimizer steps" in plain[0]
        assert sharded == ("no error", 1, 2.0**15)


def test_a_copied_optimizer_still_gives_the_whole_state(results):
    assert results("copied_optimizer", 2) == [jobs.NGRAM_ROWS] * 2


@each_world
def test_a_seed_gives_one_table_on_any_number_of_ranks(results, ranks):
    _, expected, next_draw = jobs.initial_rows(None, 0, 1)
    assert len(expected.unique(dim=0)) == 9
    for first_row, rows, draw in results("initial_rows", ranks):
        assert torch.equal(rows, expected[first_row : first_row + len(rows)])
        assert draw == next_draw


@each_world
def test_duplicates_travel_once_and_add_up_in_float32(results, ranks):
    found = results("many_duplicates", ranks)
    expected = torch.zeros(jobs.ROWS, jobs.DIM, dtype=torch.bfloat16)
    expected[4] = 1000
    assert torch.equal(torch.cat([each["grad"] for each in found]), expected)
    for rank, each in enumerate(found):
        is_owner = rank == min(ranks - 1, 2)
        assert each["sent"] == [ranks, 1, ranks * is_owner, 1]
        assert not each["skipped"].any()


@each_world
def test_one_ranks_mistake_raises_on_all_and_the_job_goes_on(results, ranks):
    torch.manual_seed(0)
    rows, last = tw.nn.ShardedEmbedding(jobs.ROWS, jobs.DIM).weight[[0, 4]], ranks - 1
    for rank, found in enumerate(results("mistakes", ranks)):
        expected = {
            "another table": "called in other orders",
            "two checkpoints": "the ranks see different checkpoints",
            "too large": f"IndexError: ShardedEmbedding: rank {last} has an id",
            "negative": f"IndexError: ShardedEmbedding: rank {last} has an id",
            "negative token": f"IndexError: NGramEmbedding: rank {last} has an id",
            "float ids": "ids must be int32" if rank == last else f"ValueError: ShardedEmbedding: rank {last} refused",
            "bag's id": f"IndexError: SparseEmbeddingBag: rank {last} has an id",
            "bag's offsets": "offsets must rise" if rank == last else f"rank {last} refused",
            "prefetched id": f"IndexError: ShardedEmbedding: rank {last} has an id",
            "no gradient": "whether gradients are on",
            "a frozen bag": "whether gradients are on",
            "unequal seeds": "the ranks' tables differ",
            "alone in DDP": "use the model as it is",
            "a bare shard": "in the checkpoint and (5, 6) here",
            "one rank's path": "there is no checkpoint here",
            "tied": "0 is tied to a sharded table",
            "bad extra": "TypeError: save_checkpoint: extra",
        }
        for name, message in found["messages"].items():
            assert expected[name] in message, name
        assert torch.equal(found["rows"][0], rows)
        assert_close(*found["states"], rtol=0, atol=0)


def test_copied_emptied_and_compiled_tables_stay_sharded(results):
    size = jobs.ROWS * jobs.DIM
    for found in results("copies", 2):
        for output, norm in found:
            assert output.flatten().tolist() == list(range(size))
            assert norm == pytest.approx(size**0.5)


@pytest.mark.parametrize("ranks", [3, 4])
def test_training_resumes_on_more_ranks(results, ranks):
    for state in results("resuming", ranks):
        assert_close(state, one_process(5)[0])


@each_world
def test_a_checkpoint_opens_in_one_process(results, job_folder, ranks):
    model, optimizers = jobs.build(torch_seed=1)
    assert tw.nn.load_checkpoint(job_folder / f"ours-{ranks}", model, optimizers) == {"step": 3, "rank": 0}
    assert_close(jobs.snapshot(model, optimizers), results("training", ranks)[0]["state"], rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [3, 4])
def test_torchs_own_save_and_load_change_the_number_of_ranks(results, ranks):
    saved = results("training", ranks - 1)[0]["state"]
    del saved[2]
    for state in results("loading_with_torch", ranks):
        assert_close(state, saved, rtol=0, atol=0)


def test_an_optimizer_with_no_state_yet_gets_its_shards(results):
    for saved, loaded in results("lazy_optimizer", 3):
        assert saved["exp_avg"].any()
        assert_close(loaded, saved, rtol=0, atol=0)


@pytest.fixture
def one_rank(place, tmp_path, monkeypatch):
    """A group of this process alone: NCCL on a GPU, else gloo under Triton's interpreter."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl" if place == "cuda" else "gloo", store=store, rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def expected():
    return one_process(2)[0]


@pytest.fixture
def every_kind():
    return every_kind_alone(10)


@pytest.mark.parametrize("wrapper", every_table.WRAPPERS)
def test_every_kind_of_table_on_one_rank(every_kind, one_rank, place, wrapper, tmp_path):
    model, _, optimizers = run = every_table.build(wrapper, place=place)
    outputs = every_table.train(*run, range(5))[0]
    tw.nn.save_checkpoint(tmp_path / "saved", model, optimizers)
    model, _, optimizers = run = every_table.build(wrapper, seed=1, place=place)
    tw.nn.load_checkpoint(tmp_path / "saved", model, optimizers)
    outputs += every_table.train(*run, range(5, 10))[0]
    assert model.sharded.weight.device.type == place and model.state_dict()["sharded.weight"].is_cpu
    assert_close(outputs, every_kind[0], check_device=False, rtol=1e-4, atol=1e-4)


def test_the_exchange_runs_on_the_kernels(expected, one_rank, place, tmp_path, monkeypatch):
    if place == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    (model, optimizers), (loaded, loaded_optimizers) = jobs.build(one_rank), jobs.build(one_rank, torch_seed=1)
    wrapped = torch.nn.parallel.DistributedDataParallel(model.to(place))
    jobs.train(wrapped, optimizers, range(2))
    tw.nn.save_checkpoint(tmp_path / "saved", wrapped, optimizers)
    tw.nn.load_checkpoint(tmp_path / "saved", loaded.to(place), loaded_optimizers)
    assert_close(jobs.snapshot(loaded, loaded_optimizers), expected, check_device=False, rtol=1e-4, atol=1e-5)

    table = model.body.inner.ids
    with pytest.raises(IndexError, match="rank 0 has an id"):
        table(torch.tensor([jobs.ROWS], device=place))
    for ids in ([], [-1]):
        table.zero_grad()
        output = table(torch.tensor(ids, dtype=torch.int64, device=place))
        output.sum().backward()
        assert not output.any()
        assert table.weight.grad._nnz() == 0
