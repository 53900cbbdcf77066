"""The loss and Adam against torch's, and what they refuse."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ops.field_training import adam_step, field_loss
from tilewright.ops.field_training.contract import LOSSES, Adam, AdamState

FORMULAS = {
    "l1": torch.nn.functional.l1_loss,
    "l2": torch.nn.functional.mse_loss,
    "relative_l1": lambda p, t: ((p - t).abs() / (p.detach().abs() + 0.01)).mean(),
    "relative_l2": lambda p, t: ((p - t) ** 2 / (p.detach() ** 2 + 0.01)).mean(),
    "mape": lambda p, t: ((p - t).abs() / (t.abs() + 0.01)).mean(),
    "smape": lambda p, t: ((p - t).abs() / ((p.detach().abs() + t.abs()) / 2 + 0.01)).mean(),
}


def fresh_state(parameters, device):
    count = len(parameters)
    floats = [tw.zeros(count, device=device) for _ in range(3)]
    return AdamState(tw.asarray(parameters, "float32", device=device), *floats, tw.zeros(count, "int32", device=device))


def step(state, gradient, device, matrix_count, settings):
    tw.copy(tw.asarray(gradient, "float32", device=device), state.gradients)
    adam_step(state, matrix_count, settings)
    assert not tw.to_numpy(state.gradients).any()


@pytest.mark.parametrize("kind", LOSSES)
def test_each_loss_matches_autograd(kind):
    prediction, target = torch.randn(2, 9, 3, dtype=torch.float64, generator=torch.manual_seed(0))
    loss, grad, scale = field_loss(prediction.numpy(), target.numpy(), kind)
    expected = FORMULAS[kind](prediction.requires_grad_(), target)
    np.testing.assert_allclose(loss, expected.item())
    np.testing.assert_allclose(grad, torch.autograd.grad(expected, prediction)[0])
    assert 32 <= np.abs(grad).max() * scale[0] < 64 and np.frexp(scale[0])[0] == 0.5


def test_adam_follows_torchs(field_device):
    rng = np.random.default_rng(0)
    theirs = torch.tensor(rng.standard_normal(100), requires_grad=True)
    state = fresh_state(theirs.detach().numpy(), field_device)
    # The two add epsilon on different sides of the bias correction, so it must be negligible.
    optimizer = torch.optim.Adam([theirs], lr=0.05, eps=1e-15, weight_decay=0.01)
    for _ in range(12):
        theirs.grad = torch.tensor(rng.standard_normal(100))
        optimizer.step()
        step(state, theirs.grad.numpy(), field_device, 100, Adam(0.05, epsilon=1e-15, l2_reg=0.01))
    np.testing.assert_allclose(tw.to_numpy(state.parameters), theirs.detach(), atol=2e-6)


def test_a_table_that_skips_nothing_follows_torchs_adam_with_clipped_gradients(field_device):
    rng = np.random.default_rng(0)
    theirs = torch.tensor(rng.standard_normal(100), requires_grad=True)
    state, optimizer = fresh_state(theirs.detach().numpy(), field_device), torch.optim.Adam([theirs], 0.05, eps=1e-15)
    options = {"skip_zero_grad_non_matrix_params": False, "non_matrix_l2_reg": 0.25, "gradient_clipping_magnitude": 0.5}
    for _ in range(6):
        gradient = rng.standard_normal(100) * rng.integers(2, size=100)
        theirs.grad = (torch.tensor(gradient) + 0.25 * theirs.detach()).clamp(-0.5, 0.5)
        optimizer.step()
        step(state, gradient, field_device, 0, Adam(0.05, epsilon=1e-15, **options))
    np.testing.assert_allclose(tw.to_numpy(state.parameters), theirs.detach(), atol=2e-6)


@pytest.mark.parametrize("beta2", [0.999, 0.999999])
def test_an_entrys_first_step_is_the_learning_rate_whenever_it_comes(field_device, beta2):
    state, settings = fresh_state(np.zeros(4), field_device), Adam(0.5, beta2=beta2, epsilon=1e-15)
    step(state, [1e-4, 0, 0, 0], field_device, 0, settings)
    step(state, [0, -3, 0, np.nan], field_device, 0, settings)
    np.testing.assert_allclose(tw.to_numpy(state.parameters), [-0.5, 0.5, 0, 0], rtol=1e-6)
    assert tw.to_numpy(state.steps).tolist() == [1, 1, 0, 0]


def test_one_array_in_two_roles_is_refused(field_device):
    state = fresh_state(np.ones(4), field_device)
    with pytest.raises(ValueError, match="share memory"):
        adam_step(state._replace(second_moments=state.first_moments), 4, Adam())


@pytest.mark.parametrize(
    ("change", "matrix_count", "settings", "cause"),
    [
        ({"steps": np.zeros(4, np.float32)}, 0, Adam(), "steps must be int32"),
        ({"gradients": np.zeros(3, np.float32)}, 0, Adam(), r"gradients must have shape \(4,\)"),
        ({}, 5, Adam(), "matrix_count is 5, but there are 4"),
        ({}, 0, Adam(beta2=1.0), "beta2 must be below 1"),
        ({}, 0, Adam(learning_rate=np.nan), "learning_rate must be finite"),
        ({}, 0, Adam(optimize_matrix_params="no"), "must be true or false"),
    ],
)
def test_bad_adam_arguments_are_named(change, matrix_count, settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        adam_step(fresh_state(np.ones(4), "cpu")._replace(**change), matrix_count, settings)


def test_bad_loss_arguments_are_named():
    with pytest.raises(ValueError, match="unknown loss 'huber'; choose from l1, l2"):
        field_loss(np.ones(3), np.ones(3), "huber")
    with pytest.raises(ValueError, match=r"target must have shape \(3, 1\)"):
        field_loss(np.ones((3, 1)), np.ones(3), "l2")
