"""A checkpoint's chat template. It is a stranger's program, so it runs in a worker process, within limits.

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
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tilewright.errors import FileFormatError, UnsupportedError
from tilewright.llm.text.escaping import MARK
from tilewright.spec import format_bytes

_LONGEST_SOURCE = 1_000_000
_PROGRAM = Path(__file__).with_name("template_worker.py")
_START = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"
_WATCH_SECONDS = 0.01


class ChatTemplate:
    """`for_tools` is the one named `tool_use`, which some checkpoints have for conversations with tools."""

    def __init__(self, path: Path, source: str, for_tools: "ChatTemplate | None" = None, now: str = "") -> None:
        self._path, self.source, self.for_tools, self._now = path, source, for_tools, now

    def at(self, now: str) -> "ChatTemplate":
        """A copy whose clock stands at this time, in ISO 8601."""
        return ChatTemplate(self._path, self.source, self.for_tools and self.for_tools.at(now), now)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Both are plain JSON data."""
        outcome, detail = self._run(messages, variables)
        if outcome == "text":
            return detail
        detail = detail.replace(MARK, "")
        if outcome == "refused":
            raise ValueError(f"the model's chat template refuses these messages: {detail}")
        raise FileFormatError(self._path, f"the chat template failed: {detail}")

    def attempt(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str | None:
        """None if the template refuses or fails. Passing a limit still raises."""
        outcome, detail = self._run(messages, variables)
        return detail if outcome == "text" else None

    def _run(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> tuple[str, str]:
        if len(self.source) > _LONGEST_SOURCE:
            raise FileFormatError(self._path, f"the chat template has over {_LONGEST_SOURCE:,} characters")
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        names_json = json.dumps({**usual, **variables, "messages": messages})
        limits = _limits(len(names_json))
        request = f"[{json.dumps(self.source)}, {names_json}, {json.dumps(limits)}, {json.dumps(self._now)}]\n"
        outcome, detail = _worker.ask(request, limits)
        if outcome in ("text", "refused", "failed"):
            return outcome, detail
        cause = {
            "seconds": f"was stopped: it ran for over {limits.seconds:.0f} seconds",
            "memory": f"was stopped: it needed over {format_bytes(limits.memory)} of memory",
            "characters": f"was stopped: it wrote over {limits.characters:,} characters",
        }[outcome]
        raise FileFormatError(self._path, f"the chat template {cause}")


class _Limits(NamedTuple):
    seconds: float  # of CPU time, so that a busy machine fails no template
    memory: int
    characters: int


def _limits(given: int) -> _Limits:
    """They grow with the conversation's `given` characters, so that its length alone never passes one."""
    return _Limits(seconds=2 + given / 500_000, memory=(128 << 20) + 64 * given, characters=1_000_000 + 8 * given)


class _Worker:
    """One process, which threads take in turn. It is killed when a template passes a limit, and started on demand."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def start_early(self) -> None:
        """Let it start while the caller does other things. If it cannot, `ask` will say why."""
        with self._lock, contextlib.suppress(UnsupportedError, OSError):
            self._start()

    def ask(self, request: str, limits: _Limits) -> tuple[str, str]:
        """The outcome, which is "text", "refused", "failed" or the name of a limit, and the text or the cause."""
        with self._lock:
            self._start()
            is_done, passed, line = threading.Event(), list[str](), b""
            watcher = threading.Thread(target=self._watch, args=(limits, self._spent(), is_done, passed), daemon=True)
            watcher.start()
            try:
                with contextlib.suppress(OSError):
                    self._process.stdin.write(request.encode())
                    self._process.stdin.flush()
                line = self._process.stdout.readline()
            finally:
                is_done.set()
                watcher.join()
                # After an interrupt too, or the next conversation would get this one's answer.
                if is_lost := bool(passed) or not line.endswith(b"\n"):
                    self.stop()
            if passed:
                return passed[0], ""
            outcome, detail = ("failed", "its process ended") if is_lost else json.loads(line)
            if outcome == "memory":
                self.stop()
            return outcome, detail

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            with contextlib.suppress(OSError):
                process.communicate()

    def _start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        # On Windows, a virtual environment's python only starts the real one, which is the one to watch.
        python = getattr(sys, "_base_executable", sys.executable)
        if not python or getattr(sys, "frozen", False):
            raise UnsupportedError("a chat template needs a Python interpreter to run in; give raw text or token ids")
        specs = filter(None, map(find_spec, ("jinja2", "markupsafe")))
        folders = [str(Path(spec.origin or "").parents[1]) for spec in specs]
        self._process = psutil.Popen(
            [python, "-I", "-S", "-c", _START, str(_PROGRAM), *folders],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
        )  # fmt: skip

    def _spent(self) -> tuple[float, int]:
        """CPU seconds, and resident bytes."""
        return sum(self._process.cpu_times()[:2]), self._process.memory_info().rss

    def _watch(self, limits: _Limits, before: tuple[float, int], is_done: threading.Event, passed: list[str]) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while not passed and not is_done.wait(_WATCH_SECONDS):
                seconds, memory = (now - then for now, then in zip(self._spent(), before, strict=True))
                if seconds > limits.seconds or memory > limits.memory:
                    passed.append("seconds" if seconds > limits.seconds else "memory")
                    self._process.kill()


_worker = _Worker()
start_early = _worker.start_early
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.forget)
