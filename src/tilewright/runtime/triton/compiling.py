"""Compiles the kernels that some work will need side by side, where its launches would compile them one by one.

The work is rehearsed: its launches are noted, and never reach the GPU. Triton's compiler holds the GIL, so forked
processes compile them, which have nothing to import and touch no GPU. They only fill Triton's cache on disk. A kernel
that they fail on is compiled by its first launch, which raises the error.
"""

import contextlib
import copy
import gc
import hashlib
import os
import signal
import stat
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil
import torch
import triton
from triton.runtime.cache import get_cache_manager

from tilewright.runtime.device import Progress
from tilewright.runtime.fast_path import private
from tilewright.runtime.once import once
from tilewright.runtime.triton.launch import intercepted, new_variant, options_for, triton_lock

_MOST_WORKERS, _BYTES_PER_WORKER = 16, 1 << 30
# A job is named by one byte in a pipe.
_MOST_JOBS = 256
# A fork may inherit a lock that another thread held. With no kernel done for so long, the workers are given up.
_PATIENCE_SECONDS = 60
_MARK = "compiled-ahead"
# Triton's start gives up the GIL a thousand times, and by default would wait 5 ms to get it back.
_SWITCH_SECONDS = 0.0001


class _Job(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    constants: dict[str, Any]
    # Where Triton's cache notes that it has this variant.
    marks: Any


@contextlib.contextmanager
def compiling(work: Callable[[], object], progress: Progress | None) -> Iterator[None]:
    jobs = _rehearsed(work)[:_MOST_JOBS] if private.ENABLED and hasattr(os, "fork") else []
    if (count := len(jobs) > 1 and min(len(jobs), _most_workers())) < 2:
        yield
        return
    total, workers = len(jobs), list[int]()
    (todo, feed), (finished, report) = os.pipe(), os.pipe()
    try:
        try:
            with os.fdopen(feed, "wb") as pipe:
                pipe.write(bytes(range(total)))
            with triton_lock, warnings.catch_warnings():
                detach = private.detach_from_gpu()
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                # Where the system has no room for more processes, fewer do the work.
                with contextlib.suppress(OSError):
                    for _ in range(count):
                        workers.append(os.fork() or _work(jobs, detach, todo, report))
        finally:
            os.close(report)
        yield
        done = 0
        while done < total and connection.wait([finished], _PATIENCE_SECONDS):
            if not (news := os.read(finished, total)):
                break
            done += len(news)
            if progress:
                progress(done, total)
    finally:
        for worker in workers:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(worker, signal.SIGKILL)
                os.waitpid(worker, 0)
        os.close(todo)
        os.close(finished)


def _rehearsed(work: Callable[[], object]) -> list[_Job]:
    """The variants that neither this process nor the cache on disk has, with the slowest to compile first."""
    launches: dict[tuple[object, ...], tuple[Any, tuple[Any, ...], dict[str, Any]]] = {}

    def note(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        if (key := new_variant(kernel, args, constants)) is not None and key not in launches:
            launches[key] = kernel, _stand_in(args), constants

    with ThreadPoolExecutor(1) as thread, intercepted(note):
        started = thread.submit(_start_triton)
        work()
    started.result()
    jobs = []
    for (_, _, *variant), (kernel, args, constants) in launches.items():
        name = triton.__version__, triton.runtime.driver.active.get_current_target(), kernel.cache_key, variant
        marks = get_cache_manager(hashlib.sha256(repr(name).encode()).hexdigest())
        if not marks.get_file(_MARK):
            jobs.append(_Job(kernel, args, constants, marks))
    # The more arguments and settings a kernel has, the more code it tends to have.
    return sorted(jobs, key=lambda job: (len(job.args), len(repr(job.constants))), reverse=True)


@once
def _start_triton() -> None:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
    try:
        with triton_lock:
            private.start_triton()
    finally:
        sys.setswitchinterval(interval)


def _stand_in(arg: Any) -> Any:
    """Compiles as `arg` does, and holds none of the device's memory."""
    if isinstance(arg, torch.Tensor):
        return torch.empty(32, dtype=arg.dtype, device="cpu")[arg.data_ptr() % 16 // arg.element_size() :]
    if type(arg).__name__ == "TensorDescriptor":
        arg = copy.copy(arg)
        arg.base = _stand_in(arg.base)
    return tuple(map(_stand_in, arg)) if type(arg) is tuple else arg


def _most_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_WORKERS, int(psutil.virtual_memory().available) // _BYTES_PER_WORKER)


def _work(jobs: list[_Job], detach: Callable[[], None], todo: int, report: int) -> NoReturn:
    try:
        # The collector might destroy one of the parent's CUDA objects.
        gc.disable()
        _drop_sockets()
        detach()
        while taken := os.read(todo, 1):
            kernel, args, constants, marks = jobs[taken[0]]
            with contextlib.suppress(Exception):
                private.build_launcher(kernel.warmup(*args, grid=(1,), **options_for(kernel, args, constants)))
                marks.put("", _MARK, binary=False)
            os.write(report, taken)
    finally:
        os._exit(0)


def _drop_sockets() -> None:
    """A connection that the parent closes stays open while a fork holds it."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in (int(each.name) for each in Path("/dev/fd").glob("*")):
        # The number stays taken, since an object of the parent's may still write to it. The listing's own is gone.
        with contextlib.suppress(OSError):
            if number > 2 and stat.S_ISSOCK(os.fstat(number).st_mode):
                os.dup2(null, number, inheritable=False)
