"""The error for a bad index goes to the thread that caused it, and is never lost."""

import _thread
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.runtime.torch import torch_device
from tilewright.runtime.torch_faults import calling_thread


@pytest.fixture
def on_other_thread():
    with ThreadPoolExecutor(1) as thread:
        yield lambda job, *args: thread.submit(job, *args).result()


def table_and_index(device, index=99):
    return tw.asarray(np.ones((4, 8)), "float32", device=device), tw.asarray([index], "int32", device=device)


def work_without_error(device):
    table, good = table_and_index(device, 1)
    assert (tw.to_numpy(tw.scaled(tw.gather_rows(table, good), 2.0)) == 2).all()
    tw.synchronize(device)


def test_the_thread_that_caused_it_raises(kernel_device, on_other_thread):
    rows = on_other_thread(tw.gather_rows, *table_and_index(kernel_device))
    work_without_error(kernel_device)
    assert np.isnan(tw.to_numpy(rows)).all()
    with pytest.raises(IndexError, match="gather_rows"):
        on_other_thread(tw.to_numpy, rows)
    on_other_thread(work_without_error, kernel_device)


def test_a_replay_is_charged_to_the_thread_that_ran_it(kernel_device, on_other_thread):
    table, index = table_and_index(kernel_device, 1)
    replay = tw.record(tw.gather_rows, table, index)
    tw.copy(table_and_index(kernel_device)[1], index)
    rows = on_other_thread(replay)
    work_without_error(kernel_device)
    with pytest.raises(IndexError, match="gather_rows"):
        on_other_thread(tw.to_numpy, rows)


def test_it_outlives_its_thread(kernel_device):
    with ThreadPoolExecutor(1) as thread:
        rows = thread.submit(tw.gather_rows, *table_and_index(kernel_device)).result()
    with pytest.raises(IndexError, match="gather_rows"):
        tw.to_numpy(rows)
    work_without_error(kernel_device)


def test_flags_are_reused(place):
    def flags_after_a_round():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(tw.record, tw.gather_rows, table, index).result()
        gc.collect()
        return len(torch_device(table.device).faults._flags)

    table, index = torch.ones(4, 8, device=place), torch.tensor([1], device=place)
    assert flags_after_a_round() == flags_after_a_round() == flags_after_a_round()


def test_a_backward_pass_is_charged_to_its_caller(place, on_other_thread):
    """On CUDA it runs on a thread of autograd's."""
    table, good, bad = torch.ones(4, 8, device=place), *torch.tensor([[1], [99]], device=place)

    def step():
        x = torch.ones(8, device=place, requires_grad=True)
        y = x * tw.gather_rows(table, good)
        y.register_hook(lambda grad: grad * tw.gather_rows(table, bad))
        y.sum().backward()

    on_other_thread(step)
    tw.synchronize()
    with pytest.raises(IndexError, match="gather_rows"):
        on_other_thread(tw.synchronize)


def test_a_thread_that_python_did_not_start_finds_who_is_in_backward():
    found, done = [], threading.Event()

    def on_a_foreign_thread(_):
        _thread.start_new_thread(lambda: (found.append(calling_thread()), done.set()), ())
        done.wait()

    x = torch.ones(1, requires_grad=True)
    x.register_hook(on_a_foreign_thread)
    x.sum().backward()
    assert found == [threading.current_thread()]
