"""WebGPU beyond this adapter: another compiler, the minimum limits, and a watchdog."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from adapters import LARGE_GPU, LEAST_GPU, launches, pretending

import tilewright as tw
from tilewright.check import run_case
from tilewright.check.runner import run_once
from tilewright.ops._common import catalog
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced

CASES = {str(case): case for case in catalog.cases()}


def watching(device):
    return mock.patch.object(device, "dispatch", wraps=device.dispatch)


def shaders_with(constant, dispatch):
    variants = [call.args[0] for call in dispatch.call_args_list]
    return [variant.path.stem for variant in variants if constant in dict(variant.constants)]


def test_tint_accepts_every_variant():
    tool = Path(__file__).parents[2] / "tools" / "validate_wgsl.py"
    done = subprocess.run([sys.executable, tool], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


@pytest.mark.parametrize(
    ("name", "shader"),
    [
        ("attention_packed[pages, a window, a soft cap and sinks]", "decode"),
        ("attention_packed[pages, a decode's page past the pool]", "decode"),
        ("cache_latent[odd sizes]", "write"),
        ("gated_delta_rule[packed]", "delta_rule"),
        ("gather_rows[quantised, nine formats]", "gather"),
        ("linear[quantised, two formats, fused, 1 rows]", "quantized_gemv"),
        ("linear[quantised, seven formats, 33 rows]", "gemm"),
        ("moe[every option, unsorted]", "gate_up_gemv"),
        ("moe[quantised, a shared expert in other formats, 2 tokens]", "down_gemv"),
        ("rope_and_cache[decode, paged]", "rope"),
        ("rope_and_cache[shifted inputs]", "rope"),
    ],
)
def test_operands_share_eight_bindings(name, shader, webgpu):
    with pretending(LEAST_GPU), watching(get_device(webgpu)) as dispatch:
        run_case(CASES[name], webgpu)
    assert shader in shaders_with("GUESTS", dispatch)


@pytest.mark.parametrize(
    ("name", "shader"),
    [
        ("attention_packed[causal]", "prefill"),
        ("gated_delta_rule[packed]", "delta_rule"),
        ("grouped_linear[float16]", "grouped_gemm"),
        ("latent_attention[an expanded chunk]", "head_matmul"),
        ("linear[split-K of 4]", "gemm"),
        ("mamba_mixer[a packed step]", "scan"),
        ("mlp[float32 weights]", "forward"),
    ],
)
def test_a_long_launch_is_sliced_and_gives_the_same_bits(name, shader, webgpu):
    device = get_device(webgpu)
    whole = run_once(CASES[name], device)
    with forced({"webgpu.watchdog.flops": 1}), watching(device) as dispatch:
        sliced = run_once(CASES[name], device)
    assert sum(each in (shader, f"tensor_{shader}") for each in shaders_with("SLICED", dispatch)) > 1
    assert {label: x.tobytes() for label, x in sliced.items()} == {label: x.tobytes() for label, x in whole.items()}


@pytest.mark.parametrize(("rows", "dispatches"), [(2048, 7), (256, 1), (1, 1)])
def test_only_the_long_matmuls_of_an_8b_model_are_sliced(rows, dispatches, webgpu):
    """2,048 rows are 481 GFLOP. Nothing runs."""
    device = get_device(webgpu)
    x, weight = device.empty((rows, 4096), "bfloat16"), device.empty((28672, 4096), "bfloat16")
    is_discrete = device.gpu.adapter.info["adapter_type"] == "DiscreteGPU"
    with pretending(LARGE_GPU), mock.patch.object(device, "dispatch") as dispatch:
        tw.linear(x, weight)
    matmuls = [call for call in dispatch.call_args_list if call.args[0].path.stem in ("gemm", "gemv")]
    assert len(matmuls) == (1 if is_discrete else dispatches)


@pytest.mark.parametrize(
    ("name", "adapter", "shaders"),
    [
        ("one token, no merge", LARGE_GPU, ["rope_attention"]),
        ("one token, a window in splits, and pages given back, float32", LARGE_GPU, ["rope_attention", "merge"]),
        ("one token, no merge", LEAST_GPU, ["rope", "decode", "merge"]),
    ],
)
def test_a_short_decode_is_one_launch_where_the_adapter_has_room(name, adapter, shaders, webgpu):
    ((_, variants),) = launches(CASES[f"rope_and_attend[{name}]"], [adapter])
    assert [variant.path.stem for variant in variants] == shaders
