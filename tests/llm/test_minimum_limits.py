"""Every family, and a field, on an adapter with WebGPU's minimum limits."""

from unittest import mock

import numpy as np
import pytest
import torch
from adapters import LEAST_GPU, pretending
from checkpoints import FAMILIES, TOKENS, save_model, their_logits
from engines import assert_greedy, prompts_of
from families import MODELS
from tiny_field import TINY, batch

import tilewright as tw
from tilewright.runtime.registry import get_device

IN_SOFTWARE = ("qwen3_moe",)
each_family = pytest.mark.parametrize("name", [*FAMILIES, *MODELS])


def save(name, folder):
    return MODELS[name].save(folder) if name in MODELS else save_model(folder, name)


@each_family
def test_a_model_matches_transformers(name, webgpu, tmp_path):
    if name not in IN_SOFTWARE and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, one family runs, and the launches of the others are checked")
    folder, prompts = save(name, tmp_path), prompts_of(23, 1)
    with pretending(LEAST_GPU):
        model = tw.load(folder, device=webgpu)
        np.testing.assert_allclose(model.logits(TOKENS), their_logits(folder, TOKENS), atol=2e-4)
        for prompt, reply in zip(prompts, model.generate_batch(prompts, max_tokens=3, ignore_eos=True), strict=True):
            assert_greedy(folder, prompt, reply.tokens, 1e-3)


@each_family
def test_no_launch_of_a_model_passes_the_limits(name, webgpu, tmp_path):
    """Nothing runs, so every array reads as zeros."""
    device = get_device(webgpu)
    with pretending(LEAST_GPU):
        model = tw.load(save(name, tmp_path), device=webgpu)
        with (
            mock.patch.object(device, "dispatch") as dispatch,
            mock.patch.object(device, "start_read", lambda x: lambda: np.zeros(x.shape, x.dtype)),
        ):
            for prompts in prompts_of(28, 1, 9), prompts_of(5), prompts_of(28, seed=3):
                model.generate_batch(prompts, max_tokens=3, ignore_eos=True)
    variants = {call.args[0] for call in dispatch.call_args_list}
    assert max(sum(each.segments for each in variant.bindings) + bool(variant.fault) for variant in variants) <= 8
    assert max(dict(variant.constants)["THREADS"] for variant in variants) <= 256


def test_a_field_trains_as_on_the_cpu(webgpu):
    batches = [batch(seed=seed) for seed in range(3)]
    with pretending(LEAST_GPU):
        field, twin = (tw.Field(2, 3, TINY, device=device) for device in (webgpu, "cpu"))
        losses = [float(field.step(*(tw.asarray(array, device=webgpu) for array in each))) for each in batches]
    np.testing.assert_allclose(losses, [float(twin.step(*each)) for each in batches], rtol=3e-3)
