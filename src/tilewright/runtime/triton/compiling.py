"""Compiles the kernels that some work will need side by side, where its launches would compile them one by one.

The work is rehearsed: its launches go to a pool of threads, and not to the GPU. Most of a compile holds no GIL.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import torch

from tilewright.runtime.device import Progress, Rehearse
from tilewright.runtime.fast_path import private
from tilewright.runtime.triton.launch import intercepted, new_variant, options_for, triton_lock

# More would only queue for the GIL, and each takes a few hundred megabytes.
_THREADS = min(os.cpu_count() or 1, 12)


@contextmanager
def compiling(progress: Progress | None) -> Iterator[Rehearse]:
    pool, jobs = ThreadPoolExecutor(_THREADS), dict[object, Future[Any]]()

    def submit(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        if (key := new_variant(kernel, args, constants)) is not None and key not in jobs:
            if not jobs:
                private.start_triton()
            jobs[key] = pool.submit(_compile, kernel, args, constants)

    def rehearse(work: Callable[[], object]) -> None:
        with intercepted(submit):
            work()

    try:
        yield rehearse
        pending = set(jobs.values())
        while pending:
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            # The lock keeps launches out while launchers are built, which only spoils the copies that are dropped here.
            with triton_lock, ThreadPoolExecutor(_THREADS) as builders:
                list(builders.map(private.build_launcher, [job.result() for job in done]))
            if progress:
                progress(len(jobs) - len(pending), len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    with torch.cuda.device(args[0].device):
        return kernel.warmup(*args, grid=(1,), **options_for(kernel, args, constants))
