"""`tilewright.tcnn`, against a statement of tiny-cuda-nn's layout in plain torch that shares no code with it."""

import copy
import itertools
import math
import pickle

import pytest
import torch

import tilewright.tcnn as tcnn

GRID = {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 5, "base_resolution": 4}
NETWORK = {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1, "activation": "Tanh"}
ACTIVATIONS = {
    "None": lambda z: z,
    "ReLU": torch.relu,
    "LeakyReLU": lambda z: torch.where(z > 0, z, z / 100),
    "SiLU": lambda z: z * torch.sigmoid(z),
    "Exponential": torch.exp,
    "Sine": torch.sin,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Softplus": lambda z: torch.log1p(torch.exp(10 * z)) / 10,
    "Squareplus": lambda z: (10 * z + torch.sqrt(100 * z * z + 4)) / 20,
}


def plain_grid(x, table):
    """GRID in two dimensions: 16 entries that are indexed directly, then 64 corners hashed into 32."""
    assert table.shape == (2 * (16 + 32),)
    levels = []
    for resolution, entries in zip((4, 8), table.view(-1, 2).split([16, 32]), strict=True):
        position = x * (resolution - 1) + 0.5
        cell, total = position.floor().long(), 0
        for corner in torch.tensor(list(itertools.product((0, 1), repeat=2))):
            i, j = (cell + corner).unbind(1)
            index = i + j * resolution if resolution**2 <= len(entries) else i ^ (j * 2654435761)
            weight = torch.where(corner == 1, position - cell, 1 - (position - cell)).prod(1, keepdim=True)
            total = total + weight * entries[index % len(entries)]
        levels.append(total)
    return torch.cat(levels, 1)


def padded(features, value):
    return torch.nn.functional.pad(features, (0, -features.shape[1] % 16), value=value)


def plain_network(features, params, config, outputs):
    widths = [config["n_neurons"]] * config["n_hidden_layers"]
    names = [config.get("activation", "ReLU")] * len(widths) + [config.get("output_activation", "None")]
    for width, name in zip([*widths, math.ceil(outputs / 16) * 16], names, strict=True):
        count = width * features.shape[1]
        features, params = ACTIVATIONS[name](features @ params[:count].view(width, -1).T), params[count:]
    assert params.numel() == 0
    return features[:, :outputs]


def plain_field(x, params):
    return plain_network(padded(plain_grid(x, params[-96:]), 0), params[:-96], NETWORK, 3)


def loaded(module, place="cpu"):
    """The module with a state of large values, and those values in float64."""
    params = torch.rand(module.params.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    module.load_state_dict({"params": params})
    return module.to(place), params.double().requires_grad_()


def points(columns, place="cpu"):
    x = torch.rand(21, columns, generator=torch.Generator().manual_seed(1))
    return x.to(place, copy=True).requires_grad_(), x.double().requires_grad_()


def assert_near(found, expected, share=5e-3):
    assert found.shape == expected.shape
    assert (found.cpu().double() - expected).abs().max() < share * expected.abs().max()


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def field():
    return tcnn.NetworkWithInputEncoding(n_input_dims=2, n_output_dims=3, encoding_config=GRID, network_config=NETWORK)


def test_a_field_and_its_tiny_gradients_have_the_layout(place):
    (module, params), (x, exact_x) = loaded(field(), place), points(2, place)
    with torch.autocast(place, torch.bfloat16):
        y, expected = module(x), plain_field(exact_x, params)
    assert y.dtype == torch.float16
    assert_near(y, expected)
    # float16's smallest number: with no loss scale, the first matmul would round it to 0.
    for values in (y.float(), expected):
        (values.sum() * 2.0**-24).backward()
    assert_near(x.grad, exact_x.grad)
    for part in (slice(None, -96), slice(-96, None)):
        assert_near(module.params.grad[part], params.grad[part])


def test_repeated_calls_see_new_points_and_parameters(place):
    """The last of them takes the fast path, in both directions."""
    torch.manual_seed(0)
    module = field().to(place)
    for _ in range(3):
        torch.nn.init.uniform_(module.params, -0.5, 0.5)
        x = torch.rand(5, 2, device=place)
        (found,) = torch.autograd.grad(y := module(x), module.params, torch.ones_like(y))
    params = module.params.detach().cpu().double().requires_grad_()
    assert_near(y, expected := plain_field(x.cpu().double(), params))
    assert_near(found, torch.autograd.grad(expected.sum(), params)[0])


def eikonal_loss(function, x):
    y = function(x)
    (slope,) = torch.autograd.grad(y[:, 0], x, torch.ones_like(y[:, 0]), create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean() + y.to(slope.dtype).square().mean()


def test_a_loss_on_the_input_gradient_has_true_second_derivatives(place):
    (module, params), (x, exact_x) = loaded(field(), place), points(2, place)
    eikonal_loss(module, x).backward()
    eikonal_loss(lambda x: plain_field(x, params), exact_x).backward()
    assert_near(x.grad, exact_x.grad)
    assert_near(module.params.grad, params.grad)


@pytest.mark.usefixtures("without_kernels")
def test_second_derivatives_pass_through_separate_modules():
    (encoding, table), (network, matrices) = loaded(tcnn.Encoding(2, GRID)), loaded(tcnn.Network(4, 3, NETWORK))
    x, exact_x = points(2)
    eikonal_loss(torch.nn.Sequential(encoding, network), x).backward()
    eikonal_loss(lambda x: plain_network(padded(plain_grid(x, table), 1), matrices, NETWORK, 3), exact_x).backward()
    for found, expected in ((x, exact_x), (encoding.params, table), (network.params, matrices)):
        assert_near(found.grad, expected.grad)


@pytest.mark.usefixtures("without_kernels")
def test_a_module_applied_twice_counts_each_call_once():
    (module, params), (x, exact_x) = loaded(tcnn.Network(3, 3, NETWORK)), points(3)
    (found,) = torch.autograd.grad(module(module(x)).float().sum(), module.params, create_graph=True)
    for _ in range(2):
        exact_x = plain_network(padded(exact_x, 1), params, NETWORK, 3)
    assert_near(found, torch.autograd.grad(exact_x.sum(), params)[0])


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize(
    ("inputs", "outputs", "config"),
    [
        *[(3, 2, NETWORK | {"activation": name, "output_activation": name}) for name in ACTIVATIONS],
        (32, 16, {"otype": "FullyFusedMLP", "n_neurons": 32, "n_hidden_layers": 3}),
        (17, 17, {"otype": "CutlassMLP", "n_neurons": 24, "n_hidden_layers": 2}),
        (5, 1, {"otype": "CutlassMLP", "n_neurons": 24, "n_hidden_layers": 0}),
    ],
)
def test_a_network_pads_its_input_with_ones_and_its_output_with_spare_rows(inputs, outputs, config):
    (module, params), (x, exact_x) = loaded(tcnn.Network(inputs, outputs, config)), points(inputs)
    assert_near(module(x), plain_network(padded(exact_x, 1), params, config, outputs))


@pytest.mark.usefixtures("without_kernels")
def test_a_composite_has_the_layout():
    nested = [
        {"otype": "Identity", "n_dims_to_encode": 1},
        {**GRID, "n_dims_to_encode": 2},
        {"otype": "Frequency", "n_dims_to_encode": 1, "n_frequencies": 2},
        {"otype": "SphericalHarmonics", "degree": 2},
    ]
    module, params = loaded(tcnn.NetworkWithInputEncoding(7, 2, {"otype": "Composite", "nested": nested}, NETWORK))
    x, exact = points(7)
    ones, direction = torch.ones(len(x), 1).double(), 2 * exact[:, 4:] - 1
    waves = [wave(exact[:, 3:4] * math.pi * 2**octave) for octave in (0, 1) for wave in (torch.sin, torch.cos)]
    first_band = math.sqrt(3 / (4 * math.pi)) * direction[:, [1, 2, 0]] * torch.tensor([-1, 1, -1])
    harmonics = [ones, ones, ones / math.sqrt(4 * math.pi), first_band]
    features = torch.cat([exact[:, :1], ones, plain_grid(exact[:, 1:3], params[-96:]), *waves, *harmonics], 1)
    assert_near(module(x), plain_network(features, params[:-96], NETWORK, 2))


@pytest.mark.usefixtures("without_kernels")
def test_a_large_exponential_has_a_finite_gradient():
    module = tcnn.Network(1, 1, {"otype": "CutlassMLP", "n_hidden_layers": 0, "output_activation": "Exponential"}).cpu()
    torch.nn.init.constant_(module.params, 10 / 16)
    (module(torch.ones(1, 1)).float() * 1e-3).sum().backward()
    assert module.params.grad[0].item() == pytest.approx(math.exp(10) * 1e-3, rel=5e-3)


@pytest.mark.usefixtures("without_kernels")
def test_attributes_and_defaults():
    module = field()
    assert (module.n_input_dims, module.n_output_dims, module.seed, module.loss_scale) == (2, 3, 1337, 128)
    assert (module.encoding_config, module.network_config, module.dtype) == (GRID, NETWORK, torch.float16)
    assert list(module.state_dict()) == ["params"] and module.params.dtype == torch.float32
    assert module.params.is_cuda == torch.cuda.is_available() and "n_neurons" in repr(module)
    module.jit_fusion = tcnn.supports_jit_fusion()
    tcnn.free_temporary_memory()
    assert module.cpu()(torch.rand(4, 0, 2).double()).shape == (4, 0, 3)

    exact = tcnn.Encoding(2, GRID, dtype=torch.float32).cpu()
    assert (exact.n_output_dims, exact.loss_scale, exact(torch.rand(1, 2)).dtype) == (4, 1, torch.float32)
    fixed = tcnn.Encoding(3, {"otype": "SphericalHarmonics", "degree": 3}).cpu()
    features = fixed(torch.rand(5, 3))
    features.sum().backward()
    assert (features.shape, features.dtype, fixed.params.grad.shape) == ((5, 9), torch.float16, (0,))


@pytest.mark.parametrize(("activation", "bounds"), [("ReLU", [6 / 80, 6 / 80]), ("Sine", [(30 / 16) ** 2, 6 / 64])])
def test_parameters_start_uniform_within_tiny_cuda_nns_bounds(activation, bounds):
    config = NETWORK | {"n_neurons": 64, "activation": activation}
    params = [tcnn.NetworkWithInputEncoding(2, 3, GRID, config, seed).params for seed in (1, 1, 2)]
    assert torch.equal(params[0], params[1]) and not torch.equal(params[0], params[2])
    parts = [*params[0].split([1024, 1024, 96]), tcnn.Encoding(2, GRID).params]
    for part, bound in zip(parts, [*map(math.sqrt, bounds), 1e-4, 1e-4], strict=True):
        assert -bound <= part.min() < -0.9 * bound and 0.9 * bound < part.max() <= bound


@pytest.mark.parametrize(
    "twin_of",
    [
        pytest.param(lambda module: pickle.loads(pickle.dumps(module)), id="pickled"),
        pytest.param(lambda module: copy.deepcopy(module).half(), id="halved"),
        pytest.param(
            lambda module: torch.compile(copy.deepcopy(module), backend="aot_eager", fullgraph=True),
            id="compiled",
            marks=pytest.mark.gpu,
        ),
    ],
)
@pytest.mark.usefixtures("without_kernels")
def test_a_copy_agrees(twin_of, place):
    (module, _), (x, _) = loaded(field(), place), points(2, place)
    twin, expected = twin_of(module), module(x)
    (gradient,) = torch.autograd.grad(expected.float().sum(), module.params)
    (y := twin(x)).float().sum().backward()
    assert_near(y, expected.cpu())
    assert_near(twin.params.grad, gradient.cpu())
    assert module.params.grad is None


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 2\), got \(5, 3\)"):
        field()(torch.rand(5, 3))
    with pytest.raises(ValueError, match=r"float16, torch\.float32 or None"):
        tcnn.Encoding(2, GRID, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"parts of a Sum must have one width, got \[2, 24\]"):
        tcnn.Encoding(3, reduced("Sum", {"otype": "Identity"}, {"otype": "TriangleWave"}))


def test_what_tiny_cuda_nn_ignores_is_ignored_with_one_warning():
    progressive = {"include_xyz": True, "start_level": 4, "start_step": 0, "update_steps": 1000}
    encoding = GRID | progressive | {"n_dims_to_encode": 3, "base_resolution": 4.7, "stochastic_interpolation": True}
    network = NETWORK | {"sphere_init": False, "n_neuron": 64, "n_output_dims": 9}
    with pytest.warns(UserWarning) as caught:
        module = tcnn.NetworkWithInputEncoding(2, 3, encoding, network)
    (warning,) = caught
    named = *progressive, "n_dims_to_encode is 3", "4.7 to 4", "sphere_init", "mean 'n_neurons'", "n_output_dims is 9"
    assert all(words in str(warning.message) for words in named) and warning.filename == __file__
    x = torch.rand(9, 2, device=module.params.device)
    assert torch.equal(module(x), tcnn.NetworkWithInputEncoding(2, 3, GRID, NETWORK)(x))
    with pytest.warns(UserWarning, match=r"nested\[0\]: HashGrid ignores 'include_xyz'"):
        assert tcnn.Encoding(2, {"otype": "Composite", "nested": [GRID | progressive]}).n_output_dims == 4


def test_no_hidden_layer_needs_no_neurons():
    module = tcnn.Network(16, 3, {"otype": "CutlassMLP", "n_hidden_layers": 0, "n_neurons": 0})
    x = torch.rand(9, 16, device=module.params.device)
    assert_near(module(x), (x @ module.params.view(16, 16)[:3].T).detach().cpu())


def reduced(reduction, *parts):
    nested = [{"n_dims_to_encode": 2, "dims_to_encode_begin": at} | part for at, part in enumerate(parts)]
    return {"otype": "Composite", "reduction": reduction, "nested": nested}


@pytest.mark.parametrize(("reduction", "combine"), [("Sum", torch.add), ("product", torch.mul)])
def test_an_encoding_sums_or_multiplies_its_parts(reduction, combine):
    module = tcnn.Encoding(3, reduced(reduction, GRID, GRID))
    table, x = torch.randn(module.params.shape, requires_grad=True), torch.rand(9, 3)
    module.load_state_dict({"params": table})
    expected = combine(*map(plain_grid, (x[:, :2], x[:, 1:]), table.chunk(2)))
    (found := module(x.to(module.params.device))).sum().backward()
    assert_near(found, expected.detach())
    assert_near(module.params.grad, torch.autograd.grad(expected.sum(), table)[0])


@pytest.mark.gpu
def test_points_on_the_host_are_copied_with_a_warning():
    with pytest.warns(UserWarning, match="x is on cpu"):
        assert field()(torch.rand(5, 2)).is_cuda
