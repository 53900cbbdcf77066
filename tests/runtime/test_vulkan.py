import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import registry
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.runtime.vulkan import adapters
from tilewright.runtime.vulkan.launch import Operand, launch


def test_it_is_listed_but_never_the_default(vulkan, monkeypatch):
    assert get_device(vulkan).info in tw.devices()
    monkeypatch.setattr(registry, "_cuda_devices", list)
    monkeypatch.setattr(registry, "_webgpu_adapters", list)
    assert get_device().info.name == "cpu"


def test_without_slangpy_it_is_not_listed_and_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "slangpy", None)
    assert "vulkan" not in {info.backend for info in tw.devices()}
    with pytest.raises(tw.UnsupportedError, match=r"tilewright\[vulkan\]"):
        tw.zeros(1, device="vulkan")


def test_an_adapter_without_cooperative_matrices_is_refused_by_name(monkeypatch):
    plain = adapters.adapters()[0]._replace(name="Old Card 900", tiles=())
    monkeypatch.setattr(adapters, "adapters", lambda: [plain])
    assert "vulkan" not in {info.backend for info in tw.devices()}
    with pytest.raises(tw.UnsupportedError, match="Old Card 900 has no float16 cooperative matrices"):
        tw.zeros(1, device="vulkan")


def test_the_loader_and_slangpy_describe_the_same_adapter(vulkan):
    adapter, gpu = adapters.adapters()[0], get_device(vulkan).gpu
    assert adapter.name == gpu.info.adapter_name
    assert gpu.info.limits.min_wave_size <= adapter.lanes <= gpu.info.limits.max_wave_size
    assert adapter.shared_bytes >= 16 << 10 and adapter.shared_bytes % 1024 == 0
    assert adapter.largest_buffer >= 1 << 30


def test_it_needs_neither_torch_nor_a_cache_and_exits_quietly_with_work_pending(vulkan, tmp_path):
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import tilewright as tw
        x = tw.asarray([1.0, 2.0], device="vulkan")
        replay = tw.record(tw.add, x, x)
        print(replay().numpy())
        for _ in range(50):
            replay()
    """
    (tmp_path / "tilewright").write_text("a file, where the cache would be")
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[2. 4.]\n", "")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32])
def test_round_trip_of_views(vulkan, dtype):
    host = np.arange(-10, 11).astype(dtype).reshape(7, 3)[::-1]
    x = tw.asarray(host, device=vulkan)
    read = [tw.to_numpy(view) for view in (x, x[1:4], x[-1], x[3:3], x[1][1])]
    for actual, expected in zip(read, (host, host[1:4], host[-1], host[:0], host[1, 1]), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_an_array_that_moves_in_several_pieces(vulkan):
    host = np.arange(9_000_001, dtype=np.int32)
    host.flags.writeable = False
    np.testing.assert_array_equal(tw.asarray(host, device=vulkan)[3:], host[3:])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_is_to_nearest_even_and_keeps_special_values(vulkan, dtype):
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8]
    host = np.float32([*ties, 1.0009, 65519, 65520, 1e-7, -3e-6, -0.0, np.inf, -np.inf, np.nan])
    with np.errstate(over="ignore"):
        expected = host.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(tw.asarray(host, device=vulkan).astype(dtype).astype("float32"), expected)


def test_a_replay_sees_new_inputs_in_order_and_spoils_no_later_array(vulkan):
    x, total = tw.asarray([1.0, 2.0], device=vulkan), tw.zeros(2, device=vulkan)
    replay = tw.record(lambda x: tw.copy(tw.add(total, tw.add(tw.scaled(x, 3), tw.scaled(x, -1))), total), x)
    bystanders = [tw.asarray([7.0, 7.0], device=vulkan) for _ in range(8)]
    tw.copy(tw.asarray([10.0, 20.0], device=vulkan), x)
    for _ in range(99):
        replay()
    assert replay().numpy().tolist() == [2002, 4004]
    assert all(each.numpy().tolist() == [7, 7] for each in bystanders)


def test_a_buffer_outlives_the_work_that_uses_it(vulkan):
    total = tw.scaled(tw.asarray(np.ones(1 << 20, np.float32), device=vulkan), 2)
    total.owner.pool.release_idle()
    assert (total.numpy() == 2).all()


def test_threads_share_the_device(vulkan):
    def count(step):
        total, one = tw.zeros(2, device=vulkan), tw.asarray([step, step], "float32", device=vulkan)
        for turn in range(1, 41):
            total = tw.add(total, one)
            assert turn % 8 or total.numpy().tolist() == [turn * step] * 2
        return float(total[0])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [0, 40, 80, 120]


def test_limits_are_named_and_the_device_goes_on(vulkan, monkeypatch):
    device = get_device(vulkan)
    with pytest.raises(tw.UnsupportedError, match="Vulkan's limit of"):
        tw.zeros(2**33, device=vulkan)
    with pytest.raises(tw.UnsupportedError, match="Vulkan has no float64"):
        tw.zeros(1, "float64", device=vulkan)
    with pytest.raises(tw.UnsupportedError, match="'webgpu' has the other ops"):
        tw.rms_norm(tw.zeros(2, device=vulkan))
    monkeypatch.setattr(device, "_adapter", device._adapter._replace(largest_buffer=1 << 20))
    with pytest.raises(tw.UnsupportedError, match=r"4\.0 MB is past the limit of vulkan:0, 1\.0 MB"):
        tw.zeros(1_000_000, device=vulkan)
    assert tw.zeros(2, device=vulkan).numpy().tolist() == [0, 0]


def test_running_out_of_memory_is_named_and_survived(vulkan, monkeypatch):
    device = get_device(vulkan)
    create = device.pool._create_buffer
    # The driver itself refuses a petabyte.
    monkeypatch.setattr(device.pool, "_create_buffer", lambda size: create(1 << 50 if size > 1 << 28 else size))
    with pytest.raises(tw.UnsupportedError, match="vulkan:0 is out of memory"):
        tw.zeros(100_000_000, device=vulkan)
    assert tw.zeros(2, device=vulkan).numpy().tolist() == [0, 0]


@pytest.mark.parametrize("lacking", [{}, {"float_atomics": False, "push_bytes": 0, "grid_limit": 2}])
def test_atomics_and_reductions_with_and_without_optional_features(vulkan, tmp_path, lacking):
    shader = tmp_path / "sums.slang"
    shader.write_text("""#include "reduce.slang"
        void run(uint group, uint thread) {
            let value = x_load(group * THREADS + thread);
            sums_add(0, workgroup_sum(value, thread) * params.weight);
            sums_add(1, workgroup_max(value, thread));
            counts_add(0, 1);
            counts_raise(1, uint(value));
        }""")
    x = tw.asarray(np.arange(80), "float16", device=vulkan)
    sums, counts = tw.zeros(2, device=vulkan), tw.zeros(2, "int32", device=vulkan)
    with forced({f"vulkan.device.{name}": value for name, value in lacking.items()}):
        writes = {"sums": Operand(sums, atomic=True), "counts": Operand(counts, atomic=True)}
        launch(shader, 5, reads={"x": x}, writes=writes, constants={"THREADS": 16}, params={"weight": 1 / 16})
    assert sums.numpy().tolist() == [sum(range(80)), 16 * sum(range(15, 80, 16))]
    assert counts.numpy().tolist() == [80, 79]


def test_another_subgroup_size_than_the_reported_one_raises(vulkan, tmp_path):
    shader = tmp_path / "guarded.slang"
    shader.write_text("""#include "matrices.slang"
        void run(uint group, uint thread) { if (prepare_matrices(thread)) y_store(0, 1.0); }""")
    y = tw.zeros(1, device=vulkan)
    lanes = y.owner.traits().lanes
    with forced({"vulkan.device.lanes": 2 * lanes}):
        launch(shader, 1, reads={}, writes={"y": y}, constants={"THREADS": 2 * lanes, "STAGE_UNITS": 1})
    with pytest.raises(tw.UnsupportedError, match=f"subgroups of {lanes} lanes"):
        tw.synchronize(vulkan)
    assert float(y) == 0
