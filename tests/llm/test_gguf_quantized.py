"""Quantised GGUFs, against the floats that the gguf package decodes them to, and `quantize=`."""

import re
import warnings

import gguf
import numpy as np
import pytest
import torch
from checkpoints import TOKENS, edit_tensors, save_model
from gguf_files import convert

import tilewright as tw
from tilewright.llm.loading import file_tensor, upload
from tilewright.quant.blocks import has_finite_scales
from tilewright.quant.formats import FORMATS
from tilewright.runtime.webgpu.transfer import MappedStaging

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 64}
NARROWER = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16}
EVERY_FORMAT = {
    "token_embd": "Q5_0", "attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "attn_output": "Q5_K",
    "ffn_gate": "Q4_0", "ffn_up": "Q4_0", "ffn_down": "Q5_1", "output": "Q8_0",
}  # fmt: skip


def by_role(types, otherwise="F32"):
    return lambda name: types.get(name.split(".")[-2].removesuffix("_exps"), otherwise)


def twins(folder, types):
    """The quantised file, and the logits of its values."""
    floats = convert(folder, folder / "floats.gguf", types=types, decoded=True)
    return convert(folder, folder / "m.gguf", types=types), tw.load(floats, device="cpu").logits(TOKENS)


def assert_logits(model, expected, tolerance=1e-4):
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=tolerance * np.abs(expected).max())


@pytest.fixture(autouse=True)
def _small_pieces_and_no_stray_notice(monkeypatch):
    monkeypatch.setattr(file_tensor, "_PIECE_ELEMENTS", 40_000)
    warnings.filterwarnings("error", message=".*no kernel takes")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_cpu_keeps_every_format_packed(family, tmp_path):
    path, expected = twins(save_model(tmp_path, family, **WIDE), by_role(EVERY_FORMAT))
    assert tw.load(path, device="cpu").dtype == "bfloat16"
    model = tw.load(path, device="cpu", dtype="float32")
    assert isinstance(model._decoder.head, tw.Quantized) and model.weight_bytes < 1.15 * path.stat().st_size
    assert_logits(model, expected)


def test_weights_stay_packed_on_the_device(kernel_device, tmp_path):
    path, expected = twins(save_model(tmp_path, **WIDE), by_role({"attn_v": "Q6_K"}, "Q4_K"))
    told = []
    model = tw.load(path, device=kernel_device, dtype="float32", progress=lambda *both: told.append(both))
    attend, feed_forward = model._decoder.layers[0]
    assert (attend.qkv.projection.weight.format, feed_forward.gate_up.weight.format) == ("q4_k+q6_k", "q4_k")
    assert told[-1] == (model.weight_bytes,) * 2 and model.weight_bytes < 1.15 * path.stat().st_size
    np.testing.assert_allclose(model.logits(TOKENS[:1]), expected[:1], atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), (None, 0.05)])
@pytest.mark.parametrize("family", ["gemma3_text", "mixtral"])
def test_every_format_on_a_gpu(family, dtype, tolerance, kernel_device, tmp_path):
    # With every expert chosen, rounding cannot change which run.
    experts = {"num_experts_per_tok": 4} if family == "mixtral" else {}
    path, expected = twins(save_model(tmp_path, family, **WIDE, **experts), by_role(EVERY_FORMAT))
    model = tw.load(path, device=kernel_device, dtype=dtype)
    assert model.dtype == (dtype or "bfloat16")
    assert_logits(model, expected, tolerance)
    if dtype:
        theirs = tw.load(path, device="cpu").generate(TOKENS, max_tokens=6)
        assert model.generate(TOKENS, max_tokens=6).tokens == theirs.tokens


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_any_mix_of_types_stays_packed(family, triton_device, tmp_path):
    types = {"attn_k": "F32", "ffn_gate": "Q4_0", "ffn_up": "MXFP4", "ffn_gate_inp": "F32"}
    path, expected = twins(save_model(tmp_path, family, **WIDE | NARROWER), by_role(types, "Q4_0"))
    told = []
    model = tw.load(path, device=triton_device, dtype="float32", progress=lambda *both: told.append(both))
    attend, feed_forward = model._decoder.layers[0]
    gate_up = feed_forward.gate_up if family == "mixtral" else feed_forward.gate_up.weight
    assert (attend.qkv.projection.weight.format, gate_up.format) == ("q4_0+float32+q4_0", "q4_0+mxfp4")
    assert told[-1] == (model.weight_bytes,) * 2
    np.testing.assert_allclose(model.logits(TOKENS[:1]), expected[:1], atol=1e-3)


def test_other_types_are_decoded_with_a_notice(tmp_path):
    types = {"attn_output": "TQ1_0", "ffn_gate": "TQ2_0", "ffn_up": "Q4_0"}
    notice = "no kernel takes TQ1_0 or TQ2_0, so 30.7 kB of weights are decoded at load, and take 524.3 kB of memory"
    path, expected = twins(save_model(tmp_path, **WIDE), by_role(types))
    with pytest.warns(UserWarning, match=re.escape(notice)):
        assert_logits(tw.load(path, device="cpu"), expected)


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_k"])
def test_quantize_rounds_every_matrix_but_the_routers(format, tmp_path):
    folder = save_model(tmp_path, "mixtral", **WIDE | {"intermediate_size": 96})
    model = tw.load(folder, device="cpu", quantize=format)

    def round_matrices(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and ".gate." not in name:
                tensor.copy_(torch.from_numpy(tw.quantize(tensor.numpy(), format).dequantize()))

    edit_tensors(folder, round_matrices)
    np.testing.assert_array_equal(model.logits(TOKENS), tw.load(folder, device="cpu").logits(TOKENS))


def test_quantize_packs_what_fits_and_never_widens(webgpu, tmp_path):
    folder = save_model(tmp_path, "mixtral", **WIDE | {"intermediate_size": 48})
    path = convert(
        folder, tmp_path / "m.gguf", types=by_role({"output": "Q4_0", "token_embd": "Q8_0", "attn_q": "TQ2_0"})
    )
    decoder = tw.load(path, device=webgpu, quantize="q4_k")._decoder
    attend, experts = decoder.layers[0]
    packed = (decoder.head, decoder.embedding, attend.qkv.projection.weight, experts.gate_up)
    assert [weight.format for weight in packed] == ["q4_0", "q4_k", "q4_k", "q4_k"]
    assert isinstance(experts.router.projection.weight, tw.Array) and isinstance(experts.down, tw.Array)


def test_mistakes_with_quantize(folder):
    with pytest.raises(ValueError, match="unknown format 'int4'; choose from q8_0, q4_0, q4_k"):
        tw.load(folder, device="cpu", quantize="int4")
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][0].fill_(np.nan))
    with pytest.raises(tw.FileFormatError, match=r"lm_head.weight cannot be held in q8_0: .*NaN"):
        tw.load(folder, device="cpu", quantize="q8_0")


@pytest.mark.parametrize("name", FORMATS)
def test_the_blocks_that_are_refused_are_those_that_gguf_decodes_to_no_number(name):
    blocks = np.random.default_rng(0).integers(0, 256, (1000, FORMATS[name].file_bytes), np.uint8)
    with np.errstate(all="ignore"):
        are_finite = np.isfinite(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])).all(axis=1)
    expected = blocks[:, 0] < 255 if name == "mxfp4" else are_finite
    assert [has_finite_scales(block, FORMATS[name]) for block in blocks] == expected.tolist()


def test_scales_are_not_checked_in_webgpus_mapped_memory(webgpu, tmp_path, monkeypatch):
    """On a discrete GPU, reading it would make a load ten times as slow."""
    path = convert(save_model(tmp_path, **WIDE), tmp_path / "m.gguf", types=by_role({"ffn_up": "Q4_K"}))
    mapped, are_mapped, open_ = [], [], MappedStaging.open
    monkeypatch.setattr(MappedStaging, "open", lambda self: mapped.append(open_(self)) or mapped[-1])
    monkeypatch.setattr(
        upload, "require_finite_scales", lambda rows, *_: are_mapped.extend(np.shares_memory(rows, x) for x in mapped)
    )
    tw.load(path, device=webgpu)
    assert are_mapped and not any(are_mapped)


@pytest.mark.parametrize(("kind", "at", "scale"), [("Q4_K", 2, np.nan), ("Q6_K", 208, -np.inf), ("TQ2_0", 64, np.inf)])
def test_a_damaged_scale_is_refused_by_its_tensor(kind, at, scale, kernel_device, tmp_path):
    path = convert(save_model(tmp_path, "mixtral", **WIDE), tmp_path / "m.gguf", types=by_role({"ffn_up": kind}))
    (tensor,) = (each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "blk.0.ffn_up_exps.weight")
    tensor.data[2, 7, at : at + 2] = np.array([scale], np.float16).view(np.uint8)
    warnings.filterwarnings("ignore", message=".*no kernel takes")
    for device in "cpu", kernel_device:
        with pytest.raises(tw.FileFormatError, match=r"blk.0.ffn_up_exps.weight has a NaN or infinite scale"):
            tw.load(path, device=device)
