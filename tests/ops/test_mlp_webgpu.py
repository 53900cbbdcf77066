"""WebGPU's fused MLP at the ends of float16's range. On Dawn, these run on tensor cores."""

from itertools import pairwise
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.rules import forced


def network(rows, sizes):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(outputs, inputs)).astype(np.float16) for inputs, outputs in pairwise(sizes)]
    return rng.normal(size=(rows, sizes[0])).astype(np.float16), weights, rng.normal(size=(rows, sizes[-1]))


def uploaded(device, *arrays):
    return [tw.asarray(array, device=device) for array in arrays]


def test_tiny_gradients_of_a_float16_network_need_no_loss_scale(webgpu):
    """Each layer is a run of its own, so the gradient also passes through memory. Each workgroup is a dispatch."""
    x, weights, grad_out = network(100, (8, 8, 8))
    grad_out = (1e-12 * grad_out).astype(np.float32)
    exact = tw.reference.mlp_backward(x.astype(float), [each.astype(float) for each in weights], None, grad_out)[1]
    x, grad_out, *weights = uploaded(webgpu, x, grad_out, *weights)
    with (
        mock.patch("tilewright.ops.mlp.shaders.tensor._MAX_BACKWARD_LAYERS", 1),
        mock.patch("tilewright.ops.mlp.shaders.webgpu._MAX_LAYERS", 1),
        forced({"webgpu.watchdog.flops": 1}),
    ):
        _, dweights, _ = tw.mlp_backward(x, weights, None, grad_out)
    for actual, expected in zip(dweights, exact, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinite_input_does_not_turn_padding_into_nan(webgpu):
    x, weights, _ = network(3, (5, 9, 3))
    x[1, 2], weights[0][:, 2] = -np.inf, 1
    expected = tw.reference.mlp(x, weights)
    assert not expected[1].any()
    x, *weights = uploaded(webgpu, x, *weights)
    np.testing.assert_allclose(tw.mlp(x, weights).numpy(), expected, atol=2e-3 * np.abs(expected).max())
