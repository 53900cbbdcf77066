"""What the mixture-of-experts ops refuse, and how they say so."""

import contextlib

import numpy as np
import pytest
import torch
from moe_layers import each_path, layer_inputs, looped_layer, on_path, upload

import tilewright as tw
from tilewright.runtime.rules import forced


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


def result_and_fault(device, op, *arguments):
    result = op(*arguments)
    with pytest.raises(IndexError):
        tw.synchronize(device)
    return result


def assert_only_these_are_nan(actual, expected, where):
    expected = np.array(tw.to_numpy(expected))
    assert np.isfinite(expected).all()
    expected[where] = np.nan
    np.testing.assert_allclose(tw.to_numpy(actual), expected, atol=1e-5, equal_nan=True)


@each_path
@pytest.mark.parametrize("format", [None, "q8_0"])
def test_a_bad_expert_makes_only_its_token_nan(kernel_device, path, format):
    x, gate_up, down, experts, weights = upload(kernel_device, *layer_inputs(4, 32, 32))
    stacks = [tw.quantize(stack, format) if format else stack for stack in (gate_up, down)]
    experts, bad = (tw.asarray([[0, -1], [1, other], [-1, -1], [2, 0]], device=kernel_device) for other in (2, 3))
    with on_path(path, x):
        y = result_and_fault(kernel_device, tw.moe, x, *stacks, bad, weights)
        assert_only_these_are_nan(y, tw.moe(x, *stacks, experts, weights), 1)


def test_dispatch_hands_a_bad_expert_on_to_combine(kernel_device):
    experts = tw.asarray([[0, -1], [7, 1], [-1, -5], [1, 0]], device=kernel_device)
    slots, _, offsets = result_and_fault(kernel_device, tw.moe_dispatch, experts, 2)
    assert tw.to_numpy(slots).tolist() == [[0, -1], [-2, 2], [-1, -2], [3, 1]]
    assert tw.to_numpy(offsets).tolist() == [0, 2, 4]
    rows, weights = upload(kernel_device, torch.arange(8.0)[:, None] + 1, torch.ones(4, 2))
    y = result_and_fault(kernel_device, tw.moe_combine, rows, slots, weights)
    np.testing.assert_array_equal(tw.to_numpy(y), [[1], [np.nan], [np.nan], [6]])


@pytest.mark.parametrize(("rows", "format"), [(3, None), (40, None), (40, "q8_0")])
def test_bad_offsets_make_every_row_nan(kernel_device, rows, format):
    x, weight = upload(kernel_device, torch.ones(rows, 32), torch.ones(3, 24, 32))
    offsets = tw.asarray([0, 2, 1, rows], device=kernel_device)
    y = result_and_fault(
        kernel_device, tw.grouped_linear, x, tw.quantize(weight, format) if format else weight, offsets
    )
    assert np.isnan(tw.to_numpy(y)).all()


def test_bad_offsets_make_every_slab_nan(triton_device):
    x, weight = upload(triton_device, torch.ones(9, 32), torch.ones(3, 8, 32))
    offsets = tw.asarray([0, 2, 1, 9], device=triton_device)
    with forced({"triton.moe_slabs.enabled": True, "triton.moe_slabs.max_bytes": 1}):
        y = result_and_fault(triton_device, tw.grouped_linear, x, tw.quantize(weight, "q8_0"), offsets)
    assert y.isnan().all()


def test_a_bad_index_reaches_the_gradients_that_depend_on_it(triton_device, place):
    x, gate_up, down, _, weights = layer_inputs(3, place=place)
    good, bad = (torch.tensor([[0, -1], [1, other], [2, 0]], device=place) for other in (-1, 3))
    x, weights = x.requires_grad_(), weights.requires_grad_()

    def gradients(y):
        return torch.autograd.grad(y, (x, weights), torch.ones_like(y))

    dx, dweights = gradients(result_and_fault(triton_device, tw.moe, x, gate_up, down, bad, weights))
    expected = gradients(tw.moe(x, gate_up, down, good, weights))
    assert_only_these_are_nan(dx, expected[0], 1)
    assert_only_these_are_nan(dweights, expected[1], (1, 1))

    drows, dweights = gradients(result_and_fault(triton_device, tw.moe_combine, x, bad, weights))
    expected = gradients(tw.moe_combine(x, good, weights))
    torch.testing.assert_close(drows, expected[0])
    assert_only_these_are_nan(dweights, expected[1], (1, 1))

    offsets = torch.tensor([0, 2, 1, 3], device=place)
    y = result_and_fault(triton_device, tw.grouped_linear, x.detach(), gate_up.requires_grad_(), offsets)
    y.backward(torch.ones_like(y))
    with contextlib.suppress(IndexError):
        # The backward pass finds the offsets bad again, in a thread of its own on a GPU.
        tw.synchronize(triton_device)
    assert gate_up.grad.isnan().all()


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
        ("moe_route", {"scales": floats(5)}, ValueError, r"scales must have shape \(4,\)"),
        ("moe_route", {"groups": 3}, ValueError, "4 experts do not make 3 equal groups"),
        ("moe_route", {"groups": 4}, ValueError, "groups of two or more"),
        ("moe_route", {"groups": 2, "top_groups": 3}, ValueError, "there are only 2 groups"),
        ("moe_route", {"groups": 2, "top_k": 3}, ValueError, "the top 1 groups hold 2 experts"),
        ("moe_route", {"eps": 1e-6}, ValueError, "needs score='sigmoid'"),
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
        ("moe", {"gated": False}, ValueError, r"down must have shape \(4, 8, 6\)"),
        ("moe", {"gate_up_bias": floats(4, 3)}, ValueError, r"gate_up_bias must have shape \(4, 6\)"),
        ("moe", {"down_bias": floats(8)}, ValueError, r"down_bias must have shape \(4, 8\)"),
        ("moe", {"activation": tw.ClampedSwiGLU(-1.0)}, ValueError, "activation.limit must be"),
        ("moe", {"shared": (floats(2, 8), floats(8, 1))}, TypeError, "must be a tw.SharedExpert, got tuple"),
        ("moe", {"shared": tw.SharedExpert(floats(3, 8), floats(8, 1))}, ValueError, r"gate_up must .* \(2, 8\)"),
        ("moe", {"shared": tw.SharedExpert(floats(2, 8), None)}, TypeError, "needs both gate_up and down"),
        (
            "moe",
            {"shared": tw.SharedExpert(floats(2, 8), floats(8, 1)), "activation": tw.ClampedSwiGLU()},
            ValueError,
            "no shared one",
        ),
    ],
)
def test_a_bad_argument_is_named(device, op, change, error, message):
    def placed(value):
        if isinstance(value, tw.SharedExpert):
            return tw.SharedExpert(*map(placed, value))
        return tw.asarray(value, device=device) if isinstance(value, np.ndarray) else value

    arguments = {name: placed(value) for name, value in (GOOD_ARGUMENTS[op] | change).items()}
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
