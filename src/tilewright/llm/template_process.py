"""Keeps a process for chat templates, and ends it when one passes its bounds.

Jinja's sandbox limits what a template can reach, and not what it can spend. One call into Python's C code can take
hours or gigabytes, and only a process can be stopped in the middle of one.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

from tilewright.errors import UnsupportedError

_WORKER = Path(__file__).with_name("template_worker.py")
_START = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"
_WATCH_SECONDS = 0.01


class Bounds(NamedTuple):
    seconds: float  # of processor time, so that a busy machine fails no template
    memory: int
    characters: int


class Answer(NamedTuple):
    """`outcome` is "text", "refused", "failed", or "passed", when `detail` names a field of `Bounds`."""

    outcome: str
    detail: str


class _Worker:
    def __init__(self) -> None:
        # On Windows, a virtual environment's python only starts the real one, which is the one to watch.
        python = getattr(sys, "_base_executable", sys.executable)
        if not python or getattr(sys, "frozen", False):
            raise UnsupportedError("a chat template needs a Python interpreter to run in; give raw text or token ids")
        specs = filter(None, map(find_spec, ("jinja2", "markupsafe")))
        folders = [str(Path(spec.origin or "").parents[1]) for spec in specs]
        self._child = psutil.Popen(
            [python, "-I", "-S", "-c", _START, str(_WORKER), *folders],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
        )  # fmt: skip

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: bytes, bounds: Bounds) -> Answer:
        is_done, passed = threading.Event(), list[str]()
        watcher = threading.Thread(target=self._watch, args=(bounds, self._spent(), is_done, passed), daemon=True)
        watcher.start()
        try:
            with contextlib.suppress(OSError):
                self._child.stdin.write(request)
                self._child.stdin.flush()
            line = self._child.stdout.readline()
        finally:
            is_done.set()
            watcher.join()
        if passed:
            return Answer("passed", passed[0])
        if not line.endswith(b"\n"):
            return Answer("failed", f"its process ended with status {self._child.wait()}")
        return Answer(*json.loads(line))

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._child.kill()
        with contextlib.suppress(OSError):
            self._child.communicate()

    def _spent(self) -> tuple[float, int]:
        """Processor seconds, and resident bytes."""
        return sum(self._child.cpu_times()[:2]), self._child.memory_info().rss

    def _watch(self, bounds: Bounds, before: tuple[float, int], is_done: threading.Event, passed: list[str]) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while not passed and not is_done.wait(_WATCH_SECONDS):
                seconds, memory = (now - then for now, then in zip(self._spent(), before, strict=True))
                if seconds > bounds.seconds or memory > bounds.memory:
                    passed.append("seconds" if seconds > bounds.seconds else "memory")
                    self._child.kill()


class _Pool:
    """Idle workers. A thread takes one for itself, so that a slow template holds up no other."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        atexit.register(self._close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._idle.clear)

    def render(self, source: str, names_json: str, bounds: Bounds) -> Answer:
        request = f"[{json.dumps(source)}, {names_json}, {json.dumps(bounds._asdict())}]\n".encode()
        worker, answer = self._take(), None
        try:
            answer = worker.ask(request, bounds)
            return answer
        finally:
            if answer is not None and answer.outcome != "passed" and not self._idle:
                self._idle.append(worker)
            else:
                worker.close()

    def start_early(self) -> None:
        """Let a worker start while the caller does other things. If none can, `render` will say why."""
        with contextlib.suppress(UnsupportedError, OSError):
            self._idle.append(self._take())

    def _take(self) -> _Worker:
        with contextlib.suppress(IndexError):
            while not (worker := self._idle.pop()).is_running:
                worker.close()
            return worker
        return _Worker()

    def _close(self) -> None:
        while self._idle:
            self._idle.pop().close()


_pool = _Pool()
render_within, start_early = _pool.render, _pool.start_early
