"""Adds files to the package and edits its modules, for one test. The checkout is left as it is."""

import importlib
import re
import sys
from pathlib import Path
from unittest import mock

from manual import ROOT

import tilewright as tw
from tilewright import public


class Overlay:
    """Paths are as in the checkout. New files go under `folder`, and `undo` is an ExitStack."""

    def __init__(self, folder, undo):
        self._folder, self._undo = folder, undo
        self.added = []

    def add(self, path, text):
        assert not (ROOT / path).exists(), f"{path} is there already"
        (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self._folder / path).write_text(text)
        self.added.append(path)
        parent = next(parent for parent in Path(path).parents if (ROOT / parent / "__init__.py").exists())
        package, extra = importlib.import_module(_module_name(parent)), str(self._folder / parent)
        if extra not in package.__path__:
            self._undo.enter_context(mock.patch.object(package, "__path__", [*package.__path__, extra]))
        self._undo.callback(_unload, _module_name(path))
        importlib.invalidate_caches()

    def edit(self, diff):
        """Runs each edited module again. A file's part starts with `+++ PATH`, and `@@` separates its hunks."""
        for part in re.split(r"^\+\+\+ ", diff, flags=re.MULTILINE)[1:]:
            path, _, hunks = part.partition("\n")
            text = (ROOT / path).read_text()
            for hunk in hunks.split("@@\n"):
                before, after = (_side(hunk, dropped) for dropped in "+-")
                assert text.count(before) == 1, f"{path} should have these lines once:\n{before}"
                text = text.replace(before, after)
            names = vars(importlib.import_module(_module_name(path)))
            self._undo.enter_context(mock.patch.dict(names))
            exec(compile(text, path, "exec"), names)
        _forget_public_names()
        self._undo.callback(_forget_public_names)


def _unload(name):
    parent, _, child = name.rpartition(".")
    if sys.modules.pop(name, None) and parent in sys.modules:
        vars(sys.modules[parent]).pop(child, None)


def _forget_public_names():
    """`tw` keeps those that it has looked up."""
    for name in (*public.__all__, "__all__"):
        vars(tw).pop(name, None)


def _side(hunk, dropped):
    return "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] != dropped)


def _module_name(path):
    inside = re.sub(r"^(src|tests/support)/", "", str(path))
    return ".".join(Path(inside).with_suffix("").parts).removesuffix(".__init__")
