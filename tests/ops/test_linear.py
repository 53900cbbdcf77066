import pytest
import torch
from torch.nn import functional

import tilewright as tw

ACTIVATIONS = {
    "relu2": lambda x: x.relu().square(),
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "sine": torch.sin,
    "softplus": functional.softplus,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_against_torch(name, device):
    gate = torch.tensor([-80, -9, -1.5, -1e-3, 0, 1e-3, 0.7, 3, 50])
    result = tw.gated(*(tw.asarray(x, device=device) for x in (gate, torch.full((9,), 2.0))), activation=name)
    expected = 2 * ACTIVATIONS[name](gate.double())
    torch.testing.assert_close(torch.from_numpy(tw.to_numpy(result)), expected.float(), rtol=1e-5, atol=2e-6)


def test_the_reference_against_torch():
    x, weight, bias, gain, residual = (torch.randn(shape).double() for shape in ((3, 8), (10, 8), 10, 8, (3, 5)))
    gate, up = functional.linear(functional.rms_norm(x, (8,), 1 + gain, 0.1), weight, bias).chunk(2, -1)
    options = {"norm": tw.Norm(gain, 0.1, 1.0), "activation": "silu", "gated": True, "scale": 0.3, "residual": residual}
    torch.testing.assert_close(
        tw.reference.linear(x, weight, bias, **options), functional.silu(gate) * up * 0.3 + residual
    )


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("has_residual", [False, True])
def test_a_matmul_past_float16_that_the_epilogue_brings_back(device, rows, has_residual):
    x, weight, residual = (
        tw.asarray(torch.full(shape, value), "float16", device=device)
        for shape, value in (((rows, 3), 300), ((1, 3), 100), ((rows, 1), 0))
    )
    assert (tw.to_numpy(tw.linear(x, weight, scale=0.01, residual=residual if has_residual else None)) == 900).all()


@pytest.mark.gpu
def test_a_weight_past_32_bit_offsets(kernel_device):
    weight = tw.zeros((2**19 + 8, 4096), "bfloat16", device=kernel_device)
    ones = tw.asarray(torch.ones(4096), "bfloat16", device=kernel_device)
    tw.copy(ones, weight[-1])
    y = tw.to_numpy(tw.linear(ones, weight))
    assert y[-1] == 4096 and not y[:-1].any()
