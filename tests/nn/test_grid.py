"""`tw.nn.HashGrid`."""

import numpy as np
import pytest
import torch

import tilewright as tw


def test_a_smooth_grid_has_true_second_derivatives(place):
    """One level in one dimension, which is a line of splines."""
    torch.manual_seed(0)
    grid = tw.nn.HashGrid(1, levels=1, features=1, base_resolution=8, interpolation="smoothstep", device=place)
    table = torch.nn.init.normal_(grid.table).detach().cpu().double().requires_grad_()

    def plain(x):
        cell, t = (7 * x + 0.5).long(), (7 * x + 0.5).frac()
        return torch.lerp(table[cell], table[(cell + 1) % 8], t * t * (3 - 2 * t))

    points, results = torch.rand(11, 1), []
    for function, x, entries in ((grid, points.to(place, copy=True), grid.table), (plain, points.double(), table)):
        y = function(x.requires_grad_())
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        slope.square().mean().backward()
        results.append([y, slope, x.grad, entries.grad])
    torch.testing.assert_close(*results, check_dtype=False, check_device=False, atol=1e-3, rtol=1e-4)


def test_the_table_is_that_of_tinycudann(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    grid = tw.nn.HashGrid(3, levels=np.int32(3), features=4, log2_size=7, base_resolution=3, scale=np.float32(1.5))
    config = {"n_levels": 3, "n_features_per_level": 4, "log2_hashmap_size": 7, "base_resolution": 3}
    twin = tw.tcnn.Encoding(3, {"otype": "HashGrid", "per_level_scale": 1.5, **config}, dtype=torch.float32).cpu()
    assert grid.table.shape == (4 * (32 + 128 + 128),) and 9e-5 < grid.table.abs().max() <= 1e-4
    grid.load_state_dict({"table": twin.params})
    x = torch.rand(2, 5, 3)
    assert grid.out_dims == 12 and torch.equal(grid(x), twin(x))
    assert grid.half()(x).dtype == torch.float16


def test_the_default_follows_torchs_device():
    with torch.device("meta"):
        grid = tw.nn.HashGrid(3)
    assert grid.table.is_meta and grid.table.numel() == 2 * (16**3 + 32**3 + 64**3 + 13 * 2**19)


def test_a_mistake_is_named():
    for options, message in (({"storage": "dense"}, "limit"), ({"interpolation": "cubic"}, "'smoothstep'.*'cubic'")):
        with pytest.raises(ValueError, match=message):
            tw.nn.HashGrid(3, **options)
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 2\), got \(4, 3\)"):
        tw.nn.HashGrid(2, levels=1)(torch.rand(4, 3))
