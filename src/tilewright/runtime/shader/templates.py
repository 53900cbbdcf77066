"""Preprocesses shader files with Jinja: `#if`, `#for`, `#set`, `#macro`, `#include` and `{{ value }}`."""

import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2.bccache import Bucket

from tilewright.runtime import disk_cache

_PACKAGE = Path(__file__).parents[2]
_SYNTAX: dict[str, Any] = {"line_statement_prefix": "#", "keep_trailing_newline": True}


class _BytecodeCache(jinja2.BytecodeCache):
    """Jinja's own store on disk would run a damaged file, and fail in a read-only folder."""

    _KEY = "templates", sys.version, jinja2.__version__, repr(_SYNTAX)

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(disk_cache.read(*self._KEY, bucket.key))

    def dump_bytecode(self, bucket: Bucket) -> None:
        disk_cache.write(bucket.bytecode_to_string(), *self._KEY, bucket.key)


def preprocess(path: Path, include: Path, names: Mapping[str, object]) -> str:
    """An `#include` looks beside the file, then in `include`, then from the package's root."""
    return _environment(path.parent, include).get_template(path.name).render(names)


@functools.cache
def _environment(folder: Path, include: Path) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader([folder, include, _PACKAGE])
    options = {"undefined": jinja2.StrictUndefined, "auto_reload": False, **_SYNTAX}
    return jinja2.Environment(loader=loader, bytecode_cache=_BytecodeCache(), **options)
