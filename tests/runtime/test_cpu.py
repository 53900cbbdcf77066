"""What the CPU's kernels stand on: the compiler, its cache, the threads and recordings."""

import multiprocessing
import os
import platform
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.ops.elementwise import copy, take_columns
from tilewright.ops.linear.cpu import gemv, inputs
from tilewright.runtime.cpu import device, pool
from tilewright.runtime.cpu.kernel import _sources_digest, kernel
from tilewright.runtime.cpu.recording import record_launches
from tilewright.runtime.cpu.targets import usable_targets
from tilewright.spec import FP8, NUMPY_DTYPES

X = np.random.default_rng(0).standard_normal((300, 1000), np.float32)
TARGETS = sorted({usable_targets()[0], "portable"})


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_numba_is_imported_only_to_compile(tmp_path):
    code = """import sys, numpy as np, tilewright as tw
tw.devices(), tw.load, tw.Field
print("llvmlite" in sys.modules, tw.rms_norm(np.full(4, 3, "float32"), eps=0)[0], "numba" in sys.modules)"""
    assert python(code, XDG_CACHE_HOME=str(tmp_path)) == ["False", "1.0", "True"]
    assert python(code, XDG_CACHE_HOME=str(tmp_path)) == ["False", "1.0", "False"]
    for entry in (tmp_path / "tilewright" / "cpu").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert python(code, XDG_CACHE_HOME=str(tmp_path)) == ["False", "1.0", "True"]


@kernel
def _convert(first, last, scratch, src, dst):
    for index in range(first, last):
        dst[index] = src[index]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", FP8])
def test_narrow_floats_convert_as_numpy_does(dtype, target, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_TARGET", target)
    kind = NUMPY_DTYPES[dtype]
    every = np.arange(256**kind.itemsize, dtype=f"u{kind.itemsize}").view(kind)
    wide = np.empty(every.shape, np.float32)
    _convert(len(every), every, wide, cost=1)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide, every.astype(np.float32))
        ties = wide[:-1] / 2 + wide[1:] / 2
        values = np.concatenate([wide, wide * 2, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        narrow = np.empty(values.shape, kind)
        _convert(len(values), values, narrow, cost=1)
        np.testing.assert_array_equal(narrow.astype(np.float32), values.astype(kind).astype(np.float32))


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_TARGET", "avx2" if "neon" in usable_targets() else "neon")
    with pytest.raises(tw.UnsupportedError, match=r"but this processor runs .*portable"):
        tw.rms_norm(X)


def test_float64_keeps_its_digits():
    x = X.astype(np.float64) + 1e-12
    np.testing.assert_array_equal(tw.rms_norm(x), tw.reference.rms_norm(x))


@kernel
def _count(first, last, scratch, counts):
    for task in range(first, last):
        counts[task] += 1


@pytest.mark.parametrize("threads", [1, 7])
def test_each_task_runs_once(threads, monkeypatch):
    own = pool.Pool(threads)
    monkeypatch.setattr(pool, "pool", lambda: own)
    counts = np.zeros(500, np.int32)
    replay = record_launches(lambda: [_count(tasks, counts, cost=1 << 20) for tasks in range(501)])
    for _ in range(19):
        replay()
    np.testing.assert_array_equal(counts, 20 * np.arange(500, 0, -1))


def test_threads_follow_the_cores_that_may_be_used(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3}, raising=False)
    assert pool.thread_count() == 1
    monkeypatch.setenv("TILEWRIGHT_THREADS", "5")
    assert pool.thread_count() == 5
    monkeypatch.setenv("TILEWRIGHT_THREADS", "0")
    with pytest.raises(ValueError, match="TILEWRIGHT_THREADS must be"):
        pool.thread_count()


def test_free_memory_is_within_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_CGROUP", tmp_path)
    for name, text in {"max": "9000\n", "current": "8000\n", "stat": "anon 5\nactive_file 20\ninactive_file 3"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert device.CPUDevice().free_bytes() == 1023
    (tmp_path / "memory.max").write_text("max\n")
    assert device.CPUDevice().free_bytes() > 10**7


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_that_was_freed_counts_as_free():
    code = """import numpy as np, psutil
from tilewright.runtime.cpu.device import CPUDevice
last = [np.ones(100_000, "uint8") for _ in range(1000)][-1]
before = psutil.Process().memory_info().rss
CPUDevice().free_bytes()
print(before - psutil.Process().memory_info().rss)"""
    assert int(python(code)[0]) > 80e6


def test_callers_on_several_threads_get_their_own_results():
    expected = [tw.rms_norm(X + shift) for shift in range(4)] * 10
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(lambda at: tw.rms_norm(X + at % 4), range(40))), expected)


@kernel
def _wait_for(first, last, scratch, flags):
    pool._write(flags, 0, 1)
    while not pool._read(flags, 1):
        pass


def test_python_runs_while_a_kernel_does():
    """Were the GIL held, this would never end."""
    flags = np.zeros(2, np.int64)
    thread = threading.Thread(target=_wait_for, args=(1, flags), kwargs={"cost": 1})
    thread.start()
    while thread.is_alive() and not flags[0]:
        thread.join(0.01)
    assert thread.is_alive()
    flags[1] = 1
    thread.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own():
    expected = tw.rms_norm(X)
    with pool.pool()._one_at_a_time, multiprocessing.get_context("fork").Pool(1) as child:
        np.testing.assert_array_equal(child.apply_async(tw.rms_norm, (X,)).get(60), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_compile_can_run_kernels():
    code = """import os, signal, threading, time, numpy as np, tilewright as tw
from tilewright.runtime.cpu import kernel
load, is_loading = kernel._load, threading.Event()
kernel._load = lambda *arguments: (is_loading.set(), time.sleep(0.1), load(*arguments))[-1]
threading.Thread(target=tw.rms_norm, args=(np.ones(4, "float32"),)).start()
is_loading.wait()
if not os.fork():
    signal.alarm(60)
    print(tw.scaled(np.ones(4, "float32"), 2)[0], flush=True)
    os._exit(0)
os.wait()"""
    assert python(code) == ["2.0"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_ends_the_wait_for_a_compile_and_not_the_compile():
    code = """import signal, threading, numpy as np, tilewright as tw
from tilewright.runtime.cpu import kernel
signal.signal(signal.SIGINT, signal.default_int_handler)
load, interrupted, loads = kernel._load, threading.Event(), []
def load_under_fire(code, symbol):
    if not loads:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(60)
    loads.append(symbol)
    return load(code, symbol)
kernel._load, x = load_under_fire, np.ones(4, "float32")
try:
    tw.scaled(x, 2)
except KeyboardInterrupt:
    interrupted.set()
print(tw.scaled(x, 2)[0], interrupted.is_set(), len(loads) == len(set(loads)))"""
    assert python(code) == ["2.0", "True", "True"]


def test_an_op_may_be_called_as_a_launch_ends(monkeypatch):
    """That is where a signal's handler runs. The launch keeps its fault."""
    own, results = pool.pool(), []
    serve, expected = own._serve, tw.scaled(X, 2)

    def serve_and_handle(arguments, thread, *rest):
        code = serve(arguments, thread, *rest)
        if code and thread == 0:
            assert own._one_at_a_time.acquire(blocking=False)
            own._one_at_a_time.release()
            results.append(tw.scaled(X, 2))
        return code

    monkeypatch.setattr(own, "_serve", serve_and_handle)
    with pytest.raises(IndexError, match="column"):
        take_columns(X, np.full(1000, 1000, np.int32))
    np.testing.assert_array_equal(results, [expected])


def test_kernels_run_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(pool, "_pools", {None: pool.Pool(2)})
    counts = np.zeros(9, np.int64)
    _count(9, counts, cost=1 << 20)
    assert counts.tolist() == [1] * 9


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_read_and_written_as_any_array():
    x, dst, idx = np.asmatrix(X), np.asmatrix(np.zeros_like(X, order="F")), np.arange(3)
    np.testing.assert_array_equal(tw.add(x, tw.scaled(x, 2)), 3 * X)
    np.testing.assert_array_equal(tw.gather_rows(copy(x, dst), idx), X[:3])


def test_a_numpy_scalar_is_copied():
    assert copy(np.float32(3), np.zeros((), np.float16)) == 3


def test_a_huge_row_leaves_no_scratch_behind():
    assert tw.rms_norm(np.full(5 << 20, 2, np.float32), eps=0)[-1] == 1
    assert len(pool.pool()._scratch) < (20 << 20) * pool.pool().threads


def test_a_change_to_an_imported_table_is_a_change_to_the_kernel(tmp_path, monkeypatch):
    before = _sources_digest.__wrapped__(gemv.__name__)
    (changed := tmp_path / "inputs.py").write_text(Path(inputs.__file__).read_text() + "SUMS = {}")
    monkeypatch.setattr(inputs, "__file__", str(changed))
    assert _sources_digest.__wrapped__(gemv.__name__) != before


def test_another_byte_order_is_refused():
    with pytest.raises(TypeError, match="byte order"):
        _count(4, np.zeros(4, np.dtype(np.int32).newbyteorder()), cost=1)


def test_a_replay_sees_new_values_through_any_layout_and_raises_faults():
    x, out, order = X.copy(), np.zeros((300, 1000), np.float32).T, np.arange(300, dtype=np.int32)[::-1].copy()
    replay = record_launches(lambda: copy(take_columns(tw.rms_norm(x.T), order), out))
    x += 1
    np.testing.assert_array_equal(replay(), tw.rms_norm(x.T)[:, ::-1])
    order[7] = 300
    with pytest.raises(IndexError, match="column"):
        replay()


def test_a_recording_reuses_the_memory_of_arrays_that_die():
    def step():
        x = X
        for _ in range(30):
            x = tw.rms_norm(x, scale=0.5)
        return x

    expected = step()
    tracemalloc.start()
    replay = record_launches(step)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3 * X.nbytes
    np.testing.assert_array_equal(replay(), expected)
