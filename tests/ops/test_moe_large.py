"""The mixture-of-experts kernels at sizes that only a GPU can run."""

import pytest
import torch
from moe_layers import PATHS, assert_same_bits, layer_inputs, looped_layer, on_path, upload, with_gradients

import tilewright as tw
from tilewright.ops.moe import moe_of_logits
from tilewright.ops.moe.contract import Layer, Logits, Routing
from tilewright.runtime.rules import forced


def assert_near(actual, expected):
    """Within bfloat16's rounding of the largest value."""
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0.02 * expected.abs().max().item())


@pytest.mark.gpu
def test_grouped_linear_reaches_an_expert_past_32_bit_offsets():
    torch.manual_seed(0)
    weight = torch.zeros(64, 4096, 14336, dtype=torch.bfloat16, device="cuda")
    weight[63].normal_(std=0.01)
    x = torch.randn(200, 14336, dtype=torch.bfloat16, device="cuda")
    offsets = torch.tensor([0] * 64 + [200], device="cuda")
    y, dx, dweight = with_gradients(lambda x, weight: tw.grouped_linear(x, weight, offsets), [x, weight])
    for actual, expected in zip(
        (y, dx, dweight[63]), with_gradients(torch.nn.functional.linear, [x, weight[63]]), strict=True
    ):
        assert_near(actual, expected)
    assert not dweight[:63].any()


@pytest.mark.gpu
def test_webgpu_reaches_an_expert_past_31_bit_offsets():
    rng = torch.Generator().manual_seed(0)
    x, matrix = (torch.randn(rows, 14336, generator=rng).half() for rows in (3, 4096))
    weight = tw.zeros((64, 4096, 14336), "float16", device="webgpu")
    tw.copy(*upload("webgpu", matrix), weight[63])
    y = tw.grouped_linear(*upload("webgpu", x), weight, tw.asarray([0] * 64 + [3], device="webgpu"))
    assert_near(torch.from_numpy(tw.to_numpy(y)), x.float() @ matrix.float().T)


@pytest.mark.gpu
def test_the_layer_reaches_an_expert_past_32_bit_offsets():
    x, *last, _, weights = layer_inputs(3, 4096, 14336, 1, dtype=torch.bfloat16, place="cuda")
    stacks = [matrix.new_zeros(64, *matrix.shape[1:]) for matrix in last]
    for stack, matrix in zip(stacks, last, strict=True):
        stack[63] = matrix[0]
    experts = torch.full((3, 2), 63, device="cuda")
    expected = looped_layer(x.float(), *(matrix.float() for matrix in last), experts - 63, weights)
    for path in PATHS:
        with on_path(path, x):
            assert_near(tw.moe(x, *stacks, experts, weights), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [(4099, 1024, 768, 32, 8), (3001, 843, 330, 13, 2), (3001, 2312, 1160, 3, 2)],
    ids=["aligned", "odd", "wide"],
)
def test_a_full_grid_repeats_and_matches_the_reference(sizes):
    """Large enough for every pipeline stage to be reused, and for a race to show."""
    inputs = layer_inputs(*sizes, dtype=torch.bfloat16, place="cuda")
    first = with_gradients(tw.moe, inputs)
    for actual, expected in zip(first, with_gradients(tw.reference.moe, inputs), strict=True):
        assert_near(actual, expected)
    for _ in range(5):
        assert_same_bits(with_gradients(tw.moe, inputs), first)


@pytest.mark.gpu
def test_overlapped_launches_wait_for_their_inputs():
    x, gate_up, down, _, _ = layer_inputs(1, 1024, 512, 32, dtype=torch.bfloat16, place="cuda")

    def layers(x):
        for _ in range(24):
            weights, experts = tw.moe_route(x[:, :32], 8)
            x = tw.moe(x, gate_up, down, experts, weights, residual=x, scale=0.2)
        return x

    with forced({"triton.pdl.enabled": False}):
        expected = layers(x)
    replay = tw.record(layers, x)
    for _ in range(20):
        assert_same_bits(replay(), expected)


@pytest.mark.gpu
def test_overlapped_launches_wait_for_the_routes_that_they_pick():
    x, *stacks, _, _ = layer_inputs(1, 1024, 512, 32, dtype=torch.bfloat16, place="cuda")
    layer = Layer(*(tw.quantize(stack, "q4_0") for stack in stacks), None, None, None, "silu", gated=True)

    def layers(x):
        for _ in range(24):
            x = moe_of_logits(x, layer, Logits(x[:, :32], None, None, Routing(8)), residual=x, scale=0.2)
        return x

    with forced({"triton.pdl.enabled": False}):
        expected = layers(x)
    for _ in range(20):
        assert_same_bits(layers(x), expected)
    # A new input each time, so that the last replay's routes are the wrong ones.
    other = x.roll(1)
    expected_other, replay = layers(other), tw.record(layers, held := x.clone())
    for source, result in [(other, expected_other), (x, expected)] * 20:
        held.copy_(source)
        assert_same_bits(replay(), result)
