"""tiny-cuda-nn's configuration: its defaults and padding, files as people save them, and every refusal."""

import json
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tilewright.fields.config import MAX_BYTES, Decay, build_config
from tilewright.fields.encodings import build_encoding
from tilewright.ops.encoding.levels import levels_of
from tilewright.ops.encoding.parts import Grid, Harmonics, Identity, Padding, Waves
from tilewright.ops.field_training.contract import Adam

COMMENTED = """// Größe: small
{
    "loss": {"otype": "MAPE"}, /* a block, with "quotes",
    and // more */
    "optimizer": {
        // "otype": "SGD",
        "otype": "Ema", "decay": 0.5,
        "nested": {"otype": "ExponentialDecay", "decay_start": 20, "nested": {"otype": "Adam", "learning_rate": 1e-2}},
    },
    "encoding": {"otype": "HashGrid", "n_levels": 3, "log2_hashmap_size": 8, "fixed_point_pos": false},
    "network": {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1}
} // the end"""


def test_keys_that_are_left_out_take_tiny_cuda_nns_defaults():
    config = build_config(3, 2, {})
    assert config.network.encoding == (Waves(3, 16, "one_blob"),)
    assert config.network.shapes == ((128, 48), *[(128, 128)] * 4, (16, 128))
    assert (config.network.activation, config.network.output_activation) == ("relu", None)
    assert config.loss == "relative_l2"
    assert config.optimizer == (Adam(1e-3, 0.9, 0.999, 1e-8, 1e-8), None, None)
    decay = build_config(3, 2, {"optimizer": {"otype": "ExponentialDecay"}}).optimizer.decay
    assert decay == (0.1, 10_000, 10_000, 10_000_000)


@pytest.mark.parametrize(
    ("config", "parts"),
    [
        ({"otype": "hashgrid"}, [Grid(3, 16, 2, 19, 16, 2.0)]),
        ({"otype": "Grid", "n_features": 6, "hash": "prime"}, [Grid(3, 3, hash="prime"), Padding(10, 0.0)]),
        ({"otype": "Grid", "type": "TILED", "n_levels": 8.0}, [Grid(3, 8, storage="tiled")]),
        ({"otype": "DenseGrid", "n_levels": 3}, [Grid(3, 3, scale=4.0, storage="dense"), Padding(10, 0.0)]),
        ({"otype": "Frequency"}, [Waves(3, 12), Padding(8)]),
        ({"otype": "TriangleWave", "n_frequencies": np.int64(5)}, [Waves(3, 5, "triangle"), Padding(1)]),
        ({"otype": "SphericalHarmonics", "degree": 3}, [Padding(7), Harmonics(3)]),
        ({"otype": "Identity", "scale": 2, "offset": -1}, [Identity(3, 2.0, -1.0), Padding(13)]),
    ],
)
def test_an_encoding_is_padded_for_its_network(config, parts):
    assert build_encoding(3, config, 16) == tuple(parts)
    assert build_encoding(3, config) == tuple(part for part in parts if not isinstance(part, Padding))


def composite(*nested):
    return {"otype": "Composite", "nested": list(nested)}


def part(otype, dims, **keys):
    return {"otype": otype, "n_dims_to_encode": dims, **keys}


def test_a_composite_splits_the_columns_and_aligns_each_grid():
    grid = part("HashGrid", 2, n_levels=1, n_features_per_level=4)
    inner = composite(part("Empty", 1), grid)
    config = composite({"otype": "Identity"}, {**inner, "n_dims_to_encode": 3}, part("SphericalHarmonics", 3, degree=1))
    expected = Identity(1), Padding(3), Grid(2, 1, 4, first=2), Padding(7), Harmonics(1, first=4)
    assert build_encoding(7, config, 16) == expected


def test_parts_may_overlap_and_one_with_no_columns_is_dropped():
    overlapping = composite(part("Identity", 2), part("Frequency", 1, dims_to_encode_begin=1))
    assert build_encoding(2, overlapping) == (Identity(2), Waves(1, 12, first=1))
    assert build_encoding(3, composite(part("SphericalHarmonics", 3), {"otype": "Identity"})) == (Harmonics(4),)
    expected = Waves(3, 12, "triangle"), Waves(5, 4, "one_blob", 3), Identity(2, first=8)
    assert build_encoding(10, {"otype": "NRC"}) == expected


def test_the_rate_decays_at_the_start_and_after_each_interval_until_the_end():
    factors = [Decay(0.5, start=2, interval=3, end=7).factor(step) for step in range(10)]
    assert factors == [1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.25]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_with_comments_loads_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "config.json").write_bytes(COMMENTED.replace("\n", line_end).encode(encoding))
    config = build_config(2, 1, str(tmp_path / "config.json"))
    assert (config.loss, config.network.shapes) == ("mape", ((16, 16), (16, 16)))
    assert config.network.encoding[0] == Grid(2, 3, log2_size=8)
    assert config.optimizer == (Adam(1e-2), Decay(0.1, 20, 10_000, 10_000_000), 0.5)


@pytest.mark.filterwarnings("error")
def test_a_file_inherits_from_its_parent(tmp_path):
    (tmp_path / "base.json").write_text(COMMENTED)
    child = {"parent": ".//base.json", "encoding": {"otype": "OneBlob"}, "network": {"n_neurons": 32}, "loss": None}
    (tmp_path / "child.json").write_text(json.dumps(child))
    field = tw.Field(2, 1, tmp_path / "child.json", device="cpu")
    assert field.config.keys() == {"encoding", "network", "optimizer"}
    assert field.config["encoding"] == {"otype": "OneBlob"}
    assert field.config["network"] == {"otype": "FullyFusedMLP", "n_neurons": 32, "n_hidden_layers": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "missing"),
        ("", "empty"),
        ("[1]", "expected a JSON object"),
        ('/* one\ntwo */ {"loss" 1}', "line 2 column 16"),
        ("{} /* never closed", "not valid JSON"),
        ('{"loss": {"otype": "L1", "otype": "L2"}}', "'otype' is given twice"),
        ('{"optimizer": {"learning_rate": NaN}}', "learning_rate must be finite"),
        ('{"loss": {"otype": "L3"}}', "unknown otype 'L3'"),
        ('{"parent": "config.json"}', "loop"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        pytest.param('"\\' * 200_000, "not valid JSON", id="quotes"),
        pytest.param(" " * MAX_BYTES + "{}", "past the limit", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(tw.FileFormatError, match=rf"config\.json: .*{cause}"):
        tw.Field(2, 1, tmp_path / "config.json", device="cpu")


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"encodings": {}}, ValueError, "'encodings'.*did you mean 'encoding'.*network, loss, optimizer"),
        ({"encoding": {"otype": "HashGird"}}, ValueError, "'HashGird'.*did you mean 'HashGrid'.*Frequency"),
        ({"encoding": {"otype": "Grid", "n_level": 4}}, ValueError, "'n_level'.*mean 'n_levels'.*base_resolution"),
        ({"encoding": {"otype": "Grid", "scale": 1.5}}, ValueError, "'scale'.*per_level_scale"),
        ({"optimizer": {"otype": "Ema", "learning_rate": 1}}, ValueError, "Ema key 'learning_rate'.*nested"),
        ({"encoding": {"type": "Hash"}}, ValueError, '"otype" is missing'),
        ({"encoding": composite({"otype": "OneBlob", "bins": 4})}, ValueError, r"encoding.nested\[0\]: .*'bins'"),
        ({"encoding": composite({}, {})}, ValueError, "only one part may leave out"),
        ({"encoding": composite(part("Identity", 2), part("Identity", 1))}, ValueError, "needs 3 dimensions"),
        ({"encoding": {"otype": "Composite"}}, TypeError, "a list of encodings"),
        ({"encoding": {"otype": "SphericalHarmonics"}}, ValueError, "3 dimensions, got 2"),
        ({"encoding": {"otype": "Grid", "n_levels": 2, "n_features": 4}}, ValueError, "give one of"),
        ({"encoding": {"otype": "Grid", "n_features_per_level": 3}}, ValueError, "1, 2, 4 or 8"),
        ({"encoding": {"otype": "Grid", "n_levels": 2.5}}, ValueError, "whole number"),
        ({"encoding": "HashGrid"}, TypeError, "must be an object"),
        ({"network": {"activation": "Swish"}}, ValueError, "'Swish'.*ReLU"),
        ({"network": {"n_neurons": "64"}}, TypeError, "n_neurons must be a whole number"),
        ({"network": {"n_output_dims": 4}}, ValueError, "n_output_dims is 4"),
        ({"optimizer": {"lr": 0.1}}, ValueError, "'lr'.*learning_rate"),
        ({"optimizer": {"otype": "Ema", "nested": {"beta2": 1}}}, ValueError, "optimizer.nested: beta2 .* below 1"),
        ({"optimizer": {"optimize_matrix_params": "no"}}, TypeError, "true or false"),
        ({"optimizer": {"otype": "Shampoo"}}, tw.UnsupportedError, "'Shampoo' is not implemented.*Adam"),
        ({"optimizer": {"otype": "Ema", "nested": {"otype": "EMA"}}}, tw.UnsupportedError, "second Ema"),
        ({"optimizer": {"adabound": True}}, tw.UnsupportedError, "adabound"),
        ({"network": {"feedback_alignment": True}}, tw.UnsupportedError, "feedback_alignment"),
        ({"encoding": {"otype": "Grid", "fixed_point_pos": True}}, tw.UnsupportedError, "fixed_point_pos"),
        ({"encoding": {"otype": "Grid", "hash": "Rng"}}, tw.UnsupportedError, "'Rng'.*CoherentPrime"),
        ({"encoding": {**composite({}), "reduction": "Sum"}}, tw.UnsupportedError, "'Sum'"),
        ({"rgb_network": {}}, tw.UnsupportedError, "'rgb_network'.*NeRF"),
        (3, TypeError, "a dict, a path or None"),
    ],
)
def test_a_mistake_is_named(config, error, message):
    with pytest.raises(error, match=message):
        tw.Field(2, 1, config, device="cpu")


def test_adam_takes_all_of_tiny_cuda_nns_settings():
    keys = {"gradient_clipping_magnitude": 2.0, "skip_zero_grad_non_matrix_params": False, "non_matrix_l2_reg": 0.5}
    assert build_config(2, 1, {"optimizer": keys}).optimizer.adam == Adam(**keys)


def test_a_key_of_another_otype_is_pointed_out():
    with pytest.warns(UserWarning, match="Identity has no use for 'n_bins', 'degree'"):
        assert build_encoding(2, {"otype": "Identity", "n_bins": 4, "degree": 4}) == (Identity(2),)


@pytest.mark.parametrize(
    ("in_dims", "out_dims", "config", "message"),
    [
        (3, 1, {"encoding": {"otype": "DenseGrid", "per_level_scale": 2}}, "the limit is 1,073,741,824"),
        (3, 1, {"encoding": {"otype": "HashGrid", "log2_hashmap_size": 30}}, "the limit is 1,073,741,824"),
        (3, 1, {"encoding": {"otype": "HashGrid", "n_levels": 10**9}}, "from 1 to 128"),
        (3, 1, {"network": {"n_neurons": 10**6}}, "from 1 to 4,096"),
        (3, 1, {"network": {"n_hidden_layers": 10**400}}, "from 0 to 32"),
        (4096, 1, {}, "4,096 features"),
        (3, 10**9, {}, "at most 4,096"),
        (0, 1, {}, "at least 1"),
        (5, 1, None, "1 to 4 dimensions"),
    ],
)
def test_a_size_past_a_limit_is_refused_before_it_is_allocated(in_dims, out_dims, config, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            tw.Field(in_dims, out_dims, config, device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_a_field_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.cpu.device.CPUDevice.free_bytes", lambda self: 10**6)
    with pytest.raises(tw.UnsupportedError, match=r"cpu has 1\.0 MB free"):
        tw.Field(3, 1, device="cpu")


@pytest.mark.parametrize(("levels", "finest"), [(12, 257), (16, 256)])
def test_a_dense_grids_default_scale_rounds_as_in_float32(levels, finest):
    (grid,) = build_encoding(2, {"otype": "DenseGrid", "n_levels": levels})
    assert levels_of(grid)[-1].resolution == finest
