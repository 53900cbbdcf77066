"""The program that renders chat templates, in Jinja's sandbox, with the names that transformers gives them.

It answers each line of JSON on stdin with one on stdout. It imports nothing of Tilewright, so that it starts quickly.
"""

import faulthandler
import functools
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_LONGEST_CAUSE = 1000
# The parent ends a slow render. If the parent has died, this process ends itself after so many times as long.
_ORPHAN_PATIENCE = 30


class _Refusal(Exception):
    """The template's own objection to a conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for training. It changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own tojson escapes for HTML.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
    return sandbox.from_string(source)


@contextmanager
def _memory_limit(size: int) -> Iterator[None]:
    """Only Linux refuses an allocation past a limit. Elsewhere the parent's watch has to do."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    allowed = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + size
    if before[0] == resource.RLIM_INFINITY or allowed < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (allowed, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _answer(source: str, names: dict[str, Any], memory: int, characters: int) -> tuple[str, str]:
    """The outcome, and the text or the cause. The outcome of passing a limit is its name."""
    try:
        with _memory_limit(memory):
            pieces, length = [], 0
            for piece in _compiled(source).generate(names):
                length += len(piece)
                if length > characters:
                    return "characters", ""
                pieces.append(piece)
        return "text", "".join(pieces)
    except MemoryError:
        return "memory", ""
    # A template is a program, and can raise anything.
    except Exception as error:
        cause = (str(error) or type(error).__name__)[:_LONGEST_CAUSE]
        return "refused" if isinstance(error, _Refusal) else "failed", cause


def _serve() -> None:
    # Ctrl-C reaches every process of the terminal, and is for the parent to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for line in sys.stdin.buffer:
        source, names, (seconds, memory, characters), now = json.loads(line)
        if now:
            names["strftime_now"] = lambda layout, now=now: datetime.fromisoformat(now).strftime(layout)
        faulthandler.dump_traceback_later(_ORPHAN_PATIENCE * seconds, exit=True)
        answer = _answer(source, names, memory, characters)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
