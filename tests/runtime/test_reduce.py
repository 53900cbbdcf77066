"""The shared reduction under subgroups that this adapter does not have, emulated through workgroup memory."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.webgpu.launch import launch

# Subgroup `thread % COUNT` holds every COUNT-th thread: WGSL does not promise that lanes are neighbours.
SHADER = """
#set SUBGROUPS = true
#from "reduce.wgsl" import workgroup_reduce with context
{{ workgroup_reduce("total", "f32", "sum") | replace("subgroupAdd(1u)", "THREADS / COUNT")
   | replace("subgroupExclusiveAdd(1u)", "thread / COUNT") | replace("subgroupAdd(", "emulated(thread, true, ") }}
{{ workgroup_reduce("largest", "f32", "max") | replace("subgroupAdd(1u)", "THREADS / COUNT")
   | replace("subgroupExclusiveAdd(1u)", "thread / COUNT") | replace("subgroupMax(", "emulated(thread, false, ") }}
var<workgroup> exchange: array<f32, THREADS>;

fn emulated(thread: u32, is_sum: bool, value: f32) -> f32 {
    exchange[thread] = value;
    workgroupBarrier();
    var result = exchange[thread % COUNT];
    for (var other = thread % COUNT + COUNT; other < THREADS; other += COUNT) {
        result = select(max(result, exchange[other]), result + exchange[other], is_sum);
    }
    workgroupBarrier();
    return result;
}

fn run(group: u32, thread: u32) {
    y_store(thread, total(x_load(thread), thread));
    y_store(THREADS + thread, largest(x_load(thread), thread));
}
"""


@pytest.mark.parametrize(("threads", "lanes"), [(128, 4), (128, 8), (128, 64), (128, 128), (32, 64)])
def test_every_thread_gets_the_whole_result(webgpu, tmp_path, threads, lanes):
    (tmp_path / "emulated.wgsl").write_text(SHADER)
    host = np.random.default_rng(0).integers(-999, 0, threads).astype(np.float32)
    y = tw.zeros((2, threads), device=webgpu)
    constants = {"THREADS": threads, "COUNT": max(threads // lanes, 1)}
    x = tw.asarray(host, device=webgpu)
    launch(tmp_path / "emulated.wgsl", 1, reads={"x": x}, writes={"y": y}, constants=constants)
    assert y.numpy().tolist() == [[host.sum()] * threads, [host.max()] * threads]
