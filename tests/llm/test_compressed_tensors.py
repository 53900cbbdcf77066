"""Checkpoints that the compressed-tensors library writes, against the values that it reads back."""

import shutil

import numpy as np
import pytest
import torch
from checkpoints import TOKENS, edit_tensors, save_model, their_model

import tilewright as tw
from tilewright.llm.loading import file_tensor, loader

ct = pytest.importorskip("compressed_tensors")
quantization = pytest.importorskip("compressed_tensors.quantization")

LAYER = "model.layers.0"


def preset(name, targets=("Linear",), **weights):
    scheme = quantization.preset_name_to_scheme(name, list(targets))
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | weights)
    return scheme


_BY_CHANNEL = {"strategy": "channel", "group_size": None}
# The schemes, and the format of the down projection.
CASES = {
    "FP8": ([preset("FP8")], "fp8"),
    "FP8_DYNAMIC": ([preset("FP8_DYNAMIC")], "fp8"),
    "FP8_BLOCK": ([preset("FP8_BLOCK")], "fp8_g128"),
    "NVFP4": ([preset("NVFP4")], "nvfp4"),
    "MXFP4A16": ([preset("MXFP4A16")], "mxfp4"),
    "W4A16": ([preset("W4A16")], "int4_g128_f32"),
    "W4A16_ASYM": ([preset("W4A16_ASYM", group_size=32)], "int4_g32_f32_zp"),
    "W4A16 by channel": ([preset("W4A16_ASYM", **_BY_CHANNEL)], "int4_row_f32_zp"),
    "W8A16": ([preset("W8A16", symmetric=False, strategy="group", group_size=64)], "int8_g64_f32_zp"),
    "W8A8": ([preset("W8A8")], "int8_row_f32"),
    "W8A8 with zero points": ([preset("W8A8", symmetric=False)], "int8_row_f32_zp"),
    "W8A8 by tensor": ([preset("W8A8", strategy="tensor")], "int8_row_f32"),
    "mixed": (
        [
            preset("W8A16", ["re:.*[qo]_proj", "Embedding"], **_BY_CHANNEL),
            preset("FP8_BLOCK", ["re:.*k_proj"]),
            preset("NVFP4A16", ["re:.*gate_proj"]),
            preset("W4A16", ["re:.*down_proj"], **_BY_CHANNEL),
        ],
        "int4_row_f32",
    ),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("m"), num_hidden_layers=1, hidden_size=128, intermediate_size=384)


def calibrate(module):
    """From the least and greatest weight of each block."""
    settings, weight = module.quantization_scheme.weights, module.weight.data
    down, across = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.reshape(down, -1, across, weight.shape[1] // across)
    outer = None
    if hasattr(module, "weight_global_scale"):
        outer = module.weight_global_scale.copy_(quantization.utils.generate_gparam(weight.min(), weight.max()))
    scales, zeros = quantization.utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, outer)
    module.weight_scale.copy_(scales.reshape(module.weight_scale.shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zeros.reshape(module.weight_scale.shape))


def compress(original, folder, schemes):
    """Saves the model, and gives its weights as the library decodes them."""
    model, groups = (
        their_model(original),
        {f"group_{at}": each.model_copy(deep=True) for at, each in enumerate(schemes)},
    )
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    with torch.no_grad():
        for module in filter(quantization.utils.is_module_quantized, model.modules()):
            calibrate(module)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: x.detach().float() for name, x in model.named_parameters() if name.endswith(".weight")}


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_the_librarys(case, original, tmp_path, monkeypatch):
    monkeypatch.setattr(file_tensor, "_PIECE_ELEMENTS", 128 * 27)
    schemes, format = CASES[case]
    theirs = compress(original, tmp_path, schemes)
    tensors = loader._plan_folder(tmp_path).tensors.tensors
    assert tensors.keys() == theirs.keys()
    for name, stored in tensors.items():
        ours = torch.from_numpy(np.concatenate([stored.values(piece) for piece in stored.pieces()]))
        # It decodes NVFP4 in bfloat16.
        rtol = 2**-8 if stored.encoding.code == "nvfp4" else 0
        torch.testing.assert_close(ours.reshape(stored.shape), theirs[name], rtol=rtol, atol=0)
    assert tensors[f"{LAYER}.mlp.down_proj.weight"].encoding.format.name == format


@pytest.mark.parametrize("asks", [False, True])
def test_fp8_activations_are_only_for_checkpoints_that_ask(asks, original, tmp_path, webgpu):
    scheme = preset("FP8_DYNAMIC")
    compress(original, tmp_path, [scheme if asks else scheme.model_copy(update={"input_activations": None})])
    attend, mlp = tw.load(tmp_path, device=webgpu)._decoder.layers[0]
    assert attend.qkv.projection.weight.fp8_activations == mlp.down.weight.fp8_activations == asks


def test_zero_points_that_are_due_must_be_there(original, tmp_path):
    compress(original, tmp_path, CASES["W4A16_ASYM"][0])
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{LAYER}.mlp.down_proj.weight_zero_point"))
    with pytest.raises(tw.FileFormatError, match="weight_zero_point is missing"):
        tw.load(tmp_path, device="cpu")


def test_a_mix_of_formats_and_dense_rows_in_each_projection(original, tmp_path, device):
    if device == "interpreter":
        pytest.skip("slow, and the ops' cases cover these kernels")
    theirs, dense = compress(original, tmp_path / "m", CASES["mixed"][0]), shutil.copytree(original, tmp_path / "dense")
    edit_tensors(dense, lambda tensors: tensors.update(theirs))
    model = tw.load(tmp_path / "m", device=device, dtype="float32")
    np.testing.assert_allclose(model.logits(TOKENS[:5]), tw.load(dense, device="cpu").logits(TOKENS[:5]), atol=0.02)
    if device != "cpu":
        assert model._decoder.layers[0][0].qkv.projection.weight.format == "int8_row_f32+fp8+float32"
