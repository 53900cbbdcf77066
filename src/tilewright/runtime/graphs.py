"""Captures CUDA graphs while other threads go on using the GPU."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tilewright.errors import is_out_of_memory
from tilewright.runtime.device import Outputs
from tilewright.runtime.once import once

# torch allows one capture at a time in a process. To wait for a whole device, or to empty the cache, would abort it.
capturing = threading.RLock()


def capture(step: Callable[[], Outputs], place: torch.device) -> tuple[torch.cuda.CUDAGraph, Outputs]:
    """Launches nothing. The kernels must have been compiled."""
    with capturing, _without_collection():
        stream, word = _capture_stream(place)
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would not put the thread's own stream back after an aborted capture.
        with torch.cuda.stream(stream):
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    return graph, _launch(step, word)
            finally:
                _forget_workspace(word)


def _launch(step: Callable[[], Outputs], word: torch.Tensor) -> Outputs:
    try:
        return step()
    except Exception as error:
        if is_out_of_memory(error):
            # It may have launched nothing yet, and torch would warn of an empty graph.
            word.zero_()
        raise


@once
def _capture_stream(place: torch.device) -> tuple[torch.cuda.Stream, torch.Tensor]:
    """With a word of memory to write."""
    with torch.inference_mode(False):
        return torch.cuda.Stream(place), torch.empty(1, device=place)


def _forget_workspace(word: torch.Tensor) -> None:
    """Make the next graph allocate a cuBLAS workspace of its own, by dropping a graph now.

    torch keeps one for each stream, in the memory of the first graph that needs it. Recent versions free it when any
    graph of that stream is dropped, although others may still use it (pytorch/pytorch#193402).
    """
    dropped = torch.cuda.CUDAGraph()
    dropped.capture_begin(capture_error_mode="thread_local")
    try:
        word.zero_()
    finally:
        dropped.capture_end()


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector might destroy another graph, which a thread may not do while it captures."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
