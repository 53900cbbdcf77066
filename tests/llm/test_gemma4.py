"""What Gemma 4 has beside the tests of every family."""

import json

import numpy as np
import pytest
import torch
from checkpoints import TOKENS, edit_json, edit_tensors, their_logits
from engines import checked_reply, prompts_of
from families import MODELS
from families.gemma4 import FULL, SLIDING

import tilewright as tw
from tilewright.llm.models.layers import Attention
from tilewright.runtime.rules import forced

SMALL, EXPERTS, UNIFIED = (MODELS[name] for name in ("gemma4", "gemma4_moe", "gemma4_unified"))
TEXT = SMALL._replace(model_type="gemma4_text", outer=None)
EARLIER = {"global_head_dim": 32, "num_global_key_value_heads": 1}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return TEXT.save(tmp_path_factory.mktemp("gemma4"))


def assert_gives(source, expected, device="cpu", **options):
    model = tw.load(source, device=device, **options)
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=2e-4)
    return model


@pytest.mark.parametrize(
    ("tiny", "changes"),
    [
        (TEXT, {"tie_word_embeddings": True, "attention_bias": True, "final_logit_softcapping": None}),
        (TEXT, {"attention_k_eq_v": True, "num_global_key_value_heads": 4, "use_double_wide_mlp": False}),
        (TEXT, {"num_kv_shared_layers": 3, "layer_types": [FULL, SLIDING, SLIDING, FULL, FULL], "rms_norm_eps": 0.1}),
        (EXPERTS, {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 300, "hidden_activation": "silu"}),
        (
            EXPERTS,
            {
                "rope_parameters": {
                    kind: {"rope_type": "proportional", "rope_theta": 90.0, "factor": 3.0} for kind in (FULL, SLIDING)
                }
            },
        ),
        (
            UNIFIED._replace(model_type="gemma4_unified_text", outer=None),
            {"layer_types": [SLIDING, FULL, FULL], "num_kv_shared_layers": 1},
        ),
    ],
)
def test_options(tiny, changes, tmp_path):
    assert_gives(tiny.save(tmp_path, **changes), their_logits(tmp_path, TOKENS))


@pytest.mark.parametrize("tiny", [SMALL, UNIFIED], ids=lambda tiny: tiny.model_type)
def test_the_keys_as_published(tiny, tmp_path):
    """The global layers have keys of their own, and the count of their KV heads counts only with attention_k_eq_v."""
    expected, path = their_logits(tiny.save(tmp_path), TOKENS), tmp_path / "config.json"
    text = json.loads(path.read_text())["text_config"]
    text.pop("per_layer_config")
    unread = {"enable_moe_block": False, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 300}
    unread |= dict.fromkeys(("expert_intermediate_size", "num_experts", "top_k_experts"))
    edit_json(path, text_config=unread | text | EARLIER, vision_soft_tokens_per_image=280)
    assert_gives(tmp_path, expected)


def test_keys_that_are_left_out_take_transformers_defaults(tmp_path):
    EXPERTS.save(tmp_path, num_hidden_layers=8, layer_types=None, head_dim=256, global_head_dim=512)
    optional = "layer_types", "per_layer_config", "head_dim", "rope_parameters", "hidden_activation", "sliding_window"
    edit_json(tmp_path / "config.json", *optional, "final_logit_softcapping", num_global_key_value_heads=1)
    model = assert_gives(tmp_path, their_logits(tmp_path, TOKENS))
    assert [state.window for state in model._decoder.states] == [512] * 5 + [None, 512, None]


def test_a_sharing_layer_may_keep_its_unused_keys_and_values(tmp_path):
    def copy_to(layer):
        return lambda tensors: tensors.update(
            {
                f"model.layers.{layer}.self_attn.{name}.weight": tensors[f"model.layers.0.self_attn.{name}.weight"] + 1
                for name in ("k_proj", "v_proj", "k_norm")
            }
        )

    expected = their_logits(TEXT.save(tmp_path), TOKENS)
    edit_tensors(tmp_path, copy_to(3))
    for source in tmp_path, TEXT.convert(tmp_path, tmp_path / "m.gguf"):
        assert_gives(source, expected)
    edit_tensors(tmp_path, copy_to(30))
    with pytest.raises(tw.FileFormatError, match=r"does not use the tensor model\.layers\.30\."):
        tw.load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is set"),
        ({"model_type": "gemma4_assistant"}, "unknown architecture 'gemma4_assistant'"),
        ({"model_type": "gemma4_unified_text"}, "'hidden_size_per_layer_input' is 32"),
        ({"num_kv_shared_layers": 5}, "this is an assistant"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers must be a positive integer"),
        ({"num_kv_shared_layers": 3, "use_double_wide_mlp": False}, "layer 2 shares its KV, and no earlier layer"),
        ({"per_layer_config": {"1": {"sliding_window": 9}}}, "'per_layer_config.1.sliding_window' is 9"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "'per_layer_config.1.skip'"),
        ({"per_layer_config": {"5": {"head_dim": 32}}}, "names the layer '5', and there are 5"),
        ({"per_layer_config": {"0": {"num_key_value_heads": 3}}}, "3 KV heads do not divide 4"),
        ({"enable_moe_block": True, "num_experts": 2, "top_k_experts": 3}, "top_k_experts is 3"),
        ({"rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 2}}}, "more than a head"),
        ({"rope_parameters": {FULL: {"partial_rotary_factor": 0.25}}}, "partial_rotary_factor is not 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_are_refused(settings, cause, small, tmp_path):
    (tmp_path / "model.safetensors").write_bytes((small / "model.safetensors").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(json.loads((small / "config.json").read_text()) | settings))
    with pytest.raises(tw.FileFormatError, match=f"config.json: .*{cause}"):
        tw.load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"edit": lambda x: x.pop("rope_freqs.weight")}, "rope_freqs.weight must hold 16 factors"),
        ({"edit": lambda x: x["rope_freqs.weight"].put(5, 8)}, "1 for each pair that turns"),
        ({"edit": lambda x: x["blk.1.layer_output_scale.weight"].fill(np.nan)}, "layer_output_scale.weight is nan"),
        ({"keys": {"gemma4.rope.dimension_count_swa": 8}}, "'gemma4.rope.dimension_count_swa' is 8"),
        ({"keys": {"gemma4.rope.scaling.factor": 8.0}}, "'gemma4.rope.scaling.factor' is 8"),
        ({"keys": {"gemma4.attention.sliding_window_pattern": [True] * 5}}, "the last layer has a window"),
        ({"keys": {"gemma4.feed_forward_length": [64, 64, 64, 96, 96]}}, "feed_forward_length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ggufs_that_are_refused(changes, cause, small, tmp_path):
    with pytest.raises(tw.FileFormatError, match=cause):
        tw.load(TEXT.convert(small, tmp_path / "m.gguf", **changes), device="cpu")


def test_a_gguf_with_fused_projections_and_ollamas_towers(small, tmp_path):
    def edit(tensors):
        for layer in range(3):
            parts = [tensors.pop(f"blk.{layer}.attn_{letter}.weight") for letter in "qkv"]
            tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(parts)
        tensors.update({f"{tower}.blk.0.ln1.weight": np.ones(4, np.float32) for tower in "av"})

    keys = {"gemma4.audio.block_count": 1, "gemma4.vision.block_count": 1}
    assert_gives(TEXT.convert(small, tmp_path / "m.gguf", edit=edit, keys=keys), their_logits(small, TOKENS))


def test_the_per_layer_table_stays_packed_on_the_cpu_and_past_the_binding_limit(webgpu, small, tmp_path):
    def types(name):
        return "Q8_0" if "per_layer_token" in name else "F32"

    packed, plain = (TEXT.convert(small, tmp_path / f"{each}.gguf", types=types, decoded=each) for each in (0, 1))
    expected = tw.load(plain, device="cpu").logits(TOKENS)
    table = assert_gives(packed, expected)._decoder.per_layer.table
    assert isinstance(table, tw.Quantized)
    with forced({"webgpu.device.binding_bytes": 1 << 15}):
        assert table.nbytes > 1 << 15
        assert_gives(packed, expected, webgpu)


def test_only_the_wanted_tokens_reach_the_layers_that_share(small, monkeypatch):
    lengths, attend = [], Attention.__call__
    monkeypatch.setattr(
        Attention, "__call__", lambda self, x, *rest: lengths.append(x.shape[1]) or attend(self, x, *rest)
    )
    checked_reply(tw.load(small, device="cpu"), small, *prompts_of(300), 3)
    assert lengths[:5] == [300, 300, 300, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("tiny", [TEXT, EXPERTS], ids=["small", "experts"])
@pytest.mark.parametrize("gpu", ["cuda", "webgpu"])
def test_a_long_reply_with_the_real_heads(tiny, gpu, tmp_path):
    sizes = {"hidden_size": 512, "num_attention_heads": 16, "head_dim": 256, "global_head_dim": 512}
    tiny.save(tmp_path, torch.float32, sliding_window=128, **sizes)
    checked_reply(tw.load(tmp_path, device=gpu), tmp_path, *prompts_of(300), 150, tolerance=1e-3)


def test_per_layer_embeddings_of_a_trainers_long_pack(small):
    decoder, tokens = tw.load(small, device="cpu")._decoder, np.array(prompts_of(40_000), np.int32)

    def added(tokens):
        x = decoder.embedded(tokens)
        return decoder.per_layer.add(x, decoder.per_layer(tokens, x), 1)

    np.testing.assert_allclose(added(tokens)[:, -5:], added(tokens[:, -5:].copy()), atol=1e-4)
