"""Checkpoints as people save them, and as they get damaged."""

import json
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import TOKENS, edit_json, edit_tensors, save_model

import tilewright as tw
from tilewright.llm.loading import file_tensor
from tilewright.llm.loading.safetensors import INDEX_FILE
from tilewright.runtime.cpu.device import CPUDevice

WEIGHTS, UP = "model.safetensors", "model.layers.1.mlp.up_proj.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n"


def assert_refused(folder, file, cause, **options):
    with pytest.raises(tw.FileFormatError, match=re.escape(cause)) as refusal:
        tw.load(folder, device="cpu", **options)
    assert str(refusal.value).startswith(f"{folder / file}: ")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (WEIGHTS, lambda data: data[:-1], "cut short"),
        (WEIGHTS, lambda data: data[:100], "cut short"),
        (WEIGHTS, lambda data: data[:3], "cut short"),
        (WEIGHTS, lambda data: b"", "empty"),
        (WEIGHTS, lambda data: POINTER, "Git LFS pointer"),
        (WEIGHTS, lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        (WEIGHTS, lambda data: data.replace(b"[300,64]", b"[300,65]"), "header is damaged"),
        (WEIGHTS, lambda data: data.replace(b"data_offsets", b"data_offsetz"), "header is damaged"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", lambda data: b"[]", "expected a JSON object"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: data.replace(b"llama", b"\xff"), "not valid UTF-8"),
        ("tokenizer.json", lambda data: POINTER, "Git LFS pointer"),
        ("tokenizer.json", lambda data: b"{}", "not a usable tokenizer"),
    ],
)
def test_damaged_files(folder, file, damage, cause):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert_refused(folder, file, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "unknown architecture 'mamba'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "unknown rotary type 'longrope'"),
        ({"rope_scaling": {"type": "llama3"}}, "low_freq_factor must be a positive number, and is missing"),
        ({"hidden_act": "xielu"}, "unknown activation 'xielu'"),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer, and is '64'"),
        ({"num_key_value_heads": 3}, "3 KV heads do not divide 4"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"quantization": {"bits": 4}}, "quantised with an unnamed method"),
    ],
)
def test_bad_configurations(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, "config.json", cause)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(UP), f"the tensor {UP} is missing"),
        (lambda tensors: tensors.update({UP: torch.zeros(64, 48)}), "shape (64, 48), but config.json implies (48, 64)"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), "is stored as I8"),
        (lambda tensors: tensors[UP].fill_(1e6), "holds 1e+06, past float16"),
    ],
)
def test_bad_tensors(folder, edit, cause):
    edit_tensors(folder, edit)
    assert_refused(folder, WEIGHTS, cause, dtype="float16")


def test_a_missing_expert_and_too_large_a_top_k(tmp_path):
    expert = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    edit_tensors(save_model(tmp_path, "mixtral"), lambda tensors: tensors.pop(expert))
    assert_refused(tmp_path, WEIGHTS, f"{expert} is missing")
    edit_json(tmp_path / "config.json", num_experts_per_tok=5)
    assert_refused(tmp_path, "config.json", "num_experts_per_tok is 5, but there are only 4 experts")


def test_missing_and_pickled_weights(folder):
    (folder / WEIGHTS).unlink()
    assert_refused(folder, "", "the weights are missing")
    (folder / "pytorch_model.bin").write_bytes(b"never read")
    assert_refused(folder, "", "pickles")


def test_a_shard_that_is_missing_or_elsewhere(tmp_path):
    save_model(tmp_path, saving={"max_shard_size": "100KB"})
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(tmp_path, shard.name, "the file is missing")
    edit_json(tmp_path / INDEX_FILE, weight_map={UP: "../model.safetensors"})
    assert_refused(tmp_path, INDEX_FILE, "not a safetensors file in the same folder")
    (tmp_path / INDEX_FILE).unlink()
    assert_refused(tmp_path, INDEX_FILE, "the file is missing")


def test_a_model_too_big_for_the_device(tiny_llama, monkeypatch):
    monkeypatch.setattr(CPUDevice, "free_bytes", lambda _: 100_000)
    with pytest.raises(tw.UnsupportedError, match=r"needs 326.9 kB in float32, and cpu has 100.0 kB free"):
        tw.load(tiny_llama, device="cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_from_windows(tiny_llama, folder, encoding):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    chat = [{"role": "user", "content": "é"}]
    ours, original = (tw.load(each, device="cpu").generate(chat, max_tokens=3) for each in (folder, tiny_llama))
    assert ours == original


def test_mixed_dtypes_in_odd_pieces(tiny_llama, folder, device, monkeypatch):
    monkeypatch.setattr(file_tensor, "_PIECE_ELEMENTS", 4999)
    edit_tensors(folder, lambda tensors: tensors.update({UP: tensors[UP].double()}))
    pieced = tw.load(folder / "config.json", device=device, dtype=torch.bfloat16)._decoder
    saved = safetensors.torch.load_file(tiny_llama / WEIGHTS)
    for array, name in ((pieced.head, "lm_head.weight"), (pieced.layers[1][1].gate_up.weight[48:], UP)):
        np.testing.assert_array_equal(tw.to_numpy(array), tw.to_numpy(saved[name].bfloat16()))


def test_loading_changes_no_file(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert json.loads(before[folder / "config.json"])["model_type"] == "llama"
    tw.load(folder, device="cpu").logits(TOKENS)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("number", ["Infinity", "NaN", "null"])
def test_an_added_token_with_no_id(number, folder):
    (folder / "added_tokens.json").write_text(f'{{"<end>": {number}}}')
    assert_refused(folder, "added_tokens.json", "each added token must have an id")
