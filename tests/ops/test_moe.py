import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_layers import assert_same_bits, each_path, layer_inputs, looped_layer, on_path, upload, with_gradients

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops._common.case import KERNEL_FLOATS, Case, integers, normal
from tilewright.ops.moe.triton import binding


def layer_from_steps(x, gate_up, down, experts, weights):
    slots, tokens, offsets = tw.moe_dispatch(experts, len(down))
    gate, up = tw.grouped_linear(x[tokens.long()], gate_up, offsets).chunk(2, dim=-1)
    return tw.moe_combine(tw.grouped_linear(torch.nn.functional.silu(gate) * up, down, offsets), slots, weights)


def test_the_reference_is_a_loop_over_routes():
    inputs = layer_inputs(dtype=torch.float64)
    torch.testing.assert_close(with_gradients(tw.reference.moe, inputs), with_gradients(looped_layer, inputs))


@pytest.mark.parametrize("layer", [tw.moe, layer_from_steps])
def test_the_kernels_are_a_loop_over_routes(place, layer):
    inputs = layer_inputs(place=place)
    torch.testing.assert_close(with_gradients(layer, inputs), with_gradients(looped_layer, inputs))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_the_reference_routes_as_torchs_topk(score, renormalize, biased):
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(20, 9, generator=rng)
    bias = 0.3 * torch.randn(9, generator=rng) if biased else None
    options = {"score": score, "renormalize": renormalize, "bias": bias}

    def with_topk(logits):
        scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
        experts = (scores + bias if biased else scores).topk(3).indices
        weights = scores.gather(-1, experts)
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts.int()

    assert_same_bits(tw.reference.moe_route(logits, 3, **options)[1], with_topk(logits)[1])
    torch.testing.assert_close(
        with_gradients(lambda logits: tw.reference.moe_route(logits, 3, **options)[0], [logits]),
        with_gradients(lambda logits: with_topk(logits)[0], [logits]),
    )


def test_dispatch_is_a_stable_sort(device):
    results = tw.moe_dispatch(tw.asarray([[2, 0], [-1, 2], [3, 3]], device=device), 5)
    slots, tokens, offsets = (tw.to_numpy(x).tolist() for x in results)
    assert slots == [[1, 0], [-1, 2], [3, 4]]
    assert tokens == [0, 0, 1, 2, 2, -1]
    assert offsets == [0, 1, 1, 3, 5, 5]


def test_combine_sums_in_k_order(device):
    """In float32, 2^24 + 1 is 2^24."""
    rows = tw.asarray([[2.0**24], [1.0], [-(2.0**24)]], device=device)
    slots = tw.asarray([[0, 1, 2], [0, 2, 1]], device=device)
    assert tw.to_numpy(tw.moe_combine(rows, slots, tw.asarray([[1.0] * 3] * 2, device=device))).tolist() == [[0], [1]]


@pytest.mark.parametrize(("renormalize", "weight"), [(False, 0.25), (True, 0.5)])
def test_equal_logits_choose_the_lowest_experts(device, renormalize, weight):
    weights, experts = tw.moe_route(tw.zeros((1, 4), device=device), 2, renormalize=renormalize)
    assert tw.to_numpy(experts).tolist() == [[0, 1]]
    np.testing.assert_allclose(tw.to_numpy(weights), weight, rtol=1e-6)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_token_of_nan_gets_real_experts_and_spoils_no_other(device, score):
    x, gate_up, down, _, _ = layer_inputs(tokens=20)
    runs = []
    for padding in (0.0, torch.nan):
        x[1] = padding
        tokens, logits, bias, *stacks = upload(device, x, x[:, :3], torch.tensor([0.0, 0.1, 0.2]), gate_up, down)
        with np.errstate(invalid="ignore"):
            weights, experts = tw.moe_route(logits, 2, score=score, bias=bias)
            runs.append([tw.to_numpy(result) for result in (experts, tw.moe(tokens, *stacks, experts, weights))])
    assert runs[1][0][1].tolist() == [0, 1]
    np.testing.assert_array_equal(np.delete(runs[1][0], 1, 0), np.delete(runs[0][0], 1, 0))
    np.testing.assert_allclose(np.delete(runs[1][1], 1, 0), np.delete(runs[0][1], 1, 0), atol=1e-6)


def test_nan_in_dropped_routes_reaches_no_gradient(place):
    x, gate_up, down, experts, weights = clean = layer_inputs(place=place)
    experts[experts == 1] = -1
    experts[2] = -1
    expected = with_gradients(tw.moe, clean)
    x[2] = gate_up[1] = down[1] = weights[experts == -1] = torch.nan
    assert_same_bits(with_gradients(tw.moe, clean), expected)


@each_path
def test_a_replay_follows_new_routes(device, path):
    x, gate_up, down, _, _ = layer_inputs()
    logits = x[:, :3].clone()

    def step(logits, *operands):
        weights, experts = tw.moe_route(logits, 2)
        return tw.moe(*operands, experts, weights)

    inputs = upload(device, logits, x, gate_up, down)
    with on_path(path, inputs[0]):
        replay = tw.record(step, *inputs)
        # The second leaves one expert with no rows.
        for changed in (-logits, logits + torch.tensor([0.0, -99.0, 0.0])):
            tw.copy(*upload(device, changed), inputs[0])
            best = changed.topk(2)
            expected = looped_layer(x, gate_up, down, best.indices, best.values.softmax(-1))
            np.testing.assert_allclose(tw.to_numpy(replay()), expected, atol=1e-5)


def routed_layer(x, gate_up, down, router):
    weights, experts = tw.moe_route(x @ router.T, 2)
    return tw.moe(x, gate_up, down, experts, weights)


def test_gradients_repeat_and_survive_a_second_backward_pass(place):
    x, gate_up, down, _, _ = layer_inputs(tokens=40, place=place)
    leaves = [leaf.requires_grad_() for leaf in (x, gate_up, down, x[:3].clone())]
    y = routed_layer(*leaves)
    summed = torch.autograd.grad(y.sum(), leaves, retain_graph=True)
    assert all(gradient.any() for gradient in summed)
    assert_same_bits(torch.autograd.grad(y, leaves, torch.ones_like(y)), summed)
    assert_same_bits(torch.autograd.grad(routed_layer(*leaves).sum(), leaves), summed)


def test_gate_and_up_are_freed_before_the_weights_gradients(place, monkeypatch):
    x, gate_up, down, experts, weights = layer_inputs(place=place)
    saved = []

    def pack(tensor):
        saved.append(weakref.ref(copy := tensor.detach().clone()))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda copy: copy):
        y = tw.moe(x, gate_up, down.requires_grad_(), experts, weights)
    preact, last_gemm, were_held = saved[-1], binding._down_gradient, []
    assert preact().shape == (experts.numel(), gate_up.shape[1])
    monkeypatch.setattr(binding, "_down_gradient", lambda *args: were_held.append(preact()) or last_gemm(*args))
    y.sum().backward()
    assert were_held == [None]


def test_each_gradient_alone_is_the_same(place):
    inputs = layer_inputs(place=place)
    together = with_gradients(lambda *inputs: tw.moe(*inputs).sum(), inputs)[1:]
    for index, expected in zip((0, 1, 2, 4), together, strict=True):
        alone = with_gradients(
            lambda leaf, index=index: tw.moe(*inputs[:index], leaf, *inputs[index + 1 :]).sum(), [inputs[index]]
        )
        assert_same_bits(alone[1], expected)


def test_one_compiled_graph_serves_any_number_of_tokens(place):
    torch.compiler.reset()
    backend = "inductor" if place == "cuda" else "aot_eager"
    compiled = torch.compile(routed_layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((7, "default"), (19, "fail_on_recompile")):
        x, gate_up, down, _, _ = layer_inputs(tokens, place=place)
        inputs = [x, gate_up, down, x[:3].clone()]
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(routed_layer, inputs))


@pytest.mark.parametrize("layer", [tw.moe, layer_from_steps])
def test_autocast_multiplies_in_its_dtype_and_returns_float32_gradients(place, layer):
    inputs = layer_inputs(place=place)
    y, *gradients = with_gradients(torch.autocast(place, torch.bfloat16)(layer), inputs)
    narrow, *expected = with_gradients(layer, [x.bfloat16() for x in inputs[:3]] + inputs[3:])
    assert_same_bits(y, narrow)
    assert_same_bits(gradients[1:], [gradient.float() for gradient in expected[1:]])
    assert gradients[0].dtype == torch.float32


@settings(max_examples=4 if torch.cuda.is_available() else 2)
@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (40, 70, 40, 5, 4))),
    dtype=st.sampled_from(KERNEL_FLOATS),
    gradients=st.booleans(),
)
def test_any_shape(kernel_device, sizes, dtype, gradients):
    tokens, hidden, inner, num_experts, top_k = sizes
    arguments = {
        "x": normal((tokens, hidden), dtype),
        "gate_up": normal((num_experts, 2 * inner, hidden), dtype, hidden**-0.5),
        "down": normal((num_experts, hidden, inner), dtype, inner**-0.5),
        "experts": integers((tokens, top_k), -1, num_experts),
        "weights": normal((tokens, top_k)),
    }
    run_case(Case("moe", str(sizes), arguments, gradients=gradients, drawn=True), kernel_device)
