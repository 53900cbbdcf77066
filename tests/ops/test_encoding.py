"""The reference against facts from elsewhere, and the kernels where a case's tolerance says too little."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import scipy.integrate
import scipy.special
import torch

import tilewright as tw
from tilewright.ops.encoding import encode, encode_backward, reference
from tilewright.ops.encoding.contract import check_encoding
from tilewright.ops.encoding.levels import levels_of, table_size
from tilewright.ops.encoding.parts import Grid, Harmonics, Identity, Padding, Waves, width_of

# As in the cases, so that their shaders serve again.
PLANE = Grid(2, levels=4, log2_size=6, base_resolution=4, scale=1.9)
WAVES = (Waves(2, 5), Waves(2, 3, "triangle", first=1), Waves(1, 8, "one_blob", first=2))
SMOOTH = Grid(3, levels=2, log2_size=5, base_resolution=3, scale=1.5, interpolation="smoothstep")
EVERYTHING = (
    SMOOTH, Grid(2, 2, 1, 4, 3, first=1), Grid(1, 1, 1, 4, 3, interpolation="nearest"),
    Waves(1, 2), Waves(1, 2, "triangle", 1), Waves(1, 4, "one_blob", 2), Harmonics(4), Identity(2, 3.0, 1.0),
    Padding(1),
)  # fmt: skip


def inputs(encoding, dims, count, dtype=np.float32):
    """Points, a table and an incoming gradient."""
    rng = np.random.default_rng(0)
    table, grad = rng.standard_normal(table_size(encoding)), rng.standard_normal((count, width_of(encoding)))
    return [values.astype(dtype) for values in (rng.random((count, dims)), table, grad)]


def leaves(arrays, place="cpu"):
    return [torch.tensor(values, device=place, requires_grad=True) for values in arrays]


def results_on(device, encoding, x, table, grad):
    """The features, dx and the table's gradient."""
    x, grad = tw.asarray(x, device=device), tw.asarray(grad, device=device)
    table, dst = (tw.asarray(table, device=device), tw.zeros(table.shape, device=device)) if table.size else (None,) * 2
    results = encode(x, table, encoding), encode_backward(x, table, grad, encoding, dst=dst), dst
    return [tw.to_numpy(result) for result in results if result is not None]


@pytest.mark.parametrize(
    ("grid", "count"),
    [
        (Grid(2, log2_size=15, scale=1.5), 708_368),
        (Grid(3, scale=(2048 / 16) ** (1 / 15)), 12_196_240),
        (Grid(3, scale=(4096 / 16) ** (1 / 15)), 12_599_920),
        (Grid(3, scale=(8192 / 16) ** (1 / 15)), 13_074_912),
        (Grid(3, 2, 4, base_resolution=5, storage="dense"), 4 * (128 + 1000)),
        (Grid(2, 3, 1, base_resolution=5, storage="tiled"), 3 * 25),
    ],
)
def test_parameter_counts(grid, count):
    """The first four are usual settings of tiny-cuda-nn, whose stored tables load only at exactly their size."""
    assert table_size((grid,)) == count


def test_scales_round_as_float32_does():
    resolutions = [level.resolution for level in levels_of(Grid(2, 8, scale=1.5))]
    assert resolutions == [16, 24, 36, 54, 81, 122, 183, 274]
    last = levels_of(Grid(3, scale=128 ** (1 / 15)))[-1]
    octaves = np.float32(15) * np.float32(math.log2(np.float32(128 ** (1 / 15))))
    assert last.scale == np.float32(2.0 ** float(octaves)) * np.float32(16) - np.float32(1)


@pytest.mark.parametrize(
    ("settings", "cell", "entry"),
    [
        ({}, (3, 5, 7), (3 ^ 5 * 2654435761 ^ 7 * 805459861) % 1024),
        ({"hash": "prime"}, (3, 5, 7), (3 * 1958374283 ^ 5 * 2654435761 ^ 7 * 805459861) % 1024),
        ({"hash": "reversed_prime"}, (3, 5, 7), (3 * 2165219737 ^ 5 * 1434869437 ^ 7 * 2097192037) % 1024),
        ({}, (1, 2, 3, 4), (1 ^ 2 * 2654435761 ^ 3 * 805459861 ^ 4 * 3674653429) % 1024),
        ({}, (-2, 5, 0), (2**32 - 2 ^ 5 * 2654435761) % 1024),
        ({}, (3, 5), 3 + 5 * 17),
        ({}, (17, 17), (17 + 17 * 17) % 296),
        ({}, (-1, 0), (2**32 - 1) % 296),
        ({"storage": "dense"}, (3, 5, 7), 3 + 5 * 17 + 7 * 289),
        ({"storage": "tiled"}, (-1, 0), (2**32 - 1) % 289),
    ],
)
def test_entries_worked_out_by_the_rule(settings, cell, entry):
    encoding = (Grid(len(cell), 1, 2, 10, 17, interpolation="nearest", **settings),)
    table = np.arange(table_size(encoding), dtype=np.float32)
    # The scale is 16, and a cell reaches half a step to each side of its vertex.
    for nudge in (-0.5, 0.49):
        assert encode((np.float32(cell) + nudge) / 16, table, encoding).tolist() == [2 * entry, 2 * entry + 1]


@pytest.mark.parametrize("dims", [2, 3])
def test_a_dense_grid_is_torchs_grid_sample(dims):
    encoding = (Grid(dims, 2, 4, base_resolution=4, storage="dense"),)
    x, table, _ = (torch.tensor(values) for values in inputs(encoding, dims, 50, np.float64))
    x, expected, start = 0.8 * x, [], 0
    for side in (4, 8):
        volume = table[start : start + 4 * side**dims].reshape(*[side] * dims, 4).movedim(-1, 0)
        where = (2 * (x + 0.5 / (side - 1)) - 1).reshape(1, *[1] * (dims - 1), -1, dims)
        expected.append(torch.nn.functional.grid_sample(volume[None], where, align_corners=True).reshape(4, -1).T)
        start += volume.numel()
    torch.testing.assert_close(reference.encode(x, table, encoding), torch.cat(expected, 1))


def test_smoothstep_eases_between_vertices():
    encoding = (Grid(1, 1, 1, base_resolution=5, interpolation="smoothstep"),)
    assert encode(np.float32([(2.25 - 0.5) / 4]), np.arange(8, dtype=np.float32), encoding).tolist() == [2 + 5 / 32]


def test_harmonics_are_scipys():
    rng = np.random.default_rng(0)
    polar, azimuth = rng.uniform(0, np.pi, 20), rng.uniform(0, 2 * np.pi, 20)
    direction = np.stack([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)], 1)
    expected = []
    for band in range(8):
        for order in range(-band, band + 1):
            value = scipy.special.sph_harm_y(band, abs(order), polar, azimuth) * (math.sqrt(2) if order else 1)
            expected.append(value.imag if order < 0 else value.real)
    np.testing.assert_allclose(encode((direction + 1) / 2, None, (Harmonics(8),)), np.stack(expected, 1), atol=1e-12)


def test_harmonics_off_the_sphere_are_polynomials_in_z_alone():
    features = encode(np.array([1.0, 0.75, 1.5]), None, (Harmonics(3),))
    assert features[6] == pytest.approx(math.sqrt(5 / math.pi) / 4 * (3 * 2.0**2 - 1))
    assert features[8] == pytest.approx(math.sqrt(15 / math.pi) / 4 * (1.0**2 - 0.5**2))


def test_the_order_of_waves():
    x = np.array([0.3, -1.7])
    expected = [wave(2**octave * np.pi * value) for value in x for octave in range(3) for wave in (np.sin, np.cos)]
    np.testing.assert_allclose(encode(x, None, (Waves(2, 3),)), expected, atol=1e-14)
    triangles = encode(np.array([0.0, 0.25]), None, (Waves(2, 3, "triangle"),))
    assert triangles.tolist() == [1, 0, -1, 0.5, -1, 1]


def test_one_blob_integrates_a_quartic_that_wraps():
    def kernel(t):
        return 4 * 15 / 16 * max(1 - (4 * min(abs(t - 0.9), abs(t + 0.1))) ** 2, 0) ** 2

    expected = [scipy.integrate.quad(kernel, edge / 4, (edge + 1) / 4)[0] for edge in range(4)]
    np.testing.assert_allclose(encode(np.array([0.9]), None, (Waves(1, 4, "one_blob"),)), expected, atol=1e-7)


def test_the_reference_has_first_and_second_derivatives():
    def function(x, table):
        return reference.encode(x, table, EVERYTHING)

    arrays = inputs(EVERYTHING, 3, 3, np.float64)
    x, table, grad = leaves(arrays)
    assert torch.autograd.gradcheck(function, (x, table), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, table), fast_mode=True)
    dst = np.ones_like(arrays[1])
    dx = encode_backward(*arrays, EVERYTHING, dst=dst)
    expected = torch.autograd.grad(function(x, table), (x, table), grad)
    torch.testing.assert_close((torch.tensor(dx), torch.tensor(dst) - 1), expected)


def test_points_of_any_size_find_the_same_cells(field_device):
    """A case allows for float32's error in the position, which far from [0, 1] spans many cells."""
    x, table, grad = inputs((PLANE,), 2, 200)
    x = (x - 0.5) * np.logspace(0, 10, 200, dtype=np.float32)[:, None]
    expected = results_on("cpu", (PLANE,), x, table, grad)
    for actual, wanted in zip(results_on(field_device, (PLANE,), x, table, grad), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-6 * np.abs(wanted).max())


@pytest.mark.parametrize(("encoding", "dims"), [((PLANE,), 2), (WAVES, 3)], ids=["grid", "waves"])
def test_a_nan_point_spoils_only_its_own_row(encoding, dims, field_device):
    x, table, grad = inputs(encoding, dims, 6)
    expected = results_on("cpu", encoding, x[1:], table, grad[1:])
    x[0] = grad[0] = np.nan
    features, dx, *dst = results_on(field_device, encoding, x, table, grad)
    assert np.isnan(features[0]).all()
    assert np.isnan(dx[0]).all()
    for actual, wanted in zip((features[1:], dx[1:], *dst), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def test_a_recording_follows_its_inputs(field_device):
    x, table, grad = (tw.asarray(values, device=field_device) for values in inputs((PLANE,), 2, 6))
    dst = tw.zeros(table.shape, device=field_device)
    replay = tw.record(lambda x: (encode(x, table, (PLANE,)), encode_backward(x, table, grad, (PLANE,), dst=dst)), x)
    moved = 1 - tw.to_numpy(x)
    tw.copy(tw.asarray(moved, device=field_device), x)
    tw.copy(tw.zeros(table.shape, device=field_device), dst)
    expected = results_on("cpu", (PLANE,), moved, tw.to_numpy(table), tw.to_numpy(grad))
    for actual, wanted in zip((*replay(), dst), expected, strict=True):
        np.testing.assert_allclose(tw.to_numpy(actual), wanted, rtol=0, atol=1e-4)


def derivatives(function, encoding, place):
    """The gradients of an eikonal loss and of one on curvature, which take second and third derivatives."""
    x, table, mixer = leaves(inputs(encoding, 3, 5), place)
    field = (function(x, table if len(table) else None, encoding).tanh() * mixer).sum()
    (normals,) = torch.autograd.grad(field, x, create_graph=True)
    (bends,) = torch.autograd.grad(normals[:, 1].sum(), x, create_graph=True)
    loss = (normals.norm(dim=1) - 1).square().mean() + 1e-3 * bends[:, 1].square().mean()
    return torch.autograd.grad(loss, (x, table, mixer), materialize_grads=True)


@pytest.mark.parametrize(
    "encoding",
    [(Waves(1, 2), SMOOTH), (Padding(1), replace(PLANE, first=1)), (Identity(3, 2.0),)],
    ids=["smooth", "linear", "identity"],
)
def test_higher_derivatives_are_true_ones(encoding, place):
    expected = derivatives(reference.encode, encoding, place)
    assert expected[0][:, 1:].abs().min() > 0
    torch.testing.assert_close(derivatives(encode, encoding, place), expected, rtol=1e-3, atol=1e-3)


def test_the_tables_gradient_has_derivatives(place):
    runs = []
    for function in (encode, reference.encode):
        x, table, grad = leaves(inputs((PLANE,), 2, 5), place)
        (dtable,) = torch.autograd.grad(function(x, table, (PLANE,)), table, grad, create_graph=True)
        runs.append(torch.autograd.grad(dtable.square().sum(), (x, grad)))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)


def test_autocast_moves_no_point(place):
    x, table, _ = leaves(inputs((PLANE,), 2, 5), place)
    with torch.autocast(place, torch.bfloat16):
        features = encode(x, table, (PLANE,))
    torch.testing.assert_close(features, encode(x, table, (PLANE,)), rtol=0, atol=0)


def test_the_registered_ops_pass_opcheck(place):
    from tilewright.ops.encoding.triton.binding import as_text, from_text

    assert from_text(as_text(EVERYTHING)) == EVERYTHING
    encoding = (Grid(1, 1, 2, 4, 4),)
    x, table, grad = leaves(inputs(encoding, 1, 2), place)
    ops, text = torch.ops.tilewright, as_text(encoding)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(ops.encode, (x, table, text, torch.float16), test_utils=checks)
    torch.library.opcheck(ops.encode_backward, (x, table, grad, text, True, True), test_utils=checks)
    plain = [value.detach() for value in (x, table, grad)]
    torch.library.opcheck(ops.encode_accumulate, (*plain, torch.zeros_like(plain[1]), text), test_utils=checks)


def test_a_compiled_step_follows_a_change_of_encoding(place):
    def step(x, table, grad, dst, encoding):
        return encode(x, table, encoding), encode_backward(x, table, grad, encoding, dst=dst), dst

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for encoding in (Grid(1, 2, 2, 4, 4, 1.5),), (Grid(1, 2, 2, 4, 5, 1.25),):
        arrays = inputs(encoding, 1, 3)
        x, table, grad = (torch.tensor(values, device=place) for values in arrays)
        for actual, wanted in zip(
            compiled(x, table, grad, torch.zeros_like(table), encoding),
            results_on("cpu", encoding, *arrays),
            strict=True,
        ):
            np.testing.assert_allclose(actual.cpu(), wanted, atol=1e-5)


def test_triton_refuses_float64(place):
    with pytest.raises(tw.UnsupportedError, match="float64"):
        encode(torch.zeros(2, dtype=torch.float64, device=place), None, (Identity(2),))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (Grid(5), "dims must be at most 4, got 5"),
        (Grid(2, first=2), "reads columns 2 to 3, but a point has 3 columns"),
        (Grid(2, features=3), "features must be one of 1, 2, 4, 8, got 3"),
        (Grid(2, levels=0), "levels must be at least 1"),
        (Grid(2, log2_size=40), "log2_size must be at most 30"),
        (Grid(2, scale=math.nan), "scale must be finite"),
        (Grid(2, scale=0.5), "resolution below 1"),
        (Grid(2, interpolation="cubic"), "one of 'linear', 'smoothstep', 'nearest', got 'cubic'"),
        (Grid(3, storage="dense"), "the limit is 1,073,741,824"),
        (Grid(3, levels=128, scale=1e6), "the limit of float32 positions is 8,388,608"),
        (Waves(1, 33), "count must be at most 32"),
        (Waves(1, 6, "one_blob"), "power of two"),
        (Harmonics(9), "degree must be at most 8"),
        (Identity(1, math.inf), "scale must be finite"),
        (Padding(-1), "width must be at least 0"),
    ],
)
def test_a_bad_part_is_named(part, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        check_encoding((part,), 3)


def test_bad_operands_are_named(field_device):
    def zeros(*shape, dtype="float32"):
        return tw.zeros(shape, dtype, device=field_device)

    encoding, size = (PLANE,), table_size((PLANE,))
    x, table, grad = zeros(3, 2), zeros(size), zeros(3, 8)
    for call, error, cause in [
        (lambda: encode(x, None, encoding), ValueError, f"needs a table of shape ({size},)"),
        (lambda: encode(x, table, (replace(PLANE, levels=5),)), ValueError, "table must have shape"),
        (lambda: encode(x, table, [PLANE]), TypeError, "must be a tuple"),
        (lambda: encode(zeros(3, 2, dtype="int32"), table, encoding), TypeError, "x must be float32"),
        (lambda: encode(x, table, encoding, out_dtype="int32"), TypeError, "out_dtype must be a float dtype"),
        (lambda: encode_backward(x, table, zeros(3, 7), encoding), ValueError, "grad_out must have shape (3, 8)"),
        (lambda: encode_backward(x, table, grad, encoding, dst=zeros(size, dtype="float16")), TypeError, "float32"),
        (lambda: encode_backward(x, table, grad, encoding, dst=table), ValueError, "cannot share memory with table"),
    ]:
        with pytest.raises(error, match=re.escape(cause)):
            call()
