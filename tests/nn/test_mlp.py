"""`tw.nn.MLP`, against torch's own layers."""

import pytest
import torch

import tilewright as tw


def with_twin(place, **options):
    torch.manual_seed(0)
    module = tw.nn.MLP([3, 10, 2], activation="tanh", device=place, **options)
    twin = torch.nn.Sequential(torch.nn.Linear(3, 10), torch.nn.Tanh(), torch.nn.Linear(10, 2)).double()
    for layer, weight, bias in zip(twin[::2], module.weights, module.biases, strict=True):
        layer.load_state_dict({"weight": weight, "bias": bias})
    return module, twin


def test_a_loss_on_the_input_gradient_has_true_second_derivatives(place):
    module, twin = with_twin(place)
    points, results = torch.rand(9, 3), []
    for network, x in ((module, points.to(place, copy=True)), (twin, points.double())):
        y = network(x.requires_grad_())
        (slope,) = torch.autograd.grad(y[:, 0].sum(), x, create_graph=True)
        ((slope.norm(dim=1) - 1).square().mean() + y.square().mean()).backward()
        results.append([y, x.grad])
    results[0] += [parameter.grad for pair in zip(module.weights, module.biases, strict=True) for parameter in pair]
    results[1] += [parameter.grad for parameter in twin.parameters()]
    torch.testing.assert_close(*results, check_dtype=False, check_device=False, atol=1e-5, rtol=1e-4)


def test_autocast_runs_in_16_bits_and_keeps_float32_gradients(place):
    (module, twin), x = with_twin(place), torch.rand(2, 5, 3)
    with torch.autocast(place, torch.float16):
        y = module(x.to(place))
    y.float().sum().backward()
    twin(x.double()).sum().backward()
    assert (y.dtype, module.weights[0].grad.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(module.weights[0].grad.cpu(), twin[0].weight.grad.float(), atol=5e-3, rtol=5e-3)


def test_parameters_follow_torchs_defaults():
    with torch.device("meta"):
        module = tw.nn.MLP((100, 30, 4), bias=False, dtype=torch.float16)
    assert module.biases is None and list(module.state_dict()) == ["weights.0", "weights.1"]
    assert module.weights[0].is_meta and module.weights[1].dtype == torch.float16
    module.to_empty(device="cpu").reset_parameters()
    assert module.weights[0].shape == (30, 100) and 0.09 < module.weights[0].abs().max() <= 0.1001


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [([3], {}, "sizes must list"), ([3, 0], {}, r"sizes\[1\]"), ([3, 2], {"activation": "rleu"}, "'rleu'.*relu")],
)
def test_a_mistake_is_named(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        tw.nn.MLP(sizes, **options)
