"""Two threads, each with a job of its own, get what they would get alone."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from checkpoints import TOKENS
from tiny_field import TINY, batch

import tilewright as tw
from tilewright.runtime import torch as torch_devices
from tilewright.runtime.registry import get_device
from tilewright.runtime.triton.launch import launch


def together(job, count=2):
    """`job(0)`, `job(1)` and so on, started at once, with threads that take very short turns."""
    barrier, interval = threading.Barrier(count), sys.getswitchinterval()

    def run(index):
        barrier.wait()
        return job(index)

    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(run, range(count)))
    finally:
        sys.setswitchinterval(interval)


def test_each_runs_a_model(tiny_llama, device):
    is_gpu = get_device(device).info.is_gpu

    def talk(index):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" and index else nullcontext():
            model = tw.load(tiny_llama, device=device)
            replies = [model.generate(TOKENS[index : index + 3], max_tokens=2, ignore_eos=True)]
            # Each new sampling is a new recording, which the other thread's work must not disturb.
            for turn in range(12 if is_gpu else 0):
                options = {"max_tokens": 20, "temperature": 1 + turn / 10, "seed": index}
                replies.append(model.generate([{"role": "user", "content": "Why?" * turn}], **options))
                replies += model.generate_batch([[*TOKENS[:turn], index]] * 3, **options)
                tw.synchronize(device)
            return replies

    at_once = together(talk)
    assert at_once == [talk(0), talk(1)] and at_once[0] != at_once[1]


@pytest.mark.gpu
def test_both_share_a_model_from_streams_of_their_own(tiny_llama):
    model = tw.load(tiny_llama, device="cuda")
    tw.synchronize()

    def talk(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [model.generate(TOKENS[index : turn + 2], max_tokens=9, stop="e").tokens for turn in range(15)]

    assert together(talk) == [talk(0), talk(1)]


def test_each_trains_a_field(field_device):
    steps = 30 if get_device(field_device).info.is_gpu else 2 if field_device == "interpreter" else 4

    def train(index):
        field = tw.Field(2, 3, TINY, device=field_device, seed=index)
        return [float(field.step(*batch(37 + step // 4 * 4, index))) for step in range(steps)]

    np.testing.assert_allclose(together(train), [train(0), train(1)], rtol=2e-2 if steps > 4 else 1e-4)


def test_a_device_is_opened_once(monkeypatch):
    """With two, arrays of one place would be on different devices, and one device would miss the other's faults."""
    start = torch_devices.TorchDevice.__init__

    def start_slowly(self, place):
        time.sleep(0.02)
        start(self, place)

    monkeypatch.setattr(torch_devices.TorchDevice, "__init__", start_slowly)
    first, second = together(lambda _: torch_devices.torch_device(torch.device("meta", 7)))
    assert first is second


def test_they_enter_triton_one_at_a_time(place):
    """Its interpreter has globals, and on a GPU it loads every kernel's launcher into one module."""
    events = []

    class Kernel:
        def __getitem__(self, _):
            return self.run

        def run(self, *_, **__):
            events.append("in")
            time.sleep(0.05)
            events.append("out")

    x = torch.zeros(1, device=place)
    together(lambda _: launch(Kernel(), 1, x))
    assert events == ["in", "out"] * 2


@pytest.mark.gpu
def test_one_waits_for_the_device_while_another_records():
    x, is_capturing = tw.asarray([1.0], device="cuda"), threading.Event()

    def step(x):
        if torch.cuda.is_current_stream_capturing():
            is_capturing.set()
            time.sleep(0.2)
        return tw.add(x, x)

    def job(index):
        return tw.record(step, x)().tolist() if index else is_capturing.wait(60) and tw.synchronize("cuda")

    assert together(job) == [None, [2]]


@pytest.mark.gpu
def test_a_recording_keeps_its_workspace_when_another_is_dropped():
    # So narrow a GEMM uses split-K, in cuBLAS's workspace.
    x = torch.ones(64, 1 << 16, device="cuda", dtype=torch.bfloat16)
    first, second = (tw.record(lambda x: x @ x.T, x) for _ in range(2))
    del first
    torch.cuda.empty_cache()
    assert (second() == 1 << 16).all()
