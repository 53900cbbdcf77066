"""Each family's GGUF against its safetensors twin, and the files that one model may come in."""

import shutil

import numpy as np
import pytest
from checkpoints import TOKENS, edit_json, save_model, their_logits
from gguf_files import TWINS, convert

import tilewright as tw
from tilewright.llm.loading import file_tensor
from tilewright.llm.loading.gguf.hparams import read_hparams
from tilewright.llm.loading.gguf.parts import read_parts

QUESTION = [{"role": "user", "content": "Why?"}]


def logits(source, **options):
    return tw.load(source, device="cpu", **options).logits(TOKENS)


@pytest.mark.parametrize("twin", TWINS)
def test_the_logits_of_the_safetensors_twin(twin, tmp_path, monkeypatch):
    family, changes = TWINS[twin]
    folder = save_model(tmp_path, family, **changes)
    # Pieces then end inside a matrix, where a head's rows must still stay together.
    monkeypatch.setattr(file_tensor, "_PIECE_ELEMENTS", 1500)
    np.testing.assert_allclose(logits(convert(folder, tmp_path / "m.gguf")), their_logits(folder, TOKENS), atol=2e-4)


@pytest.mark.parametrize(("family", "depth"), [("gemma2", 46), ("gemma3_text", 62)])
def test_gemma_27b_is_known_by_its_depth_and_scales_queries_by_its_width(family, depth, tmp_path):
    keys, metadata, tensors = read_parts(convert(save_model(tmp_path, family), tmp_path / "m.gguf"))
    name = metadata["general.architecture"]
    deep = tensors | dict.fromkeys(f"blk.{index}.attn_norm.weight" for index in range(depth))
    scalars = [
        read_hparams(keys.with_values({f"{name}.block_count": count}), metadata, deep)[1].number(
            "query_pre_attn_scalar"
        )
        for count in (depth - 1, depth)
    ]
    assert scalars == [32, 64 / 4]


@pytest.mark.parametrize("pattern", [2, [True, False]])
def test_a_window_pattern_and_a_query_scale_that_the_file_states(pattern, tmp_path):
    folder = save_model(tmp_path, "gemma3_text")
    keys = {"gemma3.attention.sliding_window_pattern": pattern, "gemma3.attention.scale": 20**-0.5}
    np.testing.assert_allclose(logits(convert(folder, tmp_path / "m.gguf", keys=keys)), logits(folder), atol=1e-4)


def test_gemma_3s_rotary_bases_under_ollamas_names(tmp_path):
    folder = save_model(tmp_path, "gemma3_text", rope_theta=50.0, rope_local_base_freq=300.0)
    bases = {"freq_base": None, "freq_base_swa": None, "global.freq_base": 50.0, "local.freq_base": 300.0}
    keys = {f"gemma3.rope.{key}": value for key, value in bases.items()}
    keys |= {"gemma3.attention.sliding_window_pattern": 2, "gemma3.attention.scale": 20**-0.5}
    np.testing.assert_allclose(logits(convert(folder, tmp_path / "m.gguf", keys=keys)), logits(folder), atol=1e-4)


def test_the_layers_of_smollm3_that_a_file_says_rotate(tmp_path):
    folder = save_model(tmp_path, "smollm3", no_rope_layers=[0, 1], sliding_window=None)
    key = "smollm3.attention.rope_pattern"
    path = convert(folder, tmp_path / "m.gguf", keys={key: [False, True]})
    np.testing.assert_allclose(logits(path), their_logits(folder, TOKENS), atol=2e-4)
    with pytest.raises(tw.FileFormatError, match=f"{key} must be true or false for each of the 2 layers"):
        logits(convert(folder, path, keys={key: [True]}))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("phi3", {"edit": lambda x: x.pop("rope_factors_short.weight")}, "rope_factors_short.weight must hold 6"),
        ("phi3", {"edit": lambda x: x.update({"rope_freqs.weight": np.ones(6, "f4")})}, "nothing uses.*rope_freqs"),
        ("phi3", {"keys": {"phi3.rope.scaling.factor": 2.0}}, "'phi3.rope.scaling.factor' is 2"),
        ("granite", {"edit": lambda x: x.update({"rope_factors_long.weight": np.ones(8, "f4")})}, "nothing uses"),
        ("ministral3", {"keys": {"mistral3.expert_count": 8}}, "'mistral3.expert_count' is 8"),
        ("qwen3_vl", {"keys": {"qwen3vl.pooling_type": 3}}, "'qwen3vl.pooling_type' is 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_variants_that_are_refused(family, changes, cause, tmp_path):
    with pytest.raises(tw.FileFormatError, match=cause):
        logits(convert(save_model(tmp_path, family), tmp_path / "m.gguf", **changes))


def test_a_granite_4_with_no_mamba_layer(tmp_path):
    folder = save_model(tmp_path, "granite")
    keys = {"granite.attention.head_count_kv": [2, 2], "granite.ssm.conv_kernel": 4, "granite.ssm.inner_size": 128}
    np.testing.assert_allclose(logits(convert(folder, tmp_path / "m.gguf", keys=keys)), logits(folder), atol=1e-5)
    with pytest.raises(tw.FileFormatError, match="head_count_kv differs between layers"):
        logits(convert(folder, tmp_path / "m.gguf", keys=keys | {"granite.attention.head_count_kv": [2, 1]}))


def test_a_granite_that_rotates_nothing(tmp_path):
    keys = {"granitemoe.rope.scaling.finetuned": False}
    path = convert(save_model(tmp_path, "granitemoe"), tmp_path / "m.gguf", keys=keys)
    # Every angle is then next to nothing.
    edit_json(tmp_path / "config.json", rope_parameters={"rope_type": "linear", "factor": 1e9, "rope_theta": 1e4})
    np.testing.assert_allclose(logits(path), their_logits(tmp_path, TOKENS), atol=2e-4)


def one_by_one(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors.update({name.replace("_exps", f".{at}"): expert for at, expert in enumerate(tensors.pop(name))})


def fused(tensors):
    for block in ("blk.0", "blk.1"):
        qkv = [tensors.pop(f"{block}.attn_{letter}.weight") for letter in "qkv"]
        gate_up = [tensors.pop(f"{block}.ffn_{role}_exps.weight") for role in ("gate", "up")]
        tensors[f"{block}.attn_qkv.weight"] = np.concatenate(qkv)
        tensors[f"{block}.ffn_gate_up_exps.weight"] = np.concatenate(gate_up, axis=1)


@pytest.mark.parametrize("edit", [one_by_one, fused])
def test_older_and_newer_layouts(edit, tmp_path):
    folder = save_model(tmp_path, "mixtral")
    np.testing.assert_allclose(logits(convert(folder, tmp_path / "m.gguf", edit=edit)), logits(folder), atol=1e-5)


@pytest.mark.parametrize(("code", "dtype"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_the_dtype_is_the_files(code, dtype, tiny_llama, tmp_path):
    path = convert(tiny_llama, tmp_path / "m.gguf", types=lambda _: code, keys={"general.alignment": 256})
    assert tw.load(path, device="cpu").dtype == dtype
    np.testing.assert_array_equal(logits(path), logits(tiny_llama, dtype=dtype))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files_load_from_any_part_or_their_folder(small_first_shard, tiny_llama, tmp_path):
    convert(tiny_llama, tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 + small_first_shard
    for source in (*parts, tmp_path):
        np.testing.assert_allclose(logits(source), logits(tiny_llama), atol=1e-5)

    def assert_refused(cause):
        with pytest.raises(tw.FileFormatError, match=cause):
            logits(parts[0])

    parts[1].rename(tmp_path / "renamed.gguf")
    assert_refused(f"{parts[1].name}: the file is missing")
    with pytest.raises(tw.FileFormatError, match=r"this is part 2 of \d, and is named as part 1 of 1"):
        logits(tmp_path / "renamed.gguf")
    shutil.copy(parts[2], parts[1])
    assert_refused(r"this is part 3 of \d, and is named as part 2")


def test_a_folder_must_hold_one_model_and_a_file_may_have_any_name(tiny_llama, tmp_path):
    path, expected = convert(tiny_llama, tmp_path / "m Q8.GGUF"), tw.load(tiny_llama, device="cpu")
    shutil.copy(tiny_llama / "config.json", tmp_path)
    for other in ("mmproj-f16.gguf", "._m.gguf"):
        (tmp_path / other).write_bytes(b"not a model")
    for source in (tmp_path, shutil.copy(path, tmp_path / "sha256-0123")):
        assert tw.load(source, device="cpu").generate(QUESTION, max_tokens=4) == expected.generate(
            QUESTION, max_tokens=4
        )
    shutil.copy(path, tmp_path / "other.gguf")
    with pytest.raises(tw.FileFormatError, match=r"there are 2 GGUF models; name one.*m Q8.GGUF, other.gguf"):
        logits(tmp_path)
    for missing in ("absent.gguf", str(tmp_path / "absent.gguf")):
        with pytest.raises(FileNotFoundError, match="neither a file nor a hub name"):
            logits(missing)


def test_a_file_with_no_tokenizer_takes_ids(tmp_path):
    model = tw.load(convert(save_model(tmp_path), tmp_path / "m.gguf"), device="cpu")
    assert len(model.generate(TOKENS, max_tokens=2).tokens) == 2
    with pytest.raises(tw.FileFormatError, match="has no tokenizer"):
        model.tokenize("hi")
