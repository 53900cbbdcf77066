"""The threads that run kernels, without the GIL.

The caller leads: it opens each launch of a program in turn, and every thread takes runs of its tasks until none is
left. A launch ends when its tasks do, so nobody waits for a thread that the system has put aside, unless it holds one.
"""

import contextlib
import ctypes
import math
import os
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
from llvmlite import ir

from tilewright.runtime.cpu.kernel import kernel, subroutine
from tilewright.runtime.cpu.recording import Program, aligned_bytes
from tilewright.runtime.cpu.simd import Number, Value, View, builder, call, full, simd, target
from tilewright.runtime.faults import fault_error
from tilewright.spec import ceil_div

# The words that threads share. Tasks are numbered on from launch to launch. Those written often have their own lines.
_TAKEN, _END, _START, _GRAIN, _LAUNCH, _DONE = 0, 1, 2, 3, 4, 16
_RUNNING, _FAULT, _THREADS, _SCRATCH, _SCRATCH_BYTES, _YIELD, _WORDS = 32, 33, 34, 35, 36, 37, 48
# In spins of about 20 ns: when a waiting thread offers its core to others, and when an idle one goes to sleep.
_WORKER_YIELDS, _LEADER_YIELDS, _SLEEPS = 1 << 9, 1 << 12, 1 << 16
# In bytes a thread. It holds a panel of the widest model's weights.
_MOST_KEPT_SCRATCH = 16 << 20
_PAGE = 4096
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_Arguments = ctypes.c_int64 * 4
_INT64 = ir.IntType(64)


def thread_count() -> int:
    """$TILEWRIGHT_THREADS, or else the cores that this process may use."""
    if text := os.environ.get("TILEWRIGHT_THREADS"):
        if not (text.isdecimal() and 1 <= int(text) <= 1024):
            raise ValueError(f"TILEWRIGHT_THREADS must be a whole number from 1 to 1024, got {text!r}")
        return int(text)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A core's second hardware thread helps only while there are too few to fill the memory bus.
    count = min(allowed, max(psutil.cpu_count(logical=False) or allowed, 4))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def _word(shared: View, index: int) -> ir.Value:
    return builder().bitcast(shared.address(index), _INT64.as_pointer())


@simd
def _read(shared: View, index: int) -> Value:
    return Value(builder().load_atomic(_word(shared, index), "acquire", 8))


@simd
def _write(shared: View, index: int, value: Number) -> None:
    builder().store_atomic(full(value, "int64").llvm, _word(shared, index), "release", 8)


@simd
def _add(shared: View, index: int, value: Value) -> None:
    builder().atomic_rmw("add", _word(shared, index), value.llvm, "acq_rel")


@simd
def _exchange(shared: View, index: int, old: Value, new: Value) -> Value:
    result = builder().cmpxchg(_word(shared, index), old.llvm, new.llvm, "acq_rel", "acquire")
    return Value(builder().extract_value(result, 1))


@simd
def _address(view: View, index: Value) -> Value:
    return Value(builder().ptrtoint(view.address(index), _INT64))


def _call_at(address: Value, *arguments: Number) -> Value:
    function = builder().inttoptr(address.llvm, ir.FunctionType(_INT64, [_INT64] * len(arguments)).as_pointer())
    return Value(builder().call(function, [full(each, "int64").llvm for each in arguments]))


@simd
def _run(shared: View, launch: Value, first: Number, last: Number, thread: Number) -> None:
    words = View(builder().inttoptr(launch.llvm, shared.data.type), "int64", (1,))
    code = _call_at(words[0], launch + 32, first, last, shared[_SCRATCH] + shared[_SCRATCH_BYTES] * thread)
    with builder().if_then((code != 0).llvm):
        _write(shared, _FAULT, code)


@simd
def _spin(shared: View, spins: Value, yields: int) -> None:
    if target().architecture == "x86_64":
        call("llvm.x86.sse2.pause", ir.VoidType())
    with builder().if_then((spins % yields == 0).llvm):
        _call_at(shared[_YIELD])


@subroutine
def _take_and_run(shared: View, thread: int) -> bool:
    """False if there was no task left."""
    taken, end = _read(shared, _TAKEN), _read(shared, _END)
    if taken >= end:
        return False
    # Long runs first, which stream well, and short ones last, so that all threads end together.
    count, grain = (end - taken) // (2 * shared[_THREADS]), _read(shared, _GRAIN)
    count = grain if count < grain else count
    count = end - taken if end - taken < count else count
    if _exchange(shared, _TAKEN, taken, taken + count):
        # The launch cannot end before these tasks do, so it is still theirs.
        _run(shared, shared[_LAUNCH], taken - shared[_START], taken - shared[_START] + count, thread)
        _add(shared, _DONE, count)
    return True


@kernel
def _serve(thread: int, scratch_bytes: int, scratch: View, shared: View, program: View) -> int:
    """Thread 0 leads `program`, and returns its fault. The others help until they have been idle for a while."""
    at = spins = 0
    if thread == 0:
        shared[_FAULT], shared[_SCRATCH], shared[_SCRATCH_BYTES] = 0, _address(scratch, at), scratch_bytes
    while thread > 0 and (spins < _SLEEPS or _read(shared, _RUNNING)):
        spins += 1
        if _take_and_run(shared, thread):
            spins = 0
        else:
            _spin(shared, spins, _WORKER_YIELDS)
    while at < len(program) and not shared[_FAULT]:
        tasks, grain, launch = program[at + 1], program[at + 2], _address(program, at)
        at += 4 + program[at + 3]
        if tasks <= grain or shared[_THREADS] == 1:
            _run(shared, launch, 0, tasks, 0)
            continue
        end = shared[_END] + tasks
        shared[_START], shared[_LAUNCH] = shared[_END], launch
        _write(shared, _GRAIN, grain)
        _write(shared, _END, end)
        while _take_and_run(shared, 0):
            spins = 0
        while _read(shared, _DONE) < end:
            spins += 1
            _spin(shared, spins, _LEADER_YIELDS)
    return shared[_FAULT]


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        vector = np.dtype(np.int64), 1
        self._serve = _Entry(_serve.address(vector, vector))
        self._shared = aligned_bytes(8 * _WORDS, _PAGE).view(np.int64)
        self._shared[:] = 0
        give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
        self._shared[[_THREADS, _YIELD]] = threads, ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self._address, self._unstarted = self._shared.ctypes.data, list(range(1, threads))
        # A signal's handler may call an op. It runs before or after the native call, and never inside it.
        self._one_at_a_time, self._sleeping = threading.RLock(), threading.RLock()
        self._wanted = threading.Condition(self._sleeping)
        self._scratch = aligned_bytes(_PAGE * threads, _PAGE)

    def run(self, program: Program) -> None:
        with self._one_at_a_time:
            scratch = self._scratch_for(4 * program.scratch)
            arguments = _Arguments(self._address, _WORDS, program.words.ctypes.data, len(program.words))
            try:
                if program.is_parallel:
                    self._shared[_RUNNING] = 1
                    self._wake()
                code = self._serve(arguments, 0, len(scratch) // self.threads, scratch.ctypes.data)
            finally:
                self._shared[_RUNNING] = 0
        if code:
            raise fault_error(code)

    def _wake(self) -> None:
        while self._unstarted:
            thread = self._unstarted.pop()
            # Python 3.12 starts no thread while it exits. The leader takes whatever tasks are left.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._help, args=[thread], name=f"tilewright-cpu-{thread}", daemon=True).start()
        # Not by the condition's own `with`, which Ctrl-C can leave locked.
        with self._sleeping:
            self._wanted.notify_all()

    def _scratch_for(self, size: int) -> np.ndarray:
        """At least `size` bytes for each thread."""
        if size * self.threads <= len(self._scratch):
            return self._scratch
        scratch = aligned_bytes(_PAGE * ceil_div(size, _PAGE) * self.threads, _PAGE)
        if size <= _MOST_KEPT_SCRATCH:
            self._scratch = scratch
        return scratch

    def _help(self, thread: int) -> None:
        while True:
            with self._sleeping:
                if not self._shared[_RUNNING]:
                    self._wanted.wait()
            self._serve(_Arguments(self._address, _WORDS, 0, 0), thread, 0, None)


_pools: dict[None, Pool] = {}


def pool() -> Pool:
    # Of those that racing first calls make, only one is used, and so starts threads.
    return _pools.get(None) or _pools.setdefault(None, Pool(thread_count()))


if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pools.clear)
