"""Preprocesses shader files with Jinja: `#if`, `#for`, `#set`, `#macro`, `#include` and `{{ value }}`."""

import functools
from collections.abc import Mapping
from pathlib import Path

import jinja2

_PACKAGE = Path(__file__).parents[1]


def preprocess(path: Path, include: Path, names: Mapping[str, object]) -> str:
    """An `#include` looks beside the file, then in `include`, then from the package's root."""
    return _environment(path.parent, include).get_template(path.name).render(names)


@functools.cache
def _environment(folder: Path, include: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, include, _PACKAGE]),
        line_statement_prefix="#",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        auto_reload=False,
    )
