import errno
import hashlib
import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sharded_jobs as jobs
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import tilewright as tw
from tilewright.nn.tables import checkpoint, dcp_storage
from tilewright.nn.tables.dcp_storage import write
from tilewright.nn.tables.sharding import Ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def _reference(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(jobs.SAMPLE, tmp_path / "saved")


def assert_refused(folder, message, model=None, optimizers=None):
    if model is None:
        model, optimizers = jobs.build(torch_seed=1)
    before = [jobs.whole(model.state_dict()), [repr(each.state_dict()) for each in optimizers]]
    with pytest.raises(tw.FileFormatError, match=message) as caught:
        tw.nn.load_checkpoint(folder, model, optimizers)
    assert str(folder) in str(caught.value)
    assert_close(dict(model.state_dict()), before[0], rtol=0, atol=0)
    assert [repr(each.state_dict()) for each in optimizers] == before[1]


@pytest.mark.parametrize("version", [1, 2])
def test_opens_the_sample_of_each_version(version):
    """Two ranks saved it after three steps, with their tables and optimizer state, gathered, as `extra`."""
    model, optimizers = jobs.build(torch_seed=1)
    extra = tw.nn.load_checkpoint(jobs.SAMPLE.with_name(f"checkpoint_v{version}"), model, optimizers)
    assert_close(jobs.snapshot(model, optimizers), extra, rtol=0, atol=0)


def test_resume_is_exact_and_keeps_only_the_last_save(saved):
    (saved / "notes.txt").touch()
    (dataset := saved / f"data-{'0' * 32}" / "train.csv").parent.mkdir()
    dataset.touch()
    model, optimizers = jobs.build()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizers[1], [1, 9])
    jobs.train(model, optimizers, range(2))
    schedule.step()
    tw.nn.save_checkpoint(saved, torch.compile(model), optimizers, extra=schedule.state_dict())
    assert sorted(each.name[:5] for each in saved.iterdir()) == [".meta", "data-", "data-", "notes"]
    assert dataset.exists()
    assert os.fsencode(saved) not in (saved / ".metadata").read_bytes()
    resumed = jobs.build(torch_seed=1)
    assert tw.nn.load_checkpoint(saved, *resumed) == schedule.state_dict()
    for each in ((model, optimizers), resumed):
        jobs.train(*each, range(2, 4))
    assert_close(jobs.snapshot(*resumed), jobs.snapshot(model, optimizers), rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_the_model_loads_alone_and_by_torchs_loader(version):
    sample = jobs.SAMPLE.with_name(f"checkpoint_v{version}")
    (ours, _), (theirs, _) = jobs.build(torch_seed=1), jobs.build(torch_seed=2)
    expected = tw.nn.load_checkpoint(sample, ours)["model"]
    dcp.load({"model": theirs}, checkpoint_id=sample)
    for model in (ours, theirs):
        assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_torchs_loader_refuses_another_hash_before_it_writes():
    model, _ = jobs.build(torch_seed=1, seed=4)
    before = jobs.whole(model.state_dict())
    with pytest.raises(dcp.CheckpointException, match=r"Missing key .*hash_v1_seed4_signs5_orders2_3"):
        dcp.load({"model": model}, checkpoint_id=jobs.SAMPLE)
    assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_what_does_not_fit_is_refused_by_name():
    assert_refused(jobs.SAMPLE, "ngrams.weight .* seed is 0 in the checkpoint and 4 here", *jobs.build(seed=4))
    model, optimizers = jobs.build()
    assert_refused(jobs.SAMPLE, r"the optimizers \['SparseAdamW', 'RowwiseAdam', 'Adam'\]", model, optimizers[::-1])
    assert_refused(jobs.SAMPLE, "parameter group", model, [*optimizers[:2], torch.optim.Adam([model.head.bias])])
    swapped = torch.optim.Adam([model.head.bias, model.head.weight])
    assert_refused(jobs.SAMPLE, r"its Adam trains \['head.weight', 'head.bias'\]", model, [*optimizers[:2], swapped])
    model.body.inner["ids"] = tw.nn.ShardedEmbedding(6, jobs.DIM)
    assert_refused(jobs.SAMPLE, r"ids.weight has shape \(5, 6\) in the checkpoint and \(6, 6\) here", model, [])
    del model.head
    assert_refused(jobs.SAMPLE, "no place for head.bias, head.weight", model, [])
    model.tail = torch.nn.PReLU()
    assert_refused(jobs.SAMPLE, "it lacks tail.weight", model, [])
    with pytest.raises(ValueError, match="meta device"):
        tw.nn.load_checkpoint(jobs.SAMPLE, jobs.Model().to("meta"))


@pytest.mark.parametrize("module", ["tilewright.nn.tables.checkpoint", "tilewright.optim.optimizers"])
def test_a_newer_version_is_refused(tmp_path, monkeypatch, module):
    with monkeypatch.context() as newer:
        newer.setattr(f"{module}.VERSION", 9)
        tw.nn.save_checkpoint(tmp_path, *jobs.build())
    assert_refused(tmp_path, "format version 9")


def test_damaged_files_are_refused(saved):
    data, index = next(saved.glob("data-*/__1_0.distcp")), saved / ".metadata"
    data.write_bytes(data.read_bytes()[:-1])
    assert_refused(saved, "__1_0.distcp: is cut short")
    data.unlink()
    assert_refused(saved, "__1_0.distcp: is missing")
    index.write_bytes(index.read_bytes().replace(b"state.0.step", b"state.0.stop"))
    assert_refused(saved, "metadata: cannot be read: it is damaged")
    index.write_bytes(index.read_bytes()[:100])
    assert_refused(saved, "metadata: cannot be read")
    index.unlink()
    assert_refused(saved, "there is no checkpoint here")


def test_a_zeroed_block_is_refused_before_anything_is_overwritten(tmp_path):
    tw.nn.save_checkpoint(tmp_path, tw.nn.SparseEmbedding(100, 64))
    jobs.zero_block(next(tmp_path.glob("data-*/*.distcp")))
    assert_refused(tmp_path, "distcp: is damaged: the checksum of model.weight", tw.nn.SparseEmbedding(100, 64), [])


@pytest.mark.parametrize("version", [1, 2])
def test_one_changed_weight_is_refused(tmp_path, version):
    folder = shutil.copytree(jobs.SAMPLE.with_name(f"checkpoint_v{version}"), tmp_path / "saved")
    row = tw.nn.load_checkpoint(folder, *jobs.build())["model"]["body.inner.ngrams.weight"][-1].numpy().tobytes()
    data = next(folder.glob("data-*/__1_0.distcp"))
    jobs.zero_block(data, data.read_bytes().index(row), 4)
    assert_refused(folder, "the checksum of model.body.inner.ngrams.weight")


def test_the_data_of_another_save_is_refused(tmp_path):
    for name in "ab":
        tw.nn.save_checkpoint(tmp_path / name, tw.nn.SparseEmbedding(9, 4))
    shutil.copy(*sorted(tmp_path.glob("*/data-*/*.distcp")))
    assert_refused(tmp_path / "b", "is damaged", tw.nn.SparseEmbedding(9, 4), [])


def listing(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("limit", [100, 20_000])
@pytest.mark.parametrize("target", ["saved", "new/folder", "damaged"])
def test_a_full_disk_is_named_and_nothing_is_left(saved, tmp_path, target, limit):
    (shutil.copytree(saved, tmp_path / "damaged") / ".metadata").write_bytes(b"cut")
    before, table = listing(tmp_path), tw.nn.SparseEmbedding(1000, 64)
    with pytest.raises(OSError, match=f"could not be written: .*{target}") as caught, jobs.file_size_limit(limit):
        tw.nn.save_checkpoint(tmp_path / target, table)
    assert caught.value.errno == errno.EFBIG
    assert listing(tmp_path) == before


@pytest.mark.parametrize("moment", ["_open_files", "Stored"])
def test_a_save_during_a_load_gives_one_whole_checkpoint(saved, monkeypatch, moment):
    """It comes just before the load opens the data, or just after."""
    newer, original = jobs.build(torch_seed=2), getattr(dcp_storage, moment)

    def overtaken(*arguments):
        monkeypatch.setattr(dcp_storage, moment, original)
        tw.nn.save_checkpoint(saved, *newer, extra=jobs.snapshot(*newer) | {"is_new": True})
        return original(*arguments)

    monkeypatch.setattr(dcp_storage, moment, overtaken)
    state = jobs.build(torch_seed=1)
    extra = tw.nn.load_checkpoint(saved, *state)
    assert extra.pop("is_new", False) == (moment == "_open_files")
    assert_close(jobs.snapshot(*state), extra, rtol=0, atol=0)


def test_a_rate_from_numpy_or_just_below_zero_comes_back(tmp_path):
    (model, optimizers), resumed = jobs.build(), jobs.build()
    optimizers[0].param_groups[0]["lr"] = np.float64(-1e-20)
    tw.nn.save_checkpoint(tmp_path, model, optimizers)
    tw.nn.load_checkpoint(tmp_path, *resumed)
    assert resumed[1][0].param_groups[0]["lr"] == -1e-20


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("part", "message"), [("index", "names posix.mkdir"), ("item", "no tensor manifest"), ("manifest", "plain data")]
)
def test_no_part_of_a_checkpoint_can_run_code(saved, tmp_path, part, message):
    trap, buffer = Trap(tmp_path / "sprung"), io.BytesIO()
    torch.save({"version": checkpoint.VERSION, "extra": trap}, buffer)
    if part == "index":
        (saved / ".metadata").write_bytes(pickle.dumps(trap) + hashlib.sha256(pickle.dumps(trap)).digest())
    else:
        write(
            saved, {"manifest": trap if part == "item" else torch.tensor(list(buffer.getvalue())).byte()}, Ranks(None)
        )
    assert_refused(saved, message)
    assert not (tmp_path / "sprung").exists()


def test_a_failed_save_raises_an_ordinary_error(saved):
    with pytest.raises(OSError, match="could not be written"):
        tw.nn.save_checkpoint(saved / ".metadata", jobs.Model())


def run_script(script, folder):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command, tests = [sys.executable, "-c", script, folder], Path(jobs.__file__).parent
    return subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True, timeout=300)


# Three processes with no group each save a table of their own number, and load what is there, over and over.
RACING_SAVES = """
import os, sys
import sharded_jobs, tilewright as tw

table = tw.nn.SparseEmbedding(100, 64)
for number in range(3):
    if not os.fork():
        for _ in range(20):
            table.weight.detach().fill_(number)
            tw.nn.save_checkpoint(sys.argv[1], table, extra=number)
            assert [tw.nn.load_checkpoint(sys.argv[1], table)] == table.weight.unique().tolist()
        os._exit(0)
print([os.wait()[1] for _ in range(3)])
"""


def test_processes_that_save_at_once_leave_one_whole_checkpoint(tmp_path):
    run = run_script(RACING_SAVES, tmp_path / "saved")
    assert run.stdout == "[0, 0, 0]\n", run.stderr
    assert sorted(each.name[:5] for each in (tmp_path / "saved").iterdir()) == [".meta", "data-"]


# For each n, a forked child saves over a copy of the sample, and is killed at its n-th sync or rename.
KILLED_SAVES = """
import itertools, os, shutil, signal, sys
import sharded_jobs as jobs, tilewright as tw

def fatal(call):
    return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == last else call(*args)

state = jobs.build(torch_seed=1)
for last in itertools.count():
    folder = shutil.copytree(jobs.SAMPLE, f"{sys.argv[1]}/{last}")
    if not (child := os.fork()):
        calls = itertools.count()
        os.fsync, os.rename, os.replace = map(fatal, (os.fsync, os.rename, os.replace))
        tw.nn.save_checkpoint(folder, *state, extra=jobs.snapshot(*state) | {"is_new": True})
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(code, flush=True)
    if code != -signal.SIGKILL:
        break
"""


def test_a_save_killed_at_any_point_leaves_a_whole_checkpoint(tmp_path):
    run = run_script(KILLED_SAVES, tmp_path)
    codes = [int(code) for code in run.stdout.split()]
    assert codes == [-signal.SIGKILL] * (len(codes) - 1) + [0], run.stderr
    are_new = []
    for index in range(len(codes)):
        state = jobs.build(torch_seed=2)
        extra = tw.nn.load_checkpoint(tmp_path / str(index), *state)
        are_new.append(extra.pop("is_new", False))
        assert_close(jobs.snapshot(*state), extra, rtol=0, atol=0)
    assert are_new == [False] * (len(codes) - 2) + [True, True]
    assert len(codes) > 4
    # The next save clears away what the killed one left.
    assert len(list((tmp_path / "0").glob("data-*"))) == 2
    tw.nn.save_checkpoint(tmp_path / "0", *state)
    assert sorted(each.name[:5] for each in (tmp_path / "0").iterdir()) == [".meta", "data-"]
