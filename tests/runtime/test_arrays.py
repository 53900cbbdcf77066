import gc
import subprocess
import sys
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced


def test_importing_loads_neither_torch_nor_wgpu():
    code = "import sys; from tilewright import *; print({'torch', 'wgpu', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32])
def test_round_trip_of_views(device, dtype):
    host = np.arange(-10, 11).astype(dtype).reshape(7, 3)
    x = tw.asarray(host[::-1], device=device)
    for view, expected in ((x, host[::-1]), (x[1:4], host[::-1][1:4]), (x[-1], host[0]), (x[3:3], host[:0])):
        np.testing.assert_array_equal(tw.to_numpy(view), expected, strict=True)
    assert not tw.to_numpy(tw.zeros((7, 3), dtype, device=device)).any()


def test_array_conversions(webgpu):
    x = tw.asarray([[1.5, -2.5], [257.0, 3.0]], device=webgpu)
    assert (x.shape, x.dtype, x.device, tw.backend_of(x)) == ((2, 2), np.float32, "webgpu:0", "webgpu")
    assert np.asarray(x.astype("bfloat16").reshape(-1)).tolist() == [1.5, -2.5, 256.0, 3.0]
    assert x.astype(torch.int32).numpy().tolist() == [[1, -2], [257, 3]]
    assert float(x[1][1]) == 3.0
    assert tw.asarray(np.array([2**31 - 1]), device=webgpu).dtype == np.int32


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda x: tw.asarray([2**31], device=x.device), ValueError, "do not fit in int32"),
        (lambda x: tw.asarray(["text"], device=x.device), TypeError, "real numbers"),
        (lambda x: tw.zeros(2**33, device=x.device), tw.UnsupportedError, "limit of"),
        (lambda x: tw.zeros(1, "float64", device=x.device), tw.UnsupportedError, "no float64"),
        (lambda x: tw.zeros(1, device="vulkan:99"), tw.UnsupportedError, "vulkan:99"),
        (lambda x: tw.add(x, np.zeros(4, np.float32)), ValueError, "different devices, webgpu:0 and cpu"),
        (lambda x: tw.record(float, x[0]), ValueError, "cannot read"),
        (lambda x: x.reshape(3), ValueError, "cannot reshape"),
        (lambda x: x[::2], ValueError, "step must be 1"),
        (lambda x: x[4], IndexError, "out of range"),
        (float, TypeError, "one element"),
    ],
)
def test_mistakes(webgpu, mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake(tw.zeros(4, device=webgpu))


def test_the_environment_names_the_default_device(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "webgpu")
    assert tw.backend_of(tw.zeros(1)) == "webgpu"


def test_a_table_past_a_128_mib_binding(webgpu):
    host = np.zeros((262145, 128), np.float32)
    host[0], host[-1] = 1, 2
    with forced({"webgpu.device.binding_bytes": 128 << 20}):
        table = tw.asarray(host, device=webgpu)
        assert len(table.allocation.buffers) == 2
        ends = tw.gather_rows(table, tw.asarray([0, 262144], device=webgpu))
        np.testing.assert_array_equal(ends, host[[0, -1]])
        np.testing.assert_array_equal(table[-2:], host[-2:])


def test_buffers_are_reused_and_zeros_are_still_zero(webgpu):
    pool = get_device(webgpu).pool
    tw.asarray(np.ones(50_000, np.float32), device=webgpu)
    held = pool.held_bytes
    for _ in range(20):
        assert not tw.zeros(50_000, device=webgpu).numpy().any()
    assert pool.held_bytes == held


def test_a_replay_sees_new_inputs_and_spoils_no_later_array(device):
    x, total = tw.asarray([1.0, 2.0], device=device), tw.zeros(2, device=device)

    def step(x, total):
        tw.copy(tw.add(total, tw.add(x, x)), total)
        return tw.scaled(total, -1)

    replay = tw.record(step, x, total)
    bystanders = [tw.asarray([7.0, 7.0], device=device) for _ in range(8)]
    tw.copy(tw.asarray([10.0, 20.0], device=device), x)
    replay()
    assert tw.to_numpy(replay()).tolist() == [-42, -84]
    assert all(tw.to_numpy(each).tolist() == [7, 7] for each in bystanders)


@dataclass
class Box:
    content: object


def test_a_recording_finds_arrays_in_containers(device):
    x = tw.asarray([1.0, 2.0], device=device)
    with torch.inference_mode():
        replay = tw.record(lambda nest: Box([tw.add(*nest["pair"])]), {"pair": [x, x]})
    tw.copy(tw.asarray([5.0, 6.0], device=device), x)
    assert tw.to_numpy(replay().content[0]).tolist() == [10, 12]


def test_a_recording_refuses_what_a_replay_would_miss(device):
    x, elsewhere = tw.zeros(2, device=device), tw.zeros(2, device="webgpu" if device == "cpu" else "cpu")
    for step, cause in (
        (lambda _: tw.add(elsewhere, elsewhere), "add: this runs on .*, but the recording is of"),
        (lambda _: tw.asarray([1.0], device=device), "cannot upload"),
        (tw.to_numpy, "cannot read"),
        (lambda x: tw.record(tw.add, x, x), "cannot record"),
    ):
        with pytest.raises(ValueError, match=cause):
            tw.record(step, x)


def test_a_fault_is_raised_once_and_the_device_goes_on(kernel_device):
    table = tw.asarray(np.eye(3, dtype=np.float32), device=kernel_device)
    with pytest.raises(IndexError, match="gather_rows"):
        tw.gather_rows(table, tw.asarray([3], device=kernel_device))
        tw.synchronize(kernel_device)
    assert tw.to_numpy(tw.gather_rows(table, tw.asarray([2], device=kernel_device))).tolist() == [[0, 0, 1]]


def test_one_array_as_two_operands_or_as_source_and_destination(device):
    x = tw.asarray(np.arange(3000, dtype=np.float32), device=device)
    tw.copy(x[:-1], x[1:])
    assert tw.to_numpy(tw.add(x, x)).tolist() == [0, *range(0, 5998, 2)]


@pytest.mark.gpu
def test_running_out_of_memory_is_named_and_survived():
    with pytest.raises(tw.UnsupportedError, match="out of memory"):
        tw.zeros(1 << 40, device="cuda")
    assert tw.to_numpy(tw.zeros(2, device="cuda")).tolist() == [0, 0]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_from_a_garbage_cycle_is_used_again(is_recorded, webgpu):
    x = tw.zeros(1, device=webgpu)
    gc.collect()
    x.owner.pool.release_idle()
    before = x.owner.pool.used_bytes()
    cycle = [tw.record(lambda like: like.new_empty((777,)), x) if is_recorded else x.new_empty((777,))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert x.owner.pool.used_bytes() == before
    assert not tw.to_numpy(tw.zeros(777, device=webgpu)).any()
