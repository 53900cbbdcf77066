"""What sets gpt-oss's checkpoints apart: the clamp, the layout of their experts, and MXFP4."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from checkpoints import TOKENS, edit_json, edit_tensors, their_logits
from families.gpt_oss import MODELS, YARN
from published import METHODS, publish
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tilewright as tw
from tilewright.llm.loading import file_tensor

TINY = MODELS["gpt_oss"]
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Random codes and scales as OpenAI stores them, and the values that transformers decodes from those."""
    root, rng, stacks = tmp_path_factory.mktemp("gpt_oss"), torch.Generator().manual_seed(0), {}
    packed = TINY.save(root / "packed", rope_parameters=YARN | {"truncate": False})
    dense = shutil.copytree(packed, root / "dense")

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            scales = torch.randint(121, 126, (count, outputs, inputs // 32), generator=rng, dtype=torch.uint8)
            blocks = torch.randint(0, 256, (*scales.shape, 16), generator=rng, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stacks[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu().contiguous()

    edit_tensors(packed, pack)
    edit_tensors(dense, lambda tensors: tensors.update(stacks))
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    edit_json(packed / "config.json", quantization_config=quantization, experts_per_token=2, initial_context_length=64)
    return packed, dense


def test_mxfp4_stays_packed_and_gives_what_its_values_do(twins, device):
    if device == "interpreter":
        pytest.skip("slow, and the ops' cases cover these kernels")
    packed, dense = twins
    model = tw.load(packed, device=device, dtype="float32")
    np.testing.assert_allclose(model.logits(TOKENS), their_logits(dense, TOKENS), atol=5e-4)
    assert device == "cpu" or model.weight_bytes < 0.5 * (dense / "model.safetensors").stat().st_size


@pytest.mark.parametrize("twin", [0, 1], ids=["packed", "dense"])
def test_pieces_that_cut_through_experts(twins, twin, monkeypatch):
    monkeypatch.setattr(file_tensor, "_PIECE_ELEMENTS", 96 * 25)
    logits = tw.load(twins[twin], device="cpu", dtype="float32").logits(TOKENS)
    np.testing.assert_allclose(logits, their_logits(twins[1], TOKENS), atol=5e-4)


def test_a_gguf_in_mxfp4_that_does_not_say_whether_yarn_truncates(twins, tmp_path):
    keys = {"gpt-oss.rope.scaling.yarn_truncate": None}
    path = TINY.convert(
        twins[1], tmp_path / "m.gguf", types=lambda name: "MXFP4" if "exps" in name else "F32", keys=keys
    )
    logits = tw.load(path, device="cpu", dtype="float32").logits(TOKENS)
    np.testing.assert_allclose(logits, their_logits(twins[1], TOKENS), atol=5e-4)


def test_a_stack_in_another_format_is_refused(twins, tmp_path):
    packed, _ = publish(twins[1], tmp_path, METHODS["fp8 by tensor"], lambda name, _: name == DOWN)
    with pytest.raises(tw.FileFormatError, match="down_proj is quantised, but not in OpenAI's MXFP4"):
        tw.load(packed, device="cpu")


def test_the_limit_and_alpha_are_read(tmp_path):
    folder = TINY.save(tmp_path, swiglu_limit=0.9, swiglu_alpha=1.1)
    if not hasattr(transformers.GptOssConfig, "swiglu_alpha"):
        pytest.skip("this release of transformers has them built in")
    np.testing.assert_allclose(tw.load(folder, device="cpu").logits(TOKENS), their_logits(folder, TOKENS), atol=2e-4)


def test_settings_that_are_left_out(twins, tmp_path):
    folder = shutil.copytree(twins[1], tmp_path / "m")
    edit_json(folder / "config.json", "rope_parameters", "layer_types", "swiglu_limit", "max_position_embeddings")
    np.testing.assert_allclose(tw.load(folder, device="cpu").logits(TOKENS), their_logits(folder, TOKENS), atol=5e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scales"), "down_proj_scales is missing"),
        (lambda tensors: tensors.pop(f"{DOWN}_blocks"), "down_proj is missing"),
        (lambda tensors: tensors.update({f"{DOWN}_scales": tensors[f"{DOWN}_scales"].float()}), "F32.* does not fit"),
        (lambda tensors: tensors.update({f"{DOWN}_scales": tensors[f"{DOWN}_scales"][:2]}), "does not fit"),
        (lambda tensors: tensors.update({DOWN: torch.zeros(4, 96, 64)}), "does not use the tensor .*down_proj_blocks"),
        (lambda tensors: tensors[f"{DOWN}_scales"].fill_(255), "down_proj_blocks is damaged: one of the scales"),
    ],
)
def test_damaged_mxfp4_is_refused(twins, tmp_path, edit, message):
    folder = shutil.copytree(twins[0], tmp_path / "m")
    edit_tensors(folder, edit)
    with pytest.raises(tw.FileFormatError, match=message):
        tw.load(folder, device="cpu")
