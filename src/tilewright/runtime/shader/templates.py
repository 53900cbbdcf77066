"""Preprocesses shader files with Jinja: `#if`, `#for`, `#set`, `#macro`, `#include` and `{{ value }}`."""

import functools
import marshal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tilewright.runtime.disk_cache import cached

_PACKAGE = Path(__file__).parents[2]
_SYNTAX: dict[str, Any] = {"line_statement_prefix": "#", "keep_trailing_newline": True}


class _Environment(jinja2.Environment):
    """Keeps each template's bytecode, as Python does a module's. Jinja's own cache for that reads a pickle."""

    def compile(self, source: Any, name: Any = None, filename: Any = None, *options: Any) -> Any:
        compile_now = functools.partial(super().compile, source, name, filename, *options)
        key = sys.version, jinja2.__version__, repr((_SYNTAX, name, filename, options)), source
        return marshal.loads(cached("templates", key, lambda: marshal.dumps(compile_now())))


def preprocess(path: Path, include: Path, names: Mapping[str, object]) -> str:
    """An `#include` looks beside the file, then in `include`, then from the package's root."""
    return _environment(path.parent, include).get_template(path.name).render(names)


@functools.cache
def _environment(folder: Path, include: Path) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader([folder, include, _PACKAGE])
    return _Environment(loader=loader, undefined=jinja2.StrictUndefined, auto_reload=False, **_SYNTAX)
