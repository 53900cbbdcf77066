"""Writes the table of docs/support.md: python tools/support_table.py

What an op takes is found by calling it on each back end, with its launches dropped. The cases say what is tested.
"""

import inspect
import itertools
import os
import re
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import numpy as np
from case_plan import DEVICES, HAS_CUDA, needs_gpu
from case_sizes import sizes_of
from manual import ROOT

import tilewright as tw
from tilewright.check.runner import Call
from tilewright.ops._common import catalog
from tilewright.ops._common.case import map_data
from tilewright.runtime.recording import arrays_in
from tilewright.runtime.registry import get_device
from tilewright.runtime.triton.launch import intercepted
from tilewright.spec import INTEGERS

PAGE = ROOT / "docs" / "support.md"
DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32", "int64": "i64"}
# A back end, and whether the column is for its gradients.
COLUMNS = {
    "Triton": ("triton", False),
    "its gradient": ("triton", True),
    "WebGPU": ("webgpu", False),
    "Vulkan": ("vulkan", False),
}


def dtypes_in(value):
    if isinstance(value, tw.Quantized):
        return [value.dtype]
    found = []
    map_data(lambda data: found.append(data.dtype), value)
    return found


def first_name(case):
    return next(iter(inspect.signature(getattr(tw, case.op)).parameters))


def dtype_of(case):
    return dtypes_in(case.arguments[first_name(case)])[0]


def retyped(value, old, new):
    if isinstance(value, tw.Quantized):
        return replace(value, dtype=new)
    return map_data(lambda data: replace(data, dtype=new) if data.dtype == old else data, value)


def variants(case, dtype):
    """The case with its first array in `dtype`, and with it any of the arrays that had the same dtype."""
    first, old = first_name(case), dtype_of(case)
    alike = [name for name, value in case.arguments.items() if name != first and old in dtypes_in(value)]
    for count in range(len(alike), -1, -1):
        for others in itertools.combinations(alike, count):
            changes = {name: retyped(case.arguments[name], old, dtype) for name in (first, *others)}
            yield replace(case, arguments={**case.arguments, **changes})


def runs(case, device, gradient):
    arguments = Call(case, device, False).arguments
    first = arguments[first_name(case)]
    if gradient and not (hasattr(first, "is_cuda") and first.is_floating_point()):
        return False
    try:
        if gradient:
            first.requires_grad_()
        outputs = arrays_in(getattr(tw, case.op)(**arguments))
        if gradient:
            next(output for output in outputs if output.requires_grad).sum().backward()
    except (TypeError, tw.UnsupportedError, StopIteration):
        return False
    return True


def takes(case, backend, gradient, dtype):
    device = get_device(DEVICES[backend])
    if isinstance(case.arguments[first_name(case)], tw.Quantized) and dtype in INTEGERS:
        return False
    dropped = intercepted(lambda *_: None) if backend == "triton" else mock.patch.object(device, "dispatch")
    with dropped:
        return any(runs(variant, device, gradient) for variant in variants(case, dtype))


def cell(cases, backend, gradient):
    plainest = min(cases, key=lambda case: (bool(case.force), sum(sizes_of(case))))
    entries = []
    for dtype, name in DTYPES.items():
        if get_device(DEVICES[backend]).holds(dtype) != dtype:
            continue
        tests = [case for case in cases if backend in case.backends and dtype_of(case) == dtype]
        tests = [case for case in tests if case.gradients or not gradient]
        if tests:
            entries.append(f"{name}†" if all(needs_gpu(case, backend) for case in tests) else name)
        elif takes(plainest, backend, gradient, dtype):
            entries.append(f"**({name})**")
    text = " ".join(entries) or "no"
    for form in ("{}†", "**({})**", "{}"):
        # Padded with spaces, so that only whole entries match.
        floats = " ".join(map(form.format, ("f32", "f16", "bf16")))
        text = f" {text} ".replace(f" {floats} ", f" {form.format('floats')} ").strip()
    return text


def row_of(case):
    return case.op, any(isinstance(value, tw.Quantized) for value in case.arguments.values())


def table():
    cases = [case for case in catalog.cases() if case.op in tw.__all__ and not case.faults and min(sizes_of(case)) > 0]
    ops_by_cells = defaultdict(list)
    for (op, is_quantised), group in itertools.groupby(sorted(cases, key=row_of), row_of):
        own = list(group)
        cells = tuple(cell(own, *column) for column in COLUMNS.values())
        ops_by_cells[cells].append(f"`{op}`" + " (quantised)" * is_quantised)
    lines = [["op", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    lines += [[", ".join(ops), *cells] for cells, ops in ops_by_cells.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def fresh_page():
    with np.errstate(all="ignore"):
        return re.sub(r"^\| op \|.*\n(\|.*\n)*", lambda _: table(), PAGE.read_text(), flags=re.MULTILINE)


if __name__ == "__main__":
    if not HAS_CUDA:
        os.environ["TRITON_INTERPRET"] = "1"
    PAGE.write_text(fresh_page())
