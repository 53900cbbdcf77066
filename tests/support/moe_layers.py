"""Inputs for the mixture-of-experts layer, and the layer as a plain loop."""

import pytest
import torch

import tilewright as tw
from tilewright.runtime.rules import forced

PATHS = {"sorted": 0, "unsorted": 99}
each_path = pytest.mark.parametrize("path", PATHS)


def on_path(path, x):
    backend = tw.backend_of(x)
    return forced({} if backend in ("cpu", "reference") else {f"{backend}.moe.few_tokens": PATHS[path]})


def upload(device, *tensors):
    return [tw.asarray(x.detach().numpy().copy(), device=device) for x in tensors]


def layer_inputs(tokens=7, hidden=24, inner=16, num_experts=3, top_k=2, *, dtype=torch.float32, place="cpu", seed=0):
    """x, gate_up, down, experts and weights, with some routes dropped."""
    rng = torch.Generator().manual_seed(seed)
    x, gate_up, down = (
        (torch.randn(shape, generator=rng) * scale).to(place, dtype)
        for shape, scale in (
            ((tokens, hidden), 1.0),
            ((num_experts, 2 * inner, hidden), hidden**-0.5),
            ((num_experts, hidden, inner), inner**-0.5),
        )
    )
    experts = torch.randint(-1, num_experts, (tokens, top_k), generator=rng, dtype=torch.int32)
    return [x, gate_up, down, experts.to(place), torch.rand(tokens, top_k, generator=rng).to(place)]


def looped_layer(x, gate_up, down, experts, weights):
    outputs = []
    for token, chosen, shares in zip(x, experts.tolist(), weights, strict=True):
        total = torch.zeros_like(token)
        for expert, share in zip(chosen, shares, strict=True):
            if expert != -1:
                gate, up = (gate_up[expert] @ token).chunk(2)
                total = total + share * (down[expert] @ (torch.nn.functional.silu(gate) * up))
        outputs.append(total)
    return torch.stack(outputs)


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
