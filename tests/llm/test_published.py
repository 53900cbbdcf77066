"""Safetensors that were quantised before they were published, from the writers in `published`."""

import json
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch
from checkpoints import FAMILIES, MULTIMODAL, TOKENS, edit_json, edit_tensors, save_model, their_logits
from engines import checked_reply
from families import MODELS
from published import METHODS, SIZES, in_a_layer, publish

import tilewright as tw
from tilewright.llm.loading import file_tensor, loader

DOWN = "model.layers.0.mlp.down_proj"
FEW = TOKENS[:5]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("original"), num_hidden_layers=1, vocab_size=304, **SIZES)


def logits(folder, tokens=FEW, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no kernel takes")
        return tw.load(folder, **{"device": "cpu", "dtype": "float32"} | options).logits(tokens)


def assert_same_bits(packed, dense):
    """Over enough tokens for the GEMM. With fewer, packed and dense weights are summed in different orders."""
    np.testing.assert_array_equal(logits(packed, TOKENS), logits(dense, TOKENS))
    np.testing.assert_allclose(logits(packed), logits(dense), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", METHODS)
def test_every_weight_has_its_exact_value(name, original, tmp_path, monkeypatch):
    # Pieces then start inside blocks of rows, and inside words.
    monkeypatch.setattr(file_tensor, "_PIECE_ELEMENTS", 128 * 27)
    packed, dense = publish(original, tmp_path, METHODS[name])
    tensors = loader._plan_folder(packed).tensors.tensors
    for key, expected in safetensors.numpy.load_file(dense / "model.safetensors").items():
        found = np.concatenate([tensors[key].values(piece) for piece in tensors[key].pieces()])
        np.testing.assert_array_equal(found.reshape(expected.shape), expected, key)
    format = tensors[f"{DOWN}.weight"].encoding.format
    assert (format and format.name) == METHODS[name].format
    np.testing.assert_allclose(logits(packed), logits(dense), atol=5e-5)


def need_gpu_unless(is_cheap):
    if not is_cheap and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, the ops' cases cover these kernels")


@pytest.mark.parametrize("name", ["fp8 by block", "modelopt mixed", "gptq", "awq"])
def test_matrices_and_embeddings_stay_packed(name, kernel_device, original, tmp_path):
    need_gpu_unless(name == ("gptq" if kernel_device == "interpreter" else "modelopt mixed"))
    packed, dense = publish(original, tmp_path, METHODS[name], lambda _, tensor: tensor.ndim == 2)
    model = tw.load(packed, device=kernel_device, dtype="float32")
    np.testing.assert_allclose(model.logits(FEW), their_logits(dense, FEW), atol=5e-4)
    assert model._decoder.layers[0][0].out.weight.fp8_activations == (name in ("fp8 by block", "modelopt mixed"))
    # Rows this short are mostly padding past their codes.
    assert model.weight_bytes < 1.5 * (packed / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("name", "is_stacked"), [("fp8 by block", True), ("modelopt nvfp4", False), ("awq", False)])
def test_experts_stay_packed(name, is_stacked, device, tmp_path):
    need_gpu_unless(device == "cpu" or (device, name) == ("webgpu", "awq"))
    sizes = {"hidden_size": 160, "moe_intermediate_size": 96, "num_hidden_layers": 1, "mlp_only_layers": []}
    original = save_model(tmp_path / "m", "qwen3_moe", saving={"save_original_format": not is_stacked}, **sizes)
    packed, dense = publish(
        original, tmp_path, METHODS[name], lambda key, tensor: ".experts." in key and tensor.ndim == 2 + is_stacked
    )
    model = tw.load(packed, device=device, dtype="float32")
    np.testing.assert_allclose(model.logits(FEW), their_logits(dense, FEW), atol=5e-4)
    if device != "cpu":
        experts = model._decoder.layers[0][1]
        assert experts.gate_up.format == METHODS[name].format
        assert isinstance(experts.down, tw.Quantized)


@pytest.mark.parametrize("family", [*FAMILIES, *MULTIMODAL, *MODELS])
def test_every_family(family, tmp_path):
    """Even routers are quantised here, and some widths are ones that no kernel takes."""
    original = MODELS[family].save(tmp_path / "m") if family in MODELS else save_model(tmp_path / "m", family)

    def picks(name, tensor):
        is_stack = tensor.ndim == 3 and name.endswith(("_proj", "_linear.weight")) and "gpt_oss" not in family
        return is_stack or (in_a_layer(name, tensor) and name.endswith(".weight"))

    def picks_whole_words(name, tensor):
        return picks(name, tensor) and tensor.ndim == 2 and not any(size % 8 for size in tensor.shape)

    for name, own in ("fbgemm", picks), ("awq", picks_whole_words), ("gptq with act-order", picks_whole_words):
        packed, dense = publish(original, tmp_path / name, METHODS[name], own)
        np.testing.assert_allclose(logits(packed), logits(dense), atol=2e-4, err_msg=name)


@pytest.mark.filterwarnings("error:.*no kernel takes")
def test_act_order_stays_packed(kernel_device, original, tmp_path):
    packed, dense = publish(original, tmp_path, METHODS["gptq with act-order"])
    model = tw.load(packed, device=kernel_device, dtype="float32")
    np.testing.assert_allclose(model.logits(FEW), their_logits(dense, FEW), atol=5e-4)
    checked_reply(model, dense, FEW, 3)
    attend, mlp = model._decoder.layers[0]
    assert {each.weight.format for each in (attend.qkv.projection, attend.out, mlp.gate_up, mlp.down)} == {
        "int4_g32_f16_zp"
    }


@pytest.mark.parametrize("change", ["another order", "uneven groups", "dense"])
def test_act_order_that_a_projection_does_not_share(change, original, tmp_path):
    def picks(name, tensor):
        return in_a_layer(name, tensor) and not (change == "dense" and "up_proj" in name)

    def edit(tensors):
        groups = tensors["model.layers.0.mlp.gate_proj.g_idx"]
        groups.copy_(groups.roll(1) if change == "another order" else groups.clamp(max=2 + (change == "dense")))

    packed, dense = publish(original, tmp_path, METHODS["gptq with act-order"], picks)
    edit_tensors(packed, edit)
    gate = loader._plan_folder(packed).tensors.tensors[name := "model.layers.0.mlp.gate_proj.weight"]
    edit_tensors(dense, lambda tensors: tensors.update({name: torch.from_numpy(gate.values(range(gate.rows)))}))
    with pytest.warns(UserWarning, match="no kernel takes int4 with act-order"):
        model = tw.load(packed, device="cpu", dtype="float32")
    np.testing.assert_allclose(model.logits(FEW), logits(dense), atol=5e-5)


def test_a_quantised_head_that_is_tied_is_held_once(tmp_path):
    original = save_model(tmp_path / "m", num_hidden_layers=1)
    edit_tensors(original, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    edit_json(original / "config.json", tie_word_embeddings=True)
    packed, dense = publish(original, tmp_path, METHODS["fbgemm"], lambda _, tensor: len(tensor) == 300)
    # One table, whose rows of 64 take 96 bytes in place of 256.
    assert tw.load(packed, device="cpu").weight_bytes == tw.load(dense, device="cpu").weight_bytes - 300 * (256 - 96)
    assert_same_bits(packed, dense)


def test_what_no_kernel_takes_is_expanded_with_a_notice(original, tmp_path):
    packed, _ = publish(original, tmp_path, METHODS["gptq in short groups"])
    with pytest.warns(UserWarning, match="no kernel takes int4 in groups of 16, so .* are decoded at load"):
        tw.load(packed, device="cpu")


@pytest.mark.parametrize("place", ["hf_quant_config.json", "compression_config", "text_config"])
def test_other_places_for_the_settings(place, tmp_path):
    method = METHODS["modelopt nvfp4"]
    packed, dense = publish(save_model(tmp_path / "m", "mistral3"), tmp_path, method)
    path = packed / "config.json"
    edit_json(path, "quantization_config")
    with pytest.raises(tw.FileFormatError, match="q_proj"):
        logits(packed)
    if place == "text_config":
        edit_json(path, text_config=json.loads(path.read_text())[place] | {"quantization_config": method.config})
    elif place == "compression_config":
        edit_json(path, compression_config=method.config)
    else:
        settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["x"]}
        (packed / place).write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": settings}))
    assert_same_bits(packed, dense)


@pytest.mark.parametrize(
    ("name", "note"),
    [("gptq", {"pack_impl": "cpu"}), ("modelopt mixed", {"packed_modules_mapping": {"qkv": ["q", "k", "v"]}})],
)
def test_notes_that_quantisers_leave(name, note, original, tmp_path):
    packed, dense = publish(original, tmp_path, METHODS[name])
    edit_json(packed / "config.json", quantization_config=METHODS[name].config | note)
    np.testing.assert_allclose(logits(packed), logits(dense), atol=5e-5)


def test_only_zeros_may_stand_for_no_bias(original, tmp_path):
    packed, dense = publish(original, tmp_path, METHODS["gptq"])
    edit_tensors(packed, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(128).half()}))
    assert_same_bits(packed, dense)
    edit_tensors(packed, lambda tensors: tensors[f"{DOWN}.bias"][-1:].fill_(1))
    with pytest.raises(tw.FileFormatError, match=f"does not use the tensor {DOWN}.bias"):
        logits(packed)


def compressed(weights=(), **settings):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | dict(weights)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}} | settings


GPTQ, AWQ, FP8 = (METHODS[name].config for name in ("gptq", "awq", "fp8 by block"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantised with bitsandbytes"),
        ({"quant_method": "hqq"}, "quantised with hqq"),
        ({"quant_method": ["gptq"]}, "quantised with"),
        ({"bits": 4, "group_size": 64}, "quantised with MLX"),
        ("gptq", "quantization_config must be an object"),
        (GPTQ | {"bits": 3}, "3-bit weights"),
        (GPTQ | {"dynamic": {"-:a": {}, "+:b": {"bits": 2}}}, "2-bit weights"),
        (GPTQ | {"dynamic": {"+:b": {"adapter": {"rank": 8}}}}, "'adapter'"),
        (GPTQ | {"group_size": 0}, "group_size must be a positive integer"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format is 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "'is_marlin_format'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation' is 'hadamard'"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (METHODS["auto-round"].config | {"packing_format": "auto_round:mlx"}, "AutoRound format 'auto_round:mlx'"),
        (METHODS["auto-round"].config | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size must be two"),
        (FP8 | {"weight_offset": 2}, "'weight_offset' is 2"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "ModelOpt quantisation 'W4A16_AWQ'"),
        (compressed(format="marlin-24"), "format 'marlin-24'"),
        (compressed(format="dense"), "format 'dense'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask', and sparsity"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "'transform_config'"),
        (compressed({"num_bits": 2}), "2-bit weights"),
        (compressed({"type": "codebook"}), "type is 'codebook'"),
        (compressed({"type": "float"}), "groups of 16 .NVFP4. or 32"),
        (compressed({"dynamic": True}), "'dynamic'"),
    ],
)
def test_other_quantisations_are_refused_by_name_with_no_weights_at_hand(settings, message, original, tmp_path):
    config = json.loads((original / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(tw.FileFormatError, match=message):
        tw.load(tmp_path / "config.json", device="cpu")


def spoiled(value):
    def spoil(tensor):
        (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).view(-1)[-1] = value
        return tensor

    return spoil


@pytest.mark.parametrize(
    ("name", "key", "edit", "message"),
    [
        ("fp8 by block", "weight_scale_inv", None, "weight_scale_inv is missing"),
        ("fp8 by block", "weight_scale_inv", lambda x: x[:, :2], r"weight_scale_inv is F32 \(1, 2\), which does not"),
        ("fp8 by block", "weight_scale_inv", spoiled(np.nan), "weight is damaged: one of the scales is NaN"),
        ("fp8 by block", "weight", spoiled(127), "a weight is NaN"),
        ("fp8 by block", "weight", spoiled(255), "a weight is NaN"),
        ("fp8 by block", "weight", lambda x: x.view(torch.float8_e5m2), "stored as F8_E5M2"),
        ("fp8 by block", "weight", lambda x: x.view(torch.int8), "weight_scale is missing"),
        ("fp8 by block", "weight", lambda x: x.bfloat16(), "does not use the tensor .*weight_scale_inv"),
        ("fp8 by block", "weight", lambda x: x[:0], "does not fit"),
        ("fp8 with ue8m0", "weight_scale_inv", spoiled(255), "one of the scales is NaN"),
        ("fp8 by small blocks", "weight_scale_inv", spoiled(np.inf), "its scale is NaN, or too large"),
        ("modelopt nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt nvfp4", "weight_scale_2", lambda x: x.repeat(2), "does not fit"),
        ("modelopt nvfp4", "weight_scale", spoiled(127), "one of the sub-scales is NaN"),
        ("modelopt nvfp4", "weight_scale", lambda x: x.view(torch.uint8), "does not fit"),
        ("gptq", "qzeros", None, "qzeros is missing"),
        ("gptq", "qzeros", lambda x: x[:, 1:], "does not fit"),
        ("gptq", "qweight", lambda x: x.T, "does not fit"),
        ("gptq", "scales", spoiled(np.inf), "qweight is damaged: one of the scales"),
        ("gptq", "g_idx", spoiled(3), "names a group that has no scale"),
        ("gptq", "g_idx", lambda x: x[1:], "does not fit"),
        ("gptq with act-order", "g_idx", None, "g_idx is missing"),
        ("awq", "qweight", lambda x: x[:-32], "does not fit"),
        ("awq", "scales", lambda x: x.int(), "scales is I32"),
    ],
)
def test_damage_is_refused(name, key, edit, message, original, tmp_path):
    packed, _ = publish(original, tmp_path, METHODS[name], lambda each, _: each.startswith(DOWN))

    def damage(tensors):
        tensor = tensors.pop(f"{DOWN}.{key}")
        if edit:
            tensors[f"{DOWN}.{key}"] = edit(tensor).contiguous()

    edit_tensors(packed, damage)
    with pytest.raises(tw.FileFormatError, match=message):
        logits(packed)


def test_settings_that_the_tensors_contradict(original, tmp_path):
    packed, _ = publish(original, tmp_path, METHODS["gptq"])
    for settings in (GPTQ | {"bits": 8}, GPTQ | {"group_size": 64}, AWQ | {"group_size": 128}):
        edit_json(packed / "config.json", quantization_config=settings)
        with pytest.raises(tw.FileFormatError, match="does not fit the quantisation that the checkpoint states"):
            logits(packed)
    edit_json(packed / "config.json", "quantization_config")
    with pytest.raises(tw.FileFormatError, match="does not say how it is quantised"):
        logits(packed)
