"""`tw.Field`. The devices share one tiny configuration, since each shader variant takes seconds to compile."""

import copy
import weakref

import numpy as np
import pytest
import skimage.data
import torch
from cycles import without_cycle_collector
from tiny_field import ADAM, TINY, batch

import tilewright as tw
import tilewright.tcnn as tcnn
from tilewright.bench import field as field_bench
from tilewright.bench.results import OURS, Limits
from tilewright.fields import trainer
from tilewright.fields.config import build_config
from tilewright.runtime.registry import get_device


def tiny(device, **sections):
    """Its parameters are large enough for a wrong gradient to show."""
    field = tw.Field(2, 3, TINY | sections, device=device)
    start = np.random.default_rng(1).uniform(-0.5, 0.5, field.parameters.shape)
    tw.copy(tw.asarray(start, "float32", device=device), field.parameters)
    return field


def assert_near(found, expected, share=5e-3):
    found, expected = tw.to_numpy(found), tw.to_numpy(expected)
    assert found.shape == expected.shape and found.dtype == np.float32
    assert np.abs(found - expected).max() <= share * np.abs(expected).max()


def test_steps_follow_the_cpu_and_each_loss_is_kept(field_device):
    """The first step is launched, the second recorded, and the others replayed."""
    field, twin = tiny(field_device), tiny("cpu")
    start, batches = twin.parameters.copy(), [batch(seed=seed) for seed in range(4)]
    losses = [field.step(*(tw.asarray(array, device=field_device) for array in each)) for each in batches]
    expected = []
    for x, target in batches:
        expected.append(np.mean((twin(x) - target) ** 2))
        twin.backward(x, 2 * (twin(x) - target) / target.size)
        twin.update()
    assert [tuple(loss.shape) for loss in losses] == [()] * 4 and field.steps == twin.steps == 4
    np.testing.assert_allclose([float(loss) for loss in losses], expected, rtol=3e-3)
    moved = np.linalg.norm(twin.parameters - start)
    assert np.linalg.norm(tw.to_numpy(field.parameters) - twin.parameters) < 0.02 * moved


def test_values_and_derivatives_match_the_cpu(field_device):
    field, twin = tiny(field_device), tiny("cpu")
    x, grad = (array.reshape(4, 3, -1) for array in batch(12))
    assert_near(field(x), twin(x))
    assert_near(field.gradient(x), twin.gradient(x))
    # Far below float16's smallest number, so only the loss scale carries it through.
    assert_near(field.backward(x, grad * 1e-12), np.einsum("abo,aboi->abi", grad * 1e-12, twin.gradient(x)))


def test_a_seed_gives_one_start_and_an_empty_batch_changes_nothing(field_device):
    field = tw.Field(2, 3, TINY, device=field_device, seed=7)
    x, target = batch(0)
    assert float(field.step(x, target)) == 0 and field.steps == 0
    shapes = [tuple(result.shape) for result in (field(x), field.gradient(x), field.backward(x, target))]
    assert shapes == [(0, 3), (0, 3, 2), (0, 2)]
    found = tw.to_numpy(field.parameters)
    assert np.array_equal(found, tw.Field(2, 3, TINY, device="cpu", seed=7).parameters)
    assert not np.array_equal(found, tw.Field(2, 3, TINY, device="cpu", seed=8).parameters)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_wild_points_leave_the_parameters_finite(field_device):
    field, (x, target) = tiny(field_device), batch()
    x[:4] = [[np.nan, 0], [np.inf, -np.inf], [-3, 1e30], [1, 1]]
    assert np.isnan(float(field.step(x, target)))
    assert np.isfinite(tw.to_numpy(field.parameters)).all() and np.isfinite(tw.to_numpy(field(x))[2:]).all()


def test_a_saved_field_resumes_on_another_device(field_device, tmp_path):
    there, here = tiny(field_device), tiny("cpu")
    for field in (there, here):
        field.step(*batch())
        field.save(tmp_path / str(field is here))
    swapped = tw.Field.load(tmp_path / "False", "cpu"), tw.Field.load(tmp_path / "True", field_device)
    for field, resumed in zip((there, here), swapped, strict=True):
        assert np.array_equal(tw.to_numpy(field.parameters), tw.to_numpy(resumed.parameters)) and resumed.steps == 1
        before = tw.to_numpy(field.parameters)
        field.step(*batch(seed=1))
        resumed.step(*batch(seed=1))
        change, resumed_change = (tw.to_numpy(each.parameters) - before for each in (field, resumed))
        assert np.linalg.norm(change - resumed_change) < 0.02 * np.linalg.norm(change)


def test_the_gradient_is_that_of_finite_differences():
    field, x, step = tiny("cpu"), np.float32([[0.3, 0.55], [0.72, 0.1]]), np.eye(2, dtype=np.float32) * 1e-3
    assert_near(field.gradient(x), np.stack([(field(x + h) - field(x - h)) / 2e-3 for h in step], axis=-1))


def test_a_step_is_torchs_adam_on_the_same_network():
    field = tiny("cpu", optimizer=ADAM | {"epsilon": 1e-15, "l2_reg": 0})
    model = tcnn.NetworkWithInputEncoding(2, 3, TINY["encoding"], TINY["network"]).cpu()
    model.load_state_dict({"params": torch.tensor(field.parameters)})
    optimizer, (x, target) = torch.optim.Adam(model.parameters(), 1e-2, eps=1e-15), batch()
    start = field.parameters.copy()
    for _ in range(3):
        field.step(x, target)
        optimizer.zero_grad()
        (model(torch.tensor(x)).float() - torch.tensor(target)).square().mean().backward()
        optimizer.step()
    moved = np.linalg.norm(field.parameters - start)
    assert np.linalg.norm(model.params.detach().numpy() - field.parameters) < 0.02 * moved


@pytest.mark.parametrize("loss", ["L1", "L2", "RelativeL1", "RelativeL2", "MAPE", "SMAPE"])
def test_each_loss_has_its_formula(loss):
    field, (x, target) = tiny("cpu", loss={"otype": loss}), batch()
    y = field(x)
    divisors = {"RelativeL1": abs(y), "RelativeL2": y**2, "MAPE": abs(target), "SMAPE": (abs(y) + abs(target)) / 2}
    expected = abs(y - target) ** (2 if "L2" in loss else 1) / (divisors.get(loss, 0.99) + 0.01)
    assert float(field.step(x, target)) == pytest.approx(expected.mean(), rel=1e-5)


def test_gradients_add_up_until_the_update():
    whole, halves, (x, grad) = tiny("cpu"), tiny("cpu"), batch()
    whole.backward(x, grad)
    halves.backward(x[:20], grad[:20])
    halves.gradient(x)
    halves.backward(x[20:], grad[20:])
    assert np.array_equal(halves.parameters, whole.parameters)
    for field in (whole, halves):
        field.update()
    assert_near(halves.parameters, whole.parameters, 1e-5)


def test_the_rate_decays_and_the_average_is_what_is_evaluated(field_device):
    decay = {"otype": "ExponentialDecay", "decay_start": 3, "decay_base": 0, "nested": ADAM}
    field, (x, target) = tiny(field_device, optimizer={"otype": "Ema", "decay": 0.5, "nested": decay}), batch()
    history = []
    for _ in range(4):
        field.step(x, target)
        field(x)
        history.append(tw.to_numpy(field.parameters))
    assert not np.array_equal(history[1], history[2]) and np.array_equal(history[2], history[3])
    twin = tiny("cpu")
    for averaged, weights in ((True, [1, 2, 4, 8]), (False, [0, 0, 0, 1])):
        twin.parameters[:] = np.average(history, axis=0, weights=weights)
        assert_near(field(x, averaged=averaged), twin(x), 3e-3)


@pytest.mark.parametrize("then", ["call", "copy", "step", "update"])
def test_filling_the_parameters_restarts_the_average(field_device, then):
    ema, (x, target) = {"otype": "Ema", "decay": 0.9, "nested": {"learning_rate": 1e-6}}, batch()
    field, trained = tw.Field(2, 3, TINY | {"optimizer": ema}, device=field_device), tiny(field_device)
    held = field.parameters
    for _ in range(3):
        field.step(x, target)
    field(x)
    tw.copy(trained.parameters, held)
    if then == "copy":
        field = copy.deepcopy(field)
    elif then == "step":
        field.step(x, target)
    elif then == "update":
        field.update()
    assert_near(field(x), trained(x))


def test_the_default_rate_halves_four_times_and_then_stays():
    factor = build_config(2, 3, None).optimizer.rate_factor
    assert [factor(done) for done in (199, 200, 799, 800, 10**6)] == [1, 1 / 2, 1 / 8, 1 / 16, 1 / 16]


def test_only_the_latest_repeated_batch_sizes_keep_a_recording(monkeypatch):
    made = []

    def record(*args):
        made.append(weakref.ref(replay := tw.record(*args)))
        return replay

    monkeypatch.setattr(trainer, "record", record)
    field = tiny("cpu")
    with without_cycle_collector():
        for count in range(1, 10):
            field.step(*batch(count))
        assert not made
        for count in np.repeat(range(10, 20), 3):
            field.step(*batch(count))
        assert (len(made), sum(ref() is not None for ref in made)) == (10, trainer.KEPT_SIZES)
        del field
        assert not any(ref() for ref in made)


def test_host_data_of_any_kind_is_uploaded():
    field, (x, target) = tiny("cpu"), batch()
    for same in (x.astype(np.float64), x.tolist(), np.asfortranarray(x), torch.tensor(x)):
        assert np.array_equal(field(same), field(x))
    assert field(x[0]).shape == (3,) and field.gradient(x[0]).shape == (3, 2)
    assert float(tiny("cpu").step(x[:36].reshape(6, 6, 2), target[:36].reshape(6, 6, 3))) == pytest.approx(
        np.mean((field(x) - target)[:36] ** 2)
    )


def test_a_copy_trains_on_its_own():
    field, (x, target) = tiny("cpu"), batch()
    twin = copy.deepcopy(field)
    twin.step(x, target)
    assert not np.array_equal(twin(x), field(x))
    field.step(x, target)
    assert np.array_equal(twin(x), field(x))


def test_torch_follows_points_to_any_order_and_steps_ignore_it(triton_device, place):
    field, twin = tiny(triton_device), tiny("cpu")
    points, step = np.float32([[0.3, 0.55], [0.72, 0.1]]), np.eye(2, dtype=np.float32) * 1e-3
    x = torch.tensor(points, device=place, requires_grad=True)
    assert_near(torch.autograd.grad(field(x).sum() * 1e-12, x)[0], twin.gradient(points).sum(1) * np.float32(1e-12))
    field.gradient(x).square().sum().backward()
    ahead, behind = ([(twin.gradient(points + sign * h) ** 2).sum((1, 2)) for h in step] for sign in (1, -1))
    assert_near(x.grad, (np.stack(ahead, 1) - np.stack(behind, 1)) / 2e-3, 1e-2)
    target = torch.ones(2, 3, device=place, requires_grad=True)
    with torch.inference_mode(), torch.autocast(place):
        losses = [field.step(x, target), field.step(x, target)]
    losses.append(field.step(x, target))
    expected = [twin.step(points, np.ones((2, 3))) for _ in losses]
    assert not any(loss.requires_grad for loss in losses)
    assert_near(torch.stack(losses), np.stack(expected))
    stale = field(x).sum()
    field.step(x, target)
    with pytest.raises(RuntimeError, match="modified"):
        stale.backward()


def test_misuse_is_named_and_changes_nothing(webgpu):
    field, (x, target) = tiny("cpu"), batch()
    for call, error, message in [
        (lambda: field(target), ValueError, r"x must have shape \(\.\.\., 2\), got \(37, 3\)"),
        (lambda: field.step(x, target[:, :1]), ValueError, r"target must have shape \(37, 3\)"),
        (lambda: field.backward(x, target[1:]), ValueError, r"grad_out must have shape \(37, 3\)"),
        (lambda: field.step(x, target.astype(complex)), TypeError, "real numbers"),
        (lambda: field(tw.asarray(x, device=webgpu)), ValueError, "x is on webgpu:0, but the field is on cpu"),
        (lambda: field(torch.tensor(x, requires_grad=True)), ValueError, r"x\.detach\(\)"),
        (lambda: tw.record(field.step, x, target), ValueError, "records itself"),
        (lambda: tw.Field(2, 3, TINY, device="cpu", seed=-1), ValueError, "seed"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert field.steps == 0 and np.array_equal(field.parameters, tiny("cpu").parameters)


def test_the_benchmark_times_a_step():
    step = field_bench.Step("image", 2, 3, log2_size=4, batch=8)
    result = field_bench.measure(step, get_device("cpu"), None, Limits(1e9, None))
    assert result.timings[OURS].seconds > 0
    assert result.memory == {"parameters": 4 * (64 * 32 + 64 * 64 + 16 * 64 + 16 * 16 * 2)}


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "webgpu", "vulkan"])
def test_the_astronaut_reaches_35_db_within_1000_steps(device, tmp_path):
    image = skimage.data.astronaut().reshape(-1, 3) / np.float32(255)
    centres = (np.indices((512, 512)).reshape(2, -1).T + 0.5) / 512
    order = np.random.default_rng(0).permutation(len(image))
    x, target = (tw.asarray(array[order], "float32", device=device) for array in (centres, image))
    field, size = tw.Field(2, 3, device=device), 1 << 16

    def psnr(field):
        return round(float(-10 * np.log10(np.mean((tw.to_numpy(field(centres)) - image) ** 2))), 2)

    curve = {}
    while field.steps < 1000:
        start = field.steps * size % len(image)
        field.step(x[start : start + size], target[start : start + size])
        if field.steps % 100 == 0:
            curve[field.steps] = psnr(field)
    print(f"astronaut on {device}, dB by step: {curve}")
    assert curve[1000] >= max(35, max(curve.values()) - 5)
    field.save(tmp_path / "astronaut")
    elsewhere = tw.Field.load(tmp_path / "astronaut", "webgpu" if device == "cuda" else "cuda")
    assert psnr(elsewhere) == pytest.approx(curve[1000], abs=1)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "webgpu", "vulkan"])
def test_the_wide_default_network_learns_as_on_the_cpu(device):
    field, twin = (tw.Field(2, 3, {"loss": {"otype": "L2"}}, device=each) for each in (device, "cpu"))
    losses = [[float(each.step(*batch(1000, seed))) for each in (field, twin)] for seed in range(10)]
    assert losses[-1][0] < 0.8 * losses[0][0]
    np.testing.assert_allclose(*np.transpose(losses), rtol=0.03)
