"""Tiny random checkpoints against transformers."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import (
    FAMILIES,
    GROWING_QUERIES,
    LONGROPE,
    MULTIMODAL,
    TOKENS,
    edit_json,
    edit_tensors,
    save_model,
    save_multimodal_gemma,
    their_logits,
)
from engines import checked_reply, prompts_of, queue_ahead, shrink
from gguf_files import convert

import tilewright as tw
from tilewright.llm.engine import engine
from tilewright.llm.models.llama import FULL, SLIDING

each_family = pytest.mark.parametrize("family", FAMILIES)
MOE_FAMILIES = [family for family, settings in FAMILIES.items() if "num_experts_per_tok" in settings]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
# In software, these families and the ops' cases stand for the rest.
IN_SOFTWARE = {
    "webgpu": ("llama", "granitemoe", "mixtral", "gemma3_text", "phi3", "ministral3"),
    "interpreter": ("llama", "gemma3_text", "ministral3", *MOE_FAMILIES),
}


def assert_matches(folder, device="cpu", tokens=TOKENS):
    model = tw.load(folder, device=device)
    np.testing.assert_allclose(model.logits(tokens), their_logits(folder, tokens), atol=1e-4)
    return model


def assert_greedy(folder, prompt, reply):
    assert reply == their_logits(folder, prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist()


@each_family
def test_float32_logits_and_greedy_tokens(family, device, tmp_path):
    if family not in IN_SOFTWARE.get(device, FAMILIES) and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, the other families and the ops' cases cover these shaders")
    # With a tied head, a random Gemma soon repeats one token whatever its cache holds.
    untied = {"tie_word_embeddings": False} if family.startswith("gemma") else {}
    model = assert_matches(save_model(tmp_path, family, **untied), device)
    reply = model.generate(TOKENS[:5], max_tokens=2 if device == "interpreter" else 24, ignore_eos=True)
    assert_greedy(tmp_path, TOKENS[:5], reply.tokens)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*((family, torch.bfloat16) for family in FAMILIES), ("llama", torch.float16), ("gemma2", torch.float16)],
    ids=str,
)
def test_16_bits_are_as_close_to_float32_as_in_transformers(family, dtype, device, tmp_path):
    if device != "cpu" and (family, device) != ("granitemoe", "interpreter") and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, one family stands for all, and the cases for WebGPU's 16 bits")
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
        ("gemma2", {"head_dim": 256, "query_pre_attn_scalar": 144, "num_hidden_layers": 3, "attention_bias": True}),
        ("gemma2", {"layer_types": [FULL, SLIDING], "attn_logit_softcapping": None, "tie_word_embeddings": False}),
        ("gemma3_text", {"final_logit_softcapping": 4.0, "attn_logit_softcapping": 1.0, "head_dim": 256}),
        ("mistral", {"sliding_window": None, "head_dim": 24}),
        ("qwen2", {"tie_word_embeddings": True, "sliding_window": 4, "max_window_layers": 0}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("smollm3", {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}),
        ("smollm3", {"layer_types": [SLIDING, FULL], "use_sliding_window": False, "rope_parameters": dict(YARN)}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("phi3", {"rope_parameters": None, "partial_rotary_factor": 0.5, "sliding_window": None}),
        ("phi3", {"rope_parameters": LONGROPE | {"factor": 4.0}}),
        ("phi3", {"rope_parameters": LONGROPE | {"attention_factor": 1.7}}),
        ("ministral3", {"sliding_window": 4, "rope_parameters": GROWING_QUERIES | {"mscale_all_dim": 0.5}}),
        ("ministral3", {"rope_parameters": GROWING_QUERIES | {"llama_4_scaling_beta": 0.0}}),
        ("ministral3", {"original_max_position_embeddings": 5}),
        ("mistral3", {"tie_word_embeddings": True}),
        ("qwen3_vl", {"tie_word_embeddings": True}),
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
    optional += ["hidden_activation", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"]
    optional += ["layer_types", "max_window_layers", "use_sliding_window"]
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


def test_a_factor_for_each_frequency(folder):
    linear = {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}
    edit_json(folder / "config.json", rope_parameters=linear)
    expected = their_logits(folder, TOKENS)
    factors = (3 * 100 ** -(np.arange(8) / 8)).tolist()
    edit_json(folder / "config.json", rope_parameters={"rope_type": "factors", "factors": factors, "rope_theta": 1e4})
    np.testing.assert_allclose(tw.load(folder, device="cpu").logits(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_gemma_3_scales_only_its_global_layers(is_legacy, tmp_path):
    scaling = {"rope_type": "linear", "factor": 8.0}
    tables = {FULL: scaling | {"rope_theta": 900.0}, SLIDING: {"rope_type": "default", "rope_theta": 30.0}}
    expected = their_logits(save_model(tmp_path, "gemma3_text", rope_parameters=tables), TOKENS)
    if is_legacy:
        older = {"rope_scaling": scaling, "rope_theta": 900, "rope_local_base_freq": 30, "sliding_window_pattern": 2}
        edit_json(tmp_path / "config.json", "rope_parameters", "layer_types", "_sliding_window_pattern", **older)
    np.testing.assert_allclose(assert_matches(tmp_path).logits(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        ("gemma2", {}, [4, None, 4]),
        ("gemma3_text", {"sliding_window_pattern": 3}, [4, 4, None]),
        ("mistral", {"layer_types": [FULL, SLIDING, FULL], "head_dim": 16}, [None, 4, None]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [None, 4, 4]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}, [4, 4, 4]),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 0}, [None, None, None]),
        ("qwen3", {"use_sliding_window": True, "layer_types": [SLIDING, FULL, FULL]}, [4, None, None]),
    ],
    ids=str,
)
def test_which_layers_have_a_window(family, settings, windows, tmp_path):
    save_model(tmp_path, family, num_hidden_layers=3)
    edit_json(tmp_path / "config.json", "layer_types", sliding_window=4, **settings)
    assert [state.window for state in assert_matches(tmp_path)._decoder.states] == windows


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma3_text", {"rope_parameters": {SLIDING: {"rope_type": "longrope"}}}, "unknown rotary type 'longrope'"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "longrope"}}, "unknown rotary type 'longrope'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "cannot generate"),
        ("gemma2", {"layer_types": [FULL]}, "each of the 2 layers"),
        ("gemma2", {"layer_types": [FULL, "chunked_attention"]}, "unknown layer type 'chunked_attention'"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping must be a positive number"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has no entry for layer 1"),
        ("phi3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "unknown rotary type 'linear'"),
        ("phi3", {"rope_parameters": LONGROPE | {"short_mscale": 1.2}}, "'rope_parameters.short_mscale' is 1.2"),
        ("phi3", {"rope_parameters": LONGROPE | {"short_factor": [1.0]}}, "1 rotary frequency factors.*6 pairs"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "rotates 3 of a head's 16 channels"),
        ("phi3", {"full_attn_mod": 2}, "'full_attn_mod' is 2"),
        ("ministral3", {"layer_types": [SLIDING, FULL]}, "'layer_types' is"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "unknown text model 'mistral4'"),
        ("qwen3_vl", {"text_config": None}, "text_config is missing"),
        ("qwen3_vl", {"text_config": {"use_sliding_window": True}}, "'use_sliding_window' is True"),
        ("qwen2", {"rope_parameters": {FULL: {"rope_type": "default"}}}, "each type of layer"),
        ("qwen2", {"rope_scaling": {"rope_type": "factors", "factors": [1, 2]}}, "2 rotary frequency factors.*8 pairs"),
        ("qwen2", {"rope_scaling": {"rope_type": "factors", "factors": [0] * 8}}, "a list of positive numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_are_refused(family, settings, cause, tmp_path):
    edit_json(save_model(tmp_path, family) / "config.json", **settings)
    with pytest.raises(tw.FileFormatError, match=f"config.json: .*{cause}"):
        tw.load(tmp_path, device="cpu")


def test_a_multimodal_gemma_with_a_sparse_text_config_under_each_prefix(tmp_path):
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    save_multimodal_gemma(tmp_path, **defaults)
    kept = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "sliding_window", "model_type"]
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    older = {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(tmp_path / "config.json", text_config={key: text[key] for key in kept} | older)
    expected = their_logits(tmp_path, TOKENS)

    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    root = next(name for name in saved if name.endswith("embed_tokens.weight")).removesuffix("embed_tokens.weight")
    for prefix, tower in (
        (root, ""),
        ("language_model.model.", ""),
        ("model.language_model.", "model."),
        ("model.language_model.model.", "model."),
    ):
        tensors = {
            name.replace(root, prefix) if name.startswith(root) else tower + name.removeprefix("model."): x.clone()
            for name, x in saved.items()
        }
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        model = tw.load(tmp_path, device="cpu")
        np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-4)
        assert model.context == 131072


@pytest.mark.parametrize("large", ["post_feedforward_layernorm", "down_proj", "embed_tokens"])
def test_a_gemma_whose_stream_passes_float16s_range(large, device, tmp_path):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU: in software, the float16 kernels take over a minute to compile and run")

    def enlarge(tensors):
        for name, x in tensors.items():
            if large in name:
                x *= 60000 / x.abs().max()

    edit_tensors(save_model(tmp_path, "gemma3_text", tie_word_embeddings=False), enlarge)
    assert not np.allclose(their_logits(tmp_path, TOKENS, torch.float16), their_logits(tmp_path, TOKENS), atol=1)
    model = tw.load(tmp_path, device=device, dtype="float16")
    np.testing.assert_allclose(model.logits(TOKENS), their_logits(tmp_path, TOKENS), atol=0.05)
    reply = model.generate(TOKENS, max_tokens=2, ignore_eos=True).tokens
    assert_greedy(tmp_path, TOKENS, reply)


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


@pytest.mark.parametrize("family", ["smollm3", "granite", "phi3", "ministral3", *MULTIMODAL])
def test_decoding_across_chunks_pages_and_windows(family, tmp_path, monkeypatch):
    shrink(monkeypatch, chunk=5)
    model = assert_matches(save_model(tmp_path, family))
    assert len(checked_reply(model, tmp_path, TOKENS[:13], 19).tokens) == 19


def test_longrope_ends_the_context_where_its_frequencies_would_change(tmp_path):
    tokens = (TOKENS * 2)[:32]
    assert_matches(save_model(tmp_path, "phi3"), tokens=tokens)
    for source in (tmp_path, convert(tmp_path, tmp_path / "m.gguf")):
        model = tw.load(source, device="cpu")
        assert model.context == 32
        with pytest.raises(tw.ContextLengthError):
            model.logits([*tokens, 3])
        with pytest.raises(ValueError, match=r"33 tokens is past 32, .*LongRoPE changes"):
            tw.load(source, device="cpu", context=33)


def test_growing_queries_in_a_batch_to_the_end_of_the_context(device, tmp_path, monkeypatch):
    if device == "interpreter":
        pytest.skip("too slow: the test of each family runs these kernels")
    shrink(monkeypatch)
    queue_ahead(monkeypatch)
    rope = GROWING_QUERIES | {"factor": 2.5, "llama_4_scaling_beta": 1.0}
    save_model(tmp_path, "ministral3", rope_parameters=rope, max_position_embeddings=20)
    prompts = prompts_of(6, 17, 11)
    replies = tw.load(tmp_path, device=device).generate_batch(prompts, ignore_eos=True)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(prompt + reply.tokens) == 20
        assert_greedy(tmp_path, prompt, reply.tokens)


def test_the_tables_of_growing_queries_are_bounded(tmp_path):
    save_model(tmp_path, "ministral3", max_position_embeddings=2**31 - 1)
    assert tw.load(tmp_path, device="cpu").context == 8192
    with pytest.raises(ValueError, match=r"past 8192, .*llama_4_scaling_beta"):
        tw.load(tmp_path, device="cpu", context=8193)


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_phi_4_minis_keys_as_published(name, tmp_path):
    expected = their_logits(save_model(tmp_path, "phi3"), TOKENS)
    scaling = {"type": name, **{key: LONGROPE[key] for key in ("short_factor", "long_factor")}}
    older = {"rope_scaling": scaling, "rope_theta": 1e4, "partial_rotary_factor": 0.75}
    unread = {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "attention_bias": False}
    edit_json(tmp_path / "config.json", "rope_parameters", **older, **unread)
    np.testing.assert_allclose(tw.load(tmp_path, device="cpu").logits(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_with_keys_left_out(family, tmp_path):
    path = save_model(tmp_path, family, tie_word_embeddings=family != "qwen3_vl") / "config.json"
    text = json.loads(path.read_text())["text_config"]
    optional = ("rope_parameters", "rms_norm_eps", "hidden_act", "max_position_embeddings", "sliding_window")
    edit_json(path, "tie_word_embeddings", text_config={key: x for key, x in text.items() if key not in optional})
    theirs = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    assert assert_matches(tmp_path)._decoder.states[0].window == getattr(theirs, "sliding_window", None)


def test_chunked_prefill_and_a_cache_that_grows(tiny_llama, device, monkeypatch):
    shrink(monkeypatch, chunk=4)
    monkeypatch.setattr(engine, "_LOGITS_AT_ONCE", 900)
    model = tw.load(tiny_llama, device=device, context=11)
    reply = model.generate(TOKENS[:6], ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (5, "length")
    assert_greedy(tiny_llama, TOKENS[:6], reply.tokens)
    np.testing.assert_allclose(model.logits(TOKENS[:9]), their_logits(tiny_llama, TOKENS[:9]), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma3_text"])
@pytest.mark.parametrize("gpu", ["cuda", "webgpu"])
def test_a_long_reply_at_a_real_width(family, gpu, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
    if family == "gemma3_text":
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 128}
        sizes |= {"query_pre_attn_scalar": 256, "tie_word_embeddings": False}
    model = assert_matches(save_model(tmp_path, family, max_position_embeddings=2048, **sizes), gpu, TOKENS * 10)
    reply = model.generate(TOKENS * 10, max_tokens=400, ignore_eos=True).tokens
    scores = their_logits(tmp_path, TOKENS * 10 + reply)[209:-1]
    assert (scores.max(-1) - scores[range(400), reply]).max() < 1e-3
    assert model.generate(TOKENS * 10, max_tokens=400, ignore_eos=True).tokens == reply
