"""The config.json of a hybrid family."""

import numpy as np
import pytest
from checkpoints import TOKENS, edit_json, their_logits
from families import MODELS

import tilewright as tw


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3_5_text", {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"}),
        ("qwen3_5_text", {"mtp_num_hidden_layers": 1, "mlp_only_layers": [], "full_attention_interval": 4}),
        ("lfm2", {"block_ff_dim": 96, "intermediate_size": 7, "block_use_swiglu": True, "conv_dim": 64}),
        ("lfm2", {"block__name_mlp": "parallel_mlp_merged", "theta": 1e6, "ffn_te_autocast": False}),
        ("granitemoehybrid", {"position_embedding_type": "nope", "layer_types": ["mamba", "attention", "mamba"]}),
        ("nemotron_h", {"time_step_limit": [0.0, float("inf")], "rope_theta": 1e4, "norm_eps": 1e-5}),
    ],
    ids=str,
)
def test_keys_as_they_were_published(name, keys, tmp_path):
    edit_json(MODELS[name].save(tmp_path) / "config.json", **keys)
    np.testing.assert_allclose(
        tw.load(tmp_path, device="cpu").logits(TOKENS), their_logits(tmp_path, TOKENS), atol=2e-4
    )


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "must be a multiple"),
        ("qwen3_5_text", {"num_attention_heads": 2**30}, "o_proj"),
        ("qwen3_next", {"linear_num_key_heads": 2**30, "linear_num_value_heads": 2**30}, "A_log"),
        ("lfm2", {"block__name_mlp": "moe"}, "block__name_mlp"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "unknown layer type 'sliding_attention'"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("nemotron_h", {"layers_block_type": ["mamba", "lstm"]}, "unknown type of block 'lstm'"),
    ],
    ids=str,
)
def test_a_variant_that_we_lack_is_refused_by_name(name, keys, cause, tmp_path):
    edit_json(MODELS[name].save(tmp_path) / "config.json", **keys)
    with pytest.raises(tw.FileFormatError, match=cause):
        tw.load(tmp_path, device="cpu")


def test_a_gguf_that_rotates_more_than_a_head_is_refused(tmp_path):
    tiny, keys = MODELS["qwen3_5"], {"qwen35.rope.dimension_count": 512}
    path = tiny.convert(tiny.save(tmp_path), tmp_path / "m.gguf", keys=keys)
    with pytest.raises(tw.FileFormatError, match="rotates 512 of a head's"):
        tw.load(path, device="cpu")


def test_lfm2_takes_theta_for_the_rotary_base(tmp_path):
    path = MODELS["lfm2"].save(tmp_path) / "config.json"
    edit_json(path, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    expected = their_logits(tmp_path, TOKENS)
    edit_json(path, rope_parameters=None, theta=50.0)
    np.testing.assert_allclose(tw.load(tmp_path, device="cpu").logits(TOKENS), expected, atol=2e-4)
