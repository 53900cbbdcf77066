import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.check import run_case
from tilewright.ops.case import KERNEL_FLOATS, Case, integers, normal
from tilewright.runtime.rules import forced

PATHS = {"sorted": 0, "unsorted": 99}
each_path = pytest.mark.parametrize("path", PATHS)


def on_path(path, x):
    backend = tw.backend_of(x)
    return forced({} if backend == "reference" else {f"{backend}.moe.few_tokens": PATHS[path]})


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


def layer_from_steps(x, gate_up, down, experts, weights):
    slots, tokens, offsets = tw.moe_dispatch(experts, len(down))
    gate, up = tw.grouped_linear(x[tokens.long()], gate_up, offsets).chunk(2, dim=-1)
    return tw.moe_combine(tw.grouped_linear(torch.nn.functional.silu(gate) * up, down, offsets), slots, weights)


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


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


def test_each_gradient_alone_is_the_same(place):
    inputs = layer_inputs(place=place)
    together = with_gradients(lambda *inputs: tw.moe(*inputs).sum(), inputs)[1:]
    for index, expected in zip((0, 1, 2, 4), together, strict=True):
        alone = with_gradients(
            lambda leaf, index=index: tw.moe(*inputs[:index], leaf, *inputs[index + 1 :]).sum(), [inputs[index]]
        )
        assert_same_bits(alone[1], expected)


def test_a_second_derivative_raises(place):
    x, *rest = layer_inputs(place=place)
    (dx,) = torch.autograd.grad(tw.moe(x.requires_grad_(), *rest).square().sum(), x, create_graph=True)
    with pytest.raises(tw.UnsupportedError, match="has no derivative"):
        dx.sum().backward()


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


@settings(max_examples=4)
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
    run_case(Case("moe", str(sizes), arguments, gradients=gradients), kernel_device)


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
def test_a_full_grid_repeats_and_matches_the_reference():
    """Large enough for every pipeline stage to be reused, and for a race to show."""
    inputs = layer_inputs(4099, 1024, 768, 32, 8, dtype=torch.bfloat16, place="cuda")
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

    with forced({"triton.chaining.enabled": False}):
        expected = layers(x)
    replay = tw.record(layers, x)
    for _ in range(20):
        assert_same_bits(replay(), expected)
