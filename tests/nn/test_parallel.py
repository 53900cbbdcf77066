import json
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import parallel_jobs as jobs
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import tilewright as tw
from tilewright.bench import ranks as bench
from tilewright.nn.ring import Ring
from tilewright.ops.attention.parts import Options
from tilewright.ops.moe import moe_of_few_routes
from tilewright.ops.moe.contract import Layer

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_gloo_ranks_equal_one_process_and_fail_together(backend, tmp_path):
    on_kernels = backend == "triton"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""} | ({"TRITON_INTERPRET": "1"} if on_kernels else {})
    subprocess.run([sys.executable, jobs.__file__, tmp_path], env=environment, check=True, timeout=900)
    for ranks in jobs.WORLDS[:1] if on_kernels else jobs.WORLDS:
        found = [json.loads((tmp_path / f"{ranks}-{rank}.json").read_text()) for rank in range(ranks)]
        failures = [text for results in found for text in results.values() if text]
        assert not failures, f"on {ranks} ranks:\n" + "\n".join(failures)
        names = [check.__name__ for check in (jobs.KERNEL_CHECKS if on_kernels else jobs.CHECKS)]
        # The last rank dies in the last check.
        assert [list(each) for each in found] == [names] * (ranks - 1) + [names if on_kernels else names[:-1]]


@pytest.mark.gpu
@pytest.mark.parametrize("check", [jobs.experts, jobs.ring, jobs.training])
def test_one_nccl_rank(check, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
    try:
        check("cuda", tmp_path)
    finally:
        dist.destroy_process_group()


def ring_in_threads(runs):
    """Each rank's causal output and gradients, from its (q, k, v, dout). One thread runs at a time."""
    size, turn = len(runs), threading.Lock()
    mail = [[queue.Queue() for _ in runs] for _ in runs]

    def run(rank):
        def receive(source):
            turn.release()
            try:
                return mail[source][rank].get(timeout=120)
            finally:
                turn.acquire()

        def all_to_all(tensors, sending, _):
            for box, *pieces in zip(mail[rank], *(x.split(sending) for x in tensors), strict=True):
                box.put(pieces)
            received = [torch.cat(pieces) for pieces in zip(*map(receive, range(size)), strict=True)]
            return SimpleNamespace(wait=lambda: received)

        def shift(tensors, _):
            mail[rank][(rank + 1) % size].put([x.clone() for x in tensors])
            received = receive(rank - 1)
            return SimpleNamespace(wait=lambda: received)

        peers = SimpleNamespace(rank=rank, size=size, all_to_all=all_to_all, shift=shift)
        *inputs, dout = runs[rank]
        ring = Ring(peers, [each[0].shape[1] for each in runs], True, Options(None, dout.shape[-1] ** -0.5))
        with turn:
            out, saved = ring.forward(*inputs)
            return out, *ring.backward(dout, *saved)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize(
    ("place", "dtype", "run", "dim", "error"),
    [("cpu", torch.float64, 5, 8, 1e-12), pytest.param("cuda", torch.bfloat16, 601, 128, 8e-3, marks=pytest.mark.gpu)],
)
def test_a_ring_of_more_ranks_than_one_merge_takes(place, dtype, run, dim, error, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    torch.manual_seed(0)
    tensors = [torch.randn(2, 10 * run, heads, dim, dtype=dtype, device=place) for heads in (32, 8, 8, 32)]
    found = ring_in_threads(list(zip(*(x.chunk(10, 1) for x in tensors), strict=True)))
    # On a GPU, the kernel's one call stands in for the reference, whose backward pass would keep every score.
    inputs = [x.clone().requires_grad_() for x in tensors[:3]]
    out = tw.attention(*inputs, causal=True)
    for parts, whole in zip(
        zip(*found, strict=True), (out, *torch.autograd.grad(out, inputs, tensors[3])), strict=True
    ):
        assert (torch.cat(parts, 1) - whole).double().norm() < error * whole.double().norm()


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_each_step_of_a_causal_ring_has_the_same_work_on_every_rank(ranks):
    def scores(rank, step):
        ring = Ring(SimpleNamespace(rank=rank, size=ranks), [20] * ranks, True, None)
        return sum(10 * keys - 45 * causal for _, keys, causal in ring._visible((rank - step) % ranks))

    work = [{scores(rank, step) for rank in range(ranks)} for step in range(ranks)]
    assert work == [{210}] + [{200}] * (ranks - 1)


def test_with_no_process_group_the_ring_is_attention(where):
    q, k, v = torch.randn(3, 1, 9, 2, 16, device=where)
    assert_close(tw.nn.ring_attention(q, k, v, causal=True), tw.attention(q, k, v, causal=True))
    with pytest.raises(TypeError, match="group must be"):
        tw.nn.ring_attention(q, k, v, group=-100)


@pytest.mark.parametrize("job", [bench.Experts(8, 16, (16, 8, 4, 2)), bench.Ring(True, 32, 4, (2, 1, 8))])
def test_the_workloads_run(job, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv(*LOOPBACK.keys(), *LOOPBACK.values())
    gradients, differentiate = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *args: gradients.append(differentiate(*args)) or gradients[-1])
    for is_ours in (True, False):
        with job.call("cpu", is_ours) as call:
            call()
        assert all(x.isfinite().all() and x.any() for x in gradients[-1])
        gradients.clear()
    assert not dist.is_initialized()


def test_training_keeps_no_rows_for_routes_to_other_ranks(place):
    layer = tw.nn.MoE(16, 24, 2, 1, device=place)
    experts = torch.tensor([[-1, 1, -1, -1]] * 5, dtype=torch.int32, device=place)
    x, weights, shapes = torch.randn(5, 16, device=place), torch.rand(5, 4, device=place), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: shapes.append(saved.shape) or saved, lambda saved: saved
    ):
        y = moe_of_few_routes(x, Layer(layer.gate_up, layer.down, None, None, None, "silu", True), experts, weights, 5)
    assert (5, 48) in shapes and (20, 48) not in shapes
    assert_close(y, tw.moe(x, layer.gate_up, layer.down, experts, weights))
