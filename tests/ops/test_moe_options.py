"""Groups, biases, other activations and the shared expert, against plain torch."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from adapters import LARGE_GPU, SOFTWARE, pretending
from moe_layers import each_path, layer_inputs, on_path, upload, with_gradients

import tilewright as tw
from tilewright.ops.moe import moe_of_logits
from tilewright.ops.moe.contract import Layer, Logits, Routing
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.runtime.triton.launch import intercepted


def randn(*shapes, dtype=torch.float64):
    rng = torch.Generator().manual_seed(2)
    return [0.4 * torch.randn(shape, generator=rng, dtype=dtype) for shape in shapes]


def test_the_reference_routes_in_groups_as_torchs_topk():
    logits, bias, scales = randn((50, 24), (24,), (24,))

    def with_topk(logits, scales):
        ranked = (logits.sigmoid() + bias).reshape(50, 6, 4)
        is_out = torch.ones(50, 6, dtype=torch.bool).scatter(1, ranked.topk(2).values.sum(-1).topk(2).indices, False)
        experts = ranked.masked_fill(is_out[..., None], -torch.inf).flatten(1).topk(5).indices
        weights = logits.sigmoid().gather(1, experts)
        return weights / (weights.sum(-1, keepdim=True) + 0.1) * scales[experts], experts.int()

    def ours(logits, scales):
        return tw.reference.moe_route(
            logits, 5, score="sigmoid", bias=bias, groups=6, top_groups=2, eps=0.1, scales=scales
        )

    assert torch.equal(ours(logits, scales)[1], with_topk(logits, scales)[1])
    assert not torch.equal(ours(logits, scales)[1], tw.reference.moe_route(logits, 5, score="sigmoid", bias=bias)[1])
    torch.testing.assert_close(*(with_gradients(lambda *x, f=f: f(*x)[0], [logits, scales]) for f in (ours, with_topk)))


def test_a_group_is_judged_by_its_two_best(device):
    """The first has the best expert, and the second the best sum. The third's NaN counts for nothing."""
    logits = tw.asarray([[9.0, -9.0, -9.0, 1.0, 1.0, 1.0, np.nan, 2.0, 2.0]], "float32", device=device)
    _, experts = tw.moe_route(logits, 6, score="sigmoid", groups=3, top_groups=2)
    assert tw.to_numpy(experts).tolist() == [[7, 8, 3, 4, 5, 6]]


def clamped(both):
    gate, up = both.chunk(2, dim=-1)
    gate = gate.clamp(max=0.5)
    return gate * torch.sigmoid(1.3 * gate) * (up.clamp(-0.5, 0.5) + 1)


@pytest.mark.parametrize(
    ("options", "inner", "between"),
    [
        ({"activation": tw.ClampedSwiGLU(0.5, 1.3)}, 16, clamped),
        ({"activation": "relu2", "gated": False}, 32, lambda x: x.relu() ** 2),
    ],
)
def test_the_reference_with_biases_is_a_loop_over_routes(options, inner, between):
    x, gate_up, _, experts, weights = layer_inputs(dtype=torch.float64)
    inputs = [x, gate_up, weights, *randn((3, 24, inner), (3, 32), (3, 24))]

    def looped(x, gate_up, weights, down, first, second):
        each = [F.linear(between(F.linear(x, gate_up[e], first[e])), down[e], second[e]) for e in range(3)]
        return sum((weights * (experts == e)).sum(1, keepdim=True) * rows for e, rows in enumerate(each))

    def ours(x, gate_up, weights, down, first, second):
        return tw.reference.moe(x, gate_up, down, experts, weights, gate_up_bias=first, down_bias=second, **options)

    torch.testing.assert_close(with_gradients(ours, inputs), with_gradients(looped, inputs))


def test_the_reference_adds_a_shared_expert_of_the_normalised_token():
    x, *routed = layer_inputs(dtype=torch.float64)
    gain, gate_up, down, gate = randn((24,), (10, 24), (24, 5), (1, 24))
    shared, normed = tw.SharedExpert(gate_up, down, gate), F.rms_norm(x, (24,), gain, 0.1)
    term = (F.silu(normed @ gate_up[:5].T) * (normed @ gate_up[5:].T)) @ down.T * (normed @ gate.T).sigmoid()
    y = tw.reference.moe(x, *routed, shared=shared, norm=tw.Norm(gain, 0.1), residual=x, scale=0.3)
    torch.testing.assert_close(y, x + 0.3 * (tw.reference.moe(normed, *routed) + term))


@each_path
@pytest.mark.parametrize("row", [0, 16], ids=["gate", "up"])
def test_the_clamp_hides_no_nan(device, path, row):
    x, gate_up, down, experts, weights = layer_inputs(4)
    gate_up[1, row, 0] = torch.nan
    inputs = upload(device, x, gate_up, down, experts, weights)
    with on_path(path, inputs[0]):
        y = tw.to_numpy(tw.moe(*inputs, activation=tw.ClampedSwiGLU()))
    is_routed = (experts == 1).any(1).tolist()
    assert np.isnan(y).all(1).tolist() == np.isnan(y).any(1).tolist() == is_routed and len(set(is_routed)) == 2


@pytest.mark.parametrize("trains", [False, True])
def test_every_option_compiles_whole_and_replays(place, trains):
    x, gate_up, down, _, _ = layer_inputs(2, num_experts=4, place=place)
    shapes = (4,), (4, 32), (4, 24), (24,), (10, 24), (24, 5), (1, 24)
    inputs = [x, gate_up, down, *(each.to(place) for each in randn(*shapes, dtype=torch.float32))]

    def layer(ops, x, gate_up, down, scales, first, second, gain, *shared):
        weights, experts = ops.moe_route(x[:, :4], 2, score="sigmoid", groups=2, eps=0.1, scales=scales)
        y = ops.moe(x, gate_up, down, experts, weights, shared=tw.SharedExpert(*shared), norm=tw.Norm(gain))
        options = {"gate_up_bias": first, "down_bias": second, "activation": tw.ClampedSwiGLU(0.5)}
        return ops.moe(y, gate_up, down, experts, weights, residual=x, **options)

    def results(function, ops):
        return with_gradients(lambda *x: function(ops, *x), inputs) if trains else function(ops, *inputs)

    expected = results(layer, tw.reference)
    for function in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer, layer, layer):
        torch.testing.assert_close(results(function, tw), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("count", "tokens", "options"),
    [(128, 1, {}), (13, 2, {"renormalize": False}), (30, 2, {"score": "sigmoid", "groups": 5, "top_groups": 2})],
)
def test_a_layer_that_picks_its_own_routes_picks_those_of_moe_route(place, count, tokens, options):
    x, gate_up, down, _, _ = layer_inputs(tokens, num_experts=count, place=place)
    values, bias, scales, *shared = (
        each.to(x) for each in randn((tokens, count), (count,), (count,), (16, 24), (24, 8), (1, 24))
    )
    # Two tie, and one ranks last.
    values[:, 1:3], bias[1:3], values[:, 4] = 9.0, 0.5, -torch.inf
    layer = Layer(gate_up, down, None, None, tw.SharedExpert(*shared), "silu", gated=True)
    weights, experts = tw.reference.moe_route(values, 4, bias=bias, scales=scales, **options)
    expected = tw.reference.moe(x, gate_up, down, experts, weights, shared=layer.shared, residual=x)
    logits, launched = Logits(values, bias, scales, Routing(4, **options)), []
    torch.testing.assert_close(moe_of_logits(x, layer, logits, residual=x), expected, rtol=1e-4, atol=1e-4)
    with intercepted(lambda kernel, *_: launched.append(kernel.__name__)):
        moe_of_logits(x, layer, logits)
    assert launched == ["moe_gemv", "moe_down_gemv"]


@pytest.mark.parametrize(
    ("count", "tokens", "routing", "has_bias", "adapter"),
    [
        (128, 1, Routing(8, renormalize=False), False, LARGE_GPU),
        (45, 2, Routing(4), True, SOFTWARE),
        (30, 2, Routing(4, "sigmoid", eps=0.1, groups=5, top_groups=2), True, LARGE_GPU),
    ],
)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_webgpus_first_gemv_picks_the_routes_of_moe_route(
    webgpu, count, tokens, routing, has_bias, adapter, is_quantized
):
    x, gate_up, down = upload(webgpu, *layer_inputs(tokens, 64, 32, count)[:3])
    shapes = (tokens, count), (count,), (count,), (64, 64), (64, 32), (1, 64)
    values, bias, scales, *shared = randn(*shapes, dtype=torch.float32)
    # Two tie, and one ranks last.
    values[:, 1:3], bias[1:3], values[:, 4] = 2.0, 0.5, -torch.inf
    values, bias, scales, *shared = upload(webgpu, values, bias, scales, *shared)
    stacks = [tw.quantize(each, "q8_0") if is_quantized else each for each in (gate_up, down)]
    layer = Layer(*stacks, None, None, tw.SharedExpert(*shared) if has_bias else None, "silu", gated=True)
    logits, device = Logits(values, bias if has_bias else None, scales, routing), get_device(webgpu)

    def run():
        with pretending(adapter), mock.patch.object(device, "dispatch", wraps=device.dispatch) as dispatch:
            out = tw.to_numpy(moe_of_logits(x, layer, logits, residual=x))
        return out, [call.args[0].path.stem for call in dispatch.call_args_list]

    with forced({"webgpu.moe_picking.most_groups": 0}):
        expected, apart = run()
    out, together = run()
    assert apart == ["route", *together] and together == ["gate_up_gemv", "down_gemv"]
    np.testing.assert_allclose(out, expected, rtol=1e-6, atol=1e-6, equal_nan=False)
