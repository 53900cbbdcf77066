"""WGSL allows subgroups of only 4 lanes. Mesa's software driver has those if it is told so before it is loaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from case_plan import needs_gpu

import tilewright as tw
from tilewright.ops._common import catalog
from tilewright.runtime.registry import get_device
from tilewright.runtime.webgpu.launch import launch

TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def only_in_software():
    if get_device("webgpu").info.is_gpu:
        pytest.skip("a GPU's subgroups have a size of their own")


def test_the_driver_has_the_lanes_that_it_was_given(tmp_path):
    (tmp_path / "lanes.wgsl").write_text("fn run(group: u32, thread: u32) { y_store(thread, subgroupAdd(1.0)); }")
    y = tw.zeros(32, device="webgpu")
    launch(tmp_path / "lanes.wgsl", 1, reads={}, writes={"y": y}, constants={"THREADS": 32})
    assert set(y.numpy()) == {int(os.environ.get("LP_NATIVE_VECTOR_WIDTH", 256)) // 32}


def test_a_sample_of_each_ops_cases_on_four_lanes(tmp_path):
    by_op = {}
    for case in catalog.cases():
        if "webgpu" in case.backends and not needs_gpu(case, "webgpu"):
            by_op.setdefault(case.op, []).append(f"{TESTS}/ops/test_cases.py::test_case[webgpu-{case}]")
    names = [name for names in by_op.values() for name in names[::12]]
    probe = f"{__file__}::test_the_driver_has_the_lanes_that_it_was_given"
    # A cache of its own, so that no shader built for another width is used.
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": "128", "MESA_SHADER_CACHE_DIR": str(tmp_path)}
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", probe, *names
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and f"{len(names) + 1} passed" in done.stdout, done.stdout + done.stderr
