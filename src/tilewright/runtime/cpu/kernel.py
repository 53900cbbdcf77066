"""Kernels: functions in numba's Python, compiled for their arguments' types, cached on disk, and run on the pool.

    @kernel
    def _double(first: int, last: int, scratch: View, x: View, out: View) -> None:
        for row in range(first, last):
            for column in range(x.shape[1]):
                out[row, column] = 2 * x[row, column]

    _double(len(x), x, out, cost=x.shape[1])

Each thread is given runs of the tasks, so no result may depend on where a run starts. An array arrives as a `View`, an
int as int64 and a float as float32. None, and anything else, is a constant that makes a variant of its own.
A kernel that checks indices returns a `Fault`'s code, or else 0.
"""

import functools
import hashlib
import os
import re
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from tilewright.runtime import disk_cache
from tilewright.runtime.cpu.recording import Launch, submit
from tilewright.runtime.cpu.simd import Function
from tilewright.runtime.cpu.targets import Target, current_target
from tilewright.spec import ceil_div

# In elements' worth of simple work: less than this is not worth another thread.
_SMALLEST_RUN = 16384
_loading = threading.Lock()
subroutines: list[Callable[..., Any]] = []

if hasattr(os, "register_at_fork"):
    # A child forked in the midst of a compile would inherit its locks, and not the thread that holds them.
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


@dataclass(frozen=True)
class Static:
    """Makes a number a constant, which a kernel can only pass on to `@simd` functions."""

    value: Any


def subroutine(function: Function) -> Function:
    """Lets kernels call `function`, which is in numba's Python too, by position."""
    subroutines.append(function)
    return function


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._addresses: dict[tuple[Any, ...], int] = {}

    def __call__(self, tasks: int, *arguments: Any, cost: int, scratch: int = 0) -> None:
        """`cost` is about how many elements a task works on, and `scratch` how many float32s a thread needs."""
        if tasks <= 0:
            return
        kinds: list[Any] = []
        words: list[int] = []
        arrays = []
        for each in arguments:
            if isinstance(each, np.ndarray):
                if each.strides[-1] != each.itemsize and each.shape[-1] > 1 and each.size:
                    raise ValueError(f"{self.function.__name__} was given an array whose last axis has gaps")
                kinds.append((each.dtype, each.ndim))
                words += each.ctypes.data, *each.shape, *each.strides[:-1]
                arrays.append(each)
            elif isinstance(each, int | np.integer):
                kinds.append(bool if isinstance(each, bool) else int)
                words.append(int(each))
            elif isinstance(each, float | np.floating):
                kinds.append(float)
                words.append(_float_bits(each))
            else:
                kinds.append(type(None) if each is None else each if isinstance(each, Static) else Static(each))
        grain = ceil_div(_SMALLEST_RUN, max(cost, 1))
        submit(Launch(self.address(*kinds), tasks, grain, words, scratch), arrays)

    def address(self, *kinds: Any) -> int:
        key = (current_target(), *kinds)
        if key not in self._addresses:
            _out_of_reach_of_signals(self._add_variant, key)
        return self._addresses[key]

    def _add_variant(self, key: tuple[Any, ...]) -> None:
        if any(isinstance(kind, tuple) and not kind[0].isnative for kind in key[1:]):
            raise TypeError("the CPU's kernels take arrays in this machine's byte order")
        with _loading:
            if key not in self._addresses:
                self._addresses[key] = _load(*self.machine_code(key[0], key[1:]))

    def machine_code(self, target: Target, kinds: tuple[Any, ...]) -> tuple[bytes, str]:
        """An object file, and the name of its function."""
        name = f"{self.function.__module__}.{self.function.__qualname__}"
        sources = _sources_digest(self.function.__module__)
        key = name, sources, repr(kinds), repr(target), llvm.get_process_triple(), llvmlite.__version__
        symbol = f"{self.function.__name__}_{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}"
        if not (code := disk_cache.read("cpu", *key)):
            from tilewright.runtime.cpu.compiler import compile_kernel

            code = compile_kernel(self.function, kinds, target, symbol)
            disk_cache.write(code, "cpu", *key)
        return code, symbol


def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function)


def _out_of_reach_of_signals(work: Callable[..., Any], *arguments: Any) -> None:
    """On a thread of its own. Ctrl-C inside llvmlite can leave an object with two owners, which crashes later."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work(*arguments)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="tilewright-compile").start()
    except RuntimeError:
        # Python 3.12 starts no thread while it exits.
        run()
    outcome.result()


def _float_bits(value: float | np.floating) -> int:
    try:
        return int.from_bytes(struct.pack("<f", value), "little")
    except OverflowError:
        return _float_bits(value * np.inf)


@functools.cache
def _sources_digest(name: str) -> str:
    """Of all that a module's kernels can be made of: the compiler, and each module and constant that they can name."""
    digest, pending, seen = hashlib.sha256(Path(__file__).with_name("compiler.py").read_bytes()), [name], {name}
    while pending:
        module = sys.modules[pending.pop()]
        digest.update(text := Path(module.__file__ or "").read_bytes())
        if "cpu" not in module.__name__.split(".") and module.__name__ != name:
            continue
        # A table that was imported does not know its module.
        sources = re.findall(r"^from (\S+) import", text.decode(), re.MULTILINE)
        for key, value in vars(module).items():
            if key.isupper() and isinstance(value, int | float | str):
                digest.update(repr(value).encode())
            sources.append(value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", "")))
        for source in sources:
            if source.startswith("tilewright.") and source not in seen and not hasattr(sys.modules[source], "__path__"):
                seen.add(source)
                pending.append(source)
    return digest.hexdigest()


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _load(code: bytes, symbol: str) -> int:
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return int(_engine().get_function_address(symbol))
