"""What the mixture-of-experts ops refuse, and how they say so."""

import numpy as np
import pytest
import torch
from moe_layers import each_path, layer_inputs, looped_layer, on_path, upload

import tilewright as tw


@each_path
@pytest.mark.parametrize("bad", [-2, 3])
def test_a_bad_expert_raises_and_leaves_the_device_usable(device, path, bad):
    inputs = layer_inputs()
    good = upload(device, *inputs)
    expected = looped_layer(*inputs)
    inputs[3][4, 1] = bad
    with on_path(path, good[0]):
        with pytest.raises(IndexError, match="an expert is out of range"):
            tw.to_numpy(tw.moe(*upload(device, *inputs)))
        np.testing.assert_allclose(tw.to_numpy(tw.moe(*good)), expected, atol=1e-5)


def test_bad_slots_and_offsets_are_named(device):
    rows, weight, weights = (tw.zeros(shape, device=device) for shape in ((4, 8), (2, 8, 8), (1, 2)))
    with pytest.raises(IndexError, match="a slot is out of range"):
        tw.to_numpy(tw.moe_combine(rows, tw.asarray([[0, 4]], device=device), weights))
    with pytest.raises(IndexError, match="never decrease"):
        tw.to_numpy(tw.grouped_linear(rows, weight, tw.asarray([0, 3, 2], device=device)))


def test_int64_indices_are_checked_before_they_are_narrowed(place):
    x, gate_up, down, experts, weights = layer_inputs(place=place)
    wrapped = experts.long() + 2**32
    for call in (
        lambda: tw.moe(x, gate_up, down, wrapped, weights),
        lambda: tw.moe(x[:1], gate_up, down, wrapped[:1], weights[:1]),
        lambda: tw.moe_combine(x, wrapped, weights),
        lambda: tw.grouped_linear(x, gate_up, torch.tensor([0, 1, 2, 2**32 + 3], device=place)),
    ):
        with pytest.raises(IndexError):
            tw.to_numpy(call())


def ints(*shape):
    return np.zeros(shape, np.int32)


def floats(*shape):
    return np.zeros(shape, np.float32)


GOOD_ARGUMENTS = {
    "moe_route": {"logits": floats(5, 4), "top_k": 2},
    "moe_dispatch": {"experts": ints(5, 2), "num_experts": 4},
    "grouped_linear": {"x": floats(5, 8), "weight": floats(4, 6, 8), "offsets": ints(5)},
    "moe_combine": {"rows": floats(10, 8), "slots": ints(5, 2), "weights": floats(5, 2)},
    "moe": {
        "x": floats(5, 8),
        "gate_up": floats(4, 6, 8),
        "down": floats(4, 8, 3),
        "experts": ints(5, 2),
        "weights": floats(5, 2),
    },
}


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [
        ("moe_route", {"top_k": 5}, ValueError, "top_k is 5, but there are only 4 experts"),
        ("moe_route", {"top_k": 0}, ValueError, "top_k must be at least 1"),
        ("moe_route", {"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ("moe_route", {"score": "relu"}, ValueError, "unknown score 'relu'"),
        ("moe_route", {"bias": floats(5)}, ValueError, r"bias must have shape \(4,\)"),
        ("moe_dispatch", {"experts": floats(5, 2)}, TypeError, "experts must be int32 or int64"),
        ("moe_dispatch", {"num_experts": 0}, ValueError, "num_experts must be at least 1"),
        ("grouped_linear", {"offsets": ints(4)}, ValueError, r"offsets must have shape \(5,\)"),
        ("grouped_linear", {"weight": floats(4, 8, 6)}, ValueError, r"weight must have shape \(4, 8, 8\)"),
        ("moe_combine", {"weights": floats(5, 3)}, ValueError, r"weights must have shape \(5, 2\)"),
        ("moe_combine", {"rows": floats(10)}, ValueError, r"rows must have shape \(rows, width\)"),
        ("moe", {"down": floats(3, 8, 3)}, ValueError, r"down must have shape \(4, 8, 3\)"),
        ("moe", {"gate_up": floats(4, 7, 8)}, ValueError, "must be even, got 7"),
        ("moe", {"gate_up": floats(0, 6, 8)}, ValueError, "at least one expert"),
        ("moe", {"experts": ints(6, 2)}, ValueError, r"experts must have shape \(5, 2\)"),
        ("moe", {"residual": floats(8)}, ValueError, r"residual must have shape \(5, 8\)"),
        ("moe", {"activation": "swiglu"}, ValueError, "unknown activation 'swiglu'"),
    ],
)
def test_a_bad_argument_is_named(device, op, change, error, message):
    arguments = {
        name: tw.asarray(value, device=device) if isinstance(value, np.ndarray) else value
        for name, value in (GOOD_ARGUMENTS[op] | change).items()
    }
    with pytest.raises(error, match=f"{op}: .*{message}"):
        getattr(tw, op)(**arguments)


def test_too_many_experts_names_the_limit(kernel_device):
    with pytest.raises(tw.UnsupportedError, match="up to 2048 experts"):
        tw.moe_route(tw.zeros((1, 2049), device=kernel_device), 2)


def test_a_second_derivative_raises(place):
    x, *rest = layer_inputs(place=place)
    (dx,) = torch.autograd.grad(tw.moe(x.requires_grad_(), *rest).square().sum(), x, create_graph=True)
    with pytest.raises(tw.UnsupportedError, match="has no derivative"):
        dx.sum().backward()
