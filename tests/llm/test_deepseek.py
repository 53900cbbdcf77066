"""What DeepSeek-V3 and GLM-4.7-Flash need beyond tests/llm/test_tiny_models.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import TOKENS, edit_json, edit_tensors, their_logits
from engines import assert_greedy, prompts_of
from families import MODELS

import tilewright as tw
from tilewright.llm.loading.gguf.architectures import deepseek
from tilewright.llm.loading.gguf.keys import Keys
from tilewright.llm.models.config import Config
from tilewright.runtime.rules import forced

V3 = MODELS["deepseek_v3"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return V3.save(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def assert_same_model(source, saved):
    np.testing.assert_allclose(tw.load(source, device="cpu").logits(TOKENS), their_logits(saved, TOKENS), atol=3e-4)


def test_only_the_latent_and_the_rotated_key_are_cached(saved):
    states = tw.load(saved, device="cpu")._decoder.states
    assert [state.token_bytes("float32") for state in states] == [4 * (64 + 8)] * 3


@pytest.mark.parametrize("expands", [False, True])
def test_a_long_prompt_in_either_form(saved, device, expands):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, the op's cases cover these kernels")
    model, (prompt,) = tw.load(saved, device=device), prompts_of(300)
    backend = {"cuda": "triton"}.get(device, device)
    with forced({f"{backend}.latent.expands": expands}):
        assert_greedy(saved, prompt, model.generate(prompt, max_tokens=3, ignore_eos=True).tokens, 1e-3)


def test_the_keys_that_deepseek_published(copied, saved):
    rope = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64, "mscale": 0.7, "mscale_all_dim": 0.7}
    edit_json(
        copied / "config.json", "rope_parameters", "rope_interleave", "head_dim", "qk_head_dim",
        rope_scaling=rope | {"beta_fast": 32, "beta_slow": 1}, rope_theta=500, ep_size=1, moe_layer_freq=1,
        seq_aux=True, aux_loss_alpha=0.001, num_nextn_predict_layers=1,
    )  # fmt: skip
    assert_same_model(copied, saved)


def test_kimi_k2_is_deepseek_v3_by_another_name(copied, saved):
    edit_json(copied / "config.json", model_type="kimi_k2")
    assert_same_model(copied, saved)


def test_a_drafting_layer_is_ignored_and_no_other_is(copied, saved):
    def add_layer(tensors):
        tensors |= {name.replace(".2.", ".3.", 1): x.clone() for name, x in tensors.items() if "layers.2." in name}

    edit_tensors(copied, add_layer)
    with pytest.raises(tw.FileFormatError, match=r"does not use the tensor model\.layers\.3\."):
        tw.load(copied, device="cpu")
    edit_tensors(copied, lambda tensors: tensors.update({"model.layers.3.eh_proj.weight": torch.zeros(64, 128)}))
    assert_same_model(copied, saved)


def test_a_gguf_s_drafting_block_is_ignored(saved, tmp_path):
    keys = {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
    extra = {
        "blk.3.nextn.eh_proj.weight": np.ones((64, 128), "f4"),
        "blk.3.attn_k_b.weight": np.ones((4, 64, 32), "f4"),
    }
    assert_same_model(V3.convert(saved, tmp_path / "m.gguf", keys=keys, edit=lambda x: x.update(extra)), saved)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_0"])
def test_the_up_projection_in_any_type(saved, tmp_path, kind):
    def types(name):
        return kind if "attn_k_b" in name or "attn_v_b" in name else "F32"

    stored, plain = (
        tw.load(V3.convert(saved, tmp_path / f"{decoded}.gguf", types=types, decoded=decoded), device="cpu")
        for decoded in (False, True)
    )
    np.testing.assert_array_equal(stored.logits(TOKENS), plain.logits(TOKENS))


def test_an_old_gguf_of_deepseek_v3_gets_its_groups():
    stated = {"expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 2048, "expert_gating_func": 2}
    keys = Keys(Config(Path("m.gguf"), {f"deepseek2.{key}": value for key, value in stated.items()}), "deepseek2", {})
    for width, groups in (7168, (8, 4)), (2048, (1, None)):
        routing = deepseek._routing(keys, {"num_hidden_layers": 61, "hidden_size": width})
        assert (routing["n_group"], routing["topk_group"]) == groups


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "deepseek_v2"}, "unknown architecture 'deepseek_v2'"),
        ({"model_type": "deepseek_v32"}, "unknown architecture 'deepseek_v32'"),
        ({"index_topk": 2048}, "'index_topk' is 2048"),
        ({"scoring_func": "softmax"}, "'scoring_func' is 'softmax'"),
        ({"topk_method": "group_limited_greedy"}, "'topk_method' is 'group_limited_greedy'"),
        ({"moe_layer_freq": 2}, "'moe_layer_freq' is 2"),
        ({"attention_bias": True}, "'attention_bias' is True"),
        ({"kv_lora_rank": 1024}, "a latent must have from 1 to 512 channels, got 1024"),
        ({"n_group": 3}, "the groups of experts are wrong"),
        ({"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense"]}, "mlp_layer_types must list the type of each"),
    ],
)
def test_a_variant_is_refused_by_name(copied, changes, cause):
    edit_json(copied / "config.json", **changes)
    with pytest.raises(tw.FileFormatError, match=cause):
        tw.load(copied, device="cpu")


def without_biases(tensors):
    for name in [name for name in tensors if "exp_probs_b" in name]:
        del tensors[name]


def untransposed(tensors):
    tensors["blk.1.attn_k_b.weight"] = tensors["blk.1.attn_k_b.weight"].swapaxes(1, 2).copy()


@pytest.mark.parametrize(
    ("keys", "edit", "cause"),
    [
        ({"expert_gating_func": 1}, None, "DeepSeek-V2's routing"),
        ({"expert_gating_func": None}, without_biases, "DeepSeek-V2's routing"),
        ({"attention.indexer.top_k": 2048}, None, "attention.indexer.top_k' is 2048"),
        ({"attention.temperature_scale": 0.1}, None, "attention.temperature_scale' is 0.1"),
        ({}, untransposed, r"blk.1.attn_k_b.weight has shape \(4, 32, 64\)"),
        ({}, lambda tensors: tensors.pop("blk.0.attn_v_b.weight"), "blk.0.attn_v_b.weight is missing"),
    ],
)
def test_a_gguf_s_variant_is_refused_by_name(saved, tmp_path, keys, edit, cause):
    keys = {f"deepseek2.{key}": value for key, value in keys.items()}
    with pytest.raises(tw.FileFormatError, match=cause):
        tw.load(V3.convert(saved, tmp_path / "m.gguf", keys=keys, edit=edit), device="cpu")
