"""Compiling ahead. Where there is no GPU, a stand-in takes the compiler's place."""

import os
import socket
import time
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
import triton
from checkpoints import TOKENS, save_model
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from tilewright.llm.engine.request import Sampling
from tilewright.runtime.fast_path import private
from tilewright.runtime.triton import compiling
from tilewright.runtime.triton.launch import intercepted, launch, new_variant, triton_lock


@pytest.fixture
def compile_sizes(tmp_path, monkeypatch):
    """Returns the sizes that other processes compiled. A size of 0 fails, and one of -1 hangs."""

    def warmup(*_, SIZE, **__):
        time.sleep(1000 * (SIZE < 0) + 0 / SIZE)
        (tmp_path / f"{os.getpid()}.{SIZE}.log").touch()

    def run(*sizes, progress=None):
        with compiling.compiling(lambda: [launch(kernel, 1, torch.zeros(4), SIZE=size) for size in sizes], progress):
            pass
        logs = list(tmp_path.glob("*.log"))
        assert not any(psutil.pid_exists(int(log.name.split(".")[0])) for log in logs)
        return sorted(int(log.unlink() or log.name.split(".")[1]) for log in logs)

    kernel = SimpleNamespace(warmup=warmup, cache_key="stand-in")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=str)))
    monkeypatch.setattr(private, "detach_from_gpu", lambda: str)
    monkeypatch.setattr(private, "build_launcher", str)
    monkeypatch.setattr(compiling, "_most_workers", lambda: 2)
    return run


def test_each_variant_is_compiled_once_and_progress_is_told_outside_the_lock(compile_sizes):
    told = []
    assert compile_sizes(1, 2, 2, 3, progress=lambda *counts: told.append((*counts, triton_lock.locked()))) == [1, 2, 3]
    assert told[-1] == (3, 3, False)
    assert compile_sizes(1, 2, 3, 4, 5) == [4, 5]


def test_a_kernel_that_fails_or_hangs_is_left_to_its_launch(compile_sizes, monkeypatch):
    monkeypatch.setattr(compiling, "_PATIENCE_SECONDS", 2)
    children = len(psutil.Process().children())
    assert compile_sizes(0, -1, 1, 2) == [1, 2]
    assert len(psutil.Process().children()) == children


def test_ctrl_c_ends_the_workers(compile_sizes):
    def interrupt(*_):
        raise KeyboardInterrupt

    children = len(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt):
        compile_sizes(1, -1, progress=interrupt)
    assert len(psutil.Process().children()) == children


def test_a_connection_that_is_closed_ends_while_the_workers_run(compile_sizes):
    ours, theirs = socket.socketpair()

    def hang_up(*_):
        ours.close()
        theirs.settimeout(5)
        assert theirs.recv(1) == b""
        raise KeyboardInterrupt

    with theirs, pytest.raises(KeyboardInterrupt):
        compile_sizes(1, -1, progress=hang_up)


@pytest.mark.usefixtures("compile_sizes")
def test_a_rehearsal_keeps_its_arguments_kinds_and_not_their_memory():
    kernel, x = SimpleNamespace(cache_key="stand-in"), [torch.zeros(64, 64, dtype=torch.bfloat16)]
    launches = [(x[0], (x[0][0, 1:], 3), TensorDescriptor.from_tensor(x[0], [16, 16]))]
    variant, memory = new_variant(kernel, launches[0], {}), weakref.ref(x.pop())
    (job,) = compiling._rehearsed(lambda: launch(kernel, 1, *launches.pop()))
    assert memory() is None and new_variant(kernel, job.args, {}) == variant


@pytest.mark.gpu
def test_a_first_reply_finds_its_kernels_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    # Sizes that no other test has compiled in this process.
    model = tw.load(save_model(tmp_path, hidden_size=88, head_dim=40, intermediate_size=56), device="cuda")
    hits = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    model.generate(TOKENS[:9], max_tokens=3, ignore_eos=True)
    assert sum(hits) > 0.8 * len(hits) > 3


def test_a_rehearsal_changes_no_reply(tiny_llama, triton_device):
    model, kernels = tw.load(tiny_llama, device=triton_device), []
    with intercepted(lambda kernel, *_: kernels.append(kernel)):
        model.engine.rehearse(Sampling(0.7, top_k=20, top_p=0.9))
    assert kernels and model.engine.statistics.held_bytes == 0
    expected = tw.load(tiny_llama, device="cpu").generate(TOKENS[:3], max_tokens=2)
    assert model.generate(TOKENS[:3], max_tokens=2).tokens == expected.tokens
