import re
from itertools import pairwise

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ops.activation import reference as activations
from tilewright.ops.activation.contract import ACTIVATIONS
from tilewright.runtime.webgpu.launch import launch


def network(sizes, place="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale=1.0):
        return (scale * torch.randn(shape, generator=generator)).to(place, dtype).requires_grad_()

    weights = [draw(outputs, inputs, scale=inputs**-0.5) for inputs, outputs in pairwise(sizes)]
    return draw(9, sizes[0]), weights, [draw(size) for size in sizes[1:]]


def by_torch(x, weights, biases, activation):
    for weight, bias in zip(weights[:-1], biases, strict=False):
        x = getattr(torch.nn.functional, activation)(torch.nn.functional.linear(x, weight, bias))
    return torch.nn.functional.linear(x, weights[-1], biases[-1])


def test_the_reference_is_torchs_own_network_and_gradients():
    x, weights, biases = network((3, 7, 5, 2), dtype=torch.float64)
    expected = by_torch(x, weights, biases, "gelu")
    torch.testing.assert_close(tw.reference.mlp(x, weights, biases, activation="gelu"), expected)
    incoming = torch.randn_like(expected)
    dx, dweights, dbiases = tw.reference.mlp_backward(x, weights, biases, incoming, activation="gelu")
    torch.testing.assert_close(
        (dx, *dweights, *dbiases), torch.autograd.grad(expected, (x, *weights, *biases), incoming)
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_slope_is_the_derivative(activation):
    x = torch.linspace(-4, 4, 40, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(activations.activate(x * 1, activation).sum(), x)
    torch.testing.assert_close(activations.slope(x, activation), expected)


def test_each_slope_in_wgsl(webgpu, tmp_path):
    shader = tmp_path / "slopes.wgsl"
    shader.write_text("""
#from "ops/activation/shaders/formulas.wgsl" import helpers, slope
{{ helpers() }}
#for kind in KINDS
{{ slope("slope%d_" % loop.index0, kind) }}
#endfor
fn run(group: u32, thread: u32) {
#for kind in KINDS
    y_store({{ loop.index0 }}u * THREADS + thread, slope{{ loop.index0 }}_(x_load(thread)));
#endfor
}""")
    x, y = np.linspace(-6, 6, 32, dtype=np.float32), tw.zeros((len(ACTIVATIONS), 32), device=webgpu)
    constants = {"THREADS": 32, "KINDS": ACTIVATIONS}
    launch(shader, 1, reads={"x": tw.asarray(x, device=webgpu)}, writes={"y": y}, constants=constants)
    expected = [activations.slope(x.astype(np.float64), kind) for kind in ACTIVATIONS]
    np.testing.assert_allclose(y.numpy(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "activation"), [((3, 7, 5, 2), "silu"), ((3, 130, 2), "silu"), ((3, 130, 2), "relu")], ids=str
)
def test_derivatives_of_the_second_and_third_order(sizes, activation, place):
    x, weights, biases = network(sizes, place)

    def derivatives(y):
        # Squaring makes the incoming gradient depend on x and the weights too.
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        eikonal = (slope.norm(dim=-1) - 1).square().mean()
        leaves = (x, *weights, *biases)
        return torch.autograd.grad(eikonal, leaves, retain_graph=True), torch.autograd.grad(curvature.sum(), leaves)

    expected = derivatives(by_torch(x, weights, biases, activation))
    torch.testing.assert_close(
        derivatives(tw.mlp(x, weights, biases, activation=activation)), expected, rtol=1e-4, atol=1e-4
    )


def test_a_run_that_the_compiler_cannot_fit_is_halved(place, monkeypatch):
    from triton.runtime.errors import OutOfResources

    from tilewright.ops.mlp.triton import fused

    def with_room_for_two_layers(launch):
        def run(*args, NET, **constants):
            launch(*args, NET=NET, **constants)
            if len(NET.layers) > 2:
                raise OutOfResources(2, 1, "shared memory")

        return run

    monkeypatch.setattr(fused, "launch", with_room_for_two_layers(fused.launch))
    x, weights, biases = network((3, 7, 5, 2), place)
    results = tw.mlp(x, weights, biases, activation="silu"), by_torch(x, weights, biases, "silu")
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), (x, *weights, *biases))) for y in results))


def test_no_activation_is_saved(place):
    x, weights, biases = network((4, 16, 16, 2), place)
    x, saved = x.repeat(20, 1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        tw.mlp(x, weights, biases)
    assert sum(saved) == sum(t.numel() for t in (x, *weights, *biases))


def test_autocast_narrows_the_matmuls_and_not_the_gradients(place):
    x, weights, biases = network((3, 7, 2), place)
    with torch.autocast(place, torch.float16):
        y = tw.mlp(x, weights, biases, activation="silu")
    y.sum().backward()
    assert y.dtype == torch.float16
    expected = torch.autograd.grad(by_torch(x, weights, biases, "silu").sum(), weights)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("width", [7, 130])
def test_compiled_whole(width, place):
    x, weights, biases = network((3, width, 2), place)
    y = torch.compile(tw.mlp, fullgraph=True, backend="aot_eager")(x, weights, [None, biases[1]])
    expected = by_torch(x, weights, [None, biases[1]], "relu")
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, *weights)) for each in (y, expected)))


@pytest.mark.parametrize("width", [9, 130])
def test_a_loss_scale_keeps_gradients_that_underflow_float16(field_device, width):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((33, 5)).astype(np.float16)
    *weights, grad_out = (rng.standard_normal(shape, np.float32) / 2 for shape in ((width, 5), (3, width), (33, 3)))
    dx, dweights, _ = tw.reference.mlp_backward(x, weights, None, grad_out)
    x, *weights, tiny, scale = (
        tw.asarray(each, device=field_device) for each in (x, *weights, grad_out * 2.0**-32, np.float32([2.0**32]))
    )
    tiny_dx, tiny_dweights, _ = tw.mlp_backward(x, weights, None, tiny, loss_scale=scale)
    for actual, expected in zip((tiny_dx, *tiny_dweights), (dx, *dweights), strict=True):
        np.testing.assert_allclose(tw.to_numpy(actual) * 2.0**32, expected, atol=4e-3 * np.abs(expected).max())


def _backward(z, **options):
    return tw.mlp_backward(z(2, 4), [z(3, 4)], None, z(2, 3), **options)


def _into_its_own_weight(z):
    weights = [z(3, 4)]
    tw.mlp_backward(z(2, 4), weights, None, z(2, 3), dst=(weights, None))


MISTAKES = [
    (lambda z: tw.mlp(z(2, 4), z(3, 4)), TypeError, "weights must be a list with an array for each layer"),
    (lambda z: tw.mlp(z(2, 4), []), ValueError, "at least one matrix"),
    (
        lambda z: tw.mlp(z(2, 4), [z(4, 3)]),
        ValueError,
        "x has width 4, but the shape (out, in) of weights[0] is (4, 3)",
    ),
    (lambda z: tw.mlp(z(2, 4), [z(3, 4), z(2, 5)]), ValueError, "weights[0] gives width 3"),
    (lambda z: tw.mlp(z(2, 4), [z(3, 4)], [z(4)]), ValueError, "biases[0] must have shape (3,), got (4,)"),
    (lambda z: tw.mlp(z(2, 4), [z(3, 4)], []), ValueError, "an entry for each of the 1 layers, got 0"),
    (lambda z: tw.mlp(z(2, 4), [z(3, 4)], activation="ReLU"), ValueError, "unknown activation 'ReLU'"),
    (lambda z: tw.mlp_backward(z(2, 4), [z(3, 4)], None, z(2, 4)), ValueError, "grad_out must have shape (2, 3)"),
    (lambda z: _backward(z, dst=[z(3, 4)]), TypeError, "dst must be a pair"),
    (lambda z: _backward(z, dst=([z(3, 4, dtype="float16")], None)), TypeError, "dst[0][0] must be float32"),
    (lambda z: _backward(z, loss_scale=z(2)), ValueError, "loss_scale must be one float32"),
    (_into_its_own_weight, ValueError, "dst[0][0] is written, so it cannot share memory with weights[0]"),
]


@pytest.mark.parametrize(("mistake", "error", "cause"), MISTAKES, ids=[cause for *_, cause in MISTAKES])
def test_mistake(mistake, error, cause, field_device):
    with pytest.raises(error, match=re.escape(cause)):
        mistake(lambda *shape, dtype="float32": tw.zeros(shape, dtype, device=field_device))


@pytest.mark.parametrize("biased", [False, True])
def test_a_small_unaligned_wide_layer_follows_its_weight(place, biased):
    """With no gradient it has a kernel of ours, and with no bias that reads the weight where it lies."""
    _, (weight,), biases = network((6, 130), place, torch.float16)
    x, biases = torch.linspace(-1, 1, 65 * 6).view(65, 6).to(weight), biases if biased else None
    with torch.no_grad():
        for _ in range(3):
            weight.neg_()
            expected = tw.reference.mlp(x, [weight], biases, output_activation="silu")
            actual = tw.mlp(x, [weight], biases, output_activation="silu")
            torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
