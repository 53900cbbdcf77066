"""A torch device's fault flags: words of pinned host memory, which kernels write and the host reads without waiting."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch

from tilewright.runtime.fast_path import private
from tilewright.runtime.faults import fault_error, is_for_this_thread

# Memory cannot be pinned during a graph capture, so flags are made many at a time.
_FLAGS_PER_BLOCK = 256
_BACKWARD_CODE = id(torch.autograd.backward.__code__), id(torch.autograd.grad.__code__)
_caller: ContextVar[threading.Thread | None] = ContextVar("caller", default=None)


class _Own(threading.local):
    """Quicker to ask than `calling_thread`. On one of autograd's threads, it has an object that equals no thread."""

    def __init__(self) -> None:
        thread = threading.current_thread()
        self.thread: Any = object() if _is_foreign(thread) else thread


def _is_foreign(thread: threading.Thread | None) -> bool:
    return type(thread).__name__ == "_DummyThread"


_own = _Own()


class Flag:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.word = tensor, tensor.numpy().data
        self.owner: threading.Thread | None = None
        self.is_held: Callable[[], object] = lambda: False

    def raise_if_set(self) -> None:
        if code := self.word[0]:
            self.word[0] = 0
            raise fault_error(code)


class FaultFlags:
    def __init__(self, place: torch.device) -> None:
        self._is_pinned = place.type == "cuda"
        self._flags: list[Flag] = []
        self._spare: list[torch.Tensor] = []
        self._by_thread: dict[threading.Thread | None, Flag] = {}
        self._lock = threading.Lock()

    def for_launch(self) -> torch.Tensor:
        """The flag to hand to a kernel. Raises first if an earlier kernel has set it."""
        thread = _own.thread
        flag = self._by_thread.get(thread) if thread is _caller.get() else None
        if flag is None or flag.word[0]:
            flag = self._flag_of(calling_thread())
            flag.raise_if_set()
        return flag.tensor

    def raise_if_set(self) -> None:
        for flag in self._flags:
            if flag.word[0] and (is_for_this_thread(flag.owner) or flag.owner is calling_thread()):
                flag.raise_if_set()

    @contextmanager
    def recording(self, holder: object) -> Iterator[Flag]:
        """Gives this thread's launches another flag, which is theirs for as long as `holder` lives."""
        thread = calling_thread()
        own = self._flag_of(thread)
        self._by_thread[thread] = flag = self._take(thread, weakref.ref(holder))
        try:
            yield flag
        finally:
            self._by_thread[thread] = own

    def _flag_of(self, thread: threading.Thread | None) -> Flag:
        flag = self._by_thread.get(thread)
        if flag is None:
            flag = self._by_thread[thread] = self._take(thread, thread.is_alive if thread else lambda: True)
        return flag

    def _take(self, owner: threading.Thread | None, is_held: Callable[[], object]) -> Flag:
        with self._lock:
            for ended in [thread for thread in list(self._by_thread) if thread and not thread.is_alive()]:
                del self._by_thread[ended]
            flag = next((flag for flag in self._flags if not flag.is_held() and not flag.word[0]), None)
            if flag is None:
                flag = Flag(self._new_word())
                self._flags.append(flag)
            flag.owner, flag.is_held = owner, is_held
            return flag

    def _new_word(self) -> torch.Tensor:
        if not self._spare:
            with torch.inference_mode(False):
                # 16 bytes apart, because Triton compiles a kernel for its pointers' alignment.
                block = torch.zeros(_FLAGS_PER_BLOCK, 4, dtype=torch.int32, device="cpu", pin_memory=self._is_pinned)
                self._spare = list(block.unbind())
        return self._spare.pop()


def calling_thread() -> threading.Thread | None:
    """This thread or, on one of autograd's own, the thread that called `backward`. None if that is not known."""
    thread: threading.Thread | None = threading.current_thread()
    if _is_foreign(thread):
        context = private.backward_callers_context()
        thread = context.get(_caller) if context else _sole_thread_in_backward()
    if _caller.get() is not thread:
        _caller.set(thread)
    return thread


def _sole_thread_in_backward() -> threading.Thread | None:
    """For a torch that does not pass on its caller's context, as 2.11 does not."""
    frames = sys._current_frames()
    # This frame would hold itself, and its callers' tensors, until a garbage collection.
    del frames[threading.get_ident()]
    callers = [
        thread
        for thread in threading.enumerate()
        if not _is_foreign(thread) and thread.ident in frames and _is_in_backward(frames[thread.ident])
    ]
    return callers[0] if len(callers) == 1 else None


def _is_in_backward(frame: FrameType | None) -> bool:
    while frame is not None and id(frame.f_code) not in _BACKWARD_CODE:
        frame = frame.f_back
    return frame is not None
