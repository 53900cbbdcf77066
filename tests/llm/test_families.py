"""Tiny random checkpoints against transformers."""

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import FAMILIES, TOKENS, edit_json, save_model, their_logits

import tilewright as tw
from tilewright.llm import sequence

each_family = pytest.mark.parametrize("family", FAMILIES)
MOE_FAMILIES = [family for family in FAMILIES if family != "llama"]


def assert_matches(folder, device="cpu", tokens=TOKENS):
    model = tw.load(folder, device=device)
    np.testing.assert_allclose(model.logits(tokens), their_logits(folder, tokens), atol=1e-4)
    return model


def assert_greedy(folder, prompt, reply):
    assert reply == their_logits(folder, prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist()


@each_family
def test_float32_logits_and_greedy_tokens(family, device, tmp_path):
    if device == "webgpu" and family in ("olmoe", "qwen3_moe") and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, the other families and the ops' cases cover these shaders")
    model = assert_matches(save_model(tmp_path, family), device)
    reply = model.generate(TOKENS[:5], max_tokens=2 if device == "interpreter" else 24, ignore_eos=True)
    assert_greedy(tmp_path, TOKENS[:5], reply.tokens)


@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, torch.bfloat16) for family in FAMILIES), ("llama", torch.float16)], ids=str
)
def test_16_bits_are_as_close_to_float32_as_in_transformers(family, dtype, device, tmp_path):
    if device != "cpu" and family != "granitemoe" and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, one family stands for all")
    model = tw.load(save_model(tmp_path, family, dtype), device=device)
    assert f"torch.{model.dtype}" == str(dtype)
    exact = their_logits(tmp_path, TOKENS)
    # The median over tokens, because rounding can flip a close choice of expert, for either side.
    ours, theirs = (
        np.median(np.abs(logits - exact).max(-1))
        for logits in (model.logits(TOKENS), their_logits(tmp_path, TOKENS, dtype))
    )
    assert ours < 1.5 * theirs
    reply = model.generate(TOKENS[:5], max_tokens=2 if device == "interpreter" else 16, ignore_eos=True).tokens
    scores = their_logits(tmp_path, TOKENS[:5] + reply)[4:-1]
    assert np.median(scores.max(-1) - scores[range(len(reply)), reply]) < 2 * theirs


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_stacked_experts_in_shards(family, tmp_path):
    save_model(tmp_path, family, saving={"save_original_format": False, "max_shard_size": "100KB"})
    assert "experts.gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()
    assert_matches(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"head_dim": 24, "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
        ("olmoe", {"norm_topk_prob": True, "attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 5}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [], "num_hidden_layers": 3}),
    ],
    ids=str,
)
def test_options(family, changes, tmp_path):
    assert_matches(save_model(tmp_path, family, **changes))


@each_family
def test_keys_that_are_left_out_take_transformers_defaults(family, tmp_path):
    save_model(tmp_path, family)
    optional = ["rms_norm_eps", "rope_parameters", "hidden_act", "max_position_embeddings", "norm_topk_prob"]
    edit_json(tmp_path / "config.json", *optional, "sliding_window", "logits_scaling", "attention_multiplier")
    assert_matches(tmp_path)


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4, "truncate": False, "mscale": 2.0, "mscale_all_dim": 1.0},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rotary_settings(scaling, is_legacy, folder):
    if scaling["rope_type"] in ("llama3", "yarn"):
        scaling = scaling | {"original_max_position_embeddings": 64}
    if is_legacy:
        renamed = {key.replace("rope_type", "type"): value for key, value in scaling.items()}
        edit_json(folder / "config.json", "rope_parameters", rope_theta=500, rope_scaling=renamed)
    else:
        edit_json(folder / "config.json", rope_parameters=scaling | {"rope_theta": 500.0})
    assert_matches(folder)


def test_a_stored_head_overrides_the_tied_flag_only_if_it_differs(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    expected = their_logits(save_model(folder.parent / "untied"), TOKENS)
    np.testing.assert_allclose(tw.load(folder, device="cpu").logits(TOKENS), expected, atol=1e-4)
    tensors = {
        name: x.clone() for name, x in (tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}).items()
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    decoder = assert_matches(folder)._decoder
    assert decoder.head is decoder.embedding


@pytest.mark.parametrize("length", [3, 4, 5, 9])
def test_each_step_past_a_window_of_4_equals_a_pass_with_no_cache(length, tmp_path):
    model = tw.load(save_model(tmp_path, "mixtral"), device="cpu")
    assert_greedy(tmp_path, TOKENS[:length], model.generate(TOKENS[:length], max_tokens=10, ignore_eos=True).tokens)


def test_chunked_prefill_and_a_cache_that_grows(tiny_llama, device, monkeypatch):
    monkeypatch.setattr(sequence, "_SMALLEST_CACHE", 2)
    monkeypatch.setattr(sequence, "_PREFILL_TOKENS", 4)
    monkeypatch.setattr(sequence, "_LOGITS_AT_ONCE", 900)
    model = tw.load(tiny_llama, device=device, context=11)
    reply = model.generate(TOKENS[:6], ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (5, "length")
    assert_greedy(tiny_llama, TOKENS[:6], reply.tokens)
    np.testing.assert_allclose(model.logits(TOKENS[:9]), their_logits(tiny_llama, TOKENS[:9]), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize("gpu", ["cuda", "webgpu"])
def test_a_long_reply_at_a_real_width(family, gpu, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
    model = assert_matches(save_model(tmp_path, family, max_position_embeddings=2048, **sizes), gpu, TOKENS * 10)
    reply = model.generate(TOKENS * 10, max_tokens=400, ignore_eos=True).tokens
    scores = their_logits(tmp_path, TOKENS * 10 + reply)[209:-1]
    assert (scores.max(-1) - scores[range(400), reply]).max() < 1e-3
    assert model.generate(TOKENS * 10, max_tokens=400, ignore_eos=True).tokens == reply
