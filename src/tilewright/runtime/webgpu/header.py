"""Imports wgpu's C bindings from a parsed copy of their header.

wgpu has cffi parse the header at every import, and cffi then goes through its type names again for each new type that
is asked for: seconds in all. cffi can instead write its tables out, and look types up in them from C.
"""

import ast
import builtins
import importlib
import importlib.util
import io
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import _cffi_backend
import wgpu

from tilewright.runtime import disk_cache

_BACKEND = "wgpu.backends.wgpu_native"
_BINDINGS = f"{_BACKEND}._ffi"


class _ParsedFFI(_cffi_backend.FFI):
    """Stands in for `cffi.FFI`, whose declarations come after it is made."""

    def __init__(self) -> None:
        pass

    def cdef(self, header: str) -> None:
        key = "wgpu", _cffi_backend.__version__, header
        if not (text := disk_cache.read(*key)):
            disk_cache.write(text := _tables(header), *key)
        super().__init__("wgpu", **ast.literal_eval(text.decode()))

    def set_source(self, *_: object) -> None:
        pass


def import_backend() -> None:
    """If the program has imported it already, its bindings stand."""
    if _BINDINGS in sys.modules:
        return
    spec = PathFinder.find_spec(_BINDINGS, [str(Path(wgpu.__file__).with_name("backends") / "wgpu_native")])
    if spec is None or spec.loader is None:
        # A frozen program has no such folder, and imports it the slow way.
        return
    bindings = importlib.util.module_from_spec(spec)
    # Only this module sees the stand-in: cffi itself is left as it is.
    vars(bindings)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(bindings)
    sys.modules[_BINDINGS] = bindings
    vars(importlib.import_module(_BACKEND))["_ffi"] = bindings


def _import(name: str, *others: Any) -> Any:
    if name != "cffi":
        return builtins.__import__(name, *others)
    return SimpleNamespace(FFI=_ParsedFFI, __version_info__=importlib.import_module(name).__version_info__)


def _tables(header: str) -> bytes:
    """The keyword arguments of the one call in the module that cffi writes, as a literal."""
    from cffi import FFI, recompiler

    parser, module = FFI(), io.StringIO()
    parser.cdef(header)
    writer = recompiler.Recompiler(parser, "wgpu", target_is_python=True)
    writer.collect_type_table()
    writer.collect_step_tables()
    writer.write_source_to_f(module, None)
    (call,) = (node for node in ast.walk(ast.parse(module.getvalue())) if isinstance(node, ast.Call))
    return repr({each.arg: ast.literal_eval(each.value) for each in call.keywords}).encode()
