"""The loader runs the model that is in the files, or refuses by name. Ordinary files load with no warning."""

import inspect
import json
import math
import re
import warnings

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import (
    FAMILIES,
    TOKENS,
    edit_json,
    edit_tensors,
    save_model,
    save_multimodal_gemma,
    their_logits,
    their_model,
)
from gguf_files import TWINS, convert

import tilewright as tw
from tilewright.llm import models
from tilewright.llm.loading import config_file
from tilewright.llm.loading.file_tensor import FileTensor

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 128}


def assert_runs(source, expected):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = tw.load(source, device="cpu")
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=2e-4)
    return model


def assert_refused(source, cause):
    with pytest.raises(tw.FileFormatError, match=cause):
        tw.load(source, device="cpu")


def test_an_adapter_is_applied_beside_the_weights_or_alone(folder, tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(their_model(folder), lora)
    expected = adapted(torch.tensor([TOKENS])).logits[0].detach().numpy()
    for place in (tmp_path / "alone", folder):
        adapted.save_pretrained(place)
        assert_runs(place, expected)


@pytest.mark.parametrize(
    ("saved", "stated", "tensor"),
    [
        ({"attention_bias": True}, {"attention_bias": False}, "model.layers.0.self_attn.k_proj.bias, or 7 more"),
        ({}, {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight, or 8 more"),
    ],
)
def test_tensors_that_the_configuration_does_not_use(saved, stated, tensor, tmp_path):
    edit_json(save_model(tmp_path, **saved) / "config.json", **stated)
    assert_refused(tmp_path, f"does not use the tensor {tensor}; correct that file")


def test_tensors_that_take_no_part_in_the_logits(folder):
    expected = their_logits(folder, TOKENS)
    extra = ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(8) for name in extra}))
    assert_runs(folder, expected)


def test_tied_weights_that_are_stored_as_the_head(tmp_path):
    model = their_model(save_model(tmp_path / "first", tie_word_embeddings=True))
    model.config.save_pretrained(tmp_path)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_runs(tmp_path, their_logits(tmp_path / "first", TOKENS))
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    assert_refused(tmp_path, "model.embed_tokens.weight is missing")


def test_a_tied_head_that_is_stored_too_is_compared_once(tmp_path, monkeypatch):
    folder, compared, equals = save_model(tmp_path, tie_word_embeddings=True), [], FileTensor.equals
    tied_bytes = tw.load(folder, device="cpu").weight_bytes
    edit_tensors(folder, lambda found: found.update({"lm_head.weight": found["model.embed_tokens.weight"].clone()}))
    monkeypatch.setattr(FileTensor, "equals", lambda *pair: compared.append(pair[0].name) or equals(*pair))
    model = tw.load(folder, device="cpu")
    assert compared == ["lm_head.weight"]
    assert model.weight_bytes == tied_bytes
    assert model._decoder.head is model._decoder.embedding


def test_shards_that_disagree(tmp_path):
    first, second, *_ = sorted(save_model(tmp_path, saving={"max_shard_size": "100KB"}).glob("*.safetensors"))
    (name, x), *_ = safetensors.torch.load_file(first).items()
    own = {key: each.clone() for key, each in safetensors.torch.load_file(second).items()}
    safetensors.torch.save_file(own | {name: x + 1}, second)
    assert_refused(tmp_path, f"{name} is also in {first.name}, with other values")


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"is_causal": None},
        {"is_encoder_decoder": True},
        {"sliding_window": 4},
        {"layer_types": ["sliding_attention", "full_attention"]},
        {"attention_chunk_size": 4},
        {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}},
        {"transformers_weights": "other.safetensors"},
        {"position_embedding_type": "alibi"},
        {"norm_type": "layernorm"},
        {"rope_interleaved": True},
        {"final_logit_softcapping": 30.0},
        {"scale_depth": 1.4},
    ],
    ids=str,
)
def test_a_key_that_is_not_applied_is_refused_by_name(changes, folder):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, f"config.json: '{next(iter(changes))}' is .*cannot apply.*remove it")


def test_keys_that_publishers_and_tools_leave(folder):
    expected = their_logits(folder, TOKENS)
    (folder / "custom.py").write_text("raise SystemExit('this must never run')")
    keys = {
        "auto_map": {"AutoModelForCausalLM": "custom.Model", "AutoConfig": "custom.Config"},
        "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
        "unsloth_fixed": True, "unsloth_version": "2026.3.3", "_name_or_path": "a/b", "torch_dtype": "float32",
        "_attn_implementation_autoset": True, "is_llama_config": True, "rope_interleaved": False, "use_mrope": False,
        "max_sequence_length": 2048, "gradient_checkpointing": True, "end_token_id": 1, "is_causal": True,
        "sliding_window": 512, "max_window_layers": 2, "layer_types": ["full_attention"] * 2,
        "quantization_config": None, "position_embedding_type": "rope", "our_note": "second run", "resid_pdrop": 0.1,
        # All that transformers 4 wrote when it was not asked for a diff.
        "add_cross_attention": False, "length_penalty": 1.0, "max_length": 20, "num_beam_groups": 1, "num_beams": 1,
        "num_return_sequences": 1, "pruned_heads": {}, "repetition_penalty": 1.0, "return_dict": True, "top_k": 50,
        "temperature": 1.0, "top_p": 1.0, "typical_p": 1.0, "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0},
    }  # fmt: skip
    edit_json(folder / "config.json", **keys)
    assert_runs(folder, expected)


@pytest.mark.parametrize("model_type", [*FAMILIES, "ministral"])
def test_every_key_that_transformers_saves_or_its_model_reads_is_known(model_type, tmp_path):
    config = transformers.AutoConfig.for_model(model_type)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    family, *_ = config_file.read_config(tmp_path / "config.json")
    assert family is models.FAMILIES[model_type]
    source = inspect.getsource(inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]))
    read = set(re.findall(r"config\.([a-z]\w+)", source)) & config.to_dict().keys()
    # The others are for training, or for the cache.
    assert {key for key in read - family.DEFAULTS.keys() if not re.search("drop|init|pad_|router_|cache", key)} == set()


def test_a_multimodal_gemma_caps_no_logits_and_has_its_text_keys_checked(tmp_path):
    save_multimodal_gemma(tmp_path, final_logit_softcapping=2.0)
    expected = their_logits(tmp_path, TOKENS)
    assert np.abs(expected).max() > 1
    assert_runs(tmp_path, expected)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=text | {"is_causal": False})
    assert_refused(tmp_path, "'is_causal' is False")


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_parameters": YARN | {"attn_factor": 0.8782}},
        {"rope_parameters": YARN, "original_max_position_embeddings": 16},
    ],
    ids=["dynamic", "attn_factor", "the outer length"],
)
def test_rope_settings_as_in_transformers(changes, folder):
    edit_json(folder / "config.json", max_position_embeddings=len(TOKENS), **changes)
    model = assert_runs(folder, their_logits(folder, TOKENS))
    # Past this length, dynamic scaling would change the frequencies.
    assert "dynamic" not in str(changes) or model.context == len(TOKENS)


def test_rope_settings_that_would_be_lost(folder):
    edit_json(folder / "config.json", rope_parameters=YARN | {"llama_4_scaling_beta": 0.1})
    assert_refused(folder, "'rope_parameters.llama_4_scaling_beta' is 0.1")
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 1e6}, rope_scaling={"type": "linear", "factor": 2})
    assert_refused(folder, "rope_scaling hides the rope_theta")


def test_gemma_3s_rope_settings_must_name_their_layers(tmp_path):
    path = save_model(tmp_path, "gemma3_text") / "config.json"
    by_layer = json.loads(path.read_text())["rope_parameters"]
    expected = their_logits(tmp_path, TOKENS)
    edit_json(path, rope_parameters=by_layer | {"rope_type": "default", "rope_theta": 1e6, "factor": None})
    assert_runs(tmp_path, expected)
    for key, value in {"rope_theta": 500.0, "rope_type": "linear"}.items():
        edit_json(path, rope_parameters={key: value})
        assert_refused(tmp_path, f"rope_parameters.{key} names no type of layer")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen"), "qwen2", rope_parameters=dict(YARN))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("qwen2.attention.sliding_window", 4),
        ("qwen2.logit_scale", 8.0),
        ("qwen2.attention.max_alibi_bias", 8.0),
        ("qwen2.attention.rope_pattern", [True, False]),
        ("qwen2.rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen2.rope.scaling.yarn_attn_factor", 1.5),
        ("qwen2.rope.scaling.yarn_ext_factor", 0.0),
        ("prism.hadamard.version", 1),
        ("prism.hadamard.transform", "walsh"),
        ("someone.weight_permutation", [1, 0]),
    ],
)
def test_a_gguf_key_that_is_not_applied_is_refused_by_name(key, value, qwen, tmp_path):
    assert_refused(convert(qwen, tmp_path / "m.gguf", keys={key: value}), f"'{key}' is .*--remove-metadata")


def test_gguf_keys_that_converters_and_quantisers_leave(qwen, tmp_path):
    keys = {
        "general.file_type": 15, "general.tags": ["chat"], "general.sampling.top_k": 20, "someone.note": "hello",
        "quantize.imatrix.entries_count": 196, "mradermacher.quantize_version": "2", "qwen2.vocab_size": 300,
        "qwen2.expert_used_count": 0, "qwen2.attention.value_length": 16, "qwen2.use_parallel_residual": True,
        "qwen2.expert_group_count": 1, "qwen2.attention.causal": True, "qwen2.rope.scaling.finetuned": True,
    }  # fmt: skip
    assert_runs(convert(qwen, tmp_path / "m.gguf", keys=keys), their_logits(qwen, TOKENS))


def test_yarns_attention_factor_in_a_gguf(qwen, tmp_path):
    path = convert(qwen, tmp_path / "m.gguf", keys={"qwen2.rope.scaling.yarn_attn_factor": 0.8782})
    attention, _ = assert_runs(path, their_logits(qwen, TOKENS))._decoder.layers[0]
    assert math.isclose(attention.qkv.rotary.scale, 1.139, abs_tol=1e-3)


def test_yarn_with_no_truncation_in_a_gguf(qwen, tmp_path):
    expected = their_logits(save_model(tmp_path, "qwen2", rope_parameters=YARN | {"truncate": False}), TOKENS)
    assert np.abs(expected - their_logits(qwen, TOKENS)).max() > 0.01
    assert_runs(convert(tmp_path, tmp_path / "m.gguf", keys={"qwen2.rope.scaling.yarn_truncate": False}), expected)


@pytest.mark.parametrize(("twin", "context"), [("gemma3", 512), ("gemma3_linear", 131072)])
def test_ollamas_gemma_3(twin, context, tmp_path):
    """It has a vision tower, a token with no embedding, and no key for the epsilon or for the large models' scaling."""
    family, changes = TWINS[twin]
    folder = save_model(tmp_path, family, max_position_embeddings=context, **changes)
    own = {"mm.tokens_per_image": 256, "vision.block_count": 27, "attn_logit_softcapping": 50.0}
    own |= dict.fromkeys(("attention.layer_norm_rms_epsilon", "rope.scaling.type", "rope.scaling.factor"))
    tokens = {"model": "llama", "tokens": [f"t{id_}" for id_ in range(301)], "add_padding_token": False}
    keys = {f"gemma3.{key}": x for key, x in own.items()} | {f"tokenizer.ggml.{key}": x for key, x in tokens.items()}
    tower = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"), np.ones((8, 8), "f4"))
    path = convert(folder, tmp_path / "m.gguf", keys=keys, edit=lambda tensors: tensors.update(tower))
    assert_runs(path, their_logits(folder, TOKENS))
