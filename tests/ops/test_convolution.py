"""What the cases of `causal_conv` and the mixers cannot say."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ops.mixers import conv_mixer
from tilewright.ops.mixers.contract import Conv, States


@pytest.mark.parametrize(("trained", "output"), [("x", 0), ("x", 1), ("bias", 0), ("initial_state", 1)])
def test_one_gradient_from_one_output(trained, output, triton_device, place):
    torch.manual_seed(0)
    shapes = {"x": (2, 2, 5), "weight": (5, 4), "bias": (5,), "initial_state": (2, 3, 5)}
    arguments = {
        name: torch.randn(shape, device=place, requires_grad=name == trained) for name, shape in shapes.items()
    }
    ours, expected = (
        torch.autograd.grad(op(**arguments, activation="silu", return_state=True)[output].sum(), arguments[trained])
        for op in (tw.causal_conv, tw.reference.causal_conv)
    )
    torch.testing.assert_close(ours, expected)


def test_a_replay_follows_its_slots(device):
    projected, weight = (tw.asarray(x, "float32", device=device) for x in ([[[2, 1, 3]]], [[10, 1]]))
    pool, slots = tw.asarray([[[1]], [[2]]], "float32", device=device), tw.asarray([[-1], [-1]], "int32", device=device)
    replay = tw.record(lambda x: conv_mixer(x, Conv(weight), States(pool, None, slots)), projected)
    for moved, result, kept in (([[1], [1]], 26, [1, 6]), ([[1], [0]], 66, [6, 6]), ([[0], [-1]], 0, [6, 6])):
        tw.copy(tw.asarray(moved, "int32", device=device), slots)
        assert tw.to_numpy(replay()).item() == result
        np.testing.assert_array_equal(tw.to_numpy(pool).ravel(), kept)


def test_a_strided_pool_is_refused(triton_device, place):
    states = States(torch.zeros(2, 1, 8, device=place)[..., ::2], None, torch.zeros(2, 1, device=place).int())
    with pytest.raises(tw.UnsupportedError, match="must be contiguous"):
        conv_mixer(torch.zeros(1, 1, 12, device=place), Conv(torch.zeros(4, 2, device=place)), states)
